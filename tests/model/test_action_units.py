"""Actions in the user's own units learn as those from -1 to 1 do."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL
from sb3_hybrid_grpo.maths.action_range import action_range
from tests.helpers import Hook, weights

LOADS = np.linspace(-0.8, 0.8, 9, dtype=np.float32)[:, None]


class Battery(gym.Env):
    """The first action should cover the load that is shown, and the others do nothing."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, low=(-1,), high=(1,)):
        self.action_space = spaces.Box(np.float32(low), np.float32(high))

    def standard(self, actions):
        low, high = float(self.action_space.low[0]), float(self.action_space.high[0])
        return (np.float64(actions[..., 0]) - low) / (high - low) * 2 - 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.load = self.np_random.uniform(-0.8, 0.8)
        return np.float32([self.load]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        error = abs(self.standard(action) - self.load)
        return np.float32([self.load]), -error, True, False, {"is_success": error < 0.3}


WAYS = {
    "q_critic": (HybridGRPO, {"learn_from": "q_critic", "group_size": 1}),
    "every_step": (HybridGRPO, {"learn_from": "every_step", "group_size": 2, "n_steps": 2, "branch_steps": 4}),
    "first_action": (HybridGRPO, {"learn_from": "first_action", "n_steps": 8, "branch_steps": 1}),
    "autograd": (HybridGRPO, {"learn_from": "every_step", "group_size": 1, "learner": "autograd"}),
    "gsde": (HybridGRPO, {"group_size": 1, "use_sde": True}),
    "GRPO": (GRPO, {"group_size": 4}),
    "MaxRL": (MaxRL, {"critic": True, "success": "is_success"}),
}


def trained(way, env, rollouts):
    algorithm, options = WAYS[way]
    model = algorithm("MlpPolicy", env, seed=0, **{"n_steps": 64, **options})
    return model.learn(rollouts * model.n_steps)


def acts(model, env):
    return env.standard(model.predict(LOADS, deterministic=True)[0])


def assert_learns_alike(way, env, plain):
    expected = acts(trained(way, plain, 3), plain)
    assert np.abs(expected).max() > 0.03  # It starts at 0.
    assert_allclose(acts(trained(way, env, 3), env), expected, atol=0.1 * np.abs(expected).max())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(2))
def test_moving_and_stretching_the_actions_leaves_what_is_learned_the_same(way, seed):
    rng = np.random.default_rng([seed, list(WAYS).index(way)])
    radius, radii_from_zero = 10 ** rng.uniform(-1, 4), rng.uniform(-10, 10)
    assert_learns_alike(way, Battery([radius * (radii_from_zero - 1)], [radius * (radii_from_zero + 1)]), Battery())


@pytest.mark.parametrize("way", ["every_step", "GRPO"])
@pytest.mark.parametrize("second", [(7, 7), (0, 1e-5), (-1e9, 1e9)], ids=["fixed", "narrow", "nominal"])
def test_another_dimension_does_not_stop_a_wide_one(way, second):
    plain = Battery([-1, -1e9], [1, 1e9]) if second[1] == 1e9 else Battery([-1, -1], [1, 1])
    assert_learns_alike(way, Battery([16, second[0]], [28, second[1]]), plain)


def test_nor_does_a_fixed_one_stop_the_q_critic():
    env = Battery([16, 7], [28, 7])
    assert np.abs(acts(trained("q_critic", env, 12), env) - LOADS[:, 0]).mean() < 0.15  # Untrained, it is 0.44.


def test_ranges_by_hand():
    low, high = np.array([[0, -5000, 3, -1e9, 2, -np.inf], [100, 5000, 3, 1e9, np.inf, np.inf]], np.float32)
    center, unit, *_ = action_range(low, high)
    assert (center.tolist(), unit.tolist()) == ([50, 0, 3, 0, 2, 0], [50, 5000, 1, 1, 1, 1])


def test_callbacks_logs_and_reward_functions_see_the_envs_units():
    seen, env = [], Battery([1000], [1100])
    watch = Hook(step=lambda hook: seen.extend([hook.locals["actions"].item(), hook.locals["clipped_actions"].item()]))
    note = [lambda episode: seen.append(episode.actions.item()) or episode.rewards.sum()]
    model = GRPO("MlpPolicy", env, reward_funcs=note, n_steps=64, seed=0).learn(64, watch)
    assert np.mean(seen) == pytest.approx(1050, abs=15) and 25 < np.std(seen) < 60
    assert model.logger.name_to_value["train/std"] == pytest.approx(50, rel=0.05)


def test_a_sigma_that_the_user_gives_is_in_the_envs_units():
    model = HybridGRPO("MlpPolicy", Battery([0], [100]), policy_kwargs={"log_std_init": 1.0})
    assert model.policy.log_std.item() == 1


def test_a_model_from_ppo_starts_as_that_acts_and_then_learns_at_the_pace_of_its_range(tmp_path):
    env = Battery([-5000], [5000])
    ppo = PPO("MlpPolicy", env, n_steps=64, policy_kwargs={"log_std_init": 7.5}, seed=0).learn(64)
    ppo.save(tmp_path / "ppo")
    model = HybridGRPO.load(tmp_path / "ppo", env, group_size=1, learn_from="every_step")
    assert_array_equal(acts(model, env), acts(ppo, env))
    assert np.abs(acts(model.learn(1500), env) - LOADS[:, 0]).mean() < 0.15


def test_a_rate_of_0_leaves_no_rounding_error():
    model = GRPO("MlpPolicy", Battery([16], [28]), learning_rate=0, learner="autograd", n_steps=16)
    before = weights(model.policy)
    assert_array_equal(weights(model.learn(32).policy), before)


@pytest.mark.parametrize("way", ["q_critic", "every_step", "autograd", "MaxRL"])
def test_the_default_device_of_torch_does_not_matter(way):
    algorithm, options = WAYS[way]
    models = [algorithm("MlpPolicy", Battery([0], [100]), device="cpu", seed=0, **options) for _ in range(2)]
    models[0].set_random_seed(0)
    with th.device("meta"):
        models[0].learn(4)
    models[1].set_random_seed(0)
    assert_array_equal(weights(models[0].policy), weights(models[1].learn(4).policy))
