"""The estimator of GRPO and MaxRL: every step of an episode gets the advantage of its outcome within its group."""

import math
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.base import Collector
from sb3_hybrid_grpo.collect.episodes.groups import EpisodeCollector
from sb3_hybrid_grpo.collect.episodes.judge import Judge
from sb3_hybrid_grpo.collect.episodes.stream import StreamCollector
from sb3_hybrid_grpo.collect.episodes.waves import WaveCollector
from sb3_hybrid_grpo.collect.evaluate import Scoring
from sb3_hybrid_grpo.collect.starts import DEFAULT_MAX_EPISODE_STEPS
from sb3_hybrid_grpo.data import Batch, EpisodeGroups, Estimate
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.estimators.base import Appraisal, Estimator
from sb3_hybrid_grpo.estimators.losses import episode_loss
from sb3_hybrid_grpo.estimators.statistics import of_episodes
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.maths.adaptive_rate import DESIRED_KL
from sb3_hybrid_grpo.maths.groups import group_advantages, has_signal
from sb3_hybrid_grpo.maths.losses import step_weights
from sb3_hybrid_grpo.maths.sizes import MANY_ENVS, ROLLOUT_STEPS
from sb3_hybrid_grpo.options import EpisodeOptions
from sb3_hybrid_grpo.plan.facts import Facts, Length
from sb3_hybrid_grpo.plan.recipe import FITTED, USUAL, Defaults, Given, Recipe, because
from sb3_hybrid_grpo.vec.observations import concatenate
from sb3_hybrid_grpo.vec.workers import time_limit_of

DEFAULT_TIMESTEPS = 150_000


def is_maxrl(given: Given) -> bool:
    """No other algorithm has the option ``critic``."""
    return "critic" in given


def defaults(given: Given, facts: Facts) -> Defaults:
    n_envs = facts.env.n_envs
    if given["group_size"] == 1 and not given.get("critic"):
        way_out = " With critic=True, one is enough." if is_maxrl(given) else ""
        raise OptionError(f"group_size=1 is not valid: it must be at least 2, or there is nothing to compare.{way_out}")
    if given["scale_rewards"] is None:
        raise OptionError('scale_rewards=None is not valid here. For no scaling, use "none".')
    weights, functions = given["reward_weights"], given["reward_funcs"] or ()
    if weights is not None and len(weights) != len(functions):
        raise OptionError(f"There are {len(weights)} reward_weights for {len(functions)} reward_funcs.")
    # A larger group brings MaxRL closer to the log-likelihood. With very many envs it would leave too few updates.
    group_size = min(max(ROLLOUT_STEPS // n_envs, 2), 8) * (2 if is_maxrl(given) else 1)
    n_steps = math.ceil(max(facts.length.rollout_steps(ROLLOUT_STEPS), 1) / n_envs)
    return {
        **because(FITTED, group_size=group_size, n_steps=n_steps),
        **because(USUAL, batch_size=1024, n_epochs=4, gamma=0.99, gae_lambda=0.95, clip_range=0.2, ent_coef=0.0),
        **because(USUAL, learning_rate="lin_0.003_0.0003", desired_kl=DESIRED_KL, final_std_ratio="learned"),
    }


def unused(options: EpisodeOptions, facts: Facts) -> dict[str, str]:
    names = dict.fromkeys(("gae_lambda", "vf_coef", "clip_range_vf"), "there is no critic")
    names["normalize_advantage"] = "scale_rewards says how advantages are scaled"
    if options.gamma != 1:
        names["gamma"] = "outcomes are not discounted"
    if not options.dynamic_sampling:
        names["max_resamples"] = "dynamic_sampling is False"
    return names


def default_length(options: EpisodeOptions, facts: Facts) -> Length:
    """A rollout holds a group from each env, so many envs need a longer run."""
    growth = facts.env.n_envs * options.group_size / MANY_ENVS
    return Length(simulator_steps=round(DEFAULT_TIMESTEPS * growth**0.9)) if growth > 1 else Length(DEFAULT_TIMESTEPS)


class Outcomes(Estimator[EpisodeOptions]):
    has_critic, plain_collector = False, StreamCollector

    @property
    def collector(self) -> type[Collector]:
        return WaveCollector if self.plan.facts.env.is_vector_env else EpisodeCollector

    def prepare(self, policy: Any) -> None:
        if self.options.use_sde and policy.scaler:
            # The noise is a function of the features. If they span only what early episodes saw, it leads no further.
            policy.scaler.try_bounds(policy.observation_space)
        self.use_soap(policy)
        if type(optimizer := policy.optimizer) is th.optim.Adam and "optimizer_kwargs" not in self.options.policy_kwargs:
            # "dr_grpo" divides by the longest possible episode, so the gradient of short ones may fall below SB3's 1e-5.
            optimizer.defaults["eps"] = optimizer.param_groups[0]["eps"] = 1e-8

    def estimate(self, record: EpisodeGroups, learner: Learner, rng: np.random.Generator) -> Estimate:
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

    def warnings(self, record: EpisodeGroups) -> Iterator[str]:
        if self.options.importance_sampling_level != "step" and self.options.loss_type != "grpo":
            yield (
                f'With loss_type="{self.options.loss_type}", an episode\'s ratio is weighted by its length, '
                'which is not GSPO\'s objective. For that, pass loss_type="grpo".'
            )

    def scoring(self, venv: VecEnv) -> Scoring:
        usual, cut = super().scoring(venv), self.options.max_episode_steps
        if not self.options.is_judged:
            return usual._replace(cut=cut)
        judge = Judge(self.options)
        cut = cut or time_limit_of(venv) or DEFAULT_MAX_EPISODE_STEPS
        return usual._replace(cut=cut, judge=lambda episode: judge(episode)[0])

    def appraisal(self, learner: Learner) -> Appraisal:
        if self.options.is_judged:
            raise OptionError(
                "The planner goes by the env's rewards, but this model has learned from success or reward_funcs. "
                "Have the env pay the outcome as its reward, and set those options to None."
            )
        return Appraisal(1.0, np.asarray, None)


OUTCOMES = Recipe("outcomes", defaults, unused, default_length, Outcomes, episode_loss)
