"""benchmarks/intervals.py has more distributions, and those that no interval can cover."""

import numpy as np
import pytest
from scipy import stats

from benchmarks import intervals as simulated
from sb3_hybrid_grpo.maths import intervals


@pytest.fixture
def rng():
    return np.random.default_rng(800)


def arrays(*rows):
    return [np.array(row, float) for row in rows]


@pytest.mark.parametrize("degrees", [1, 2, 4, 29, 5000])
def test_students_quantile_is_scipys(degrees):
    assert intervals.student_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-4)


@pytest.mark.parametrize("name", ["normal", "log-normal", "wins or losses", "both crash, 3%", "the result crashes, 10%"])
def test_30_episodes_cover_the_gain_and_seldom_call_an_equal_policy_better(name, rng):
    coverage, called_better = simulated.of_episodes(simulated.GAINS[name], rng, trials=4000)
    assert coverage >= 0.93 and called_better <= 0.05


def test_a_clear_gain_is_called_one_even_if_the_controller_crashes(rng):
    gains = 1 + rng.normal(size=(100, 30))
    assert sum(map(intervals.is_gain, gains)) >= 95
    gains = 3 + rng.normal(size=30)
    gains[0] = 1000
    assert intervals.is_gain(gains)
    gains[0] = -1000
    assert not intervals.is_gain(gains) and not intervals.is_gain(-gains)


def test_a_few_episodes_that_are_alike_are_no_evidence():
    assert not intervals.is_gain(np.ones(4)) and intervals.is_gain(np.ones(5))


@pytest.mark.parametrize("seeds", [3, 4, 5])
def test_a_few_runs_cover_the_truth(seeds, rng):
    normal = simulated.RUNS["normal"]
    for name in ("normal", "log-normal", "10% of runs fail"):
        assert simulated.of_scores(simulated.RUNS[name], rng, seeds) >= 0.93
    assert simulated.of_chances(normal, rng, seeds, shift=1.6, spread=0, trials=300) >= 0.93
    assert simulated.of_gains(normal, simulated.GAINS["the result crashes, 5%"], rng, seeds, trials=300) >= 0.93


def test_the_luck_of_shared_episodes_counts(rng):
    """The mean of 400 standard normal numbers has a standard error of 0.05."""
    _, low, high = intervals.of_runs(np.tile(rng.normal(size=400), (5, 1)))
    assert high - low == pytest.approx(2 * 1.96 * 0.05, rel=0.25)


def test_the_interquartile_mean_pools_envs_and_ignores_outliers():
    assert intervals.interquartile_mean(arrays([-1000, 1, 2, 3], [4, 5, 6, 1000])).value == 3.5
    # That the envs differ is no noise.
    assert intervals.interquartile_mean(arrays([0] * 4, [1] * 4)) == (0.5, 0.5, 0.5)


def test_a_single_run_has_no_interval():
    value, low, high = intervals.interquartile_mean(arrays([3]))
    assert value == 3 and np.isnan(low) and np.isnan(high)


def test_the_probability_of_improvement_is_mann_and_whitneys(rng):
    x, y = rng.integers(5, size=7), rng.integers(5, size=4)
    assert intervals.probability_of_improvement([x], [y]).value == pytest.approx(stats.mannwhitneyu(x, y).statistic / 28)
    # Always better on one env and always tied on the other, whatever their scales.
    assert intervals.probability_of_improvement(arrays([2, 3], [500, 500]), arrays([0, 1], [500] * 3)).value == 0.75
    three, five = (intervals.probability_of_improvement([np.ones(runs)], [np.zeros(runs)]) for runs in (3, 5))
    assert three.low < 0.5 < five.low and five.high == 1
