"""The training that it takes to first solve a classic-control task."""

from contextlib import suppress
from functools import cache

import gymnasium as gym
import numpy as np

from sb3_hybrid_grpo.compare.jobs import EVALUATION_SEED
from sb3_hybrid_grpo.compare.training import CurveCallback, experiment
from sb3_hybrid_grpo.run.budget import Budget
from sb3_hybrid_grpo.simulators.classic import ClassicEnv
from sb3_hybrid_grpo.simulators.equations import TASKS
from sb3_hybrid_grpo.zoo import entries

EPISODES, MOST_SECONDS = 100, 30
FIRST_EVALUATION, EVALUATION_GROWTH = 128, 1.1


class Over(Exception):
    pass


@cache
def starts_of(env_id):
    env, observations, states = gym.make(env_id), [], []
    for episode in range(EPISODES):
        observations.append(env.reset(seed=EVALUATION_SEED + episode)[0])
        states.append(env.unwrapped.state)
    return np.array(observations), np.array(states, float).T, ClassicEnv(env).model()


def mean_return(model, env_id):
    """Of the deterministic policy. The array code plays the episodes, which would otherwise take longer than the training."""
    observations, states, (kind, parameters) = starts_of(env_id)
    shown = model.get_vec_normalize_env().normalize_obs if model.get_vec_normalize_env() else np.asarray
    total, running = 0.0, np.ones(EPISODES, bool)
    for _ in range(gym.spec(env_id).max_episode_steps):
        actions = model.predict(shown(observations), deterministic=True)[0]
        states, rows, rewards, terminated = TASKS[kind].step(parameters, np.array(states), actions, np.zeros(EPISODES))
        total += rewards[running].sum()
        observations, running = np.array(rows, np.float32).T, running & ~terminated
        if not running.any():
            break
    return float(total) / EPISODES


def first_solution(algo, env_id, entry, threshold, seed):
    """:return: the first point of the curve at the threshold, or else its last"""

    def score(model):
        last = getattr(curve, "points", [])[-1:]
        if last and (last[0].score >= threshold or last[0].seconds >= MOST_SECONDS):
            raise Over
        return mean_return(model, env_id)

    curve = CurveCallback(score, FIRST_EVALUATION, EVALUATION_GROWTH)
    with experiment(algo, env_id, entries.completed(algo, entry), seed) as (model, manager), suppress(Over):
        curve.run(model, Budget(manager.n_timesteps))
    return curve.points[-1]._asdict()


def first_solutions(algo, env_id, entry, threshold, seeds):
    first_solution(algo, env_id, entry, -np.inf, 0)  # It pays for the imports that come late.
    return [first_solution(algo, env_id, entry, threshold, seed) for seed in seeds]
