"""Rewards before a critic sees them: the transform f of Hybrid GRPO, their outliers and their level."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

RewardTransform: TypeAlias = Literal["tanh", "adaptive_tanh"] | Callable[[np.ndarray], np.ndarray] | None

# The rewards at either end among which outliers are looked for.
TAIL = 32
# See ``credible_range``. A first success is as lonely as a solver's failure, and far more often meant.
PENALTY_LEAP, PRIZE_LEAP = 3.0, 100.0
# Rewards are sparse if at most this share of them lead the way.
SPARSE_SHARE = 0.02
# In steps, for γ = 1.
LONGEST_HORIZON = 10_000


def transform_rewards(rewards: np.ndarray, transform: RewardTransform, scale: float) -> np.ndarray:
    """Apply f to each reward.

    :param scale: the running RMS of the rewards, which "adaptive_tanh" divides by.
        It subtracts no mean, for a shift would change the worth of staying alive.
    """
    if transform is None:
        return rewards
    if not callable(transform):
        return np.tanh(rewards / scale if transform == "adaptive_tanh" else rewards)
    transformed = np.asarray(transform(rewards), dtype=np.float64)
    if transformed.shape != rewards.shape or not np.isfinite(transformed).all():
        raise ValueError(f"reward_transform must map an array of rewards to as many finite numbers, but gave {transformed}.")
    return transformed


def saturates_tanh(rewards: np.ndarray) -> bool:
    """Whether tanh maps most of the rewards that are not zero to within 1% of ±1."""
    return bool(2 * np.count_nonzero(np.tanh(np.abs(rewards)) > 0.99) > np.count_nonzero(rewards))


def extremes(rewards: np.ndarray) -> np.ndarray:
    """The lowest and the highest, in order: all that ``credible_range`` goes by."""
    if len(rewards) > 2 * TAIL:
        parted = np.partition(rewards, [TAIL, -TAIL])
        rewards = np.concatenate([parted[:TAIL], parted[-TAIL:]])
    return np.sort(rewards).astype(np.float64)


def credible_range(rewards: np.ndarray) -> tuple[float, float]:
    """The limits to which rewards are clipped. A reward far beyond all others is believed as far as it recurs.

    n outliers may lie leap · (n + 1)² times as far out as the next reward. So a solver's one failure cannot drown the task,
    while a rare penalty soon counts in full. Neither a constant in the rewards nor their unit makes a difference.
    """
    ordered = extremes(rewards)
    half = len(ordered) // 2
    lows, highs = ordered[:half], ordered[half:]
    if not half:
        return -np.inf, np.inf
    return highs[0] - _reach(highs[0] - lows, PENALTY_LEAP), lows[-1] + _reach(highs[::-1] - lows[-1], PRIZE_LEAP)


def _reach(distances: np.ndarray, leap: float) -> float:
    """:param distances: from the ordinary rewards, the greatest first"""
    reaches = leap * distances * np.arange(1, len(distances) + 1) ** 2
    return float(reaches[distances > 0].min(initial=np.inf))


def value_level(mean_reward: float, reward_std: float, termination_rate: float, gamma: float) -> float:
    """The value of every state, if all paid the mean reward and ended at the mean rate: r̄ / (1 − γ (1 − p)).

    Where episodes terminate, 0 is a value that states do have. There r̄ counts only as far as it exceeds the rewards' spread.
    """
    if termination_rate > 0:
        mean_reward -= np.clip(mean_reward, -reward_std, reward_std)
    return float(mean_reward / max(1 - gamma * (1 - termination_rate), 1 / LONGEST_HORIZON))


def tells_of_state(rewards: np.ndarray, actions: np.ndarray) -> bool:
    """Whether more than a few rewards are other than a constant and a cost of the action. If not, they are sparse.

    :param actions: shape (steps, features)
    """
    spread = rewards.astype(np.float64) - np.median(rewards)
    costs = np.column_stack([np.ones(len(actions)), actions, np.abs(actions), actions**2])
    costs = costs[:, : max(len(costs) // 4, 1)]  # So many that they fit anything would explain nothing.
    residuals = spread - costs @ np.linalg.lstsq(costs, spread, rcond=None)[0]
    noise = 1e-6 * np.abs(rewards).max()  # of float32
    return bool(np.mean(np.abs(residuals) > spread.std() / 2 + noise) > SPARSE_SHARE)
