"""Running statistics, as plain numbers that a saved model can hold, and the taming of outliers."""

import math
from typing import Any, NamedTuple

import numpy as np

# Each rollout weighs at least this much, so that the statistics follow a policy that improves.
MIN_RATE = 0.02


def compressed(features: Any, limit: Any, tail: Any, library: Any = np) -> Any:
    """x within ±limit, and ±(limit + tail · log(1 + |x| − limit)) beyond, so that an outlier is small but keeps its rank.

    :param library: ``numpy`` or ``torch``
    """
    features = features.clip(-3e38, 3e38)
    inside = library.minimum(library.maximum(features, -limit), limit)
    return inside + tail * library.sign(features) * library.log1p(abs(features - inside))


def scaled(observations: np.ndarray, center: Any, scale: Any, limit: Any, tail: Any, out: Any = None) -> np.ndarray:
    """``compressed`` of the standardised observations, and quick where none is an outlier."""
    features = np.multiply(np.subtract(observations, center, out=out), scale, out=out)
    if b"\1" in (beyond := abs(features) > limit).tobytes():  # Several times quicker than any().
        features[beyond] = compressed(features[beyond], limit[beyond.nonzero()[-1]], tail)
    return features


class Moments(NamedTuple):
    mean: float = 0.0
    variance: float = 1.0
    updates: int = 0

    def updated(self, samples: np.ndarray) -> "Moments":
        """The moments of a mixture of the earlier rollouts and this one."""
        rate = max(1 / (self.updates + 1), MIN_RATE)
        shift = float(samples.mean()) - self.mean
        variance = (1 - rate) * (self.variance + rate * shift**2) + rate * float(samples.var())
        return Moments(self.mean + rate * shift, variance, self.updates + 1)

    @property
    def std(self) -> float:
        """Never so small that float32 could not tell it from the mean, and 1 while there has been nothing but zeros."""
        return max(math.sqrt(self.variance), 1e-4 * abs(self.mean)) or 1.0

    @property
    def rms(self) -> float:
        return max(math.sqrt(self.variance + self.mean**2), 1e-8)
