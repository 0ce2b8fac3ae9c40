"""The estimator of GRPO and MaxRL: every step of an episode gets the advantage of its outcome within its group."""

import math
from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
import torch as th

from sb3_hybrid_grpo.collect.base import Collector
from sb3_hybrid_grpo.collect.episodes.groups import EpisodeCollector
from sb3_hybrid_grpo.collect.episodes.stream import StreamCollector
from sb3_hybrid_grpo.collect.episodes.waves import WaveCollector
from sb3_hybrid_grpo.data import Batch, EpisodeGroups, Estimate
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.maths import sizes
from sb3_hybrid_grpo.maths.groups import group_advantages, has_signal
from sb3_hybrid_grpo.maths.losses import step_weights
from sb3_hybrid_grpo.options import EpisodeOptions
from sb3_hybrid_grpo.recipes.base import ROLLOUT_STEPS, Appraisal, Recipe, Task, Update
from sb3_hybrid_grpo.recipes.statistics import of_episodes
from sb3_hybrid_grpo.vec.observations import concatenate


class Outcomes(Recipe[EpisodeOptions]):
    has_critic, plain_collector = False, StreamCollector

    @classmethod
    def defaults(cls, given: Mapping[str, Any], task: Task) -> dict[str, Any]:
        rollout = task.rollout_steps(ROLLOUT_STEPS)
        # A larger group brings MaxRL closer to the log-likelihood. With very many envs it would leave too few updates.
        size = min(max(ROLLOUT_STEPS // task.n_envs, 2), 8) * (2 if "critic" in given else 1)
        return {
            "learning_rate": "lin_0.003_0.0003",  # the ceiling under which the actor's is steered
            "n_steps": math.ceil(max(rollout, 1) / task.n_envs),
            "batch_size": 1024,
            "n_epochs": 4,
            "gamma": 0.99,
            "gae_lambda": 0.95,
            "clip_range": 0.2,
            "ent_coef": 0.0,
            "group_size": size,
        }

    @classmethod
    def default_timesteps(cls, group_size: int | None) -> int:
        return 150_000

    def default_steps(self) -> float | None:
        """A rollout holds a group from each env, or without groups a stretch."""
        growth = self.task.n_envs * self.options.group_size / sizes.MANY_ENVS
        return self.default_timesteps(None) * growth**0.9 if growth > 1 else None

    def check(self) -> None:
        options = self.options
        if options.group_size < 2 and not self.has_critic:
            way_out = " With critic=True, one is enough." * hasattr(options, "critic")
            raise OptionError(f"group_size=1 is not valid: it must be at least 2, or there is nothing to compare.{way_out}")
        if options.scale_rewards is None:
            raise OptionError('scale_rewards=None is not valid here. For no scaling, use "none".')
        if (weights := options.reward_weights) is not None and len(weights) != len(options.reward_funcs or ()):
            raise OptionError(f"There are {len(weights)} reward_weights for {len(options.reward_funcs or ())} reward_funcs.")

    @property
    def collector(self) -> type[Collector]:
        return WaveCollector if self.task.batched else EpisodeCollector

    def prepare(self, policy: Any) -> None:
        if self.options.use_sde and policy.scaler:
            # The noise is a function of the features. If they span only what early episodes saw, it leads no further.
            policy.scaler.try_bounds(policy.observation_space)
        self.use_soap(policy)
        if type(optimizer := policy.optimizer) is th.optim.Adam and "optimizer_kwargs" not in self.options.policy_kwargs:
            # "dr_grpo" divides by the longest possible episode, so the gradient of short ones may fall below SB3's 1e-5.
            optimizer.defaults["eps"] = optimizer.param_groups[0]["eps"] = 1e-8

    def estimate(self, record: EpisodeGroups, learner: Learner) -> Estimate:
        batch, stats = self.judge(record, learner)
        return Estimate(self.with_reference(batch, learner, len(batch.actions)), stats)

    @property
    def has_reference(self) -> bool:
        """From the first rollout on, even where a schedule begins at 0."""
        return super().has_reference or self.options.beta != 0

    @property
    def beta(self) -> float:
        return super().beta + self.now(self.options.beta)

    def judge(self, record: EpisodeGroups, learner: Learner) -> Estimate:
        options, groups, outcomes = self.options, record.groups, record.outcomes
        if options.dynamic_sampling and (signal := has_signal(outcomes)).any():
            groups, outcomes = list(compress(groups, signal)), outcomes[signal]

        advantages = group_advantages(outcomes, options.scale_rewards, options.leave_one_out).ravel()
        played = [episode for group in groups for episode in group]
        lengths = np.array([len(episode.actions) for episode in played])
        episodes = np.repeat(np.arange(len(played)), lengths)
        observations = concatenate([episode.observations for episode in played])
        actions = np.concatenate([episode.actions for episode in played])
        weights = step_weights(lengths, options.loss_type, record.max_length)
        log_probs = learner.log_probs(observations, actions)
        batch = Batch(observations, actions, log_probs, advantages[episodes, None], weights[episodes, None], episodes=episodes)
        return Estimate(batch, of_episodes(record))

    def appraisal(self, learner: Learner) -> Appraisal:
        if self.options.is_judged:
            raise OptionError(
                "The planner goes by the env's rewards, but this model has learned from success or reward_funcs. "
                "Have the env pay the outcome as its reward, and set those options to None."
            )
        return Appraisal(1.0, np.asarray, None)

    def update(self, policy: Any, rate: float) -> Update:
        options = self.options
        by_episode = options.importance_sampling_level != "step"
        if by_episode and options.loss_type != "grpo":
            self.notices.warn(
                f'With loss_type="{options.loss_type}", an episode\'s ratio is weighted by its length, '
                'which is not GSPO\'s objective. For that, pass loss_type="grpo".'
            )
        objective = Objective(
            clip_range=self.now(options.clip_range),
            clip_range_high=self.now(options.clip_range if options.clip_range_high is None else options.clip_range_high),
            ent_coef=self.now(options.ent_coef),
            beta=self.beta,
            importance_sampling_level=options.importance_sampling_level,
        )
        settings = StepSettings(rate, None, options.max_grad_norm, clip_separately=False)
        return Update(objective, settings, target_kl=self.target_kl(), whole_episodes=by_episode)
