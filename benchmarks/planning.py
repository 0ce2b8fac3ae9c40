"""What looking ahead in the simulator adds to a policy."""

import time
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks.harness import knapsack
from benchmarks.harness.cache import cached
from benchmarks.harness.measuring import in_subprocess, print_table, run_parts
from benchmarks.harness.short_runs import FIRST_EPISODE, by_seed, play, policy_of, train
from sb3_hybrid_grpo.compare.tables import number, with_interval
from sb3_hybrid_grpo.maths import intervals

# The env, the steps of training, and the episodes of a score.
PLANNED = {
    "Knapsack": (knapsack.Knapsack, 300_000, 400),
    "Pendulum, briefly trained": (partial(gym.make, "Pendulum-v1"), 3000, 8),
    "Pendulum": (partial(gym.make, "Pendulum-v1"), 20_000, 8),
    "LostSales, briefly trained": (partial(gym.make, "LostSales-v0"), 500, 2),
    "LostSales": (partial(gym.make, "LostSales-v0"), 30_000, 2),
}


def returns(env, new_policy, episodes):
    return [play(env, new_policy, [FIRST_EPISODE + episode])[0] for episode in range(episodes)]


def plan(task, seed):
    make, steps, episodes = PLANNED[task]
    model, _ = train(make(), steps, seed, use_masking=task == "Knapsack")
    env = make()
    alone, started = returns(env, partial(policy_of, model, env), episodes), time.process_time()
    with model.planner(env, simulator_steps=200) as planner:
        planned = returns(env, lambda: planner.act, episodes)
    costs = 1e3 * (time.process_time() - started), planner.num_simulator_steps, 100 * planner.num_overruled
    return {"alone": alone, "planned": planned, "costs": [each / planner.num_decisions for each in costs]}


@cached
def result(task, seed):
    return in_subprocess(plan, task, seed)


def planning():
    rows, optimum = [], knapsack.mean_value(knapsack.optimal, PLANNED["Knapsack"][2])
    for task, runs in zip(PLANNED, by_seed(result, [(task,) for task in PLANNED]), strict=True):
        alone, planned, costs = (np.array([run[key] for run in runs]) for key in ("alone", "planned", "costs"))
        gains = (planned - alone).mean(axis=1)
        closed = ", ".join(f"{each:.0%}" for each in gains / (optimum - alone.mean(axis=1))) if task == "Knapsack" else ""
        scores = number(alone.mean()), number(planned.mean()), with_interval(intervals.of_runs(planned - alone), 3)
        rows.append([task, *scores, closed, *(number(each, 2) for each in np.median(costs, axis=0))])
    print_table(["Task", "Policy", "Planner", "Gain", f"Of the gap to {optimum:.4g}", "ms", "Steps", "Overruled, %"], rows)


if __name__ == "__main__":
    run_parts(planning)
