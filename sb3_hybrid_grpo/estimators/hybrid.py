"""What HybridGRPO's estimators share: a critic of values with normalised targets, and rewards that may be transformed."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from sb3_hybrid_grpo.collect.real import RealCollector
from sb3_hybrid_grpo.data import Batch, Estimate, Rollout
from sb3_hybrid_grpo.estimators.base import Appraisal, Estimator
from sb3_hybrid_grpo.estimators.gae import Scales, are_sparse, judge_real_steps, transformed
from sb3_hybrid_grpo.learners.action_units import is_untrained
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.maths.rewards import credible_range, extremes, saturates_tanh, value_level
from sb3_hybrid_grpo.maths.sizes import BRANCH_STEPS_PER_TIMESTEP, MANY_ENVS, MOST_STEPS_COUNTED, discount
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.plan.facts import Facts, Length
from sb3_hybrid_grpo.plan.plan import Now
from sb3_hybrid_grpo.scaling import head_weights, shift_values, shrink_first_guess

# Any shorter, and sparse rewards are still being learnt when the rate has run down.
DEFAULT_TIMESTEPS = 20_000
# A clone has the horizon of a policy that has trained for this many steps.
CLONE_STEPS = 5000


def default_length(options: HybridOptions, facts: Facts) -> Length:
    if options.group_size > 1 and facts.env.n_envs <= MANY_ENVS and not facts.env.is_vector_env:
        return Length(timesteps=DEFAULT_TIMESTEPS)
    growth = math.sqrt(max(facts.env.n_envs / MANY_ENVS, 1))
    return Length(simulator_steps=round(DEFAULT_TIMESTEPS * BRANCH_STEPS_PER_TIMESTEP * growth))


def unused_without_branches(options: HybridOptions, facts: Facts) -> dict[str, str]:
    """An env that cannot be branched has had its warning, and goes on."""
    if facts.env.cannot_branch:
        return {}
    if options.group_size == 1:
        names = ("branch_steps", "simulator", "sampling_temperature", *["revisits"] * bool(options.revisits))
        return dict.fromkeys(names, "group_size is 1, and nothing is branched")
    if facts.env.is_vector_env and isinstance(options.simulator, str):
        names = ("branch_steps", *["revisits"] * bool(options.revisits))
        return dict.fromkeys(names, "a vector env's copied slots start from its present states, and run for n_steps")
    return {}


class HybridEstimator(Estimator[HybridOptions]):
    """A subclass names its ``collector``, and writes ``judge``."""

    plain_collector = RealCollector
    #: Whether a default ``gamma`` is only where a new policy's horizon ends up.
    horizon_grows: ClassVar[bool] = False

    @abstractmethod
    def judge(
        self, rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales, rng: np.random.Generator
    ) -> Estimate:
        """The estimator itself. It changes nothing. :param options: with the present γ"""

    def prepare(self, policy: Any) -> None:
        if self.state.first_head is None:
            self.state.first_head = head_weights(policy.value_net)

    def steps_trained(self, policy: Any) -> float:
        """Infinite for a policy that was trained elsewhere."""
        if self.state.steps is None:
            return 0 if is_untrained(policy) else math.inf
        return self.state.steps

    def present_options(self, policy: Any) -> HybridOptions:
        """With the γ that the horizon has grown to."""
        if not (self.horizon_grows and "gamma" in self.plan.defaults):
            return self.options
        return replace(self.options, gamma=discount(self.options.gamma, self.steps_trained(policy)))

    @property
    def scales(self) -> Scales:
        return Scales(self.state.rewards, self.state.targets, credible_range(np.array(self.state.extremes)))

    def fit(self, record: Rollout, learner: Learner, now: Now, rng: np.random.Generator) -> dict[str, float]:
        self._follow_rewards(record, learner.policy)
        return {"train/gamma": self.present_options(learner.policy).gamma}

    def estimate(self, record: Rollout, learner: Learner, rng: np.random.Generator) -> Estimate:
        return self.judge(record, learner, self.present_options(learner.policy), self.scales, rng)

    def count(self, record: Rollout, batch: Batch, policy: Any) -> int:
        self._follow_targets(batch)
        if not self.remembers:  # A Q critic would miss these steps.
            self.state.q_critic, self.state.replay_buffer, self.state.backlog = None, {}, 0
        self.state.trained_with = self.plan.learn_from
        self.state.steps = self.steps_trained(policy) + min(record.steps, MOST_STEPS_COUNTED)
        return record.steps

    def warnings(self, record: Rollout) -> Iterator[str]:
        if self.options.reward_transform == "tanh" and saturates_tanh(record.played.rewards):
            yield (
                'reward_transform="tanh" maps most rewards to nearly ±1, so they cannot be told apart. '
                'Try "adaptive_tanh", or no transform.'
            )

    def _follow_rewards(self, record: Rollout, policy: Any) -> None:
        state = self.state
        is_blank = len(set(state.extremes)) <= 1
        if self.options.normalize_value:
            state.extremes = extremes(np.concatenate([state.extremes, record.rewards])).tolist()
        state.rewards = state.rewards.updated(record.played.taken_rows(record.played.rewards).clip(*self.scales.credible))
        if self.options.normalize_value:
            self._follow_level(record, policy.value_net, self.present_options(policy), is_blank)

    def _follow_level(self, record: Rollout, head: Any, options: HybridOptions, is_blank: bool) -> None:
        """Start a new critic at the level of the values, and move it along for as long as no episode has terminated.

        A constant in the rewards then changes nothing else. A critic would take thousands of steps to learn it.
        But under sparse costs it starts at 0, too high, so that the states which it has not seen draw the policy on.

        :param is_blank: all earlier rewards were the same, so the critic knows only its level, and the first terminations
            may still move that. Many envs can take a whole rollout before any of them fails.
        """
        state, steps = self.state, record.branches or record.played
        rewards = transformed(steps.taken_rows(steps.rewards), options, self.scales)
        terminated, is_new = steps.taken_rows(steps.dones & ~steps.truncated), state.targets.updates == 0
        if is_new and head_weights(head) == state.first_head:
            shrink_first_guess(head, float(rewards.std()) or float(np.abs(rewards).mean()))
            if rewards.mean() >= 0 or not are_sparse(rewards, steps.taken_rows(steps.actions), self.plan.facts.action_space):
                state.level = 0.0
        if state.level is not None and (is_blank or not terminated.any()):
            state.level_rewards = state.level_rewards.updated(rewards)
            level = value_level(state.level_rewards.mean, rewards.std(), terminated.mean(), options.gamma)
            shift = shift_values(head, level - state.level)
            state.level, state.targets = level, state.targets._replace(mean=state.targets.mean + shift)
        if terminated.any():
            state.level = None

    def _follow_targets(self, batch: Batch) -> None:
        assert batch.returns is not None
        self.state.targets = self.state.targets.updated(batch.returns)

    def begin_imitation(self, policy: Any) -> None:
        self.state.steps = self.steps_trained(policy) + CLONE_STEPS

    def value_targets(self, record: Rollout, learner: Learner) -> Batch:
        self._follow_rewards(record, learner.policy)
        batch = judge_real_steps(record, learner, self.present_options(learner.policy), self.scales).batch
        self._follow_targets(batch)
        return batch

    def appraisal(self, learner: Learner) -> Appraisal:
        options = self.present_options(learner.policy)
        return Appraisal(options.gamma, partial(transformed, options=options, scales=self.scales), learner.values)
