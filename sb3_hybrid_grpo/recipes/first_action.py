"""Hybrid GRPO's estimator: each first action is judged by the rewards of its branch, and then by the critic."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.collect.base import Collector
from sb3_hybrid_grpo.collect.branches import BranchCollector
from sb3_hybrid_grpo.collect.real import RealCollector
from sb3_hybrid_grpo.data import Batch, Branches, Estimate, Proposal, Rollout
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.maths.advantages import (
    advantage_scale,
    group_mean,
    leave_one_out,
    log_std_gradient,
    weighted_centered,
)
from sb3_hybrid_grpo.maths.groups import group_advantages
from sb3_hybrid_grpo.maths.sizes import MIN_ROLLOUTS
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.recipes.base import Task, Update
from sb3_hybrid_grpo.recipes.gae import Scales, gae_batch, judge_real_steps, transformed
from sb3_hybrid_grpo.recipes.hybrid import HybridRecipe
from sb3_hybrid_grpo.recipes.statistics import spread_of
from sb3_hybrid_grpo.vec.observations import concatenate


class FirstAction(HybridRecipe):
    name = "first_action"
    #: A timestep costs over a hundred, so fewer leave too few updates.
    least_simulator_steps = 1_000_000

    @classmethod
    def defaults(cls, given: Mapping[str, Any], task: Task) -> dict[str, Any]:
        space, paper = task.action_space, given["advantage"] == "paper"
        size = (
            min(max(int(space.n), 2), 4) if isinstance(space, spaces.Discrete) else 2 if isinstance(space, spaces.Box) else 4
        )
        size, horizon = given["group_size"] or size, given["branch_steps"] or (1 if paper else 16)
        revisits = (0 if paper or size == 1 else 3) if given["revisits"] is None else given["revisits"]
        timesteps = min(task.timesteps, task.simulator_steps / (1 + (size > 1) * (1 + revisits) * size * horizon))
        return {
            "learn_from": cls.name,
            "learning_rate": "lin_0.0025_0.0001",
            "n_steps": math.ceil(max(min(64, timesteps // MIN_ROLLOUTS), 1) / task.n_envs),
            "batch_size": 64,
            "n_epochs": 4,
            "gamma": 0.99,
            "gae_lambda": 0.95,
            "clip_range": 0.2,
            "ent_coef": "lin_0.05",
            "group_size": size,
            "branch_steps": horizon,
            "revisits": revisits,
        }

    def check(self) -> None:
        options = self.options
        if options.scale_rewards is not None:
            if options.group_size == 1:
                raise OptionError("scale_rewards needs a group_size of at least 2: with 1 there is nothing to compare.")
            self.require("scale_rewards", "it compares plain draws within a group", advantage="group", sampling_temperature=1)
        if options.advantage == "paper" and options.group_size > 1:
            reason = "it traces one-step returns along the real trajectory"
            self.require('advantage="paper"', reason, branch_steps=1, sampling_temperature=1, revisits=0)

    @property
    def collector(self) -> type[Collector]:
        return RealCollector if self.options.group_size == 1 else BranchCollector

    @property
    def uses_action_range(self) -> bool:
        """With neither groups nor PopArt it must stay PPO, weight for weight."""
        return self.options.group_size > 1 or self.options.normalize_value

    def judge(self, rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales) -> Estimate:
        judge = judge_real_steps if rollout.branches is None else _judge_branches
        return judge(rollout, learner, options, scales)

    def update(self, policy: Any, rate: float) -> Update:
        options, update = self.options, super().update(policy, rate)
        # Where only the executed actions enter the loss, they are normalised as PPO's are.
        as_ppo = options.normalize_advantage and (options.group_size == 1 or options.advantage == "paper")
        return update._replace(objective=update.objective._replace(standardize=as_ppo))


def _judge_branches(rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales) -> Estimate:
    real, chunks = rollout.played, rollout.branches or []
    observations, proposal = concatenate([each.observations for each in chunks]), _joined([each.proposal for each in chunks])
    returns = np.concatenate([_returns(each, learner, options, scales) for each in chunks])
    values = learner.values(observations)
    deltas = returns - values[:, None]
    if options.advantage == "paper":
        return Estimate(gae_batch(real, learner, options, scales, group_mean(deltas, proposal.weights)), spread_of(returns))

    targets = values + group_mean(deltas, proposal.weights)
    if rollout.approximate:
        # Such a simulator may miss something for good, such as a rare reward. The real trajectory does not.
        real_targets = gae_batch(real, learner, options, scales).returns
        assert real_targets is not None
        targets[: len(real_targets)] = (targets[: len(real_targets)] + real_targets) / 2
    advantages, by_log_std = _advantages(proposal, values, deltas, options)
    if options.normalize_advantage and options.scale_rewards is None:
        scale = advantage_scale(advantages, proposal.weights, scales.targets.updated(targets).std)
        advantages, by_log_std = advantages / scale, None if by_log_std is None else by_log_std / scale
    log_probs = learner.log_probs(observations, proposal.actions)
    batch = Batch(observations, proposal.actions, log_probs, advantages, proposal.weights, values, targets, by_log_std)
    return Estimate(batch, spread_of(returns))


def _returns(branches: Branches, learner: Learner, options: HybridOptions, scales: Scales) -> np.ndarray:
    """G = Σ_{h<H} γ^h f(r_h) + γ^H V(s_H), with no V after termination. Shape (states, K)."""
    returns, discount = np.zeros(branches.proposal.weights.size), 1.0
    for step in branches.steps:
        returns[step.running] += discount * transformed(step.rewards, options, scales)
        discount *= options.gamma
        if step.final_observations is not None:
            returns[step.cut] += discount * learner.values(step.final_observations)
    return returns.reshape(branches.proposal.weights.shape)


def _joined(proposals: list[Proposal]) -> Proposal:
    kinds, *fields = zip(*proposals, strict=True)
    return Proposal(kinds[0], *[None if parts[0] is None else np.concatenate(parts) for parts in fields])  # type: ignore[arg-type]


def _advantages(
    proposal: Proposal, values: np.ndarray, deltas: np.ndarray, options: HybridOptions
) -> tuple[np.ndarray, np.ndarray | None]:
    """:return: the advantages, and for mirrored pairs the gradients of log σ"""
    if options.scale_rewards is not None:
        return group_advantages(values[:, None] + deltas, options.scale_rewards), None
    if options.advantage == "value":
        return deltas, None
    if proposal.kind == "independent":
        advantages = leave_one_out(deltas, proposal.weights)
        if (rows := proposal.enumerated) is not None:
            advantages[rows] = weighted_centered(deltas[rows], proposal.weights[rows])
        return advantages, None
    by_log_std = None if proposal.noise is None else log_std_gradient(deltas, proposal.weights, proposal.noise)
    return weighted_centered(deltas, proposal.weights), by_log_std
