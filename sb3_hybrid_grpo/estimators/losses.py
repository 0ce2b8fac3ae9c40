"""The terms of the loss, from the options and the present values of their schedules. ``Objective`` computes them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from sb3_hybrid_grpo.learners.guards import output_limits
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.options import EpisodeOptions, HybridOptions
from sb3_hybrid_grpo.plan.plan import Now
from sb3_hybrid_grpo.scaling import normalized_head

# The weight of the penalty on means beyond the actions' bounds, and on logits that leave nothing to chance.
SATURATION_COEF = 0.01


class Loss(NamedTuple):
    objective: Objective
    critic_rate: float | None = None  # None: the critic takes no part
    clips_separately: bool = False  # the critic's gradient from the actor's
    normalizes_targets: bool = False  # PopArt
    whole_episodes: bool = False  # in each minibatch

    @contextmanager
    def objective_for(self, policy: Any, targets: Moments) -> Iterator[Objective]:
        """In here the policy's value head predicts normalised targets, and the objective knows their units."""
        limits = output_limits(policy) if self.objective.saturation_coef else None
        with normalized_head(policy.value_net, targets if self.normalizes_targets else None) as affine:
            scale = targets.std if self.normalizes_targets else 1.0
            yield self.objective._replace(limits=limits, value_affine=affine, target_scale=scale)


def clipped_objective(now: Now) -> Objective:
    """PPO's policy loss and entropy bonus, and the KL to any reference."""
    return Objective(now.clip_range, now.clip_range_high, now.ent_coef, beta=now.beta)


def step_loss(options: HybridOptions, now: Now) -> Loss:
    """With a critic of values."""
    objective = clipped_objective(now)._replace(
        vf_coef=options.vf_coef,
        clip_range_vf=now.clip_range_vf,
        squash=options.squash_advantage,
        saturation_coef=SATURATION_COEF,
    )
    return Loss(objective, now.value_learning_rate, options.normalize_value, options.normalize_value)


def episode_loss(options: EpisodeOptions, now: Now) -> Loss:
    level = options.importance_sampling_level
    return Loss(clipped_objective(now)._replace(importance_sampling_level=level), whole_episodes=level != "step")
