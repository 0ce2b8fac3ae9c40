"""Normalising wrappers around each env of a vector env, as CleanRL's scripts have them."""

import os
import signal
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from sb3_hybrid_grpo import GRPO
from sb3_hybrid_grpo.vec.batched import BatchedVecEnv
from sb3_hybrid_grpo.vec.normalization import Normalizers
from tests.helpers import Hook, small

FORKED = partial(AsyncVectorEnv, context="fork")


def normalised(gravity):
    return gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1", 8, g=gravity))


def two(kind):
    return kind([partial(normalised, 2), partial(normalised, 20)])


def statistics_of(env):
    return [[each.count, *each.mean] for each in env.get_attr("obs_rms")]


@pytest.mark.filterwarnings("ignore:The job in")
@pytest.mark.parametrize("kind", [SyncVectorEnv, FORKED])
def test_a_checkpoint_gives_each_env_its_statistics_back(tmp_path, kind):
    with closing(two(kind)) as first, closing(two(kind)) as second:
        for env in (first, second):
            small(GRPO, env).learn(100, checkpoint=tmp_path)
        assert statistics_of(second) == statistics_of(first) != statistics_of(first)[::-1]


@pytest.mark.filterwarnings("ignore")
def test_ctrl_c_that_ends_the_workers_leaves_the_statistics_of_the_last_update(tmp_path):
    def press(hook):
        if hook.num_timesteps == 100:
            for process in first.processes:
                os.kill(process.pid, signal.SIGINT)
                process.join()
            raise KeyboardInterrupt

    first, second = two(FORKED), two(FORKED)
    with pytest.raises(KeyboardInterrupt):
        small(GRPO, first).learn(200, Hook(step=press), checkpoint=tmp_path)
    first.close(terminate=True)
    model = small(GRPO, second).learn(200, Hook(step=lambda _: False), checkpoint=tmp_path)
    assert model.num_timesteps > 90 and all(count > 48 for count, *_ in statistics_of(second))
    second.close()


@pytest.mark.parametrize("kind", [SyncVectorEnv, FORKED])
def test_the_replay_buffer_is_given_raw_observations(kind):
    with closing(BatchedVecEnv(two(kind))) as venv:
        venv.reset()
        shown, *_ = venv.step(np.ones((2, 1), np.float32))
        raw = [[np.cos(angle), np.sin(angle), speed] for angle, speed in venv.get_attr("state")]
        assert Normalizers(venv).read().raw(shown) == pytest.approx(np.array(raw), abs=1e-4)
