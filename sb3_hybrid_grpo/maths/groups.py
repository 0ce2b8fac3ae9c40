"""Advantages of outcomes that share a start: the GRPO family. ``rewards`` have shape (groups, group_size)."""

import warnings
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

Scale = Literal["group", "batch", "none", "mean", "tail"]
EPS = 1e-4


def centered(rewards: np.ndarray) -> np.ndarray:
    """Dr. GRPO's advantage, r - mean. https://arxiv.org/abs/2503.20783"""
    return rewards - rewards.mean(axis=1, keepdims=True)


def group_scaled(rewards: np.ndarray) -> np.ndarray:
    """GRPO's advantage, (r - mean) / (std + eps). https://arxiv.org/abs/2402.03300"""
    return centered(rewards) / (rewards.std(axis=1, ddof=1, keepdims=True) + EPS)


def batch_scaled(rewards: np.ndarray) -> np.ndarray:
    """(r - mean) / (std of all groups together + eps)."""
    return centered(rewards) / (rewards.std(ddof=1) + EPS)


def mean_scaled(rewards: np.ndarray) -> np.ndarray:
    """MaxRL's advantage, (r - mean) / (|mean| + eps). https://arxiv.org/abs/2602.02710"""
    if np.any((rewards.min(axis=1) < 0) & (rewards.max(axis=1) > 0)):
        warnings.warn(
            'A group has rewards of both signs, so the mean that scale "mean" divides by can be near zero. '
            'Use "tail", which is the same on 0/1 rewards and sound on any others.',
            stacklevel=3,
        )
    return centered(rewards) / (np.abs(rewards.mean(axis=1, keepdims=True)) + EPS)


def tail_scaled(rewards: np.ndarray) -> np.ndarray:
    """MaxRL at every threshold at once: each gap between sorted rewards is shared by the outcomes that clear it.

    A_(i) = G Σ_{j≤i} (r_(j) - r_(j-1)) / (G - j + 1), less its mean.
    """
    size = rewards.shape[1]
    order = rewards.argsort(axis=1)
    ascending = np.take_along_axis(rewards, order, axis=1)
    gaps = np.diff(ascending, axis=1, prepend=ascending[:, :1])
    credit = size * np.cumsum(gaps / np.arange(size, 0, -1), axis=1)
    return centered(np.take_along_axis(credit, order.argsort(axis=1), axis=1))


SCALES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "group": group_scaled,
    "batch": batch_scaled,
    "none": centered,
    "mean": mean_scaled,
    "tail": tail_scaled,
}


def has_signal(rewards: np.ndarray) -> np.ndarray:
    """Whether the outcomes of each group differ at all."""
    return rewards.max(axis=-1) > rewards.min(axis=-1)


def group_advantages(rewards: ArrayLike, scale: Scale = "group", leave_one_out: bool = False) -> np.ndarray:
    """Compare each outcome with the others of its group. A group of equal outcomes gets exactly zero.

    :param rewards: outcomes, shape (groups, group_size)
    :param scale: "group" (GRPO), "batch", "none" (Dr. GRPO), "mean" (MaxRL on 0/1 rewards) or "tail" (MaxRL on any)
    :param leave_one_out: leave each outcome out of its own baseline (RLOO), which multiplies by G / (G - 1).
        The divisor still comes from the whole group, since that of the others alone can be zero.
    :return: advantages of the same shape
    """
    outcomes = np.asarray(rewards, dtype=np.float64)
    if scale not in SCALES:
        raise ValueError(f"scale={scale!r} is not one of {', '.join(map(repr, SCALES))}.")
    if outcomes.ndim != 2:
        raise ValueError(f"rewards must have shape (groups, group_size), not {outcomes.shape}.")
    size = outcomes.shape[1]
    if size < 2:
        raise ValueError(f"A group needs at least 2 outcomes: with {size} there is nothing to compare.")
    if not np.isfinite(outcomes).all():
        raise ValueError(f"rewards must be finite, but one is {outcomes[~np.isfinite(outcomes)][0]}.")
    # The mean of equal floats can differ from them by a rounding error, which a scale would magnify.
    advantages = np.where(has_signal(outcomes)[:, None], SCALES[scale](outcomes), 0.0)
    return advantages * size / (size - 1) if leave_one_out else advantages
