"""Tasks beside TargetGym's, each with a controller and the constants that its owner might tune."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d.bipedal_walker import BipedalWalkerHeuristics
from gymnasium.envs.box2d.lunar_lander import heuristic

from benchmarks.harness import engineering, lost_sales
from examples.job_shop import JobShop, most_work_remaining

AUTOPILOT_CONSTANTS = ["turn", "most_bank", "climb", "most_climb", "roll_gain", "roll_damping", "pitch_gain", "pitch_damping"]


def order_up_to(observation, level=16):
    return level - observation.sum()


def aircraft():
    return engineering.aircraft(), {"controller": engineering.autopilot, "tune": AUTOPILOT_CONSTANTS}


def lander():
    env = gym.make("LunarLander-v3")
    return env, {"controller": partial(heuristic, env)}


def walker():
    machine = BipedalWalkerHeuristics()
    return gym.make("BipedalWalker-v3"), {"controller": machine.step_heuristic, "tune": ["SPEED", "SUPPORT_KNEE_ANGLE"]}


def inventory():
    return gym.make("LostSales-v0"), {"controller": order_up_to, "tune": ["level"]}


def percent_over_optimum(model):
    """Of the exact long-run cost. The correction sees the last observation too, so a state of the chain is a pair of them."""
    env = gym.make("LostSales-v0").unwrapped
    _, states = lost_sales.all_states(env)
    earlier, present = states.repeat(len(states), axis=0), np.tile(states, (len(states), 1))
    follows = (earlier[:, 1] <= present[:, 0]) & (
        present[:, 0] <= earlier.sum(axis=1)
    )  # It is what was left, and the delivery.
    _, memory = model.predict(states, deterministic=True)
    memory = (memory[0].repeat(len(states))[follows],)
    orders = np.zeros(len(follows), int)
    orders[follows] = model.predict(present[follows], memory, deterministic=True)[0]
    return 100 * (lost_sales.cost_of_pairs(env, orders.reshape(len(states), -1)) / lost_sales.OPTIMAL_COST - 1)


def job_shop():
    env = JobShop()
    return env, {"controller": partial(most_work_remaining, env), "use_masking": True}


# What gives the env and the model's arguments, the simulator steps, and the episodes of a score.
TASKS = {
    "aircraft": (aircraft, 30_000, 20),
    "LunarLander": (lander, 30_000, 100),
    "BipedalWalker": (walker, 50_000, 20),
    "LostSales": (inventory, 100_000, 0),
    "job shop": (job_shop, 50_000, 1),
}
