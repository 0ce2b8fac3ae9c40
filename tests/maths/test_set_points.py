"""Finding what a controller holds each observation to."""

import numpy as np

from sb3_hybrid_grpo.maths.set_points import find_set_points, log_errors


def settling(target):
    """A temperature in kelvin that settles on its target, a level that settles on 0, and a constant 0."""
    decay = 0.9 ** np.arange(100)
    return np.column_stack([target - 20 * decay, np.full(100, target), 0.5 * decay, np.zeros(100)])


def test_an_error_of_a_thousandth_of_the_spread_shows_whatever_the_set_point():
    set_points = find_set_points(np.vstack([settling(300), settling(400)]))
    errors = log_errors(np.array([[350.1, 350, 0, 0], [310.1, 310, 0, 0], [350, 350, -0.01, 0], [1e6, 0, 0, 0]]), *set_points)
    assert np.isclose(errors[0, 0], errors[1, 0]) and errors[0, 0] > 0.2
    assert errors[2, 0] == 0 and errors[2, 2] < -0.5 and abs(errors).max() < 20


def test_observations_that_never_differ_have_no_errors():
    assert not log_errors(np.ones((1, 3)), *find_set_points(np.zeros((5, 3)))).any()
