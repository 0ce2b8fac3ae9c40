"""The reward transform f of Hybrid GRPO."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

RewardTransform: TypeAlias = Literal["tanh", "adaptive_tanh"] | Callable[[np.ndarray], np.ndarray] | None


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
