"""What looking ahead in the simulator adds to a policy."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks.harness import knapsack
from benchmarks.harness.cache import cached
from benchmarks.harness.measuring import in_subprocess, print_table, run_parts
from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.compare.tables import number, with_interval
from sb3_hybrid_grpo.maths import intervals

SEEDS = range(400, 405)
# The env, the steps of training, and the episodes of a score.
PLANNED = {
    "Knapsack": (knapsack.Knapsack, 300_000, 400),
    "Pendulum, half trained": (partial(gym.make, "Pendulum-v1"), 3000, 8),
    "Pendulum": (partial(gym.make, "Pendulum-v1"), 20_000, 8),
    "LostSales, half trained": (partial(gym.make, "LostSales-v0"), 500, 2),
    "LostSales": (partial(gym.make, "LostSales-v0"), 30_000, 2),
}


@cached
def result(function, *arguments):
    return in_subprocess(globals()[function], *arguments)


def by_seed(*arguments):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(partial(result, *arguments), SEEDS))


def play(env, act, episodes):
    totals = []
    for episode in range(episodes):
        observation, ended, total = env.reset(seed=10**6 + episode)[0], False, 0.0
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, ended = total + float(reward), terminated or truncated
        totals.append(total)
    return totals


def policy_of(model, env):
    def act(observation):
        masks = env.action_masks() if model.use_masking else None
        return model.predict(observation, deterministic=True, action_masks=masks)[0]

    return act


def plan(task, seed):
    make, steps, episodes = PLANNED[task]
    model = HybridGRPO("MlpPolicy", make(), seed=seed, use_masking=task == "Knapsack").learn(simulator_steps=steps)
    alone, started = play(env := make(), policy_of(model, env), episodes), time.process_time()
    with model.planner(env, simulator_steps=200) as planner:
        planned = play(env, planner.act, episodes)
    costs = 1e3 * (time.process_time() - started), planner.num_simulator_steps, 100 * planner.num_overruled
    return {"alone": alone, "planned": planned, "costs": [each / planner.num_decisions for each in costs]}


def planning():
    rows, optimum = [], knapsack.mean_value(knapsack.optimal, PLANNED["Knapsack"][2])
    for task in PLANNED:
        runs = by_seed("plan", task)
        alone, planned, costs = (np.array([run[key] for run in runs]) for key in ("alone", "planned", "costs"))
        gains = (planned - alone).mean(axis=1)
        closed = ", ".join(f"{each:.0%}" for each in gains / (optimum - alone.mean(axis=1))) if task == "Knapsack" else ""
        scores = number(alone.mean()), number(planned.mean()), with_interval(intervals.of_runs(planned - alone), 3)
        rows.append([task, *scores, closed, *(number(each, 2) for each in np.median(costs, axis=0))])
    print_table(["Task", "Policy", "Planner", "Gain", f"Of the gap to {optimum:.4g}", "ms", "Steps", "Overruled, %"], rows)


if __name__ == "__main__":
    run_parts(planning)
