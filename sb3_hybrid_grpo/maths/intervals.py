"""95% intervals that hold for a few runs, and for episodes that sometimes crash.

None can know of an event that its sample lacks, and n values lack one of chance 3 / n about once in 20 times.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sb3_hybrid_grpo.maths.evidence import chance_of_gain

# The value that is added to a sample lies this many times as far from the median as the worst one. Simulation chose it.
REACH = 1.75
# How often each end of a chance's interval may be wrong, at the very worst. With less, five wins of five would show nothing.
WORST_TAIL = 0.035


class Interval(NamedTuple):
    """The ends are NaN where there is a single value."""

    value: Any
    low: Any
    high: Any


@cache
def student_quantile(degrees: int) -> float:
    """That of 97.5%. With t = √ν tan θ, the density of θ is proportional to cos^(ν − 1) θ."""
    angles = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees - 1))
    return float(np.sqrt(degrees) * np.tan(np.interp(0.95 * mass[-1], mass, angles[1:])))


def _margin_below(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """How far below the mean of the last axis the truth may lie.

    Student's bound is too high for a sample that happens to have too few bad values, so it gets one more, worse than any
    that was ``seen``. It is too low where a few values are far better than the rest, as when the other side crashes.
    Capping those only lowers the truth, so the bound of the capped sample holds too, and the higher one counts.
    """
    size, median = values.shape[-1], np.median(seen, axis=-1, keepdims=True)
    if size < 2:
        return np.full(values.shape[:-1], np.nan)
    padded = np.concatenate([values, median - REACH * (median - seen.min(axis=-1, keepdims=True))], axis=-1)
    cap = np.sort(values, axis=-1)[..., [size - 1 - size // 8]]
    samples = np.array([padded, np.minimum(padded, cap)]) - values.mean(axis=-1, keepdims=True)
    bounds = samples.mean(axis=-1) - student_quantile(size - 1) * samples.std(axis=-1, ddof=1) / np.sqrt(size + 1)
    return -bounds.max(axis=0)


def _margins(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    return np.array([_margin_below(values, seen), _margin_below(-values, -seen)])


def mean(values: np.ndarray) -> Interval:
    """Over the last axis."""
    value, (below, above) = values.mean(axis=-1), _margins(values, values)
    return Interval(value, value - below, value + above)


def is_gain(gains: np.ndarray) -> bool:
    """Whether differences on shared seeds are evidence of a gain. The exact test is for a few that happen to be alike."""
    return bool(mean(gains).low > 0 and chance_of_gain(gains) <= 0.05)


def interquartile_mean(strata: Sequence[np.ndarray], episodes: np.ndarray | None = None) -> Interval:
    """The mean of all runs, less the best and the worst quarter (rounded down). Its noise is that of the winsorised runs.

    :param strata: the runs of each env, of shape (..., runs)
    :param episodes: the mean over the runs in each episode, to count the luck that they share too
    """
    ordered = np.sort(np.concatenate(strata, axis=-1), axis=-1)
    size = ordered.shape[-1]
    kept = ordered[..., size // 4 : size - size // 4]
    margins = [] if episodes is None else [_margins(episodes, episodes)]
    for runs in strata:
        winsorised = runs.clip(kept[..., :1], kept[..., -1:])
        margins.append(_margins(winsorised, runs) * runs.shape[-1] / kept.shape[-1])
    value, (below, above) = kept.mean(axis=-1), np.sqrt(np.square(margins).sum(axis=0))
    return Interval(value, value - below, value + above)


def of_runs(table: np.ndarray) -> Interval:
    """The interquartile mean of the runs' means. :param table: shape (runs, episodes), with the same episodes for all runs"""
    return interquartile_mean([table.mean(axis=1)], table.mean(axis=0))


def probability_of_improvement(strata: Sequence[np.ndarray], baselines: Sequence[np.ndarray]) -> Interval:
    """The chance that a run beats one of the baseline on the same env, averaged over envs. A tie counts half.

    The interval is Hoeffding's bound in terms of the KL divergence, which holds for any distribution.
    """
    chance = np.mean([(1 + np.sign(x[:, None] - y)).mean() / 2 for x, y in zip(strata, baselines, strict=True)])
    fewest = min(map(len, [*strata, *baselines]))
    if fewest < 2:
        return Interval(chance, np.nan, np.nan)
    truths = np.append(np.linspace(0, 1, 2001), chance)
    likelihoods = truths**chance * (1 - truths) ** (1 - chance)  # of one pair of runs
    plausible = truths[(likelihoods / likelihoods[-1]) ** (fewest * len(strata)) >= WORST_TAIL]
    return Interval(chance, plausible.min(), plausible.max())
