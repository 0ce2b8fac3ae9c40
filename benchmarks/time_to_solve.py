"""Seconds of training until each classic-control task is first solved: HybridGRPO's defaults against tuned PPO.

Each library runs in a process of its own, one at a time, on the same single core.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import cache
from statistics import geometric_mean, median

import gymnasium as gym
import numpy as np

from benchmarks.harness import FIRST_SEED, THRESHOLDS, hardware, print_table, zoo_entry
from sb3_hybrid_grpo.compare.jobs import EVALUATION_SEED
from sb3_hybrid_grpo.compare.training import CurveCallback, experiment
from sb3_hybrid_grpo.run.budget import Budget
from sb3_hybrid_grpo.simulators.classic import ClassicEnv
from sb3_hybrid_grpo.simulators.equations import TASKS
from sb3_hybrid_grpo.zoo import entries

# A run that has not got there by then, or by the end of its own length, counts with the seconds that it took.
MAX_SECONDS = 30


@cache
def evaluation_starts(env_id):
    env = gym.make(env_id)
    observations, states = zip(
        *[(env.reset(seed=EVALUATION_SEED + i)[0], env.unwrapped.state) for i in range(100)], strict=True
    )
    return np.array(observations), np.array(states, dtype=float).T, ClassicEnv(env).model(), env.spec.max_episode_steps


def mean_return(model, env_id):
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


class Race(CurveCallback):
    """Stops at the threshold, or when the time is up."""

    def __init__(self, env_id, threshold):
        super().__init__(lambda model: mean_return(model, env_id), first=128, growth=1.1)
        self.threshold, self.going = threshold, True

    def _evaluate(self):
        if self.going:
            super()._evaluate()
            self.going = self.points[-1].score < self.threshold and self.points[-1].seconds < MAX_SECONDS

    def _on_step(self):
        return self.going


def measure(algo, env_id, seeds):
    entry = zoo_entry("ppo", env_id) if algo == "ppo" else {}
    # The first run in a process pays for lazy imports, and is left out.
    results = []
    for seed, threshold in [(FIRST_SEED - 1, -np.inf), *((seed, THRESHOLDS[env_id]) for seed in seeds)]:
        race = Race(env_id, threshold)
        with experiment(algo, env_id, entries.completed(algo, entry), seed) as (model, manager):
            steps, simulator_steps, seconds, score = race.run(model, Budget(manager.n_timesteps))[-1]
        results.append((steps, simulator_steps, seconds, score >= threshold))
    return results[1:]


def in_subprocess(library, env_id, n_seeds):
    command = [sys.executable, "-m", "benchmarks.time_to_solve", "--seeds", str(n_seeds), "--worker", library, env_id]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    output = subprocess.run(command, env=os.environ | threads, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=15)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure(*options.worker, range(FIRST_SEED, FIRST_SEED + options.seeds))))
        return
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    libraries = ["hybrid_grpo", "ppo"]
    rows, ours, leads = [], {}, {library: [] for library in libraries}
    for env_id in THRESHOLDS:
        for library in libraries:
            runs = in_subprocess(library, env_id, options.seeds)
            steps, simulator_steps, seconds = (median(run[column] for run in runs) for column in range(3))
            # HybridGRPO goes first on each task.
            lead = seconds / ours.setdefault(env_id, seconds)
            leads[library].append(lead)
            missed = sum(not run[3] for run in runs)
            rows.append(
                [
                    *(env_id, library, f"{seconds:.2f}" + f" ({missed} capped)" * bool(missed), f"{lead:.1f}"),
                    *(f"{steps:,.0f}", f"{simulator_steps:,.0f}"),
                ]
            )
            print(rows[-1], [round(run[2], 2) for run in runs], file=sys.stderr, flush=True)
    print(hardware())
    print_table(["Task", "Library", "Seconds", "Times ours", "Timesteps", "Simulator steps"], rows)
    print("\nGeometric means:", {library: round(geometric_mean(each), 1) for library, each in leads.items()})


if __name__ == "__main__":
    main()
