"""The estimates of Agarwal et al. (https://arxiv.org/abs/2108.13264), with SciPy's bootstrap. A stratum is one env's runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000


class Interval(NamedTuple):
    """With a 95% percentile interval, which is NaN where a stratum has a single run."""

    value: Any
    low: Any
    high: Any


def _bootstrap(statistic: Callable[..., Any], samples: Sequence[np.ndarray], resamples: int) -> Interval:
    """SciPy resamples each sample on its own, along the last axis, which makes the bootstrap stratified."""
    value = statistic(*samples, axis=-1)
    if min(sample.shape[-1] for sample in samples) < 2:
        return Interval(value, value * np.nan, value * np.nan)
    options = {"n_resamples": resamples, "batch": 200, "axis": -1, "method": "percentile", "rng": 0}
    return Interval(value, *stats.bootstrap(samples, statistic, **options).confidence_interval)


def interquartile_mean(strata: Sequence[np.ndarray], resamples: int = RESAMPLES) -> Interval:
    """The mean of all runs, less the best and the worst quarter (rounded down).

    :param strata: each of shape (..., runs)
    """

    def statistic(*samples: np.ndarray, axis: int) -> np.ndarray:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    return _bootstrap(statistic, strata, resamples)


def probability_of_improvement(strata: Sequence[np.ndarray], baselines: Sequence[np.ndarray]) -> Interval:
    """The chance that a run beats one of the baseline on the same env, averaged over envs. A tie counts half."""

    def statistic(*samples: np.ndarray, axis: int) -> np.ndarray:
        pairs = zip(samples[: len(strata)], samples[len(strata) :], strict=True)
        return np.mean([(1 + np.sign(x[..., :, None] - y[..., None, :])).mean(axis=(-2, -1)) / 2 for x, y in pairs], axis=0)

    return _bootstrap(statistic, [*strata, *baselines], RESAMPLES)


def paired_gain(returns: np.ndarray, others: np.ndarray) -> Interval:
    """The mean difference. Runs and episodes are both resampled, and an episode stays with its counterpart.

    :param returns: shape (runs, episodes)
    :param others: shape (episodes,)
    """
    gains = returns - others

    def statistic(runs: np.ndarray, episodes: np.ndarray, axis: int) -> np.ndarray:
        return gains[runs.astype(int)[..., :, None], episodes.astype(int)[..., None, :]].mean(axis=(-2, -1))

    return _bootstrap(statistic, [np.arange(size) for size in gains.shape], RESAMPLES)


def median_cost(costs: np.ndarray) -> float:
    """The median over all runs, where NaN is one that never got there. Infinite unless more than half did."""
    return float(np.median(np.where(np.isnan(costs), np.inf, costs)))


def normalized(scores: np.ndarray, field: np.ndarray, untrained: float) -> np.ndarray:
    """1 at the best of the field, and 0 at its worst or at ``untrained``, whichever is lower."""
    low, high = min(untrained, field.min()), field.max()
    return (scores - low) / (high - low) if high > low else np.zeros_like(scores)


def held(costs: np.ndarray, scores: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """The latest score at each cost of the grid. A line between evaluations would credit a score before it was seen."""
    return scores[np.searchsorted(costs, grid, side="right") - 1]
