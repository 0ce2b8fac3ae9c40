"""How episodes are judged, and what becomes of groups that all end alike."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_hybrid_grpo import GRPO, MaxRL
from tests.helpers import messages_of, scalars, small, weights
from tests.toy_envs import TwoSteps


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


def test_dynamic_sampling_gives_up_and_a_hopeless_task_is_reported_once():
    model = small(GRPO, TwoSteps(), n_steps=12, success=1000, dynamic_sampling=True, max_resamples=2)
    before = weights(model.policy)
    assert model.learn(1).num_timesteps == 3 * 12
    assert ["nothing to learn from" in message for message in messages_of(model, 1000)] == [True]
    assert_array_equal(weights(model.policy), before)


def test_a_solved_task_is_not_called_hopeless():
    assert messages_of(small(GRPO, TwoSteps(), success=-1), 1000) == []
