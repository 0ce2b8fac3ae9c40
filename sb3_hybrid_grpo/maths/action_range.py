"""A Box of actions in standard units, in which each bounded dimension runs from −1 to 1."""

from typing import NamedTuple

import numpy as np

# Bounds that are this far apart only stand for infinity.
NOMINAL_SPAN = 1e8


class ActionRange(NamedTuple):
    """An action is ``center + unit * standard``. All fields are flat."""

    center: np.ndarray
    unit: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def radius(self) -> np.ndarray:
        return (self.high - self.low) / 2


def action_range(low: np.ndarray, high: np.ndarray) -> ActionRange:
    """Nominal bounds say nothing of an action's size, so it keeps the env's unit, around the value nearest to 0.

    A dimension with equal bounds gets a range of ±1 around them, in which the env's clipping makes all actions alike.
    """
    low, high = np.clip(np.array([low.ravel(), high.ravel()], np.float64), -1e30, 1e30)
    is_fixed = low == high
    low, high = low - is_fixed, high + is_fixed
    is_nominal = high - low >= NOMINAL_SPAN
    center = np.where(is_nominal, np.clip(0, low, high), (low + high) / 2)
    unit = np.where(is_nominal, 1, (high - low) / 2)
    return ActionRange(*np.array([center, unit, low, high], np.float32))
