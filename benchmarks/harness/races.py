"""Single runs with their curves, and how a policy is scored in them."""

import math
from functools import cache
from itertools import takewhile
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import sync_envs_normalization

from benchmarks.harness import THRESHOLDS, lost_sales
from benchmarks.harness.cache import cached
from sb3_hybrid_grpo.compare.jobs import EVALUATION_SEED
from sb3_hybrid_grpo.compare.training import CurveCallback, Point, experiment
from sb3_hybrid_grpo.evaluation import own_random_numbers
from sb3_hybrid_grpo.run.budget import simulator_steps_of
from sb3_hybrid_grpo.simulators.classic import ClassicEnv
from sb3_hybrid_grpo.simulators.equations import TASKS
from sb3_hybrid_grpo.zoo import entries
from sb3_hybrid_grpo.zoo.budgets import budget_of

# A score is held if every evaluation meets it until the run has taken this many times the simulator steps.
HOLD = 1.5
CURVE_EPISODES = 10


class ScaledReward(gym.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


def held_from(points, target):
    """The first point of the first streak that held, or else of the streak that the run ended in."""
    for end in range(1, len(points) + 1):
        streak = list(takewhile(lambda point: point.score is not None and point.score >= target, reversed(points[1:end])))
        if streak and streak[0].simulator_steps >= HOLD * streak[-1].simulator_steps:
            return streak[-1], True
    return (streak[-1] if streak else None), False


class Race(CurveCallback):
    """Evaluates from 8,192 simulator steps on, every 15%, until the target is held or the time is up.

    :param finish: then train on to the end of the budget
    """

    def __init__(self, score, target, max_seconds, finish):
        super().__init__(score, 8192, 1.15)
        self.target, self.max_seconds, self.finish, self.racing = target, max_seconds, finish, target is not None

    def _on_rollout_start(self):
        steps = simulator_steps_of(self.model)
        late = self.budget.seconds >= self.max_seconds
        if self.racing and (late or steps >= self.next_evaluation):
            while self.next_evaluation <= steps:
                self.next_evaluation *= self.growth
            self._evaluate()
            self.racing = not late and not held_from(self.points, self.target)[1]

    def _evaluate(self):
        if self.racing or self.finish:
            super()._evaluate()

    def _on_step(self):
        return self.racing or self.finish


@cache
def evaluation_starts(env_id):
    env = gym.make(env_id)
    observations, states = zip(
        *[(env.reset(seed=EVALUATION_SEED + i)[0], env.unwrapped.state) for i in range(100)], strict=True
    )
    return np.array(observations), np.array(states, dtype=float).T, ClassicEnv(env).model(), env.spec.max_episode_steps


def classic_return(model, env_id):
    """Of the deterministic policy from 100 fixed starts. On the array code, or it would take most of the time."""
    observations, states, (kind, parameters), limit = evaluation_starts(env_id)
    returns, running, normalizer = np.zeros(100), np.ones(100, bool), model.get_vec_normalize_env()
    for _ in range(limit):
        actions = model.predict(normalizer.normalize_obs(observations) if normalizer else observations, deterministic=True)[0]
        states, observations, rewards, terminated = TASKS[kind].step(parameters, np.array(states), actions, np.zeros(100))
        observations = np.array(observations, np.float32).T
        returns, running = returns + rewards * running, running & ~terminated
        if not running.any():
            break
    return float(returns.mean())


def mean_return(model, venv, episodes):
    """Of the deterministic policy. For LostSales-v0 it is minus the exact percentage over the optimal cost."""
    if (env_id := venv.get_attr("spec")[0].id) == "LostSales-v0":
        return -lost_sales.percent_over_optimum(model)
    if env_id in THRESHOLDS:
        return classic_return(model, env_id)
    if model.get_vec_normalize_env() is not None:
        sync_envs_normalization(model.env, venv)
    venv.seed(EVALUATION_SEED)
    with own_random_numbers(model, EVALUATION_SEED):
        return float(evaluate_policy(model, venv, episodes)[0])


class Run(NamedTuple):
    """:param final_episodes: train to the end of the entry's budget, and score the last point on so many episodes"""

    name: str
    env_id: str
    seed: int
    entry: dict
    algo: str = "hybrid_grpo"
    target: float | None = None
    max_seconds: float = math.inf
    final_episodes: int = 0

    def points(self):
        return [Point(*point) for point in self._train()]

    @cached
    def _train(self):
        entry = entries.completed(self.algo, self.entry)
        with experiment(self.algo, self.env_id, entry, self.seed) as (model, manager):
            with own_random_numbers(model, EVALUATION_SEED):
                venv = manager.create_envs(CURVE_EPISODES, eval_env=True)

            def score(model):
                return mean_return(model, venv, CURVE_EPISODES) if race.racing and model.num_timesteps else None

            race = Race(score, self.target, self.max_seconds, finish=bool(self.final_episodes))
            points = race.run(model, budget_of(entry))
            if self.final_episodes:
                points[-1] = points[-1]._replace(score=mean_return(model, venv, self.final_episodes))
        return points
