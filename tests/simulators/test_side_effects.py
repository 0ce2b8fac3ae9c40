"""Branches leave no trace: in generators, records, logs or the env."""

import inspect
import logging
import random
import signal
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import wrappers
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_hybrid_grpo.simulators.snapshots.graph import Snapshot
from tests import user_envs
from tests.branching import RNG, Jammed, assert_replay_is_the_same, opened, record_training
from tests.helpers import branches, every_step
from tests.toy_envs import Scripted


def generator_states():
    return np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate(), th.get_rng_state().tolist()


def test_the_check_and_branches_leave_the_global_generators():
    venv = DummyVecEnv([user_envs.GlobalGenerators] * 2)
    simulator = opened(venv)
    venv.reset()
    before, spaces_before = generator_states(), Snapshot(env.action_space.np_random for env in venv.envs)
    simulator.start(simulator.snapshot(None), 2, RNG)
    simulator.step(np.arange(4), np.zeros(4, int))
    simulator.stop()
    assert generator_states() == before and not spaces_before.changes()


@pytest.mark.parametrize("workers", [False, True])
def test_monitors_videos_and_statistics_are_as_without_branches(tmp_path, workers):
    def make(folder):
        def env():
            inner = gym.make("CartPole-v1", render_mode="rgb_array")
            recorded = wrappers.RecordVideo(inner, str(tmp_path / folder / "videos"), lambda episode: episode == 1)
            return Monitor(recorded, str(tmp_path / folder / "env"))

        venv = SubprocVecEnv([env], start_method="fork") if workers else DummyVecEnv([env])
        with pytest.warns(UserWarning, match="already wrapped"):
            venv = vec_env.VecMonitor(venv, str(tmp_path / folder / "vec" / "env"))
        return vec_env.VecFrameStack(vec_env.VecNormalize(venv), 2)

    trained, replayed = make("trained"), make("replayed")
    steps = record_training(branches(trained, simulator="snapshot"), 128)
    assert_replay_is_the_same(replayed, steps)
    for venv in (trained, replayed):
        venv.close()
    for folder in ("", "vec"):
        rows = [load_results(str(tmp_path / run / folder))[["r", "l"]].values.tolist() for run in ("trained", "replayed")]
        assert rows[0] == rows[1] and len(rows[0]) == sum(dones[0] for *_, dones in steps) > 1
    for name in ("obs_rms", "ret_rms"):
        np.testing.assert_equal(vars(getattr(trained, name)), vars(getattr(replayed, name)))
    videos = [[video.read_bytes() for video in (tmp_path / run / "videos").iterdir()] for run in ("trained", "replayed")]
    assert videos[0] == videos[1] and len(videos[0]) == 1


def test_branches_are_not_shown_to_a_human(monkeypatch):
    env, frames = gym.make("CartPole-v1", render_mode="human"), []
    monkeypatch.setattr(type(env.unwrapped), "render", lambda self: frames.append(None))
    steps = record_training(branches(env, simulator="snapshot"), 32)
    assert len(frames) == 1 + 32 + sum(dones[0] for *_, dones in steps) and env.render_mode == "human"


def jam_late(env, action):
    if env.time > 130:
        raise Jammed("the conveyor jammed")
    return 0.0, False, False


@pytest.mark.parametrize("workers", [False, True])
def test_an_error_in_a_branch_surfaces_and_the_env_is_as_it_was(workers):
    makers = [lambda: Monitor(Scripted(jam_late))]
    venv = SubprocVecEnv(makers, start_method="fork") if workers else DummyVecEnv(makers)
    with pytest.raises(Jammed, match="conveyor"):
        branches(venv, n_steps=128, branch_steps=8, simulator="snapshot").learn(128)
    venv.step(np.array([0]))
    assert venv.get_attr("time") == venv.get_attr("total_steps") == [129]
    venv.close()


WAYS = pytest.mark.parametrize("way", ["snapshot", "replay"])


class Chatty(user_envs.Walk):
    def noise(self):
        logging.getLogger("chatty").warning("a step")
        print("a step")
        return 0


@WAYS
@pytest.mark.filterwarnings("error")
def test_logs_and_prints_are_those_of_the_real_steps(way, caplog, capsys):
    every_step(Chatty(), simulator=way).learn(64)
    assert len(caplog.records) == 64 and capsys.readouterr().out == "a step\n" * 64
    logging.getLogger("chatty").warning("heard again")
    assert len(caplog.records) == 65


class Interrupting(user_envs.Walk):
    """Presses Ctrl-C at the moment when it is put back to the real state after the branches."""

    def get_state(self):
        return self.position, self.time

    def set_state(self, state):
        if self.time > 8 and state[1] == 8 and any(frame.function == "stop" for frame in inspect.stack(0)):
            signal.raise_signal(signal.SIGINT)
        self.position, self.time = state


def test_ctrl_c_during_the_clean_up_waits_for_it():
    stdout = sys.stdout
    with pytest.raises(KeyboardInterrupt):
        every_step(env := Interrupting()).learn(8)
    assert env.time == 8 and sys.stdout is stdout


@WAYS
def test_no_hook_stays_on_the_env(way):
    every_step(env := gym.make("FrozenLake-v1"), simulator=way).learn(8)
    assert not {"step", "reset"} & {*vars(env), *vars(env.unwrapped)}
