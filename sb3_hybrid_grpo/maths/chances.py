"""MaxRL with a critic, whose values are chances of success. Steps lie episode after episode, in flat arrays."""

import numpy as np

from sb3_hybrid_grpo.maths.advantages import trace

# A state that seems hopeless weighs at most 1 / this times as much as a certain one.
EPSILON = 0.05
# The critic's estimate for a start counts as this many episodes of its group.
PRIOR_EPISODES = 8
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
    return chances + trace(following - chances, last, gamma * decay)


def relative_gains(returns: np.ndarray, chances: np.ndarray, epsilon: float) -> np.ndarray:
    """A_t = (G_t - V(s_t)) / (V(s_t) + ε): by what share a step has raised the chance of success."""
    return (returns - chances) / (chances + epsilon)


def group_corrections(first_chances: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """What to add to the logits along each episode, given how the others of its group went.

    It takes V(s_0) to (m V(s_0) + Σ others' outcomes) / (m + G - 1). An episode's own outcome would bias its baseline.

    :param first_chances: V(s_0), shape (groups, group_size), as ``outcomes`` has
    """
    prior, others = first_chances.clip(1e-6, 1 - 1e-6), outcomes.sum(axis=1, keepdims=True) - outcomes
    others = others.clip(0, outcomes.shape[1] - 1)
    posterior = (PRIOR_EPISODES * prior + others) / (PRIOR_EPISODES + outcomes.shape[1] - 1)
    return np.log(posterior / (1 - posterior) * (1 - prior) / prior)


def calibration_error(chances: np.ndarray, outcomes: np.ndarray) -> float:
    """The gap between the mean chance and the mean outcome in each tenth of [0, 1], weighted by its steps."""
    bins = np.minimum(chances * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, chances - outcomes)).sum() / len(chances))
