import numpy as np
import pytest
from numpy.testing import assert_allclose

from sb3_hybrid_grpo.maths.losses import clipped_policy_loss, reference_kl, value_loss


def column(*values):
    return np.array(values, dtype=float)[:, None]


def test_clipping_by_hand():
    ratios, advantages = column(1.25, 1.25, 0.5, 0.5), column(1, -1, 1, -1)
    loss = clipped_policy_loss(np.log(ratios), advantages, np.ones((4, 1)), 0.2, 0.2)
    assert loss.value == pytest.approx(-(1.2 - 1.25 + 0.5 - 0.8) / 4)
    assert_allclose(loss.gradient, column(0, 1.25, -0.5, 0) / 4)
    assert loss.clip_fraction == 1

    higher = clipped_policy_loss(np.log(ratios), advantages, np.ones((4, 1)), 0.2, 0.28)
    assert higher.value == pytest.approx(-(1.25 - 1.25 + 0.5 - 0.8) / 4)
    assert_allclose(higher.gradient, column(-1.25, 1.25, -0.5, 0) / 4)
    assert higher.clip_fraction == 0.5


def test_an_action_of_no_weight_cannot_poison_the_loss():
    loss = clipped_policy_loss(np.array([[0.0, 900.0]]), np.array([[1.0, -1.0]]), np.array([[1.0, 0.0]]), 0.2, 0.2)
    assert (loss.value, loss.approx_kl, *loss.gradient[0]) == (-1, 0, -1, 0)


# Two episodes, whose ratios have the geometric means 1.1 and 2.
LOG_RATIOS, EPISODES = np.log(column(1.21, 1.0, 2.0)), np.array([4, 4, 7])


def episode_loss(level, advantages):
    return clipped_policy_loss(LOG_RATIOS, advantages, np.ones((3, 1)), 0.2, 0.2, level, EPISODES)


@pytest.mark.parametrize("level", ["episode", "episode_step"])
def test_both_episode_ratios_by_hand(level):
    loss = episode_loss(level, column(3, 3, 1))
    assert loss.value == pytest.approx(-(3.3 + 3.3 + 1.2) / 3)
    assert_allclose(loss.gradient, column(-1.1, -1.1, 0))


def test_only_episode_step_lets_steps_differ():
    whole, by_step = episode_loss("episode", column(6, 0, 1)), episode_loss("episode_step", column(6, 0, 1))
    assert whole.value == by_step.value
    assert_allclose(whole.gradient, column(-1.1, -1.1, 0))
    assert_allclose(by_step.gradient, column(-2.2, 0, 0))


@pytest.mark.parametrize("level", ["step", "episode"])
def test_the_gradient_is_the_slope_of_the_value(level):
    rng = np.random.default_rng(0)
    log_ratios, advantages, weights = rng.normal(0, 0.3, (12, 1)), rng.normal(size=(12, 1)), rng.random((12, 1))

    def loss(point):
        return clipped_policy_loss(point, advantages, weights, 0.1, 0.2, level, np.arange(12) // 5)

    slopes = [(loss(log_ratios + step).value - loss(log_ratios - step).value) / 2e-6 for step in np.eye(12)[..., None] * 1e-6]
    assert_allclose(loss(log_ratios).gradient.ravel(), slopes, atol=1e-7)


def test_reference_kl_by_hand():
    value, gradient = reference_kl(np.log(column(0.25, 0.5)), np.log(column(0.5, 0.5)), np.ones((2, 1)))
    assert value == pytest.approx((2 - 0.693147 - 1) / 2, abs=1e-6)
    assert_allclose(gradient, column(-0.5, 0))


def test_value_loss_by_hand():
    value, gradient = value_loss(np.array([3.0, 0.5]), np.array([5.0, 2.5]), np.zeros(2), clip_range=1, scale=2)
    assert value == pytest.approx((2**2 + 1**2) / 2)
    assert_allclose(gradient, [0, -0.5])
