"""Fitting a policy to examples: its actor, its exploration and its critic."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.utils import update_learning_rate

from sb3_hybrid_grpo.data import Batch
from sb3_hybrid_grpo.estimators.base import Estimator
from sb3_hybrid_grpo.estimators.losses import Loss
from sb3_hybrid_grpo.learners.action_units import range_of
from sb3_hybrid_grpo.learners.base import Gradients, Learner, Outputs, StepSettings
from sb3_hybrid_grpo.learners.distributions import Distribution
from sb3_hybrid_grpo.learners.guards import undone_on_divergence
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.maths import imitation as maths
from sb3_hybrid_grpo.maths.action_range import action_range
from sb3_hybrid_grpo.policies import env_actions, policy_actions
from sb3_hybrid_grpo.vec.masks import split
from sb3_hybrid_grpo.vec.observations import Observations, count, take

RATE, MINIBATCH, STAGES = 0.005, 128, 5
# The gradient steps of one fit of the actor: so many passes, within these limits.
PASSES, LEAST_STEPS, MOST_STEPS = 20, 500, 4000
# The critic makes its targets anew so often, and takes so many gradient steps on each.
BACKUPS, CRITIC_STEPS = 8, 100
# The chance that a clone with discrete actions tries another than its likeliest.
EXPLORING = 0.1
# The rows that are given to the networks at once.
CHUNK = 2048
# The observations that are kept as a sample of what the clone has learned.
SAMPLE = 100


class Examples(NamedTuple):
    inputs: Observations  # as the policy sees them now, with any masks
    actions: np.ndarray  # as the env takes them

    def select(self, rows: Any) -> "Examples":
        return Examples(take(self.inputs, rows), self.actions[rows])


class Outcome(NamedTuple):
    match: float  # on states that the clone had not learned yet
    steps: int = 0
    episodes: int = 0  # that ended in them
    has_memory: bool = False  # whether the controller gave other actions when it was asked again


class Clone:
    """:param keeps_std: whether the user has chosen σ"""

    def __init__(self, learner: Learner, rng: np.random.Generator, keeps_std: bool) -> None:
        self.learner, self.policy, self.rng = learner, learner.policy, rng
        self.space, self.temperature = self.policy.action_space, 1.0
        self.has_plain_std = (
            type(self.policy.action_dist) is DiagGaussianDistribution and type(self.policy.action_net) is th.nn.Linear
        )
        self.keeps_std = keeps_std
        self.sample: Observations | None = None

    def fit(self, examples: Examples) -> None:
        """By maximum likelihood."""
        targets = policy_actions(self.policy, examples.actions)[:, None]
        some = take(examples.inputs, self.rng.permutation(len(targets))[:CHUNK])
        self.sample = take(some, np.arange(min(len(targets), SAMPLE)))
        if not isinstance(self.space, spaces.Box):
            self._fit_actor(examples.inputs, targets)
            if isinstance(sampler := self.learner.distribution(some), Distribution):
                self.temperature = maths.temperature_for(partial(_strays, sampler), EXPLORING)
            return
        bounds = action_range(self.space.low, self.space.high)
        std = maths.exploring_std(examples.actions.reshape(len(targets), -1), bounds.low, bounds.high)
        if self.has_plain_std:
            center, unit = targets.mean(axis=(0, 1)), std.astype(np.float32) / maths.STD_SHARE
            with self._standardized(center, unit, self.learner.distribution(some).mode().mean(axis=0)):
                self._fit_actor(examples.inputs, (targets - center) / unit)
            if not self.keeps_std:
                self.policy.log_std.detach().copy_(th.from_numpy(np.log(std)))
        else:  # Any other distribution learns its width from a pair on either side.
            pairs = examples.actions[:, None] + np.stack([std, -std]).reshape(2, *self.space.shape)
            targets = policy_actions(self.policy, pairs.reshape(-1, *self.space.shape)).reshape(len(targets), 2, -1)
            self._fit_actor(examples.inputs, targets)

    @contextmanager
    def _standardized(self, center: np.ndarray, unit: np.ndarray, own_center: np.ndarray) -> Iterator[None]:
        """In here the actor puts out standardised actions, so that it can learn those of any size."""
        weight, bias, log_std = (each.detach() for each in (*self.policy.action_net.parameters(), self.policy.log_std))
        shift, scale, own_shift = (th.from_numpy(each).to(bias) for each in (center, unit, own_center))
        before = log_std.clone()
        weight.div_(scale[:, None])
        bias.sub_(own_shift).div_(scale)
        log_std.zero_()
        yield
        weight.mul_(scale[:, None])
        bias.mul_(scale).add_(shift)
        log_std.copy_(before)

    def _fit_actor(self, inputs: Observations, targets: np.ndarray) -> None:
        observations, masks = split(inputs)
        ones = np.ones(targets.shape[:2])
        batch = Batch(observations, targets, ones, ones, ones, action_masks=masks)
        steps = min(max(PASSES * len(targets) // MINIBATCH, LEAST_STEPS), MOST_STEPS)
        settings, actions = StepSettings(RATE, None, 1.0, False), range_of(self.policy)
        if self.has_plain_std:
            settings = settings._replace(std_rate=0.0)
        elif actions is not None:
            settings = settings._replace(action_unit=actions.unit)
        self._descend(batch, _likelihood, settings, steps)

    def fit_critic(self, estimator: Estimator, loss: Loss, record: Any) -> None:
        """:param record: of the estimator's ``plain_collector``"""
        settings = StepSettings(0.0, RATE, estimator.options.max_grad_norm, clip_separately=True)
        for _ in range(BACKUPS):
            batch = estimator.value_targets(record, self.learner)
            observations, masks = split(batch.observations)
            batch = batch._replace(observations=observations, action_masks=masks)
            with loss.objective_for(self.policy, estimator.state.targets) as objective:
                self._descend(batch, partial(_gradients, objective), settings, CRITIC_STEPS)

    def _descend(self, batch: Batch, loss: Callable[[Outputs, Batch], Gradients], settings: StepSettings, steps: int) -> None:
        """At rates that fall from those of the settings. The optimizer keeps no memory of this loss."""
        self.policy.optimizer.state.clear()
        for stage in range(STAGES):
            share = math.cos(math.pi / 2 * stage / (STAGES - 0.5)) ** 2
            critic_rate = settings.critic_rate and settings.critic_rate * share
            now = settings._replace(actor_rate=settings.actor_rate * share, critic_rate=critic_rate)
            update_learning_rate(self.policy.optimizer, now.actor_rate)
            with undone_on_divergence(self.policy, RATE), self.learner.updating(now):
                for rows in self.rng.integers(len(batch.actions), size=(steps // STAGES, MINIBATCH)):
                    self.learner.step(loss(self.learner.forward(minibatch := batch.select(rows)), minibatch))
        self.policy.optimizer.state.clear()

    def act(self, inputs: Observations, exploring: np.ndarray) -> np.ndarray:
        """:param exploring: the rows that do not just take the likeliest action
        :return: as the policy draws them
        """
        sampler = self.learner.distribution(inputs)
        if isinstance(sampler, Distribution):
            sampler = sampler.tempered(self.temperature)
        drawn = sampler.sample(sampler.noise(self.rng, len(exploring)))
        return sampler.squash(np.where(exploring[:, None], drawn, sampler.mode()))

    def match(self, examples: Examples) -> float:
        """See ``maths.imitation.match``."""
        chunks = [take(examples.inputs, slice(row, row + CHUNK)) for row in range(0, len(examples.actions), CHUNK)]
        own = np.concatenate([self.act(chunk, np.zeros(count(chunk), bool)) for chunk in chunks])
        rows = [each.reshape(len(own), -1) for each in (env_actions(self.policy, own), examples.actions)]
        return maths.match(*rows, *((self.space.low, self.space.high) if isinstance(self.space, spaces.Box) else ()))

    def settle(self) -> None:
        """Make the temperature part of the weights, which leaves the likeliest actions as they are. The scaling stays too."""
        for parameter in self.policy.action_net.parameters():
            parameter.detach().div_(self.temperature)
        self.temperature = 1.0
        if self.policy.scaler:
            self.policy.scaler.keep()


def _gradients(objective: Objective, outputs: Outputs, batch: Batch) -> Gradients:
    return objective(outputs, batch)[1]


def _likelihood(outputs: Outputs, batch: Batch) -> Gradients:
    return Gradients(
        np.full(outputs.log_probs.shape, -1 / outputs.log_probs.size), np.zeros(len(batch.actions)), None, None, None
    )


def _strays(sampler: Distribution, temperature: float) -> float:
    return 1 - float(np.exp(sampler.tempered(temperature).log_prob(sampler.mode()[:, None])).mean())
