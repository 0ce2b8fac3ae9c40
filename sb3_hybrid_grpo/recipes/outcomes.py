"""The estimator of GRPO and MaxRL: every step of an episode gets the advantage of its outcome within its group."""

from itertools import compress

import numpy as np

from sb3_hybrid_grpo.data import Batch, EpisodeGroups, Estimate
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.maths.groups import group_advantages, has_signal
from sb3_hybrid_grpo.maths.losses import step_weights
from sb3_hybrid_grpo.options import EpisodeOptions
from sb3_hybrid_grpo.recipes.statistics import of_episodes
from sb3_hybrid_grpo.vec.observations import concatenate


def estimate(record: EpisodeGroups, learner: Learner, options: EpisodeOptions) -> Estimate:
    groups, outcomes = record.groups, record.outcomes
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
