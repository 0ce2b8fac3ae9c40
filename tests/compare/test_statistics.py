import numpy as np
import pytest
from scipy import stats

from sb3_hybrid_grpo.compare import statistics
from sb3_hybrid_grpo.compare.tables import number


def arrays(*rows):
    return [np.array(row, float) for row in rows]


def test_the_interquartile_mean_pools_envs_and_ignores_outliers():
    assert statistics.interquartile_mean(arrays([-1000, 1, 2, 3], [4, 5, 6, 1000])).value == 3.5


def test_the_bootstrap_never_mixes_envs():
    # Only a resample that changed the shares of the two envs could give another value.
    assert tuple(statistics.interquartile_mean(arrays([0] * 4, [1] * 4))) == (0.5, 0.5, 0.5)


def test_the_interval_covers_the_truth_about_as_often_as_it_says():
    _, low, high = statistics.interquartile_mean(list(np.random.default_rng(0).normal(size=(3, 400, 10))), resamples=400)
    assert 0.88 < np.mean((low < 0) & (high > 0)) < 0.98


def test_a_single_run_has_no_interval():
    value, low, high = statistics.interquartile_mean(arrays([3]))
    assert value == 3 and np.isnan(low) and np.isnan(high)


def test_the_probability_of_improvement_is_mann_and_whitneys():
    x, y = np.random.default_rng(0).integers(5, size=7), np.random.default_rng(1).integers(5, size=4)
    assert statistics.probability_of_improvement([x], [y]).value == pytest.approx(stats.mannwhitneyu(x, y).statistic / 28)
    # Always better on one env and always tied on the other, whatever their scales.
    assert tuple(statistics.probability_of_improvement(arrays([2, 3], [500, 500]), arrays([0, 1], [500] * 3))) == (0.75,) * 3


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
