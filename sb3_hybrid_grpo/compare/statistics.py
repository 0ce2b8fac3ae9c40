"""A comparison's figures that have no interval."""

import numpy as np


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
