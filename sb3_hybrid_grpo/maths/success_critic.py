"""MaxRL with a critic, whose values are chances of success. Steps lie episode after episode, in flat arrays."""

import numpy as np

from sb3_hybrid_grpo.maths.advantages import gae

# A state that seems hopeless weighs at most 1 / this times as much as a certain one.
EPSILON = 0.05
CALIBRATION_BINS = 10


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def lambda_returns(chances: np.ndarray, lengths: np.ndarray, endings: np.ndarray, gamma: float, decay: float) -> np.ndarray:
    """G_t = γ ((1 - λ) V(s_{t+1}) + λ G_{t+1}), and at an episode's last step G_t is its ending.

    :param chances: V(s_t), shape (steps,)
    :param lengths: shape (episodes,)
    :param endings: the outcome of each, or γ V(s') where the rollout cut it short
    :param decay: λ
    """
    following, last = gamma * np.roll(chances, -1), np.zeros(len(chances), bool)
    last[lengths.cumsum() - 1] = True
    following[last] = endings
    return chances + gae(following - chances, last, gamma * decay)


def relative_gains(returns: np.ndarray, chances: np.ndarray, epsilon: float) -> np.ndarray:
    """A_t = (G_t - V(s_t)) / (V(s_t) + ε): by what share a step has raised the chance of success."""
    return (returns - chances) / (chances + epsilon)


def calibration_error(chances: np.ndarray, outcomes: np.ndarray) -> float:
    """The gap between the mean chance and the mean outcome in each tenth of [0, 1], weighted by its steps."""
    bins = np.minimum(chances * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, chances - outcomes)).sum() / len(chances))
