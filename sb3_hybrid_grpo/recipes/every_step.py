"""The estimator that learns from every step: GAE from the critic, less the noise that a lane shares with its siblings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.collect.base import Collector
from sb3_hybrid_grpo.collect.lanes import LANE_STEPS, LaneCollector
from sb3_hybrid_grpo.collect.real import RealCollector
from sb3_hybrid_grpo.collect.slots import SlotCollector
from sb3_hybrid_grpo.data import Batch, Estimate, Experience, Rollout
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.guards import limit_std
from sb3_hybrid_grpo.maths import sizes
from sb3_hybrid_grpo.maths.advantages import advantage_scale, sibling_baseline
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.recipes.base import ROLLOUT_STEPS, Task, Update
from sb3_hybrid_grpo.recipes.gae import Scales, gae_batch, judge_real_steps
from sb3_hybrid_grpo.recipes.hybrid import HybridRecipe
from sb3_hybrid_grpo.recipes.statistics import spread_of
from sb3_hybrid_grpo.vec.observations import by_lane, concatenate

LANE_LENGTH, MIN_BATCH = 64, 32
# SOAP finds fine detail with narrower inputs than Adam needs.
SPREAD = 1.0


class EveryStep(HybridRecipe):
    name, horizon_grows = "every_step", True
    longest_rollout = ROLLOUT_STEPS
    least_n_steps = sizes.LEAST_N_STEPS
    #: The weight of a group's siblings is fitted on the other groups.
    min_groups = 4
    #: Where simulator steps are counted. The start-up check may take a twentieth of these.
    least_steps_to_branch = 10_000

    @classmethod
    def defaults(cls, given: Mapping[str, Any], task: Task) -> dict[str, Any]:
        return cls._sizes(given, task) | {
            "learn_from": cls.name,
            "gamma": 0.995,
            "gae_lambda": 0.95,
            "clip_range": 0.35,
            "ent_coef": "lin_0.015",
            "revisits": 0,
        }

    @staticmethod
    def cost(group_size: int | None, task: Task) -> int:
        """The simulator steps of a timestep."""
        return 1 if group_size == 1 or task.batched else 1 + LANE_STEPS

    @classmethod
    def _sizes(cls, given: Mapping[str, Any], task: Task) -> dict[str, Any]:
        """Each follows from the budget and the envs, and from those before it that the user has set."""
        size = given["group_size"] or cls._group_size(given, task)
        rest = cls._real_sizes(given, task) if cls.cost(size, task) == 1 else cls._lane_sizes(given, task, size)
        return {"group_size": size} | rest

    @classmethod
    def _group_size(cls, given: Mapping[str, Any], task: Task) -> int:
        if given["simulator"] != "auto":
            return 2
        if task.batched:
            return 1 if task.n_envs % 2 or task.n_envs < 2 * cls.min_groups or given["n_steps"] == 1 else 2
        least = sizes.FEW_STEPS if task.replays else cls.least_steps_to_branch
        spares = task.pays_for(1 + LANE_STEPS) and task.steps_before + task.steps(1) < least and not task.short_of_time
        return 1 if spares else 2

    @classmethod
    def _real_sizes(cls, given: Mapping[str, Any], task: Task) -> dict[str, Any]:
        longest = max(cls.longest_rollout, cls.least_n_steps * task.n_envs)
        steps = task.rollout_steps(longest)
        if steps < longest:
            steps = min((given["n_steps"] or math.ceil(max(steps // 1, 1) / task.n_envs)) * task.n_envs, longest)
        n_steps = max(math.ceil(steps / task.n_envs), 1 + (task.batched and given["group_size"] != 1))
        return {"branch_steps": min(steps, LANE_LENGTH), "n_steps": n_steps} | _update_sizes(steps, cls.longest_rollout)

    @classmethod
    def _lane_sizes(cls, given: Mapping[str, Any], task: Task, size: int) -> dict[str, Any]:
        # Each env has a group of its own. With many, lanes get shorter before the rollout gets longer.
        lanes = max(cls.min_groups, task.n_envs) * size
        horizon = min(max(ROLLOUT_STEPS // (2 * task.n_envs), LANE_LENGTH // 2), LANE_LENGTH)
        # Replay has to reach the start of each lane, which only long ones are worth.
        usual = ROLLOUT_STEPS if task.replays else cls.longest_rollout
        longest = max(usual, 2 * task.n_envs * horizon)
        steps = task.rollout_steps(longest, 1 + LANE_STEPS, shrinks=not task.replays)
        if steps < longest:
            n_steps = given["n_steps"] or math.ceil(max(steps // (1 + LANE_STEPS), 1) / task.n_envs)
            steps = min(n_steps * task.n_envs * LANE_STEPS, longest)
            horizon = min(max(steps // lanes, 1), horizon)
        n_steps = math.ceil(max(steps, lanes * (given["branch_steps"] or horizon)) / LANE_STEPS / task.n_envs)
        return {"branch_steps": horizon, "n_steps": n_steps} | _update_sizes(steps, usual, 1 + 1 / LANE_STEPS)

    def check(self) -> None:
        who, reason = f'learn_from="{self.name}"', 'that belongs to learn_from="first_action"'
        self.require(who, reason, scale_rewards=None, sampling_temperature=1)
        if self.options.advantage == "paper":
            raise OptionError(f'{who} needs advantage="group" or "value", not "paper": {reason}.')

    @property
    def collector(self) -> type[Collector]:
        if self.options.group_size == 1:
            return RealCollector
        return SlotCollector if self.task.batched and isinstance(self.options.simulator, str) else LaneCollector

    @property
    def n_steps(self) -> int:
        real_only = self.cost(self.options.group_size, self.task) == 1
        if "n_steps" not in self.derived or not real_only or self.task.n_envs <= sizes.MANY_ENVS:
            return self.options.n_steps
        return sizes.early_n_steps(self.options.n_steps, self.task.n_envs, self.steps_trained)

    def prepare(self, policy: Any) -> None:
        super().prepare(policy)
        if policy.scaler:
            policy.scaler.set_spread(SPREAD)
        if isinstance(space := policy.action_space, spaces.Box) and "log_std_init" not in self.options.policy_kwargs:
            # Noise in many joints at once only makes a body thrash, while a single one needs all that it can get.
            limit_std(policy, share=spaces.flatdim(space) ** (-2 / 3))
        self.use_soap(policy)

    def judge(self, rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales) -> Estimate:
        """The batch holds the real steps, env by env, and then those of the lanes."""
        for name in ("q_critic", "replay_buffer"):  # They would lack these steps.
            self.state.pop(name, None)
        parts = [] if rollout.real is None else [judge_real_steps(rollout, learner, options, scales)]
        parts += [] if rollout.lanes is None else [_lane_batch(rollout.lanes, learner, options, scales)]
        fields = zip(*[part.batch for part in parts], strict=True)
        batch = Batch(*[None if each[0] is None else concatenate(each) for each in fields])  # type: ignore[arg-type]
        assert batch.returns is not None
        if options.normalize_advantage:
            centered = batch.advantages - batch.advantages.mean()
            scale = advantage_scale(centered, batch.weights, scales.targets.updated(batch.returns).std)
            batch = batch._replace(advantages=centered / scale)
        return Estimate(batch, parts[-1].stats)

    def update(self, policy: Any, rate: float) -> Update:
        return super().update(policy, rate)._replace(target_kl=self.target_kl())


def _update_sizes(steps: float, usual: int, with_real_steps: float = 1) -> dict[str, Any]:
    return {
        "batch_size": max(math.ceil(sizes.minibatch(steps, usual) * with_real_steps), MIN_BATCH),
        "n_epochs": sizes.epochs(steps, usual, 4),
        # The critic's, and the ceiling under which the actor's is steered.
        "learning_rate": f"lin_{0.003 * sizes.rate_factor(steps, ROLLOUT_STEPS):.2g}_0.0003",
    }


def _lane_batch(lanes: Experience, learner: Learner, options: HybridOptions, scales: Scales) -> Estimate:
    batch = gae_batch(lanes, learner, options, scales)
    assert batch.returns is not None
    shape = (-1, options.group_size, len(lanes.rewards))
    taken = np.ones(len(batch.returns), dtype=bool) if lanes.taken is None else by_lane(lanes.taken)
    stats = spread_of(batch.returns.reshape(shape)[..., 0])
    if options.advantage == "group":
        baseline, weights = sibling_baseline(batch.advantages.reshape(shape), taken.reshape(shape))
        batch = batch._replace(advantages=batch.advantages - baseline.reshape(-1, 1))
        stats["groups/sibling_weight"] = float(weights.mean())
    return Estimate(batch.only(lanes.taken), stats)
