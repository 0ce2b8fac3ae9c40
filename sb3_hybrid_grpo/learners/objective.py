"""The whole loss of one minibatch, put together from the estimators."""

from typing import NamedTuple

import numpy as np

from sb3_hybrid_grpo.data import Batch
from sb3_hybrid_grpo.learners.base import Gradients, Outputs
from sb3_hybrid_grpo.maths import losses


class Objective(NamedTuple):
    """The coefficients of one update. The fields without a comment are the model's options of the same name."""

    clip_range: float
    clip_range_high: float
    ent_coef: float
    vf_coef: float = 0.0
    clip_range_vf: float | None = None
    beta: float = 0.0
    importance_sampling_level: losses.RatioLevel = "step"
    standardize: bool = False  # normalise advantages within each minibatch, as PPO does
    squash: bool = False  # and then take their tanh
    limits: tuple[np.ndarray, np.ndarray] | None = None  # beyond which the actor's outputs are penalised
    saturation_coef: float = 0.0  # the weight of that penalty
    logistic: bool = False  # the critic's output is the logit of a chance
    target_scale: float = 1.0  # the unit of the value loss
    value_affine: tuple[float, float] = (1.0, 0.0)  # the scale and shift that turn the critic's output into a value

    def __call__(self, outputs: Outputs, batch: Batch) -> tuple[dict[str, float], Gradients]:
        """:return: the statistics, by their names under ``train/``, and the derivatives of the one named "loss" """
        advantages = losses.standardized(batch.advantages) if self.standardize else batch.advantages
        policy = losses.clipped_policy_loss(
            outputs.log_probs - batch.log_probs,
            np.tanh(advantages) if self.squash else advantages,
            batch.weights,
            self.clip_range,
            self.clip_range_high,
            self.importance_sampling_level,
            batch.episodes,
        )
        stats = {"policy_gradient_loss": policy.value, "approx_kl": policy.approx_kl, "clip_fraction": policy.clip_fraction}
        by_log_probs, size = policy.gradient, len(advantages)

        shares = batch.weights.sum(axis=1) / size
        if outputs.entropy is None:
            stats["entropy_loss"] = float(np.vdot(batch.weights, outputs.log_probs)) / size
            by_log_probs = by_log_probs + self.ent_coef / size * batch.weights
        else:
            stats["entropy_loss"] = -float(np.vdot(shares, outputs.entropy))
        stats["loss"] = policy.value + self.ent_coef * stats["entropy_loss"]

        if batch.reference_log_probs is not None:
            stats["reference_kl"], gradient = losses.reference_kl(outputs.log_probs, batch.reference_log_probs, batch.weights)
            stats["loss"] += self.beta * stats["reference_kl"]
            by_log_probs = by_log_probs + self.beta * gradient

        by_values = None
        if outputs.values is not None:
            assert batch.returns is not None and batch.values is not None
            scale, shift = self.value_affine
            if self.logistic:
                stats["value_loss"], gradient = losses.cross_entropy(outputs.values, batch.returns)
            else:
                stats["value_loss"], gradient = losses.value_loss(
                    outputs.values * scale + shift, batch.returns, batch.values, self.clip_range_vf, self.target_scale
                )
            stats["loss"] += self.vf_coef * stats["value_loss"]
            by_values = self.vf_coef * scale * gradient

        by_heads = None
        if self.limits is not None and outputs.heads is not None:
            stats["saturation_loss"], gradient = losses.saturation_loss(outputs.heads, *self.limits)
            stats["loss"] += self.saturation_coef * stats["saturation_loss"]
            by_heads = self.saturation_coef * gradient

        by_log_std = None if batch.log_std_gradients is None else batch.log_std_gradients / -size
        return stats, Gradients(by_log_probs, -self.ent_coef * shares, by_values, by_heads, by_log_std)
