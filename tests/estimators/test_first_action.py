"""The advantages and targets of learn_from="first_action"."""

import warnings

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal

from tests.helpers import Hook, branches, first_batch, with_constant_critic
from tests.toy_envs import Scripted, pay_for_the_action


@pytest.mark.parametrize("options", [{}, {"group_size": 1}, {"advantage": "paper", "branch_steps": 1}], ids=str)
@pytest.mark.parametrize("flags, target", [((False, True), 10), ((True, False), 1), ((True, True), 1)])
def test_the_critic_continues_a_cut_episode_and_not_an_ended_one(options, flags, target):
    assert_allclose(first_batch(lambda env, action: (1.0, *flags), **options).returns, target, rtol=1e-6)


def test_a_branch_discounts_its_rewards_and_stops_at_the_end():
    batch = first_batch(lambda env, action: (2.0, env.time == 4, False), branch_steps=3)
    assert_allclose(batch.returns[:4], [2 + 1.8 + 1.62 + 7.29, 2 + 1.8 + 1.62, 2 + 1.8, 2], rtol=1e-6)


@pytest.mark.parametrize("advantage, expected", [("group", [-2, 2]), ("value", [-10, -6])])
def test_group_and_value_advantages(advantage, expected):
    batch = first_batch(pay_for_the_action, advantage=advantage)
    assert_array_equal(batch.actions[..., 0], [[0, 1]] * 16)
    assert_allclose(batch.advantages, [expected] * 16, atol=1e-5)
    assert_allclose(batch.returns, 2, atol=1e-5)


def test_the_paper_traces_the_group_mean_for_the_executed_action():
    executed = []
    model = branches(
        Scripted(lambda env, action: (3.0, env.time == 2, False)), advantage="paper", branch_steps=1, simulator="snapshot"
    )
    model.gamma, model.gae_lambda = 0.9, 0.5
    with_constant_critic(model, 10).learn(1, Hook(step=lambda hook: executed.append(hook.locals["actions"][0])))
    assert_array_equal(model.rollout_buffer.actions.ravel(), executed)
    assert_allclose(model.rollout_buffer.advantages.ravel(), [2 + 0.45 * -7, -7] * 8, rtol=1e-6)
    assert model.num_simulator_steps == 16 + 16 * 2


def test_scale_rewards_draws_independently_and_is_not_scaled_again():
    batch = first_batch(pay_for_the_action, scale_rewards="tail", group_size=2, normalize_advantage=True)
    by_pair = {(0, 0): [0, 0], (1, 1): [0, 0], (0, 1): [-4, 4], (1, 0): [4, -4]}
    pairs = list(map(tuple, batch.actions[..., 0]))
    assert len(set(pairs)) > 2
    assert_allclose(batch.advantages, [by_pair[pair] for pair in pairs], atol=1e-5)


@pytest.mark.parametrize("group_size", [1, 2])
@pytest.mark.parametrize(
    "transform, expected", [("tanh", 0.46212), ("adaptive_tanh", 0.76159), (lambda rewards: 3 * rewards, 1.5)]
)
def test_reward_transforms_reach_the_targets(transform, expected, group_size):
    batch = first_batch(lambda env, action: (0.5, True, False), reward_transform=transform, group_size=group_size)
    assert_allclose(batch.returns, expected, atol=1e-5)


def test_saturated_tanh_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        branches(Scripted(lambda env, action: (10.0 + 10 * action, True, False)), reward_transform="tanh").learn(64)
    assert ["cannot be told apart" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("use_sde", [False, True])
def test_each_branch_has_its_own_action_and_pairs_are_mirrored(use_sde):
    model = branches("Pendulum-v1", use_sde=use_sde, group_size=4, learning_rate=0)
    batch = model.learn(32).rollout_buffer  # The first rollout is drawn before the scaling is fitted.
    means = model.policy.get_distribution(th.as_tensor(batch.observations)).mode().detach().numpy()
    assert len(np.unique(batch.actions)) == 64 * 4
    assert_allclose(batch.actions[:, :2].mean(axis=1), means, atol=1e-5)


def test_branches_of_a_state_share_the_policys_random_numbers():
    # The first action is worth nothing, so only noise could tell the branches apart.
    model = branches(Scripted(lambda env, action: (action * (env.time > 1), env.time == 9, False)), branch_steps=9)
    batch = model.learn(1).rollout_buffer
    starts = batch.observations[:, 0] == 0
    assert_allclose(batch.advantages[starts], 0, atol=1e-6)
    assert len(set(batch.returns[starts].round(3))) > 2
