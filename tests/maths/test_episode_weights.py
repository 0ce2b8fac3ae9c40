"""How the steps of episodes enter minibatches and ratios."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sb3_hybrid_grpo import GRPO
from tests.helpers import small, weights
from tests.toy_envs import Scripted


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


def test_episode_ratios_warn_unless_they_give_gspos_objective():
    with pytest.warns(UserWarning, match="not GSPO's objective"):
        small(GRPO, importance_sampling_level="episode").learn(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        small(GRPO, importance_sampling_level="episode", loss_type="grpo").learn(1)
