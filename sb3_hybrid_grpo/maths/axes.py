"""Constants in their own units, as points of a space in which a step of 1 is a large change of any of them."""

from typing import NamedTuple

import numpy as np

# A range is this many steps wide. Around a constant of 0, the axis is straight for this share of the range.
STEPS_IN_RANGE, STRAIGHT_SHARE = 4, 0.1


class Axes(NamedTuple):
    """A number for each axis. Without a range, a constant changes by factors, and so keeps its sign.

    One that has a range or is 0 follows sinh, which passes through 0, and changes by factors beyond its ``size``.
    """

    start: np.ndarray
    low: np.ndarray
    high: np.ndarray
    size: np.ndarray
    is_whole: np.ndarray
    pace: np.ndarray  # up to 1: it shortens the steps

    @property
    def has_range(self) -> np.ndarray:
        return np.isfinite(self.high - self.low)

    def _angle(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh(values / self.size)

    @property
    def _step(self) -> np.ndarray:
        return self.pace * np.where(self.has_range, (self._angle(self.high) - self._angle(self.low)) / STEPS_IN_RANGE, 1)

    def bounds(self) -> np.ndarray:
        """Of the points. Shape (axes, 2)."""
        return ((self._angle(np.array([self.low, self.high])) - self._angle(self.start)) / self._step).T

    def values(self, point: np.ndarray) -> np.ndarray:
        along_sinh = self.size * np.sinh(self._angle(self.start) + self._step * point)
        by_factors = ~self.has_range & (self.start != 0)
        values = np.where(by_factors, self.start * np.exp(self._step * point), along_sinh).clip(self.low, self.high)
        return np.where(self.is_whole, values.round(), values)


def sizes_of(start: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Infinite for a constant of 0 with no range, of whose size nothing is known."""
    return np.where(start, np.abs(start), STRAIGHT_SHARE * (high - low))
