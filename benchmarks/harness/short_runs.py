"""Runs on a budget of steps: training, scoring, and one run for each seed."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import gymnasium as gym
import numpy as np

from benchmarks.harness import SEEDS
from benchmarks.harness.cache import cached
from benchmarks.harness.lost_sales import percent_over_optimum
from benchmarks.harness.measuring import in_subprocess
from examples.simpy_queue import Staffing
from sb3_hybrid_grpo import HybridGRPO

FIRST_EPISODE, EPISODES = 10**6, 20
# TargetGym's. The defaults were tuned on the first five alone.
TUNED_ON = ("cstr", "ph_neutralization", "four_tank", "boiler_drum", "plane3d_heading")
HELD_OUT = ("distillation", "hvac", "wind_turbine", "plane_sine", "cement_kiln")


def play(env, new_policy, seeds, cost=None):
    """:return: the mean return and the mean cost"""
    totals = np.zeros(2)
    for seed in seeds:
        observation, is_over, act = env.reset(seed=seed)[0], False, new_policy()
        while not is_over:
            observation, reward, terminated, truncated, info = env.step(act(observation))
            totals, is_over = totals + np.array([reward, info.get(cost, 0)]), terminated or truncated
    return (totals / len(seeds)).tolist()


def policy_of(model, env):
    """For one episode."""
    state = None

    def act(observation):
        nonlocal state
        masks = env.action_masks() if model.use_masking else None
        action, state = model.predict(observation, state, np.array([state is None]), True, masks)
        return action

    return act


def train(env, steps, seed, **options):
    """:return: the model, and what it cost"""
    model, started = HybridGRPO("MlpPolicy", env, seed=seed, **options), time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.learn(simulator_steps=steps)
    seconds = time.process_time() - started
    return model, {"steps": model.num_simulator_steps, "seconds": seconds, "branching": model.plan.branching}


def make(task):
    return Staffing() if task == "SimPy queue" else gym.make(task)


def run(task, steps, options, seed):
    """The score is the mean return. But LostSales has its % over the optimal cost, and a plant the % of its gap."""
    if task in TUNED_ON + HELD_OUT:
        return _on_plant(task, steps, options, seed)
    model, costs = train(make(task), steps, seed, **options)
    if task == "LostSales-v0":
        return costs | {"score": percent_over_optimum(model)}
    env = make(task)
    mean, _ = play(env, partial(policy_of, model, env), range(FIRST_EPISODE, FIRST_EPISODE + EPISODES))
    return costs | {"score": mean}


def _on_plant(name, steps, options, seed):
    from benchmarks.harness import target_plants as target  # It imports JAX.

    env = target.Plant(name)
    model, costs = train(env, steps, seed, **target.with_pid(name) | options)
    mean, _ = play(env, partial(policy_of, model, env), target.RECORDED_SEEDS)
    return costs | {"score": target.share_of_gap(name, mean)}


@cached
def result(*arguments):
    return in_subprocess(run, *arguments)


def by_seed(function, cases, seeds=SEEDS):
    """:return: for each case, ``function(*case, seed)`` on each seed. They run two at a time."""
    with ThreadPoolExecutor(2) as pool:
        futures = [[pool.submit(function, *case, seed) for seed in seeds] for case in cases]
    return [[future.result() for future in each] for each in futures]


def summary(runs, key="score", digits=0):
    """The median with the range, and the median seconds."""
    figures, seconds = [each[key] for each in runs], median(each["seconds"] for each in runs)
    middle, low, high = (f"{each:,.{digits}f}".replace("-", "−") for each in (median(figures), min(figures), max(figures)))
    return f"{middle} ({low} to {high}); {seconds:,.0f} s"
