import itertools
import math

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal

from sb3_hybrid_grpo import group_advantages, pass_at_k
from sb3_hybrid_grpo.maths import advantages
from sb3_hybrid_grpo.maths.groups import SCALES
from sb3_hybrid_grpo.maths.losses import step_weights
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.maths.rewards import transform_rewards

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
outcomes = arrays(float, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.integers(0, 50).map(float))


@pytest.mark.parametrize(
    "rewards, scale, expected",
    [
        ([[1, 0, 0], [1, 1, 0]], "mean", [[2, -1, -1], [0.5, 0.5, -1]]),
        ([[1, 0, 0], [1, 1, 0]], "tail", [[2, -1, -1], [0.5, 0.5, -1]]),
        ([[-3, -5]], "mean", [[0.25, -0.25]]),
        ([[0, 1], [100, 101]], "group", [[-0.7071, 0.7071]] * 2),
        ([[0, 2], [4, 6]], "batch", [[-0.3873, 0.3873]] * 2),
        ([[1, 2, 6]], "none", [[-2, -1, 3]]),
        # The gap of 2 is shared by two outcomes and that of 4 goes to one: 0, 3 and 15, less their mean.
        ([[7, 1, 3]], "tail", [[9, -6, -3]]),
    ],
)
def test_group_advantages_by_hand(rewards, scale, expected):
    assert_allclose(group_advantages(rewards, scale), expected, atol=1e-3)


def test_leave_one_out_compares_with_the_mean_of_the_others():
    assert_allclose(group_advantages([[1, 2, 6]], "none", leave_one_out=True), [[1 - 4, 2 - 3.5, 6 - 1.5]])


def test_a_mean_near_zero_warns_and_stays_in_order():
    with pytest.warns(UserWarning, match='"tail"'):
        low, high = group_advantages([[-1, 1]], "mean")[0]
    assert -np.inf < low < high < np.inf


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("leave_one_out", [False, True])
def test_equal_and_nearly_equal_outcomes(scale, leave_one_out):
    for equal in (np.zeros((1, 4)), np.full((1, 8), 0.2, np.float32), np.full((2, 7), 0.1)):
        assert_array_equal(group_advantages(equal, scale, leave_one_out), 0)
    assert np.abs(group_advantages([[0] + [0.95] * 7], scale, leave_one_out)).max() <= 3


@pytest.mark.parametrize(
    "rewards, scale, message",
    [
        ([[1], [0]], "group", "nothing to compare"),
        ([1, 0], "group", "shape"),
        ([[1, np.nan]], "group", "nan"),
        ([[1, 0]], "std", "'tail'"),
    ],
)
def test_bad_groups_are_refused(rewards, scale, message):
    with pytest.raises(ValueError, match=message):
        group_advantages(rewards, scale)


@quick
@given(outcomes, st.sampled_from(list(SCALES)))
def test_advantages_sum_to_zero_keep_the_ranking_and_follow_a_shuffle(rewards, scale):
    result = group_advantages(rewards, scale)
    assert_allclose(result.sum(axis=1), 0, atol=1e-8)
    assert_array_equal(np.sign(np.diff(result).round(9)), np.sign(np.diff(rewards)))
    assert_allclose(group_advantages(rewards[:, ::-1], scale), result[:, ::-1], atol=1e-9)


@quick
@given(outcomes, st.integers(-1000, 1000))
def test_tail_ignores_a_shift_and_is_maxrl_on_binary_outcomes(rewards, shift):
    assert_allclose(group_advantages(rewards + shift, "tail"), group_advantages(rewards, "tail"), atol=1e-9)
    assert_allclose(group_advantages(rewards % 2, "tail"), group_advantages(rewards % 2, "mean"), atol=5e-3)


def expected_gradient(logits, correct, size, scale):
    """By enumerating how often each action can come up in a group."""
    probs, total = logits.detach().softmax(0).numpy(), 0
    for actions in map(list, itertools.combinations_with_replacement(range(len(probs)), size)):
        orders = math.factorial(size) / math.prod(map(math.factorial, np.bincount(actions)))
        credit = group_advantages([correct[actions]], scale)[0]
        total = total + orders * probs[actions].prod() * credit @ (np.eye(len(probs))[actions] - probs) / size
    return total


@pytest.mark.parametrize("size", [2, 4, 8])
def test_maxrl_follows_the_harmonic_sum_of_pass_at_k(size):
    logits, correct = th.tensor([0.3, -1.0, 1.2, -0.4], dtype=th.float64, requires_grad=True), np.array([0, 1, 0, 1])
    failure = 1 - logits.softmax(0) @ th.tensor(correct).double()
    sum((1 - failure**k) / k for k in range(1, size)).backward()
    assert_allclose(expected_gradient(logits, correct, size, "tail"), logits.grad, atol=1e-12)


def test_maxrl_approaches_cross_entropy_as_groups_grow():
    # Three inputs, from easy to hard, whose right class is the first.
    logits = th.tensor([[2.0, 0.0, 0.0], [0.0, 0.5, 0.0], [-1.5, 1.0, 0.5]], dtype=th.float64, requires_grad=True)
    (-th.nn.functional.cross_entropy(logits, th.zeros(3, dtype=th.long))).backward()
    target = logits.grad.numpy().ravel()

    def cosine(size, scale):
        gradient = np.concatenate([expected_gradient(row, np.array([1, 0, 0]), size, scale) for row in logits])
        return gradient @ target / np.linalg.norm(gradient) / np.linalg.norm(target)

    cosines = [cosine(size, "tail") for size in (2, 4, 8, 16, 64)]
    assert cosines == sorted(cosines) and cosines[0] < 0.85 and cosines[-1] > 0.999
    assert cosine(64, "group") < 0.95


def test_step_weights_give_each_kind_of_mean():
    # One episode of 1 step that scores 6, and one of 3 steps that score 2 each.
    lengths, scores = np.array([1, 3]), np.array([6, 2, 2, 2])
    means = {kind: np.mean(step_weights(lengths, kind, 10).repeat(lengths) * scores) for kind in ("dapo", "grpo", "dr_grpo")}
    assert means == pytest.approx({"dapo": 12 / 4, "grpo": (6 + 2) / 2, "dr_grpo": (6 / 10 + 6 / 10) / 2})


def test_state_group_advantages_by_hand():
    deltas = np.array([[1.0, 2.0, 6.0]])
    assert_allclose(advantages.weighted_centered(deltas, np.array([[0.5, 0.25, 0.25]])), [[-1.5, -0.5, 3.5]])
    assert_allclose(advantages.leave_one_out(deltas, np.full((1, 3), 1 / 3)), [[-3, -1.5, 4.5]])
    assert advantages.advantage_scale(np.array([[3.0, -1.0]]), np.array([[0.375, 0.625]]), 0) == pytest.approx(2)


def test_the_trace_stops_at_the_end_of_an_episode():
    traced = advantages.gae(np.array([[1.0], [2.0], [4.0], [8.0]]), np.array([[0], [1], [0], [0]], bool), 0.5)
    assert_allclose(traced.ravel(), [2, 2, 8, 8])


def test_moments_pool_the_first_rollouts():
    parts = np.random.default_rng(0).normal([[0], [5], [9]], size=(3, 50))
    moments = Moments().updated(parts[0]).updated(parts[1]).updated(parts[2])
    assert (moments.mean, moments.std) == pytest.approx((parts.mean(), parts.std()))


def test_reward_transforms():
    rewards = np.array([0.0, 10.0, 20.0])
    assert_allclose(transform_rewards(rewards, "tanh", 20), [0, 1, 1], atol=1e-6)
    assert_allclose(transform_rewards(rewards, "adaptive_tanh", 20), [0, 0.46212, 0.76159], atol=1e-5)
    with pytest.raises(ValueError, match="reward_transform"):
        transform_rewards(rewards, lambda _: 1.0, 1)


@quick
@given(st.integers(1, 8).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n), st.integers(1, n))))
def test_pass_at_k_is_the_share_of_subsets_with_a_success(case):
    n, successes, k = case
    subsets = list(itertools.combinations(range(n), k))
    assert pass_at_k(n, successes, k) == pytest.approx(np.mean([subset[0] < successes for subset in subsets]))


def test_pass_at_k_on_arrays_large_counts_and_bad_input():
    assert_allclose(pass_at_k(10_000, [0, 1, 10_000], 5000), [0, 0.5, 1])
    for arguments in ((4, 1, 5), (4, 5, 1), (4, -1, 1), (4, 1, 0), (4, 0.5, 1)):
        with pytest.raises(ValueError, match="whole numbers"):
            pass_at_k(*arguments)
