"""The estimator for few steps: a critic of actions learns from all rollouts so far, and judges several for each state."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.collect.proposals import propose
from sb3_hybrid_grpo.data import Batch, Estimate, Rollout
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.q_function import QFunction, action_features, departures
from sb3_hybrid_grpo.maths import sizes
from sb3_hybrid_grpo.maths.advantages import advantage_scale, group_mean, lambda_targets, weighted_centered
from sb3_hybrid_grpo.maths.rewards import SPARSE_SHARE, credible_range, transform_rewards, value_level
from sb3_hybrid_grpo.maths.steering import SPENT
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.recipes.base import Task, Update
from sb3_hybrid_grpo.recipes.every_step import EveryStep
from sb3_hybrid_grpo.recipes.gae import Scales, are_sparse
from sb3_hybrid_grpo.recipes.replay_buffer import RECENT, ReplayBuffer, steps_of
from sb3_hybrid_grpo.recipes.statistics import spread_of
from sb3_hybrid_grpo.vec.observations import Observations, count

# The critic learns from this many remembered steps for each new one, in sequences, and makes its targets anew so often.
REPLAYS, SEQUENCE, BACKUPS = 48, 16, 4
# It catches up on at most this many steps of a cloning, with so many sequences in a backup.
MOST_BACKLOG, BACKLOG_SEQUENCES = 10_000, 64
# Beyond this budget there are fewer replays, so that learning takes no longer in all.
FULL_REPLAY_STEPS = 100_000
# The actions that are judged in each state, and the most of a Discrete space that are all judged.
ACTIONS, ALL_ACTIONS = 8, 16
# σ at the end of a run, as a share of the first.
LAST_STD = 0.2
# Each update takes at least this many states, so that the actor has enough gradient steps however short the rollout is.
STATES = 384
# The chance that a step keeps the last one's noise, at first, and the share of the run in which it falls to 0.
FIRST_HOLD, HOLD_SHARE = 0.95, 0.15
# Actions beyond the bounds are all alike to the critic, so nothing else would bring back a mean that it has pushed there.
SATURATION_COEF = 0.3
# In standard deviations of the critic's targets.
NOISE_FLOOR = 0.003


class Units(NamedTuple):
    """From the replay buffer's raw steps to what the networks are given now.

    The critic learns raw values less their ``level``, so no wrapper's statistics and no constant in the rewards move it.
    """

    shown: Callable[[Observations], Observations]
    rewards: Callable[[np.ndarray], np.ndarray]
    reward_std: float
    level: float


def _units_for(buffer: ReplayBuffer, rollout: Rollout, options: HybridOptions, scales: Scales, space: spaces.Space) -> Units:
    present = rollout.normalizations[-1].averaged() if rollout.normalizations else None
    reward_std, (low, high) = present.reward_std.item() if present else 1.0, credible_range(buffer.rewards)

    def rewards(raw: np.ndarray) -> np.ndarray:
        shown = raw.astype(np.float64).clip(low, high) / reward_std
        return transform_rewards(shown, options.reward_transform, scales.rewards.rms) * reward_std

    level = value_level(rewards(buffer.rewards).mean(), buffer.terminated.mean(), options.gamma)
    if level < 0 and _has_sparse_rewards(buffer, space):
        level = 0.0  # Too high, so that the states which the critic has not seen draw the policy on.
    return Units(present.shown if present else lambda raw: raw, rewards, reward_std, level)


def _has_sparse_rewards(buffer: ReplayBuffer, space: spaces.Space) -> bool:
    steps = buffer.back(np.arange(min(len(buffer), RECENT)))
    return are_sparse(steps.rewards, steps.actions, space)


class QCritic(EveryStep):
    name, longest_rollout, least_n_steps, min_groups = "q_critic", 450, 1, 1
    # It compares actions without branches, and learns no more from their steps than from real ones.
    least_steps_to_branch = sizes.FEW_STEPS

    @classmethod
    def defaults(cls, given: Mapping[str, Any], task: Task) -> dict[str, Any]:
        return super().defaults(given, task) | {"batch_size": 64, "n_epochs": 2, "gae_lambda": 0.4, "ent_coef": "lin_0.15"}

    def check(self) -> None:
        super().check()
        who, reason = f'learn_from="{self.name}"', 'that belongs to learn_from="every_step"'
        self.require(who, reason, advantage="group", use_sde=False)
        if self.options.use_masking:
            self.require(who, reason, use_masking=False)

    def remember(self, record: Rollout) -> None:
        self.state["backlog"] = self.state.get("backlog", 0) + self._add(record)

    def _add(self, record: Rollout) -> int:
        """:return: how many steps it had"""
        buffer, normalizations = ReplayBuffer(self.state.setdefault("replay_buffer", {})), record.normalizations
        if buffer.state.pop("as_shown", False) and normalizations:
            buffer.undo(normalizations[0].averaged())
        parts = [] if record.real is None else [steps_of(record.real, normalizations)]
        if record.lanes is not None:
            present = [each.averaged() for each in normalizations[-1:]]
            parts.append(steps_of(record.lanes, present * (len(record.lanes.rewards) + 1)))
        for steps in parts:
            buffer.add(steps)
        return sum(len(steps.rewards) for steps in parts)

    def judge(self, rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales) -> Estimate:
        """The batch holds the new states, and at least as many from the replay buffer."""
        new, buffer = self._add(rollout), ReplayBuffer(self.state["replay_buffer"])
        rng, units = self.host.rng(), _units_for(buffer, rollout, options, scales, self.task.action_space)
        step = buffer.back(np.zeros(1, int))
        example = self._inputs(learner, step.observations, step.actions[:, None])
        critic = QFunction(self.state.setdefault("q_critic", {}), example.shape[1], rng)
        replays = REPLAYS * min(FULL_REPLAY_STEPS / self._steps, 1)
        sequences, backups = math.ceil(new * replays / BACKUPS / SEQUENCE), BACKUPS
        if backlog := min(self.state.pop("backlog", 0), MOST_BACKLOG):
            sequences, backups = BACKLOG_SEQUENCES, math.ceil((backlog + new) * replays / BACKLOG_SEQUENCES / SEQUENCE)
        losses = [self._back_up(critic, buffer, sequences, learner, options, units) for _ in range(backups)]

        observations, space = units.shown(buffer.states(new, max(STATES - new, new), rng)), learner.policy.action_space
        size = ALL_ACTIONS if isinstance(space, spaces.Discrete) and space.n <= ALL_ACTIONS else ACTIONS
        _, actions, weights, *_ = propose(learner.distribution(observations), count(observations), size, 1, False, rng)
        values = critic(self._inputs(learner, observations, actions)).reshape(weights.shape).astype(np.float64)
        values = (values + units.level) / units.reward_std
        advantages = weighted_centered(values, weights)
        if options.normalize_advantage:
            advantages /= advantage_scale(advantages, weights, critic.targets.std / units.reward_std, NOISE_FLOOR)
        log_probs, returns = learner.log_probs(observations, actions), group_mean(values, weights)
        batch = Batch(observations, actions, log_probs, advantages, weights, learner.values(observations), returns)
        return Estimate(batch, spread_of(values) | {"train/q_loss": float(np.mean(losses))})

    def _back_up(
        self, critic: QFunction, buffer: ReplayBuffer, sequences: int, learner: Learner, options: HybridOptions, units: Units
    ) -> float:
        rng, shape = self.host.rng(), (-1, sequences)
        steps = buffer.sequences(sequences, SEQUENCE, rng)
        observations, next_observations = units.shown(steps.observations), units.shown(steps.following)
        sampler = learner.distribution(next_observations)
        next_actions = sampler.squash(sampler.sample(sampler.noise(rng, len(steps.rewards))))
        following = critic(self._inputs(learner, next_observations, next_actions[:, None])).astype(np.float64)
        following = (following + units.level) * ~steps.terminated
        rewards, following, linked = (each.reshape(shape) for each in (units.rewards(steps.rewards), following, steps.linked))
        targets = lambda_targets(rewards, following, linked, options.gamma, options.gae_lambda).ravel() - units.level
        rate = self.now(options.learning_rate if options.value_learning_rate is None else options.value_learning_rate)
        return critic.fit(self._inputs(learner, observations, steps.actions[:, None]), targets, rate, rng)

    def _inputs(self, learner: Learner, observations: Observations, actions: np.ndarray) -> np.ndarray:
        """The critic's, with a row for each of the actions, of shape (N, K, A)."""
        space, size = learner.policy.action_space, actions.shape[1]
        rows = actions.reshape(-1, actions.shape[2])
        if self._is_clone and isinstance(space, spaces.Box):
            # A controller's action follows from the state, and the critic would credit the one with the other's worth.
            own = learner.distribution(observations).mode().repeat(size, axis=0)
            features = departures(space, rows, own) / np.exp(self.state["reference"]["log_std"])
        else:
            features = action_features(space, rows)
        return np.hstack([learner.features(observations).repeat(size, axis=0), features], dtype=np.float32)

    @property
    def _is_clone(self) -> bool:
        return self.steps_since_cloning < math.inf

    @property
    def noise_hold(self) -> float:
        """Noise that changes at every step cancels itself, and never leads to a goal far from the start.

        Where rewards lead the way, noise that is held only upsets the policy.
        """
        hold = FIRST_HOLD * max(1 - self.now(SPENT) / HOLD_SHARE, 0)
        if not hold or "replay_buffer" not in self.state or self._is_clone:
            return 0.0
        buffer = ReplayBuffer(self.state["replay_buffer"])
        if buffer.terminated.any():  # Only then does a reward's sign mean anything. Those above 0 lead the way.
            return hold if (buffer.rewards > 0).mean() <= SPARSE_SHARE else 0.0
        return hold if _has_sparse_rewards(buffer, self.task.action_space) else 0.0

    @property
    def _steps(self) -> float:
        return min(
            max(self.task.steps_before + self.task.steps(self.cost(self.options.group_size, self.task)), 1), sizes.FEW_STEPS
        )

    @property
    def _schedules_std(self) -> bool:
        """The critic has seen only actions near the policy's, so σ would shrink until it learned nothing."""
        return {"learning_rate", "ent_coef"} <= set(self.derived)

    def before_rollout(self, policy: Any) -> None:
        if self._schedules_std and isinstance(policy.action_space, spaces.Box) and policy.log_std.requires_grad:
            first = self.state.setdefault("first_log_std", policy.log_std.detach().cpu().clone())
            policy.log_std.detach().copy_(first + self.now(SPENT) * math.log(LAST_STD))

    def update(self, policy: Any, rate: float) -> Update:
        update = super().update(policy, rate)
        settings = update.settings._replace(std_rate=0.0) if self._schedules_std else update.settings
        return update._replace(settings=settings, objective=update.objective._replace(saturation_coef=SATURATION_COEF))
