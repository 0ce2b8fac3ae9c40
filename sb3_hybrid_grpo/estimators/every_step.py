"""The estimator that learns from every step: GAE from the critic, less the noise that a branch shares with its siblings."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.collect.base import Collector, RolloutSettings
from sb3_hybrid_grpo.collect.branches import BranchCollector
from sb3_hybrid_grpo.collect.real import RealCollector
from sb3_hybrid_grpo.collect.slots import SlotCollector
from sb3_hybrid_grpo.data import Batch, Estimate, Experience, Rollout
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.estimators.gae import Scales, gae_batch, judge_real_steps
from sb3_hybrid_grpo.estimators.hybrid import HybridEstimator, default_length, unused_without_branches
from sb3_hybrid_grpo.estimators.losses import step_loss
from sb3_hybrid_grpo.estimators.statistics import spread_of
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.guards import limit_std
from sb3_hybrid_grpo.maths import sizes
from sb3_hybrid_grpo.maths.adaptive_rate import DESIRED_KL
from sb3_hybrid_grpo.maths.advantages import advantage_scale, sibling_baseline
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.plan import Now
from sb3_hybrid_grpo.plan.recipe import USUAL, Defaults, Given, Recipe, because, register, require
from sb3_hybrid_grpo.plan.sizes import Sizing, step_sizes, timestep_cost
from sb3_hybrid_grpo.vec.observations import by_trajectory, concatenate

SIZING = Sizing(
    longest_rollout=sizes.ROLLOUT_STEPS,
    least_n_steps=sizes.LEAST_N_STEPS,
    min_groups=4,  # The weight of a group's siblings is fitted on the other groups.
    least_steps_to_branch=10_000,  # The start-up check may take a twentieth of these.
)
# SOAP finds fine detail with narrower inputs than Adam needs.
SPREAD = 1.0
# σ starts at d^−this. Noise in many joints at once only makes a body thrash, while a single one needs all that it can get.
STD_POWER = 2 / 3


def refuse_first_action_options(given: Given, name: str) -> None:
    who, reason = f'learn_from="{name}"', 'that belongs to learn_from="first_action"'
    require(given, who, reason, scale_rewards=None, sampling_temperature=1)
    if given["advantage"] == "paper":
        raise OptionError(f'{who} needs advantage="group" or "value", not "paper": {reason}.')


def defaults(given: Given, facts: Facts, sizing: Sizing = SIZING) -> Defaults:
    refuse_first_action_options(given, given["learn_from"] or "every_step")
    return {
        **step_sizes(given, facts, sizing),
        **because("a new policy's horizon starts at 50 steps, and grows to this", gamma=0.995),
        **because(USUAL, gae_lambda=0.95, clip_range=0.35, ent_coef="lin_0.015", revisits=0),
        **because(USUAL, desired_kl=DESIRED_KL, final_std_ratio="learned"),
    }


class EveryStep(HybridEstimator):
    horizon_grows = True

    @property
    def collector(self) -> type[Collector]:
        if self.options.group_size == 1:
            return RealCollector
        has_slots = self.plan.facts.env.is_vector_env and isinstance(self.options.simulator, str)
        return SlotCollector if has_slots else BranchCollector

    def prepare(self, policy: Any) -> None:
        super().prepare(policy)
        if policy.scaler:
            policy.scaler.set_spread(SPREAD)
        if isinstance(policy.action_space, spaces.Box) and "log_std_init" not in self.options.policy_kwargs:
            limit_std(policy, share=spaces.flatdim(policy.action_space) ** -STD_POWER)
        self.use_soap(policy)

    def next_rollout(self, policy: Any, now: Now) -> RolloutSettings:
        env, n_steps = self.plan.facts.env, self.options.n_steps
        if (
            "n_steps" in self.plan.defaults
            and timestep_cost(self.options.group_size, env) == 1
            and env.n_envs > sizes.MANY_ENVS
        ):
            n_steps = sizes.early_n_steps(n_steps, env.n_envs, self.steps_trained(policy))
        return RolloutSettings(n_steps)

    def judge(
        self, rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales, rng: np.random.Generator
    ) -> Estimate:
        """The batch holds the real steps, env by env, and then those of the branches."""
        parts = [] if rollout.real is None else [judge_real_steps(rollout, learner, options, scales)]
        parts += [] if rollout.branches is None else [_branch_batch(rollout.branches, learner, options, scales)]
        fields = zip(*[part.batch for part in parts], strict=True)
        batch = Batch(*[None if each[0] is None else concatenate(each) for each in fields])  # type: ignore[arg-type]
        assert batch.returns is not None
        if options.normalize_advantage:
            centered = batch.advantages - batch.advantages.mean()
            scale = advantage_scale(centered, batch.weights, scales.targets.updated(batch.returns).std)
            batch = batch._replace(advantages=centered / scale)
        return Estimate(batch, parts[-1].stats)


def _branch_batch(branches: Experience, learner: Learner, options: HybridOptions, scales: Scales) -> Estimate:
    batch = gae_batch(branches, learner, options, scales)
    assert batch.returns is not None
    shape = (-1, options.group_size, len(branches.rewards))
    taken = np.ones(len(batch.returns), dtype=bool) if branches.taken is None else by_trajectory(branches.taken)
    stats = spread_of(batch.returns.reshape(shape)[..., 0])
    if options.advantage == "group":
        baseline, weights = sibling_baseline(batch.advantages.reshape(shape), taken.reshape(shape))
        batch = batch._replace(advantages=batch.advantages - baseline.reshape(-1, 1))
        stats["groups/sibling_weight"] = float(weights.mean())
    return Estimate(batch.only(branches.taken), stats)


EVERY_STEP = register(Recipe("every_step", defaults, unused_without_branches, default_length, EveryStep, step_loss))
