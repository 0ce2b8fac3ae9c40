"""PPO's estimator: one action in each state, judged by GAE along its trajectory."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.data import Batch, Estimate, Experience, Rollout
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.q_function import action_features
from sb3_hybrid_grpo.maths.advantages import gae
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.maths.rewards import tells_of_state, transform_rewards
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.vec.observations import by_trajectory, map_arrays


class Scales(NamedTuple):
    """The running statistics of the real rewards, and of the critic's targets."""

    rewards: Moments
    targets: Moments
    credible: tuple[float, float] = (-np.inf, np.inf)  # the range to which rewards are clipped


def transformed(rewards: np.ndarray, options: HybridOptions, scales: Scales) -> np.ndarray:
    flat = rewards.ravel().clip(*scales.credible)
    return transform_rewards(flat, options.reward_transform, scales.rewards.rms).reshape(rewards.shape)


def are_sparse(rewards: np.ndarray, actions: np.ndarray, space: spaces.Space) -> bool:
    """:param actions: a row for each reward, as the policy drew them"""
    features = action_features(space, actions) if isinstance(space, spaces.Box) else np.zeros((len(rewards), 0))
    return not tells_of_state(rewards, features)


def gae_batch(
    experience: Experience, learner: Learner, options: HybridOptions, scales: Scales, deltas: np.ndarray | None = None
) -> Batch:
    """The steps, trajectory by trajectory, with the GAE of ``deltas``, which by default are their own one-step errors."""
    observations, actions = map_arrays(by_trajectory, experience.observations), by_trajectory(experience.actions)[:, None]
    values, steps = learner.values(observations), len(experience.rewards)
    if deltas is None:
        following = following_values(experience, learner, values)
        rewards = transformed(experience.rewards.astype(np.float64), options, scales)
        deltas = by_trajectory(rewards + options.gamma * following) - values
    advantages = by_trajectory(gae(deltas.reshape(-1, steps).T, experience.dones, options.gamma * options.gae_lambda))
    log_probs = learner.log_probs(observations, actions)
    return Batch(observations, actions, log_probs, advantages[:, None], np.ones(log_probs.shape), values, values + advantages)


def judge_real_steps(rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales) -> Estimate:
    return Estimate(gae_batch(rollout.played, learner, options, scales).only(rollout.played.taken), {})


def following_values(experience: Experience, learner: Learner, values: np.ndarray | None = None) -> np.ndarray:
    """V(s') of each step, which is 0 after termination. Shape (steps, trajectories).

    :param values: V(s), trajectory by trajectory, if the caller has them
    """
    if values is None:
        values = learner.values(map_arrays(by_trajectory, experience.observations))
    later = values.reshape(-1, len(experience.rewards)).T[1:]
    following = np.vstack([later, learner.values(experience.last_observations)]) * ~experience.dones
    if experience.truncated.any():
        following[experience.truncated] = learner.values(experience.final_observations)
    return following
