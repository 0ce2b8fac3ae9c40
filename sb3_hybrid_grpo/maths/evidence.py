"""What episodes on shared seeds say about two policies, and about their limits."""

import numpy as np

# Up to this many episodes, all patterns of signs are counted. Beyond, the second number of them are drawn.
ALL_SIGNS, DRAWN_SIGNS = 12, 4096
# The share of a limit by which the standard error of a cost may reach beyond it.
TOLERANCE = 0.05


def chance_of_gain(gains: np.ndarray) -> float:
    """How often two equal policies would show so large a mean gain: the p-value of Fisher's test by flipping signs.

    It is exact whatever the returns' distribution, so a rare crash neither fakes evidence nor drowns it.
    """
    size = len(gains)
    if size <= ALL_SIGNS:
        flips = np.arange(2**size)[:, None] >> np.arange(size) & 1
    else:
        flips = np.vstack([np.zeros(size, int), np.random.default_rng(0).integers(2, size=(DRAWN_SIGNS, size))])
    return float(np.mean(flips @ gains <= 0))


def excess(costs: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """By how much costs pass their limits, summed over the last axis. Each counts in units of its limit, unless that is 0."""
    over = costs - limits - 1e-6 * np.abs(limits)  # A cost at its limit may be off by rounding.
    return (np.maximum(over, 0) / np.where(limits, np.abs(limits), 1)).sum(axis=-1)


def likely_excess(costs: np.ndarray, limits: np.ndarray) -> float:
    """0 only if the mean costs are within their limits, and a standard error more would be nearly so.

    :param costs: shape (episodes, limits)
    """
    error = costs.std(axis=0, ddof=1) / np.sqrt(len(costs)) if len(costs) > 1 else 0
    return float(excess(costs.mean(axis=0) + np.maximum(error - TOLERANCE * np.abs(limits), 0), limits))
