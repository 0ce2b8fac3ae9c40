"""What holds wherever real envs are stepped outside training."""

import time

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_hybrid_grpo import GRPO, check_branching, evaluate_pass_at_k
from sb3_hybrid_grpo.collect.evaluate import whole_episodes
from sb3_hybrid_grpo.collect.stepping import RealEnvs
from tests.helpers import small


def test_scores_come_by_env_and_quick_episodes_get_no_larger_share():
    venv = DummyVecEnv([lambda steps=steps: gym.make("CartPole-v1", max_episode_steps=steps) for steps in (5, 2)])
    scores = whole_episodes(RealEnvs(venv, False, "a test"), lambda envs: np.zeros(2, int), 4, 100)
    assert (scores.returns.tolist(), scores.steps) == ([5, 5, 2, 2], 20)


def test_a_reward_of_nan_is_not_scored_as_a_failure():
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: np.nan)
    with pytest.raises(ValueError, match=r"CartPole-v1.*nan"):
        evaluate_pass_at_k(small(GRPO), env, k=1, n_starts=1, success=5)


class SlowAndMasked(gym.Env):
    """It goes by the clock, so it cannot be branched."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3)

    def action_masks(self):
        return np.array([False, True, False])

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if action != 1:
            raise ValueError("An illegal action")
        time.sleep(0.002)
        return np.float32([time.perf_counter() % 1]), 0.0, False, False, {}


def test_a_slow_env_with_masks_is_timed_on_legal_actions():
    report = check_branching(make_vec_env(SlowAndMasked))
    assert report.method == "nothing" and "That is slow" in report.advice
