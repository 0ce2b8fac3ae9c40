import numpy as np

from sb3_hybrid_grpo.common.plain_text import number
from sb3_hybrid_grpo.compare import statistics


def arrays(*rows):
    return [np.array(row, float) for row in rows]


def test_runs_that_never_got_there_count_against_the_median():
    assert statistics.median_cost(np.array([1, 2, 9, np.nan, np.nan])) == 9
    assert statistics.median_cost(np.array([1, np.nan])) == np.inf


def test_a_curve_gets_no_credit_before_its_evaluation():
    assert list(statistics.held(*arrays([0, 10, 20], [1, 2, 3], [5, 10, 19, 99]))) == [1, 2, 2, 3]


def test_scores_are_normalised_from_untrained_to_best():
    assert list(statistics.normalized(*arrays([-300, -100], [-400, -300, -100]), untrained=-500)) == [0.5, 1]
    assert list(statistics.normalized(*arrays([20, 30], [10, 20, 30]), untrained=100)) == [0.5, 1]
    assert list(statistics.normalized(*arrays([-200], [-200]), untrained=-200)) == [0]


def test_numbers_keep_their_whole_part():
    values = (1234567.8, -147.54, 500, 0.012345678, 0, np.inf)
    assert [number(value) for value in values] == ["1,234,568", "-147.5", "500", "0.01235", "0", "–"]
