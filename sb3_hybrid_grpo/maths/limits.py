"""Limits on costs by Lagrange multipliers: learning sees reward − Σ λ · cost, and each λ follows its cost."""

from typing import Any

import numpy as np

# Learning aims inside a limit by the standard error of so many episodes, but between these shares of the limit.
JUDGED_EPISODES, LEAST_MARGIN, MOST_MARGIN = 10, 0.04, 0.25
# A cost's level is the mean of this many of the latest episodes.
LEVEL_EPISODES = 5
# A first λ makes the cost's spread this share of the reward's. Its logarithm then stays within the second number of that.
FIRST_SHARE, REACH = 0.3, 6.0
# Under the greatest excess, log λ rises by the first number at once, which damps the swings, and by the second in a run.
PROPORTIONAL, INTEGRAL = 1.0, 20.0


def _spread(costs: np.ndarray) -> np.ndarray:
    """Along the first axis, by differences, so that a trend does not pass for noise."""
    return np.sqrt((np.diff(costs, axis=0) ** 2).sum(axis=0) / 2 / max(len(costs) - 1, 1))


def aims(costs: np.ndarray, limits: Any) -> np.ndarray:
    """A little inside the limits. :param costs: those of the latest episodes, in order along the first axis"""
    return limits - np.clip(_spread(costs) / np.sqrt(JUDGED_EPISODES), LEAST_MARGIN * abs(limits), MOST_MARGIN * abs(limits))


def relative_excess(costs: np.ndarray, limit: float) -> float:
    """From −1 to 1, and 0 at the aim."""
    over, unit = costs[-LEVEL_EPISODES:].mean() - aims(costs, limit), max(float(_spread(costs)), 0.1 * abs(limit))
    return float(np.clip(over / unit / 2, -1, 1) if unit else np.sign(over))


def first_multiplier(rewards: np.ndarray, costs: np.ndarray) -> float:
    """In the reward's units for each of the cost's. 0 while there has been no cost."""
    of_costs = costs.std() or np.abs(costs).mean()
    return float(FIRST_SHARE * (rewards.std() or 1.0) / of_costs) if of_costs else 0.0


def next_integral(integral: float, excess: float, share_of_run: float) -> float:
    return float(np.clip(integral + INTEGRAL * excess * share_of_run, -REACH, REACH))


def multiplier(first: float, integral: float, excess: float) -> float:
    """A PI controller on log λ, so that no unit of cost or of reward matters."""
    return first * float(np.exp(integral + PROPORTIONAL * excess))
