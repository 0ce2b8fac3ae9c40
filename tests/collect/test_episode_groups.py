from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from sb3_hybrid_grpo import GRPO, MaxRL, OptionError
from tests.helpers import Hook, messages_of, small
from tests.toy_envs import AnySpaces, Scripted


def first_rows(batch):
    return np.flatnonzero(np.diff(batch.episodes, prepend=-1))


def group_starts(model):
    batch = model.rollout_buffer
    return batch.observations[first_rows(batch)].reshape(-1, model.group_size, *batch.observations.shape[1:])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("n_envs, kind", [(1, DummyVecEnv), (2, DummyVecEnv), (5, DummyVecEnv), (2, SubprocVecEnv)])
def test_groups_are_whole_share_a_start_and_every_step_is_seen(n_envs, kind):
    venv = VecFrameStack(kind([lambda: Monitor(gym.make("CartPole-v1"), allow_early_resets=False)] * n_envs), 2)
    model, starts = small(GRPO, venv, n_steps=100), []

    def check_rollout(_):
        groups = group_starts(model)
        assert (groups == groups[:, :1]).all() and model.rollout_buffer.size() >= 100 * n_envs
        starts.extend(groups[:, 0].tolist())

    hook = Hook(rollout_end=check_rollout)
    model.learn(400 * n_envs, hook).learn(200 * n_envs, hook, reset_num_timesteps=False)
    assert len(np.unique(starts, axis=0)) == len(starts) > 3 * n_envs
    assert hook.n_calls * n_envs == model.num_timesteps == model.num_simulator_steps == sum(venv.get_attr("total_steps"))
    venv.close()


def test_the_env_is_left_as_it_was_found():
    model = small(GRPO, max_episode_steps=3).learn(16)
    env = model.env.envs[0]
    assert env.reset(seed=1)[0].tolist() == gym.make("CartPole-v1").reset(seed=1)[0].tolist()
    assert not any(env.step(step % 2)[3] for step in range(5))


def test_training_goes_on_in_whole_groups_after_a_callback_stops_it():
    model = small(GRPO).learn(1000, Hook(step=lambda hook: hook.n_calls < 30))
    groups = group_starts(model.learn(100, reset_num_timesteps=False))
    assert (groups == groups[:, :1]).all()


def test_a_loaded_model_does_not_replay_its_group_seeds(tmp_path):
    model = small(MaxRL).learn(1)
    model.save(tmp_path / "model")
    later = MaxRL.load(tmp_path / "model", gym.make("CartPole-v1")).learn(1)
    assert_array_equal(group_starts(model), group_starts(small(MaxRL).learn(1)))
    assert not np.isin(group_starts(later), group_starts(model)).any()


@pytest.mark.parametrize("limit, length", [(7, 7), (None, 1000)])
def test_an_endless_env_is_cut_and_monitor_records_it(limit, length):
    model = small(GRPO, Scripted(lambda env, action: (1.0, False, False)), max_episode_steps=limit)
    assert ["cut after 1000 steps" in message for message in messages_of(model, 1)] == [True] * (limit is None)
    assert [episode["l"] for episode in model.ep_info_buffer] == [length] * 3


@pytest.mark.parametrize("limit, length", [(7, 7), (None, 20)])
def test_episode_lengths_count_the_policys_steps_under_a_frame_skip(limit, length):
    venv = make_vec_env(
        "Pendulum-v1", wrapper_class=lambda env: gym.wrappers.TimeLimit(gym.wrappers.MaxAndSkipObservation(env), 20)
    )
    assert np.bincount(small(GRPO, venv, max_episode_steps=limit).learn(1).rollout_buffer.episodes).tolist() == [length] * 3


class SeedsTorch(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        th.manual_seed(seed)
        return self.env.reset(seed=seed)


def test_an_env_that_seeds_torch_still_gets_different_episodes():
    assert small(GRPO, SeedsTorch(gym.make("CartPole-v1"))).learn(1).rollout_buffer.advantages.any()


class IgnoresItsSeed(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset()


@pytest.mark.parametrize("wrap", [gym.Wrapper, gym.wrappers.NormalizeObservation])
def test_an_env_that_ignores_its_seed_is_reported_once(wrap):
    messages = messages_of(small(GRPO, wrap(IgnoresItsSeed(gym.make("CartPole-v1")))), 400)
    assert ["share no start" in message for message in messages] == [True]


def test_running_statistics_do_not_pass_for_another_start():
    assert messages_of(small(GRPO, gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))), 400) == []


def test_gsde_gives_each_episode_of_a_group_its_own_noise():
    batch = small(GRPO, "Pendulum-v1", use_sde=True, max_episode_steps=6).learn(1).rollout_buffer
    assert len(np.unique(batch.actions[first_rows(batch)])) == 3


def test_an_env_keeps_its_gsde_noise_when_another_resets():
    def env(length):
        return lambda: AnySpaces(spaces.Box(0, 0, (1,)), spaces.Box(-9, 9, (1,)), length)

    model, noises = small(GRPO, DummyVecEnv([env(2), env(50)]), use_sde=True), []
    note = Hook(
        step=lambda hook: noises.append(model.policy.action_dist.exploration_matrices[:, 0, 0].tolist()) or len(noises) < 8
    )
    model.learn(100, note)
    assert [len(set(each)) for each in zip(*noises, strict=True)] == [4, 1]


def test_an_env_with_short_episodes_gets_no_more_groups_than_its_share():
    envs = DummyVecEnv([partial(Scripted, lambda env, action, n=n: (1.0, env.time == n, False)) for n in (2, 20)])
    assert sorted(np.bincount(small(GRPO, envs, n_steps=6).learn(1).rollout_buffer.episodes)) == [2] * 3 + [20] * 3


def test_the_memory_guard_follows_the_length_of_the_episodes(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10**6))
    assert small(GRPO, AnySpaces(length=2), group_size=64).learn(1).num_timesteps == 128
    with pytest.raises(OptionError, match="max_episode_steps"):
        small(GRPO, AnySpaces(length=500), group_size=64).learn(1)
