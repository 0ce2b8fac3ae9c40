"""The estimator for dear steps: a critic of actions learns from all rollouts so far, and judges several for each state."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.collect.base import RolloutSettings
from sb3_hybrid_grpo.collect.proposals import propose
from sb3_hybrid_grpo.data import Batch, Estimate, Rollout
from sb3_hybrid_grpo.estimators import every_step
from sb3_hybrid_grpo.estimators import q_settings as settings
from sb3_hybrid_grpo.estimators.every_step import EveryStep
from sb3_hybrid_grpo.estimators.gae import Scales, are_sparse
from sb3_hybrid_grpo.estimators.hybrid import default_length, unused_without_branches
from sb3_hybrid_grpo.estimators.replay_buffer import ReplayBuffer
from sb3_hybrid_grpo.estimators.statistics import spread_of
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.guards import move_std
from sb3_hybrid_grpo.learners.q_function import Lesson, QFunction, action_features, departures, new_q_function
from sb3_hybrid_grpo.maths.advantages import advantage_scale, group_mean, lambda_targets, weighted_centered
from sb3_hybrid_grpo.maths.rewards import SPARSE_SHARE, credible_range, transform_rewards, value_level
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.plan.plan import Now
from sb3_hybrid_grpo.plan.recipe import Recipe, register
from sb3_hybrid_grpo.plan.sizes import timestep_cost
from sb3_hybrid_grpo.vec.infos import Signals
from sb3_hybrid_grpo.vec.masks import join, split
from sb3_hybrid_grpo.vec.normalization import Normalization
from sb3_hybrid_grpo.vec.observations import Observations, count


class Units(NamedTuple):
    """From the replay buffer's raw steps to what the networks are given now.

    The critic learns raw values less their ``level``, so no wrapper's statistics and no constant in the rewards move it.
    """

    shown: Callable[[Observations], Observations]
    rewards: Callable[[np.ndarray, Signals], np.ndarray]
    reward_std: float
    level: float


class QCritic(EveryStep):
    remembers = True
    #: The steps that the critic has replayed during the present rollout.
    _replayed = 0.0

    @property
    def buffer(self) -> ReplayBuffer:
        return ReplayBuffer(self.state.replay_buffer)

    def prepare(self, policy: Any) -> None:
        super().prepare(policy)
        if "log_std_init" not in self.options.policy_kwargs:
            size = spaces.flatdim(policy.action_space)
            move_std(policy, size**-every_step.STD_POWER, size**-settings.STD_POWER)

    def next_rollout(self, policy: Any, now: Now) -> RolloutSettings:
        return super().next_rollout(policy, now)._replace(noise_hold=self._noise_hold(now))

    def _noise_hold(self, now: Now) -> float:
        """Noise that changes at every step cancels itself, and never leads to a goal far from the start.

        Where rewards lead the way, noise that is held only upsets the policy.
        """
        hold = settings.FIRST_HOLD * max(1 - now.spent / settings.HOLD_SHARE, 0)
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

    def chores(self, collector: Any, learner: Learner, now: Now, rng: np.random.Generator) -> Iterator[None]:
        """With several envs, most of a rollout's replays are taken during its steps. So workers do not wait for them."""
        self._replayed, n_envs = 0.0, self.plan.facts.env.n_envs
        if n_envs == 1 or not self.state.q_critic or not self.state.replay_buffer or self.state.backlog:
            return
        back_up, due = self._teacher(collector.normalizations, learner, now, rng), 0.0
        while self.state.replay_buffer:  # A callback may drop it.
            due += settings.EARLY_SHARE * settings.REPLAYS * self._effort * n_envs
            if due >= settings.LEAST_LESSON:
                back_up(due)
                self._replayed, due = self._replayed + due, 0.0
            yield

    def fit(self, record: Rollout, learner: Learner, now: Now, rng: np.random.Generator) -> dict[str, float]:
        stats, new = super().fit(record, learner, now, rng), self.buffer.add_rollout(record, self.options.group_size)
        if not self.state.q_critic:
            step = self.buffer.back(np.zeros(1, int))
            inputs = self._inputs(learner, step.observations, step.actions[:, None])
            self.state.q_critic = new_q_function(settings.WIDTH, inputs.shape[1], learner.policy.action_space, rng)
        steps, self.state.backlog = min(self.state.backlog, settings.MOST_BACKLOG) + new, 0
        due = max(steps * settings.REPLAYS * self._effort - self._replayed, 1)
        back_up, backups = self._teacher(record.normalizations, learner, now, rng), math.ceil(due / settings.MOST_LESSON)
        return stats | {"train/q_loss": float(np.mean([back_up(due / backups) for _ in range(backups)]))}

    @property
    def _run_steps(self) -> float:
        return self.plan.length.total(timestep_cost(self.options.group_size, self.plan.facts.env))

    @property
    def _effort(self) -> float:
        return settings.effort(self._run_steps)

    def _teacher(
        self, normalizations: Sequence[Normalization], learner: Learner, now: Now, rng: np.random.Generator
    ) -> Callable[[float], float]:
        """:return: a function that fits the critic to new targets for so many remembered steps, and gives the loss"""
        assert self.state.q_critic
        critic, options = QFunction(self.state.q_critic), self.present_options(learner.policy)
        units = self._units(normalizations, options)

        def back_up(steps: float) -> float:
            lesson = self._lesson(critic, math.ceil(steps / settings.SEQUENCE / 2), learner, options, units, rng)
            return critic.fit(lesson, settings.MINIBATCH, now.value_learning_rate, settings.DECAY * self._effort**2, rng)

        return back_up

    def _has_sparse_rewards(self) -> bool:
        steps = self.buffer.back(np.arange(min(len(self.buffer), settings.RECENT)))
        return are_sparse(steps.rewards, steps.actions, self.plan.facts.action_space)

    def _units(self, normalizations: Sequence[Normalization], options: HybridOptions) -> Units:
        present = normalizations[-1].averaged() if normalizations else None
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
        (steps, are_siblings), shape = self.buffer.sequences(pairs, settings.SEQUENCE, rng), (-1, 2 * pairs)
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
        actions = sampler.sample(sampler.noise(rng, count(observations)))
        if isinstance(learner.policy.action_space, spaces.Box):
            actions = sampler.mode() + settings.TARGET_NOISE * (actions - sampler.mode())
        return critic(self._inputs(learner, observations, sampler.squash(actions)[:, None])).astype(np.float64) + units.level

    def judge(
        self, rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales, rng: np.random.Generator
    ) -> Estimate:
        """The batch holds the new states, and more from the replay buffer."""
        assert self.state.q_critic is not None
        critic, units, new = QFunction(self.state.q_critic), self._units(rollout.normalizations, options), len(rollout.rewards)
        earlier = max(round(settings.STATES * self._effort * new) - new, 0)
        observations, space = units.shown(self.buffer.states(new, earlier, rng)), learner.policy.action_space
        size = (
            settings.ALL_ACTIONS
            if isinstance(space, spaces.Discrete) and space.n <= settings.ALL_ACTIONS
            else settings.ACTIONS
        )
        _, actions, weights, *_ = propose(learner.distribution(observations), count(observations), size, 1, False, rng)
        values = critic(self._inputs(learner, observations, actions)).reshape(weights.shape).astype(np.float64)
        values = (values + units.level) / units.reward_std
        advantages = weighted_centered(values, weights) * (not self._is_waiting(learner.policy))
        if options.normalize_advantage:
            advantages /= advantage_scale(advantages, weights, critic.targets.std / units.reward_std, settings.NOISE_FLOOR)
        log_probs, returns = learner.log_probs(observations, actions), group_mean(values, weights)
        batch = Batch(observations, actions, log_probs, advantages, weights, learner.values(observations), returns)
        return Estimate(batch, spread_of(values))

    def _is_waiting(self, policy: Any) -> bool:
        """A clone or a correction is held to its start instead."""
        steps = settings.WAIT_SHARE * min(self._run_steps, settings.FULL_EFFORT_STEPS)
        return self.state.steps_since_cloning is None and self.steps_trained(policy) < steps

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


Q_CRITIC = register(Recipe("q_critic", settings.defaults, unused_without_branches, default_length, QCritic, settings.loss))
