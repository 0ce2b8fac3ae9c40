import warnings
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_hybrid_grpo import GRPO, MaxRL, OptionError
from tests.helpers import AnySpaces, Hook, Scripted, TwoSteps, scalars, small, weights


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


def one_or_fifty(env, action):
    """The first action decides: 1 step that pays 0, or 50 steps that pay 3 in all."""
    return 3.0 * (env.time == 50), env.time == 50 or (env.time == 1 and action == 0), False


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_episodes_of_1_and_50_steps_are_not_padded(loss_type):
    options = {"group_size": 8, "scale_rewards": "none", "max_episode_steps": 100, "batch_size": 1000, "learning_rate": 0}
    model = small(GRPO, Scripted(one_or_fifty), n_steps=1, loss_type=loss_type, **options).learn(1)
    lengths = np.bincount(model.rollout_buffer.episodes)
    long = (lengths == 50).sum()
    assert set(lengths) == {1, 50} and lengths.sum() == model.num_timesteps
    # With a ratio of 1 the loss is minus a mean of the advantages, which sum to zero over episodes.
    total = 49 * long * (3 - 3 * long / 8)
    expected = {"dapo": -total / lengths.sum(), "grpo": 0, "dr_grpo": -total / (8 * 100)}[loss_type]
    assert model.logger.name_to_value["train/policy_gradient_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("level", ["episode", "episode_step"])
def test_minibatches_hold_whole_episodes_where_the_ratio_is_per_episode(level):
    model = small(GRPO, n_steps=200, batch_size=30, importance_sampling_level=level).learn(1)
    lengths, batches = np.bincount(model.rollout_buffer.episodes), list(model.rollout_buffer.get(30, whole_episodes=True))
    assert sum(len(batch.episodes) for batch in batches) == lengths.sum()
    assert all(len(batch.episodes) == lengths[np.unique(batch.episodes)].sum() >= 30 for batch in batches[:-1])


def test_gspo_token_trains_as_gspo_and_both_differ_from_step_ratios():
    by_step, whole, by_token = (
        weights(small(GRPO, batch_size=1000, n_epochs=8, learning_rate=0.01, importance_sampling_level=level).learn(1).policy)
        for level in ("step", "episode", "episode_step")
    )
    assert_allclose(whole, by_token, atol=1e-6)
    assert np.abs(whole - by_step).max() > 1e-3


def thrift(episode):
    assert_allclose(episode.observations.ravel(), [0, 1, 2], atol=1e-5)
    return -episode.actions.sum()


def income(episode):
    return episode.rewards.sum()


@pytest.mark.parametrize(
    "options, outcome",
    [
        ({}, lambda first, second: 10 * (first + second)),
        ({"success": "terminated"}, lambda first, second: second),
        ({"success": "bold"}, lambda first, second: first),
        ({"success": 20}, lambda first, second: first * second),
        ({"success": lambda episode: episode.actions[0] != episode.actions[1]}, lambda first, second: first ^ second),
        (
            {"reward_funcs": [thrift, f"{__name__}.income"], "reward_weights": [2, 0.5]},
            lambda first, second: 3 * (first + second),
        ),
    ],
)
def test_outcomes_come_from_raw_episodes(options, outcome):
    venv = VecNormalize(DummyVecEnv([TwoSteps]), clip_obs=1000)
    batch = small(GRPO, venv, group_size=16, scale_rewards="none", **options).learn(1).rollout_buffer
    outcomes = outcome(*batch.actions.reshape(16, 2).T)
    assert outcomes.std() > 0
    assert_allclose(batch.advantages.ravel(), (outcomes - outcomes.mean()).repeat(2))


def test_outcomes_are_logged(tmp_path):
    options = {"success": "bold", "reward_funcs": [thrift, income], "tensorboard_log": tmp_path, "n_steps": 120}
    model = small(MaxRL, TwoSteps(), **options).learn(1)
    actions = model.rollout_buffer.actions.reshape(-1, 3, 2)
    logged = {tag: points[0][1] for tag, points in scalars(tmp_path / "MaxRL_1").items()}
    expected = {
        "groups/success_rate": actions[..., 0].mean(),
        "groups/all_fail_share": np.mean(actions[..., 0].sum(axis=1) == 0),
        "groups/all_succeed_share": np.mean(actions[..., 0].sum(axis=1) == 3),
        "rewards/thrift": -2 * actions.mean(),
        "rewards/income": 20 * actions.mean(),
    }
    assert {tag: logged[tag] for tag in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "options, message",
    [({"success": "is_sucess"}, "is_sucess.*'bold'"), ({"reward_funcs": [lambda episode: np.nan]}, "lambda returned nan")],
)
def test_an_outcome_that_cannot_be_had_is_an_error(options, message):
    with pytest.raises(ValueError, match=message):
        small(GRPO, TwoSteps(), **options).learn(1)


def test_dynamic_sampling_replaces_groups_without_signal():
    model = small(GRPO, TwoSteps(), group_size=2, n_steps=40, success="bold", dynamic_sampling=True, max_resamples=50).learn(1)
    assert model.rollout_buffer.size() == 40 < model.num_timesteps
    assert (model.rollout_buffer.advantages != 0).all()


def messages_of(model, timesteps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(timesteps)
    return [str(each.message) for each in caught]


def test_dynamic_sampling_gives_up_and_a_hopeless_task_is_reported_once():
    model = small(GRPO, TwoSteps(), n_steps=12, success=1000, dynamic_sampling=True, max_resamples=2)
    before = weights(model.policy)
    assert model.learn(1).num_timesteps == 3 * 12
    assert ["nothing to learn from" in message for message in messages_of(model, 1000)] == [True]
    assert_array_equal(weights(model.policy), before)


def test_a_solved_task_is_not_called_hopeless():
    assert messages_of(small(GRPO, TwoSteps(), success=-1), 1000) == []


class IgnoresItsSeed(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset()


def test_an_env_that_ignores_its_seed_is_reported_once():
    messages = messages_of(small(GRPO, IgnoresItsSeed(gym.make("CartPole-v1"))), 400)
    assert ["share no start" in message for message in messages] == [True]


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


def test_episode_ratios_warn_unless_they_give_gspos_objective():
    with pytest.warns(UserWarning, match="not GSPO's objective"):
        small(GRPO, importance_sampling_level="episode").learn(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        small(GRPO, importance_sampling_level="episode", loss_type="grpo").learn(1)
