"""Rewards at any level: a constant in them, a lone outlier, and wrappers that normalise them."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation, NormalizeReward, vector
from numpy.testing import assert_allclose
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.estimators.replay_buffer import ReplayBuffer
from sb3_hybrid_grpo.maths.rewards import credible_range, tells_of_state, value_level
from tests.toy_envs import Point, Scripted


def trained(learn_from, env, steps, **options):
    return HybridGRPO("MlpPolicy", env, learn_from=learn_from, seed=0, **options).learn(simulator_steps=steps)


@pytest.mark.parametrize("learn_from, steps", [("q_critic", 800), ("every_step", 3000)])
@pytest.mark.parametrize("seed", range(2))
def test_a_constant_in_the_rewards_leaves_the_result_the_same(learn_from, steps, seed):
    offset = np.random.default_rng(seed).uniform(-300, 300) * (-1) ** seed
    env = gym.wrappers.TransformReward(Point(), lambda reward: reward + offset)
    assert Point.score(trained(learn_from, env, steps, n_steps=steps // 12)) > Point.GOOD


def test_a_critic_that_began_before_any_episode_failed_comes_down_when_they_do():
    model = HybridGRPO("MlpPolicy", gym.make_vec("CartPole-v1", 256), n_steps=6, gamma=0.98, seed=0)
    upright = torch.zeros(1, 4)
    model.learn(6 * 256)
    assert model.policy.predict_values(upright).item() == pytest.approx(50, abs=1)  # No pole falls in six steps.
    model.learn(6 * 256, reset_num_timesteps=False)
    assert 10 < model.policy.predict_values(upright).item() < 30  # A random policy's return is worth about 18.


class FailsOnce(Point):
    steps = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        return observation, -1e6 if self.steps == 150 else reward, *rest


@pytest.mark.parametrize("learn_from, steps", [("q_critic", 1500), ("every_step", 4000)])
def test_one_huge_penalty_does_not_spoil_the_run(learn_from, steps):
    assert Point.score(trained(learn_from, FailsOnce(), steps, n_steps=steps // 15)) > Point.GOOD


def test_a_rare_large_penalty_of_the_task_counts():
    def gamble(env, action):
        return env.np_random.normal(0, 0.1) + action * (1 - 300 * (env.np_random.random() < 0.02)), True, False

    model = HybridGRPO("MlpPolicy", Scripted(gamble), seed=0).learn(simulator_steps=2000)
    assert model.predict(model.env.reset(), deterministic=True)[0] == 0


def test_outliers_are_believed_as_they_recur():
    def floor(outliers, shift=0.0):
        return credible_range(np.r_[np.zeros(500), -np.ones(500), np.full(outliers, -1e6)] + shift)[0] - shift

    assert (floor(1), floor(3), floor(9), floor(1, shift=100)) == (-12, -48, -300, -12)
    assert floor(0) < -1 and floor(32) < -1e6
    assert credible_range(np.r_[np.zeros(999), 1.0])[1] >= 1  # A first success among zeros


def test_a_cost_of_the_action_tells_nothing_of_the_state():
    actions, states = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 2))
    assert not tells_of_state(np.full(1000, 100.1), actions)
    assert not tells_of_state(7 - 0.1 * (actions**2).sum(axis=1), actions)
    assert not tells_of_state(7 + 100.0 * (np.arange(1000) < 5), actions)
    assert tells_of_state(7 + states[:, 0], actions) and tells_of_state(states[:6, 0] - 1000, actions[:6])


def test_levels_by_hand():
    assert value_level(2.0, 5.0, termination_rate=0.0, gamma=0.9) == pytest.approx(20)
    assert value_level(-100.0, 1.0, termination_rate=1.0, gamma=0.9) == -99
    assert value_level(2.0, 0.0, termination_rate=0.25, gamma=1.0) == 8
    assert value_level(-2.0, 10.0, termination_rate=0.01, gamma=0.98) == 0


class Ramp(gym.Env):
    """It shows 300 plus the steps that it has taken in all, and pays that. So all statistics keep moving."""

    observation_space, action_space = spaces.Box(0, 1000, (1,)), spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed=None, options=None):
        return np.float32([300 + self.steps]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([300 + self.steps]), 300.0 + self.steps, False, self.steps % 10 == 0, {}


def normalized():
    return NormalizeReward(NormalizeObservation(Ramp()))


WRAPPED = {
    "VecNormalize": lambda: VecNormalize(make_vec_env(Ramp, 2)),
    "under a stack": lambda: VecFrameStack(VecNormalize(make_vec_env(Ramp)), 2),
    "gymnasium": normalized,
    "under its stack": lambda: FrameStackObservation(normalized(), 2),
    "in a worker": lambda: SubprocVecEnv([normalized], start_method="fork"),
    "vector": lambda: vector.NormalizeReward(vector.NormalizeObservation(SyncVectorEnv([Ramp] * 2))),
    "both": lambda: VecNormalize(make_vec_env(normalized), clip_obs=1e9),
}


@pytest.mark.parametrize("make", WRAPPED.values(), ids=WRAPPED)
def test_the_replay_buffer_holds_steps_as_they_were_before_normalising(make):
    model = HybridGRPO("MlpPolicy", make(), n_steps=8, seed=0).learn(simulator_steps=48)
    model.env.close()
    buffer = ReplayBuffer(model._state.replay_buffer)
    steps = buffer.back(np.arange(len(buffer)))
    latest = [each.reshape(len(buffer), -1)[:, -1] for each in (steps.observations, steps.following)]
    assert model.learn_from == "q_critic" and steps.rewards.min() == pytest.approx(301, abs=0.01)
    assert_allclose(latest[0], steps.rewards - 1, atol=0.01)
    # The last of an episode was shown before the reset moved the statistics once more.
    assert_allclose(latest[1][steps.linked], steps.rewards[steps.linked], atol=0.01)
