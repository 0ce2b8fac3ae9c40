"""No option is ignored: each one changes what a seeded run learns, or is refused."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_hybrid_grpo import GRPO, GroupRolloutBuffer, HybridGRPO, MaxRL, OptionError
from sb3_hybrid_grpo.options import defaults_of
from tests.helpers import weights

# They change what a run shows or how it computes, and the last two have no meaning on their own. Each has its own tests.
NOT_OF_LEARNING = {"verbose", "tensorboard_log", "stats_window_size", "learner", "rollout_buffer_kwargs", "use_masking"}


class Halving(GroupRolloutBuffer):
    def get(self, batch_size, whole_episodes=False):
        return super().get(2, whole_episodes)


OTHER_VALUES = {
    **{"learning_rate": 0.02, "n_steps": 25, "batch_size": 5, "n_epochs": 3, "gamma": 0.5, "gae_lambda": 0.1},
    **{"clip_range": 1e-4, "clip_range_vf": 1e-4, "normalize_advantage": False, "ent_coef": 0.3, "vf_coef": 0.0},
    **{"max_grad_norm": 1e-7, "use_sde": True, "sde_sample_freq": 2, "rollout_buffer_class": Halving, "target_kl": 1e-9},
    **{"policy_kwargs": {"net_arch": [4], "log_std_init": -1}, "seed": 1, "group_size": 3, "scale_observations": False},
    **{"desired_kl": 1e-9, "final_std_ratio": 0.01, "branch_steps": 2, "revisits": 1, "advantage": "value"},
    **{"reward_transform": "tanh", "squash_advantage": True, "sampling_temperature": 2.0, "simulator": "replay"},
    **{"value_learning_rate": 0.05, "normalize_value": False, "scale_rewards": "none", "success": 0.4, "beta": 1.0},
    **{"reward_funcs": [lambda episode: episode.rewards[0]], "reward_weights": [2.0], "leave_one_out": True},
    **{"loss_type": "grpo", "importance_sampling_level": "episode", "clip_range_high": 1e-4, "dynamic_sampling": True},
    **{"max_resamples": 1, "max_episode_steps": 2},
    **{"controller": lambda _: 0.5, "tune": ["gain"], "correction": 0.1, "limits": {"effort": 0.1}},
}
WAYS = {
    "every_step": (HybridGRPO, {"learn_from": "every_step", "n_steps": 8}),
    "no groups": (HybridGRPO, {"learn_from": "every_step", "group_size": 1}),
    "first_action": (HybridGRPO, {"learn_from": "first_action", "n_steps": 4}),
    "q_critic": (HybridGRPO, {"learn_from": "q_critic", "group_size": 1, "batch_size": 200}),
    "GRPO": (GRPO, {"group_size": 2}),
    "MaxRL's critic": (MaxRL, {"critic": True}),
}


class Short(gym.Env):
    """Episodes of 1 to 4 steps, whose returns lie within 0 and 1. Those of one step pay nothing."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length = int(self.np_random.integers(1, 5))
        return np.float32([self.left]), {}

    def step(self, action):
        self.left -= 1
        reward = (self.length > 1) * (1 + float(action[0]) + self.np_random.random()) / 12
        return np.float32([self.left]), reward, self.left == 0, False, {"effort": abs(float(action[0]))}


def run(way, **changes):
    algorithm, options = WAYS[way]
    options = {"n_steps": 20, "n_epochs": 2, "policy_kwargs": {"net_arch": [4]}, "seed": 0} | options
    model = algorithm("MlpPolicy", gym.wrappers.TimeLimit(Short(), 9), **options | changes)
    return weights(model.learn(3 * options["n_steps"]).policy).tolist(), model.num_simulator_steps


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
def test_each_option_changes_the_run_or_is_refused(way):
    usual, ignored = run(way), []
    for name in sorted(defaults_of(WAYS[way][0]).keys() - NOT_OF_LEARNING - {"learn_from", "critic"}):
        try:
            if run(way, **{name: OTHER_VALUES[name]}) == usual:
                ignored.append(name)
        except OptionError as error:
            assert name in str(error)
    # Without groups, advantage="value" names what it does anyway.
    assert ignored == (["advantage"] if way == "no groups" else [])
