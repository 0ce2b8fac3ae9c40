"""How close a clone is to its examples, and how far it should explore. Actions have shape (examples, action_dim)."""

from collections.abc import Callable
from typing import Any

import numpy as np

# σ, as a share of the spread of the examples' actions, and at least as a share of half the range of the actions.
STD_SHARE, LEAST_STD = 0.4, 0.05
# The largest noise of a made-up observation, in standard deviations of the real ones.
REACH = 2.0
# In other units, a value lies this many times the range of the others away from them, and this share of its own size.
RANGES_APART, SHARE_APART = 3.0, 0.25
# With fewer values than this, a dimension may be a flag or a setpoint, whose range is not known yet.
LEAST_VALUES = 10


def _least_std(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    radius = (high.ravel().astype(np.float64) - low.ravel()) / 2
    return LEAST_STD * np.where(np.isfinite(radius) & (radius < 1e6), radius, 1).clip(1e-6)


def exploring_std(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Noise of the size of the controller's own moves. Sized by the bounds, it would drown a precise one."""
    return np.maximum(STD_SHARE * actions.std(axis=0), _least_std(low, high))


def match(own: np.ndarray, actions: np.ndarray, low: np.ndarray | None = None, high: np.ndarray | None = None) -> float:
    """The share of the actions that are the same. With bounds: the share of their variance that is explained, R²."""
    if low is None or high is None:
        return float((own == actions).mean())
    variance = np.maximum(actions.var(axis=0), _least_std(low, high) ** 2)
    return float(np.mean(1 - np.minimum(((own - actions) ** 2).mean(axis=0) / variance, 1)))


def distance(own: np.ndarray, actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> float:
    """In the dimension where it is greatest, and in standard deviations of the actions."""
    own, actions = own.reshape(len(own), -1), actions.reshape(len(own), -1)
    spread = exploring_std(actions, low, high) / STD_SHARE
    return float(np.max(np.sqrt(((own - actions) ** 2).mean(axis=0)) / spread))


def nearby(rows: np.ndarray, space: Any, rng: np.random.Generator) -> np.ndarray:
    """Observations with noise, each of a size of its own. Whole numbers stay, for they may be flags, counts or indices."""
    if rows.dtype.kind != "f":
        return rows
    spread = np.where((rows == rows.round()).all(axis=0), 0, rows.std(axis=0))
    sizes = rng.uniform(0, REACH, len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
    moved = rows + sizes * spread * rng.standard_normal(rows.shape)
    return moved.clip(np.minimum(space.low, rows), np.maximum(space.high, rows)).astype(rows.dtype)


def is_constant(actions: np.ndarray) -> bool:
    return bool(np.allclose(actions, actions[0], rtol=1e-3))


def is_standardized(rows: np.ndarray) -> bool:
    """Whether each dimension has roughly a mean of 0, and a standard deviation of 1 unless it is constant."""
    mean, std = rows.mean(axis=0), rows.std(axis=0)
    return bool(((np.abs(mean) < 1) & (std < 2) & ((std > 0.5) | (std < 1e-3))).all())


def are_too_small(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether they vary within wide bounds as shares of 1 would, or as kilowatts among watts. Nominal bounds say nothing."""
    width = high.astype(np.float64) - low
    is_wide = (width >= 50) & (width < 1e6)
    is_small = np.abs(actions).max(axis=0) <= np.where(is_wide, np.maximum(width / 500, 1), 1)
    return bool(is_small.all() and (is_wide & (actions.std(axis=0) > 0.05)).any())


def in_other_units(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """For each dimension, whether all the points lie far from all the rows. Only real numbers can, and no pictures."""
    if rows.dtype.kind != "f" or rows.ndim > 3:
        return np.zeros(rows.shape[1:], bool)
    ordered = np.sort(rows, axis=0)
    low, high = ordered[0], ordered[-1]
    has_range = np.count_nonzero(np.diff(ordered, axis=0), axis=0) + 1 >= LEAST_VALUES
    nearest = points.clip(low, high)
    least_gap = np.maximum(RANGES_APART * (high - low), SHARE_APART * np.maximum(np.abs(points), np.abs(nearest)))
    return has_range & (np.abs(points - nearest) > least_gap).all(axis=0)


def temperature_for(strays: Callable[[float], float], wanted: float) -> float:
    """:param strays: from a temperature to the chance of any but the likeliest action, which rises with it"""
    low, high = -3.0, 6.0
    for _ in range(16):
        middle = (low + high) / 2
        low, high = (middle, high) if strays(float(np.exp(middle))) < wanted else (low, middle)
    return float(np.exp(low))
