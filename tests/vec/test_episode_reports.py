"""The return and the length that a vector env's episodes are reported with, whoever else counts them."""

from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from sb3_hybrid_grpo import GRPO, BatchedVecEnv, HybridGRPO
from tests.vec.vector_envs import Copyable, Guessing, Numbered

pytestmark = pytest.mark.filterwarnings("ignore:The environment is already wrapped")

NUMBERED = [partial(Numbered, index) for index in range(3)]
# Numbered pays 2, 3, 4 and 5.
ALL_EPISODES = {(2, 1), (5, 2), (9, 3), (14, 4)}


def reports(env, algorithm=HybridGRPO, steps=60, **options):
    options = {"learn_from": "every_step"} | options if algorithm is HybridGRPO else options
    model = algorithm("MlpPolicy", env, n_steps=5, seed=0, **options).learn(steps)
    return list(model.ep_info_buffer)


def totals(episodes):
    return {(float(each["r"]), int(each["l"])) for each in episodes}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(env)),
        lambda env: wrappers.ClipReward(wrappers.RecordEpisodeStatistics(env, stats_key="stats"), 0, 1),
        wrappers.NormalizeReward,
        lambda env: VecNormalize(VecMonitor(BatchedVecEnv(env))),
    ],
)
def test_returns_are_those_before_scaling_and_idle_steps_do_not_count(wrap, mode):
    assert totals(reports(wrap(SyncVectorEnv(NUMBERED, autoreset_mode=mode)))) == ALL_EPISODES


@pytest.mark.parametrize("monitor", [lambda env: env, lambda env: VecMonitor(BatchedVecEnv(env.env))])
def test_so_are_those_of_episodes_that_grpo_cuts_or_waits_for(monitor):
    env = monitor(wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(SyncVectorEnv(NUMBERED))))
    assert totals(reports(env, GRPO, group_size=2, max_episode_steps=2)) == {(2, 1), (5, 2)}


class Counting(Copyable):
    """The last step also shows the return. Slots begin out of step with one another."""

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.state[:, 1] = np.arange(self.num_envs) % 2 * -2
        return self._shown(), {}

    def step(self, actions):
        before = self.state[:, 2].copy()
        right = np.asarray(actions) == (self.state[:, 0] > 0)
        observations, _, *flags, info = super().step(actions)
        return observations, np.float32(right), *flags, info | {"right": before + right}


def test_vec_monitor_follows_copied_slots(tmp_path):
    env = VecMonitor(BatchedVecEnv(Counting(8)), str(tmp_path / "log"), info_keywords=("right",))
    reports(env, group_size=2, steps=200)
    rows = pd.read_csv(tmp_path / "log.monitor.csv", skiprows=1)
    assert len(rows) > 50 and (rows.r == rows.right).all() and set(rows.l) == {3}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("given", "expected"),
    [({"return": np.full(4, 7)}, {"return": 7, "l": 3}), ({"r": np.full(4, 7)}, {"r": 7, "l": 3}), (np.arange(4), {"l": 3})],
)
def test_an_env_may_put_what_it_likes_under_episode(given, expected, mode):
    class Own(Guessing):
        def step(self, actions):
            *result, info = super().step(actions)
            return *result, info | {"episode": given}

    episodes = reports(Own(4, mode=mode))
    assert episodes and all(each.items() >= expected.items() and "r" in each for each in episodes)


class Lives(gym.Wrapper):
    """As on Atari, each lost life looks like an end. Here each step loses one."""

    is_over = True

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.is_over or kwargs.get("seed") is not None else (self.shown, {})

    def step(self, action):
        self.shown, reward, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        return self.shown, reward, True, False, info


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("monitor", [Monitor, gym.wrappers.RecordEpisodeStatistics])
def test_a_lost_life_is_no_episode_where_each_env_has_a_monitor(monitor, mode):
    env = SyncVectorEnv([lambda: Lives(monitor(gym.wrappers.TransformReward(Numbered(3), lambda _: 1)))], autoreset_mode=mode)
    assert [each["l"] for each in reports(env)][:5] == [4, 1, 2, 3, 4]
