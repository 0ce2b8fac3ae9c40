"""Hybrid GRPO's estimator: each first action is judged by the rewards of its branch, and then by the critic."""

import math

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.collect.base import Collector
from sb3_hybrid_grpo.collect.first_actions import FirstActionCollector
from sb3_hybrid_grpo.collect.real import RealCollector
from sb3_hybrid_grpo.data import Batch, Estimate, FirstActions, Proposal, Rollout
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.estimators.gae import Scales, gae_batch, judge_real_steps, transformed
from sb3_hybrid_grpo.estimators.hybrid import HybridEstimator, default_length, unused_without_branches
from sb3_hybrid_grpo.estimators.losses import Loss, step_loss
from sb3_hybrid_grpo.estimators.statistics import spread_of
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
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.plan import Now
from sb3_hybrid_grpo.plan.recipe import FITTED, USUAL, Default, Defaults, Given, Recipe, because, register, require
from sb3_hybrid_grpo.plan.sizes import forced_group_size
from sb3_hybrid_grpo.vec.observations import concatenate


def defaults(given: Given, facts: Facts) -> Defaults:
    is_paper, group = given["advantage"] == "paper", _group_size(given, facts)
    size = given["group_size"] or group.value
    if given["scale_rewards"] is not None:
        if size == 1:
            raise OptionError("scale_rewards needs a group_size of at least 2: with 1 there is nothing to compare.")
        require(given, "scale_rewards", "it compares plain draws within a group", advantage="group", sampling_temperature=1)
    if is_paper and size > 1:
        reason = "it traces one-step returns along the real trajectory"
        require(given, 'advantage="paper"', reason, branch_steps=1, sampling_temperature=1, revisits=0)
    horizon = given["branch_steps"] or (1 if is_paper else 16)
    revisits = (0 if is_paper or size == 1 else 3) if given["revisits"] is None else given["revisits"]
    cost = 1 if size == 1 else 1 + (1 + revisits) * size * horizon
    timesteps = min(facts.length.timesteps, facts.length.simulator_steps / cost)
    return {
        "group_size": group,
        **because(FITTED, n_steps=math.ceil(max(min(64, timesteps // MIN_ROLLOUTS), 1) / facts.env.n_envs)),
        **because(USUAL, branch_steps=horizon, revisits=revisits, batch_size=64, n_epochs=4, gamma=0.99, gae_lambda=0.95),
        **because(USUAL, learning_rate="lin_0.0025_0.0001", desired_kl=0.0, final_std_ratio="learned"),
        **because(USUAL, clip_range=0.2, ent_coef="lin_0.05"),
    }


def _group_size(given: Given, facts: Facts) -> Default:
    space, forced = facts.action_space, forced_group_size(given, facts)
    if forced.value is not None:
        return forced
    if isinstance(space, spaces.Discrete):
        return Default(min(max(int(space.n), 2), 4), "one branch for each action, up to 4")
    return Default(2, "a mirrored pair of actions") if isinstance(space, spaces.Box) else Default(4, USUAL)


def unused(options: HybridOptions, facts: Facts) -> dict[str, str]:
    names = unused_without_branches(options, facts)
    if options.group_size > 1 and options.advantage != "paper":
        names["gae_lambda"] = "first actions are judged by their branches, and not by GAE"
    return names


def _is_ppo(options: HybridOptions) -> bool:
    """With neither groups nor PopArt it must stay PPO, weight for weight."""
    return options.group_size == 1 and not options.normalize_value


def loss(options: HybridOptions, now: Now) -> Loss:
    usual = step_loss(options, now)
    # Where only the executed actions enter the loss, they are normalised as PPO's are.
    standardize = options.normalize_advantage and (options.group_size == 1 or options.advantage == "paper")
    saturation_coef = 0.0 if _is_ppo(options) else usual.objective.saturation_coef
    return usual._replace(objective=usual.objective._replace(standardize=standardize, saturation_coef=saturation_coef))


class FirstAction(HybridEstimator):
    @property
    def collector(self) -> type[Collector]:
        return RealCollector if self.options.group_size == 1 else FirstActionCollector

    @property
    def uses_action_range(self) -> bool:
        return not _is_ppo(self.options)

    def judge(
        self, rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales, rng: np.random.Generator
    ) -> Estimate:
        judge = judge_real_steps if rollout.first_actions is None else _judge_branches
        return judge(rollout, learner, options, scales)


def _judge_branches(rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales) -> Estimate:
    real, chunks = rollout.played, rollout.first_actions or []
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


def _returns(branches: FirstActions, learner: Learner, options: HybridOptions, scales: Scales) -> np.ndarray:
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


FIRST_ACTION = register(Recipe("first_action", defaults, unused, default_length, FirstAction, loss))
