"""The estimator for few steps: a critic of actions learns from all rollouts so far, and judges several for each state."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.collect.base import RolloutSettings
from sb3_hybrid_grpo.collect.proposals import propose
from sb3_hybrid_grpo.data import Batch, Estimate, Rollout
from sb3_hybrid_grpo.estimators import every_step
from sb3_hybrid_grpo.estimators.every_step import EveryStep, refuse_first_action_options
from sb3_hybrid_grpo.estimators.gae import Scales, are_sparse
from sb3_hybrid_grpo.estimators.hybrid import default_length, unused_without_branches
from sb3_hybrid_grpo.estimators.losses import Loss, step_loss
from sb3_hybrid_grpo.estimators.replay_buffer import ReplayBuffer
from sb3_hybrid_grpo.estimators.statistics import spread_of
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.q_function import Lesson, QFunction, action_features, departures, new_q_function
from sb3_hybrid_grpo.maths.advantages import advantage_scale, group_mean, lambda_targets, weighted_centered
from sb3_hybrid_grpo.maths.rewards import SPARSE_SHARE, credible_range, transform_rewards, value_level
from sb3_hybrid_grpo.maths.sizes import FEW_STEPS
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.plan import Now
from sb3_hybrid_grpo.plan.recipe import USUAL, Defaults, Given, Recipe, because, register, require
from sb3_hybrid_grpo.plan.sizes import Sizing, timestep_cost
from sb3_hybrid_grpo.vec.infos import Signals
from sb3_hybrid_grpo.vec.masks import join, split
from sb3_hybrid_grpo.vec.observations import Observations, count

# It compares actions without branches. Those help only in a noisy env, and halve the states that any other shows.
# After shorter rollouts, as the pieces of a run would have, the actor moves faster than the critic learns.
SIZING = Sizing(longest_rollout=200, least_n_steps=1, min_groups=1, least_steps_to_branch=FEW_STEPS, shortest_rollout=64)
# The critic learns from this many remembered steps for each new one, in sequences, and makes its targets anew so often.
REPLAYS, SEQUENCE, BACKUPS = 96, 16, 2
# It catches up on at most this many steps of a cloning, with so many pairs of sequences in a backup.
MOST_BACKLOG, BACKLOG_PAIRS = 10_000, 128
# Beyond this budget there are fewer replays, so that learning takes no longer in all.
FULL_REPLAY_STEPS = 100_000
# The actions that are judged in each state, and the most of a Discrete space that are all judged.
ACTIONS, ALL_ACTIONS = 8, 16
# σ at the end of a run, as a share of the first.
FINAL_STD_RATIO = 0.2
# An update of the actor takes this many states for each new one. So it has many steps, and suits earlier episodes too.
STATES = 8
# The chance that a step keeps the last one's noise, at first, and the share of the run in which it falls to 0.
FIRST_HOLD, HOLD_SHARE = 0.95, 0.15
# The latest steps, which show whether rewards are sparse.
RECENT = 2000
# Actions beyond the bounds are all alike to the critic, so nothing else would bring back a mean that it has pushed there.
SATURATION_COEF = 0.3
# In standard deviations of the critic's targets.
NOISE_FLOOR = 0.003


class Units(NamedTuple):
    """From the replay buffer's raw steps to what the networks are given now.

    The critic learns raw values less their ``level``, so no wrapper's statistics and no constant in the rewards move it.
    """

    shown: Callable[[Observations], Observations]
    rewards: Callable[[np.ndarray, Signals], np.ndarray]
    reward_std: float
    level: float


def defaults(given: Given, facts: Facts) -> Defaults:
    refuse_first_action_options(given, "q_critic")
    who, reason = 'learn_from="q_critic"', 'that belongs to learn_from="every_step"'
    require(given, who, reason, advantage="group", use_sde=False)
    own = because(USUAL, batch_size=64, n_epochs=2, gae_lambda=0.4, ent_coef="lin_0.15")
    if given["ent_coef"]:
        own |= because("ent_coef was given, and acts only through σ", final_std_ratio="learned")
    else:
        own |= because("a σ that is learned would shrink until the critic saw no difference", final_std_ratio=FINAL_STD_RATIO)
    return every_step.defaults(given, facts, SIZING) | own


def loss(options: HybridOptions, now: Now) -> Loss:
    usual = step_loss(options, now)
    return usual._replace(objective=usual.objective._replace(saturation_coef=SATURATION_COEF))


class QCritic(EveryStep):
    remembers = True

    @property
    def buffer(self) -> ReplayBuffer:
        return ReplayBuffer(self.state.replay_buffer)

    def next_rollout(self, policy: Any, now: Now) -> RolloutSettings:
        return super().next_rollout(policy, now)._replace(noise_hold=self._noise_hold(now))

    def _noise_hold(self, now: Now) -> float:
        """Noise that changes at every step cancels itself, and never leads to a goal far from the start.

        Where rewards lead the way, noise that is held only upsets the policy.
        """
        hold = FIRST_HOLD * max(1 - now.spent / HOLD_SHARE, 0)
        if not hold or not self.state.replay_buffer or self.state.steps_since_cloning is not None:
            return 0.0
        if self.buffer.terminated.any():  # Only then does a reward's sign mean anything. Those above 0 lead the way.
            return hold if (self.buffer.rewards > 0).mean() <= SPARSE_SHARE else 0.0
        return hold if self._has_sparse_rewards() else 0.0

    def penalized(self, record: Rollout) -> Rollout:
        """The replay buffer keeps rewards and costs apart, since the multipliers move."""
        return record

    def remember(self, record: Rollout) -> None:
        self.state.backlog += self.buffer.add_rollout(record)

    def fit(self, record: Rollout, learner: Learner, now: Now, rng: np.random.Generator) -> dict[str, float]:
        stats, new = super().fit(record, learner, now, rng), self.buffer.add_rollout(record, self.options.group_size)
        options = self.present_options(learner.policy)
        if not self.state.q_critic:
            step = self.buffer.back(np.zeros(1, int))
            inputs = self._inputs(learner, step.observations, step.actions[:, None])
            self.state.q_critic = new_q_function(inputs.shape[1], learner.policy.action_space, rng)
        length, cost = self.plan.facts.length, timestep_cost(options.group_size, self.plan.facts.env)
        replays = REPLAYS * FULL_REPLAY_STEPS / np.clip(length.steps_before + length.steps(cost), FULL_REPLAY_STEPS, FEW_STEPS)
        pairs, backups = math.ceil(new * replays / BACKUPS / SEQUENCE / 2), BACKUPS
        if self.state.backlog:
            steps, self.state.backlog = min(self.state.backlog, MOST_BACKLOG) + new, 0
            pairs, backups = BACKLOG_PAIRS, math.ceil(steps * replays / BACKLOG_PAIRS / SEQUENCE / 2)
        critic, units = QFunction(self.state.q_critic), self._units(record, options)
        losses = []
        for _ in range(backups):
            lesson = self._lesson(critic, pairs, learner, options, units, rng)
            losses.append(critic.fit(lesson, now.value_learning_rate, rng))
        return stats | {"train/q_loss": float(np.mean(losses))}

    def _has_sparse_rewards(self) -> bool:
        steps = self.buffer.back(np.arange(min(len(self.buffer), RECENT)))
        return are_sparse(steps.rewards, steps.actions, self.plan.facts.action_space)

    def _units(self, rollout: Rollout, options: HybridOptions) -> Units:
        present = rollout.normalizations[-1].averaged() if rollout.normalizations else None
        reward_std = present.reward_std.item() if present else 1.0
        low, high = credible_range(self.buffer.rewards)

        def rewards(raw: np.ndarray, signals: Signals) -> np.ndarray:
            scaled = raw.astype(np.float64).clip(low, high) / reward_std
            transformed = transform_rewards(scaled, options.reward_transform, self.state.rewards.rms)
            return (transformed - self.limits.penalty(signals)) * reward_std

        def shown(raw: Observations) -> Observations:
            observations, masks = split(raw)
            return join(present.shown(observations), masks) if present else raw

        paid = rewards(self.buffer.rewards, self.buffer.signals)
        level = value_level(paid.mean(), paid.std(), self.buffer.terminated.mean(), options.gamma)
        if level < 0 and self._has_sparse_rewards():
            level = 0.0  # Too high, so that the states which the critic has not seen draw the policy on.
        return Units(shown, rewards, reward_std, level)

    def _lesson(
        self, critic: QFunction, pairs: int, learner: Learner, options: HybridOptions, units: Units, rng: np.random.Generator
    ) -> Lesson:
        """From so many pairs of the replay buffer's sequences."""
        (steps, are_siblings), shape = self.buffer.sequences(pairs, SEQUENCE, rng), (-1, 2 * pairs)
        following = self._values(critic, learner, units.shown(steps.following), units, rng) * ~steps.terminated
        paid = units.rewards(steps.rewards, steps.signals)
        rewards, following, linked = (each.reshape(shape) for each in (paid, following, steps.linked))
        targets = lambda_targets(rewards, following, linked, options.gamma, options.gae_lambda) - units.level
        inputs = self._inputs(learner, units.shown(steps.observations), steps.actions[:, None])
        return Lesson(inputs.reshape(len(are_siblings), 2, -1), targets.reshape(-1, 2), are_siblings)

    def _values(
        self, critic: QFunction, learner: Learner, observations: Observations, units: Units, rng: np.random.Generator
    ) -> np.ndarray:
        """Under the present policy, in the env's units."""
        if self.options.use_masking:  # An episode's last state has no mask. The policy's own critic needs none.
            return learner.values(observations).astype(np.float64) * units.reward_std
        sampler = learner.distribution(observations)
        actions = sampler.squash(sampler.sample(sampler.noise(rng, count(observations))))
        return critic(self._inputs(learner, observations, actions[:, None])).astype(np.float64) + units.level

    def judge(
        self, rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales, rng: np.random.Generator
    ) -> Estimate:
        """The batch holds the new states, and more from the replay buffer."""
        assert self.state.q_critic is not None
        critic, units, new = QFunction(self.state.q_critic), self._units(rollout, options), len(rollout.rewards)
        observations, space = units.shown(self.buffer.states(new, (STATES - 1) * new, rng)), learner.policy.action_space
        size = ALL_ACTIONS if isinstance(space, spaces.Discrete) and space.n <= ALL_ACTIONS else ACTIONS
        _, actions, weights, *_ = propose(learner.distribution(observations), count(observations), size, 1, False, rng)
        values = critic(self._inputs(learner, observations, actions)).reshape(weights.shape).astype(np.float64)
        values = (values + units.level) / units.reward_std
        advantages = weighted_centered(values, weights)
        if options.normalize_advantage:
            advantages /= advantage_scale(advantages, weights, critic.targets.std / units.reward_std, NOISE_FLOOR)
        log_probs, returns = learner.log_probs(observations, actions), group_mean(values, weights)
        batch = Batch(observations, actions, log_probs, advantages, weights, learner.values(observations), returns)
        return Estimate(batch, spread_of(values))

    def _inputs(self, learner: Learner, observations: Observations, actions: np.ndarray) -> np.ndarray:
        """The critic's, with a row for each of the actions, of shape (N, K, A)."""
        space, size = learner.policy.action_space, actions.shape[1]
        rows = actions.reshape(-1, actions.shape[2])
        if self.state.steps_since_cloning is not None and self.state.reference and isinstance(space, spaces.Box):
            # A controller's action follows from the state, and the critic would credit the one with the other's worth.
            own = learner.distribution(observations).mode().repeat(size, axis=0)
            features = departures(space, rows, own) / np.exp(self.state.reference["log_std"])
        else:
            features = action_features(space, rows)
        return np.hstack([learner.features(split(observations)[0]).repeat(size, axis=0), features], dtype=np.float32)


Q_CRITIC = register(Recipe("q_critic", defaults, unused_without_branches, default_length, QCritic, loss))
