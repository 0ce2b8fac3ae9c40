"""Training goes on as if there had been no evaluation."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_hybrid_grpo import HybridGRPO, OptionError
from tests.evidence.heater import PI, heater

SHORT = {"learn_from": "every_step", "group_size": 1, "n_steps": 32, "seed": 0}


def trained(between, options, kind=None):
    """The episodes have 20 steps, so the pause comes in the middle of one."""
    venv = VecNormalize(make_vec_env(heater, vec_env_cls=kind))
    model = HybridGRPO("MlpPolicy", venv, **options)
    for _ in range(2):
        between(model)
        model.learn(400 if "controller" in options else 32, reset_num_timesteps=False)
    outcome = [*model.policy.parameters_to_vector(), *venv.obs_rms.mean, *venv.env_method("get_episode_rewards")[0]]
    venv.close()
    return [*outcome, model.num_simulator_steps, np.random.random()]


@pytest.mark.parametrize(
    "options, kind",
    [
        (SHORT, None),
        (SHORT | {"group_size": 2, "use_sde": True}, None),
        ({"controller": PI(), "tune": ["kp"], "correction": 0, "seed": 0}, None),
        pytest.param(SHORT, SubprocVecEnv, marks=pytest.mark.slow),
    ],
)
def test_on_another_env_and_on_the_training_env(options, kind):
    def evaluate(model):
        assert model.evaluate("Heater-v0", episodes=2).mean == pytest.approx(model.evaluate(model.env, episodes=2).mean)

    assert trained(evaluate, options, kind) == trained(lambda _: None, options, kind)


def test_a_training_env_that_cannot_be_put_back_starts_anew(tmp_path):
    env = gym.wrappers.TransformReward(heater(), lambda reward: (tmp_path / "rig").write_text(str(reward)) and reward)
    model = HybridGRPO("MlpPolicy", env, **SHORT).learn(32)
    generator = env.unwrapped.np_random
    with pytest.warns(UserWarning, match="begins with new episodes"):
        model.evaluate(env, episodes=1)
    assert env.unwrapped.np_random is generator
    model.learn(32, reset_num_timesteps=False)
    assert model.env.env_method("get_episode_lengths") == [[20, 20]]


def test_a_callback_needs_an_env_of_its_own():
    model = HybridGRPO("MlpPolicy", heater(), **SHORT)
    with pytest.raises(OptionError, match="an env of its own"):
        model.learn(32, ConvertCallback(lambda *_: model.evaluate(model.env)))
