"""Limits on costs by Lagrange multipliers: learning sees reward − Σ λ · cost, and each λ follows its cost."""

import numpy as np

# Learning aims inside a limit by the standard error of so many episodes, but between these shares of the limit.
JUDGED_EPISODES, LEAST_MARGIN, MOST_MARGIN = 10, 0.02, 0.25
# A cost's level is the mean of this many of the latest episodes.
LEVEL_EPISODES = 5
# A first λ makes the cost's spread this share of the reward's. Its logarithm then stays within the second number of that.
FIRST_SHARE, REACH = 0.3, 6.0
# Under the greatest excess, log λ rises by the first number at once, and by the second over a whole run.
PROPORTIONAL, INTEGRAL = 0.5, 20.0


def relative_excess(costs: np.ndarray, limit: float) -> float:
    """From −1 to 1, and 0 a little inside the limit. :param costs: those of the latest episodes, in order"""
    # By differences, so that a trend does not pass for noise.
    spread = np.sqrt(np.mean(np.diff(costs) ** 2) / 2) if len(costs) > 1 else 0.0
    margin = np.clip(spread / np.sqrt(JUDGED_EPISODES), LEAST_MARGIN * abs(limit), MOST_MARGIN * abs(limit))
    over, unit = costs[-LEVEL_EPISODES:].mean() - (limit - margin), max(spread, 0.1 * abs(limit))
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
