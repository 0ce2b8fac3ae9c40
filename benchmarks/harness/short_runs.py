"""One run on a budget of steps."""

from functools import partial

import gymnasium as gym

from benchmarks.controllers import FIRST_EPISODE, PLANTS, on_plant, play, policy_of, train
from benchmarks.harness.lost_sales import percent_over_optimum
from examples.simpy_queue import Staffing

EPISODES = 20


def make(task):
    return Staffing() if task == "SimPy queue" else gym.make(task)


def run(task, steps, options, seed):
    """The score is the mean return. But LostSales has its % over the optimal cost, and a plant the % of its gap."""
    if task in PLANTS:
        return on_plant(task, [steps], seed, **options)[0]
    model, costs = train(make(task), steps, seed, **options)
    if task == "LostSales-v0":
        return costs | {"score": percent_over_optimum(model)}
    env = make(task)
    return costs | {"score": play(env, partial(policy_of, model, env), range(FIRST_EPISODE, FIRST_EPISODE + EPISODES))[0]}
