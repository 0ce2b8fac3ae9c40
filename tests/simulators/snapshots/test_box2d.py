"""Copies of a Box2D world stay near the real one."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.box2d.lunar_lander import heuristic
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks import box2d_error
from sb3_hybrid_grpo import check_branching
from tests import case_envs
from tests.branching import BOX2D, RNG, assert_old_states_are_real, opened


@pytest.mark.parametrize("name", BOX2D)
def test_box2d_branches_stay_within_the_stated_error(name):
    first, worst, reward, same_ending = box2d_error.measure(BOX2D[name](), episodes=2, stride=15, max_steps=150)
    assert np.median(first) < 1e-5 and np.median(worst) < 1e-2 and np.median(reward) < 0.1
    assert same_ending.mean() > 0.9 and check_branching(BOX2D[name]()).exact is False


def test_a_lander_at_rest_gets_its_bonus_in_a_short_branch():
    env = gym.make("LunarLander-v3")
    simulator, states = opened(DummyVecEnv([lambda: env])), []
    observation, terminated = env.reset(seed=1)[0], False
    while not terminated:
        states += simulator.snapshot(observation)
        observation, reward, terminated, _, _ = env.step(heuristic(env, observation))
    simulator.start([states[-5]], 1, RNG)
    rewards = [simulator.step(np.arange(1), np.zeros(1, int)).rewards[0] for _ in range(5)]
    simulator.stop()
    assert reward == rewards[-1] == 100


def test_a_copy_has_the_mass_that_was_set_by_hand(real_randomness):
    def make():
        return case_envs.HeavyLander(gym.make("LunarLander-v3", max_episode_steps=30))

    assert assert_old_states_are_real(make, "snapshot", tolerance=1e-3).exact is False
