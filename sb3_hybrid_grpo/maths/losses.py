"""Each loss with its derivative, so that both learners share one definition.

Log-probabilities, advantages and weights have shape (states, actions per state). Every loss is a mean over states.
"""

from typing import Literal, NamedTuple

import numpy as np

LossType = Literal["dapo", "grpo", "dr_grpo"]
RatioLevel = Literal["step", "episode", "episode_step"]

# An action of no weight may go from a probability of e^-800 to e^-1, and 0 * inf would be NaN.
MAX_LOG_RATIO = 60.0


class PolicyLoss(NamedTuple):
    value: float
    gradient: np.ndarray  # ∂value/∂log π
    approx_kl: float
    clip_fraction: float


def episode_mean(values: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Replace each step's value, shape (steps, 1), by the mean over its episode."""
    return (np.bincount(episodes, values[:, 0])[episodes] / np.bincount(episodes)[episodes])[:, None]


def clipped_policy_loss(
    log_ratios: np.ndarray,
    advantages: np.ndarray,
    weights: np.ndarray,
    clip_range: float,
    clip_range_high: float,
    level: RatioLevel = "step",
    episodes: np.ndarray | None = None,
) -> PolicyLoss:
    """PPO's loss with weights, -Σ_i w_i min(r_i A_i, clip(r_i, 1 - low, 1 + high) A_i).

    :param log_ratios: log π - log π_old
    :param level: "step" takes r from each step. "episode" takes exp(mean log ratio) of the step's episode (GSPO,
        https://arxiv.org/abs/2507.18071). "episode_step" has that value, but leaves each step its own gradient (GSPO-token).
    :param episodes: the episode of each step, for the last two levels
    """
    log_ratios = np.minimum(log_ratios, MAX_LOG_RATIO)
    ratios = np.exp(log_ratios)
    total_weight = weights.sum()
    approx_kl = np.vdot(weights, ratios - 1 - log_ratios) / total_weight
    if level != "step":
        assert episodes is not None
        ratios = np.exp(episode_mean(log_ratios, episodes))

    clipped = np.minimum(np.maximum(ratios, 1 - clip_range), 1 + clip_range_high)
    costs = weights * advantages / -len(ratios)
    free, bounded = costs * ratios, costs * clipped
    gradient = free * (free >= bounded)
    if level == "episode":
        assert episodes is not None
        gradient = episode_mean(gradient, episodes)
    clip_fraction = np.vdot(weights, clipped != ratios) / total_weight
    return PolicyLoss(float(np.maximum(free, bounded).sum()), gradient, float(approx_kl), float(clip_fraction))


def reference_kl(log_probs: np.ndarray, reference_log_probs: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The estimate e^d - d - 1 of KL(π || π_ref), with d = log π_ref - log π, and its derivative by log π."""
    gaps = np.minimum(reference_log_probs - log_probs, MAX_LOG_RATIO)
    growth, shares = np.expm1(gaps), weights / len(gaps)
    return float(np.vdot(shares, growth - gaps)), -shares * growth


def value_loss(
    values: np.ndarray, targets: np.ndarray, old_values: np.ndarray, clip_range: float | None, scale: float
) -> tuple[float, np.ndarray]:
    """The mean of ((V - target) / scale)², with V held within ``clip_range`` of its old value, and its derivative by V."""
    inside: np.ndarray | bool = True
    if clip_range is not None:
        inside = np.abs(values - old_values) <= clip_range
        values = old_values + np.clip(values - old_values, -clip_range, clip_range)
    errors, factor = values - targets, 1 / (len(values) * scale**2)
    return float(np.vdot(errors, errors)) * factor, errors * (2 * factor * inside)


def cross_entropy(logits: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean of -y log p - (1 - y) log(1 - p), with p = sigmoid(logit), and its derivative by the logit."""
    softplus = np.logaddexp(0, logits)
    return float(np.mean(softplus - targets * logits)), (np.exp(logits - softplus) - targets) / len(logits)


def saturation_loss(outputs: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean over states of Σ (excess / radius)², for the actor's outputs beyond [low, high], and its derivative.

    Out there the policy gradient vanishes: actions are clipped alike, or one is all but certain. Nothing else leads back.

    :param outputs: means or logits, shape (states, outputs)
    """
    radius = (high - low) / 2
    excess = (outputs - np.minimum(np.maximum(outputs, low), high)) / radius
    return float(np.vdot(excess, excess)) / len(outputs), excess * (2 / len(outputs) / radius)


def standardized(advantages: np.ndarray) -> np.ndarray:
    """PPO's normalisation of one minibatch. A single advantage is left as it is."""
    if advantages.size < 2:
        return advantages
    deviations = advantages - advantages.sum() / advantages.size
    return deviations / (np.sqrt(np.vdot(deviations, deviations) / (advantages.size - 1)) + 1e-8)


def step_weights(lengths: np.ndarray, loss_type: LossType, max_length: int) -> np.ndarray:
    """The weight of each episode's steps that turns a mean over all steps into the mean that ``loss_type`` asks for.

    "dapo" averages over steps, "grpo" within each episode and then over episodes, and "dr_grpo" divides each episode's sum
    by the constant ``max_length``.

    :param lengths: shape (episodes,)
    """
    divisor = {"dapo": lengths.mean(), "grpo": lengths, "dr_grpo": max_length}[loss_type]
    return np.broadcast_to(lengths.mean() / divisor, lengths.shape)
