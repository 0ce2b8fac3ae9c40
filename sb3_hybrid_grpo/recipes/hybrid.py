"""What HybridGRPO's estimators share: a critic with normalised targets, and rewards that may be transformed."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from sb3_hybrid_grpo.collect.lanes import LANE_STEPS
from sb3_hybrid_grpo.collect.real import RealCollector
from sb3_hybrid_grpo.data import Batch, Estimate, Rollout
from sb3_hybrid_grpo.learners.action_units import is_untrained
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.guards import output_limits
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.maths.rewards import credible_range, extremes, saturates_tanh, value_level
from sb3_hybrid_grpo.maths.sizes import MANY_ENVS, MOST_STEPS_COUNTED, discount
from sb3_hybrid_grpo.options import ESTIMATORS, HybridOptions
from sb3_hybrid_grpo.recipes.base import Appraisal, Recipe, Update
from sb3_hybrid_grpo.recipes.gae import Scales, are_sparse, judge_real_steps, transformed
from sb3_hybrid_grpo.scaling import head_weights, shift_values, shrink_first_guess

# Any shorter, and sparse rewards are still being learnt when the rate has run down.
DEFAULT_TIMESTEPS = 20_000
# A clone has the horizon of a policy that has trained for this many steps.
CLONE_STEPS = 5000


class HybridRecipe(Recipe[HybridOptions]):
    """A subclass that gives itself a ``name`` is a choice for ``learn_from``."""

    name: ClassVar[str]
    plain_collector = RealCollector
    #: Whether a default ``gamma`` is only where a new policy's horizon ends up.
    horizon_grows: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ESTIMATORS[cls.name] = cls

    @classmethod
    def default_timesteps(cls, group_size: int | None) -> int:
        return DEFAULT_TIMESTEPS * (LANE_STEPS if group_size == 1 else 1)

    def default_steps(self) -> float | None:
        if self.options.group_size > 1 and self.task.n_envs <= MANY_ENVS and not self.task.batched:
            return None
        return DEFAULT_TIMESTEPS * LANE_STEPS * math.sqrt(max(self.task.n_envs / MANY_ENVS, 1))

    @property
    def may_go_without_branches(self) -> bool:
        """Unless the user has asked for them."""
        return "group_size" in self.derived and self.options.simulator == "auto" and self.options.scale_rewards is None

    def prepare(self, policy: Any) -> None:
        self.state.setdefault("first_head", head_weights(policy.value_net))

    @property
    def steps_trained(self) -> float:
        """Infinite for a policy that was trained elsewhere."""
        return self.state.get("steps", 0 if is_untrained(self.host.policy()) else math.inf)

    def _scales(self) -> Scales:
        rewards, targets = (Moments(*self.state.get("moments", {}).get(name, ())) for name in ("rewards", "targets"))
        return Scales(rewards, targets, credible_range(np.array(self.state.get("extremes", ()))))

    def estimate(self, record: Rollout, learner: Learner) -> Estimate:
        batch, stats = self._judged(record, learner, self.judge)
        self.state.update(trained_with=self.name, steps=self.steps_trained + min(record.steps, MOST_STEPS_COUNTED))
        return Estimate(self.with_reference(batch, learner, record.steps), stats)

    def appraisal(self, learner: Learner) -> Appraisal:
        options = self.present_options
        return Appraisal(options.gamma, partial(transformed, options=options, scales=self._scales()), learner.values)

    def begin_imitation(self) -> None:
        self.state["steps"] = self.steps_trained + CLONE_STEPS

    def value_targets(self, record: Rollout, learner: Learner) -> Batch:
        return self._judged(record, learner, judge_real_steps).batch

    @property
    def present_options(self) -> HybridOptions:
        """With the γ that the horizon has grown to."""
        grows = self.horizon_grows and "gamma" in self.derived
        return replace(self.options, gamma=discount(self.options.gamma, self.steps_trained)) if grows else self.options

    def _judged(self, record: Rollout, learner: Learner, judge: Callable[..., Estimate]) -> Estimate:
        """With the running statistics brought up to date."""
        options = self.present_options
        if options.normalize_value:
            self.state["extremes"] = extremes(np.concatenate([self.state.get("extremes", ()), record.rewards])).tolist()
        scales = self._scales()
        rewards = record.played.taken_rows(record.played.rewards).clip(*scales.credible)
        scales = scales._replace(rewards=scales.rewards.updated(rewards))
        if options.reward_transform == "tanh" and saturates_tanh(rewards):
            self.notices.warn(
                'reward_transform="tanh" maps most rewards to nearly ±1, '
                'so they cannot be told apart. Try "adaptive_tanh", or no transform.',
            )
        if options.normalize_value:
            scales = self._follow_level(record, learner.policy.value_net, options, scales)
        batch, stats = judge(record, learner, options, scales)
        assert batch.returns is not None
        self.state["moments"] = {"rewards": list(scales.rewards), "targets": list(scales.targets.updated(batch.returns))}
        return Estimate(batch, stats | {"train/gamma": options.gamma})

    def _follow_level(self, record: Rollout, head: Any, options: HybridOptions, scales: Scales) -> Scales:
        """Start a new critic at the level of the values, and move it along for as long as no episode has terminated.

        A constant in the rewards then changes nothing else. A critic would take thousands of steps to learn it.
        But under sparse costs it starts at 0, too high, so that the states which it has not seen draw the policy on.
        """
        steps = record.lanes or record.played
        rewards = transformed(steps.taken_rows(steps.rewards), options, scales)
        terminated = steps.taken_rows(steps.dones & ~steps.truncated)
        if scales.targets.updates == 0 and head_weights(head) == self.state["first_head"]:
            shrink_first_guess(head, float(rewards.std()) or float(np.abs(rewards).mean()))
            if rewards.mean() >= 0 or not are_sparse(rewards, steps.taken_rows(steps.actions), self.task.action_space):
                self.state["level"] = {"value": 0.0, "rewards": []}
        if "level" not in self.state:
            return scales
        earlier = self.state.pop("level")
        moments = Moments(*earlier["rewards"]).updated(rewards)
        level = value_level(moments.mean, terminated.mean(), options.gamma)
        if not terminated.any():
            self.state["level"] = {"value": level, "rewards": list(moments)}
        elif scales.targets.updates:
            return scales
        shift = shift_values(head, level - earlier["value"])
        return scales._replace(targets=scales.targets._replace(mean=scales.targets.mean + shift))

    @abstractmethod
    def judge(self, rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales) -> Estimate:
        """The estimator itself. :param options: with the present γ"""

    def update(self, policy: Any, rate: float) -> Update:
        options = self.options
        objective = Objective(
            clip_range=self.now(options.clip_range),
            clip_range_high=self.now(options.clip_range),
            ent_coef=self.now(options.ent_coef),
            vf_coef=options.vf_coef,
            clip_range_vf=self.now(options.clip_range_vf),
            beta=self.beta,
            squash=options.squash_advantage,
            limits=output_limits(policy) if self.uses_action_range else None,
        )
        critic_rate = rate if options.value_learning_rate is None else self.now(options.value_learning_rate)
        settings = StepSettings(rate, critic_rate, options.max_grad_norm, clip_separately=options.normalize_value)
        return Update(objective, settings, self._scales().targets if options.normalize_value else None)
