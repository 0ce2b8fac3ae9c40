"""What HybridGRPO's estimators share: a critic with normalised targets, and rewards that may be transformed."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from sb3_hybrid_grpo.collect.lanes import LANE_STEPS
from sb3_hybrid_grpo.data import Estimate, Rollout
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.guards import output_limits
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.maths.rewards import saturates_tanh
from sb3_hybrid_grpo.options import ESTIMATORS, HybridOptions
from sb3_hybrid_grpo.recipes.base import Recipe, Update
from sb3_hybrid_grpo.recipes.gae import Scales, transformed
from sb3_hybrid_grpo.scaling import head_weights, shrink_first_guess

# Any shorter, and sparse rewards are still being learnt when the rate has run down.
DEFAULT_TIMESTEPS = 20_000


class HybridRecipe(Recipe[HybridOptions]):
    """A subclass that gives itself a ``name`` is a choice for ``learn_from``."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ESTIMATORS[cls.name] = cls

    @classmethod
    def default_timesteps(cls, group_size: int | None) -> int:
        return DEFAULT_TIMESTEPS * (LANE_STEPS if group_size == 1 else 1)

    @property
    def may_go_without_branches(self) -> bool:
        """Unless the user has asked for them."""
        return "group_size" in self.derived and self.options.simulator == "auto" and self.options.scale_rewards is None

    def prepare(self, policy: Any) -> None:
        self.state.setdefault("first_head", head_weights(policy.value_net))

    def _scales(self) -> Scales:
        return Scales(*[Moments(*self.state.get("moments", {}).get(name, ())) for name in Scales._fields])

    def estimate(self, record: Rollout, learner: Learner) -> Estimate:
        options, rewards, scales = self.options, record.played.rewards, self._scales()
        scales = scales._replace(rewards=scales.rewards.updated(rewards))
        if options.reward_transform == "tanh" and saturates_tanh(rewards):
            self.notices.warn(
                'reward_transform="tanh" maps most rewards to nearly ±1, '
                'so they cannot be told apart. Try "adaptive_tanh", or no transform.',
            )
        if options.normalize_value and scales.targets.updates == 0:
            size = float(np.abs(transformed(rewards, options, scales)).mean())
            shrink_first_guess(learner.policy.value_net, self.state["first_head"], size)
        estimate = self.judge(record, learner, scales)
        assert estimate.batch.returns is not None
        moments = {"rewards": list(scales.rewards), "targets": list(scales.targets.updated(estimate.batch.returns))}
        self.state.update(moments=moments, trained_with=self.name)
        return estimate

    @abstractmethod
    def judge(self, rollout: Rollout, learner: Learner, scales: Scales) -> Estimate:
        """The estimator itself."""

    def update(self, policy: Any, rate: float, now: Callable[[Any], Any]) -> Update:
        options = self.options
        objective = Objective(
            clip_range=now(options.clip_range),
            clip_range_high=now(options.clip_range),
            ent_coef=now(options.ent_coef),
            vf_coef=options.vf_coef,
            clip_range_vf=now(options.clip_range_vf),
            squash=options.squash_advantage,
            limits=output_limits(policy) if self.limits_std else None,
        )
        critic_rate = rate if options.value_learning_rate is None else now(options.value_learning_rate)
        settings = StepSettings(rate, critic_rate, options.max_grad_norm, clip_separately=options.normalize_value)
        return Update(objective, settings, self._scales().targets if options.normalize_value else None)
