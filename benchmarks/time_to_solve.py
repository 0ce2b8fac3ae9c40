"""Seconds of training until each classic-control task is first solved: HybridGRPO's defaults against tuned PPO.

Each library runs in a process of its own, one at a time, on the same single core.
"""

import argparse
import os
import sys
from statistics import geometric_mean, median

import numpy as np

from benchmarks.harness import FIRST_SEED, THRESHOLDS
from benchmarks.harness.measuring import hardware, in_subprocess, print_table, zoo_entry
from benchmarks.harness.races import classic_return
from sb3_hybrid_grpo.compare.training import CurveCallback, experiment
from sb3_hybrid_grpo.run.budget import Budget
from sb3_hybrid_grpo.zoo import entries

# A run that has not got there by then, or by the end of its own length, counts with the seconds that it took.
MAX_SECONDS = 30


class Race(CurveCallback):
    """Stops at the threshold, or when the time is up."""

    def __init__(self, env_id, threshold):
        super().__init__(lambda model: classic_return(model, env_id), first=128, growth=1.1)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=15)
    seeds = list(range(FIRST_SEED, FIRST_SEED + parser.parse_args().seeds))
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    libraries = ["hybrid_grpo", "ppo"]
    rows, ours, leads = [], {}, {library: [] for library in libraries}
    for env_id in THRESHOLDS:
        for library in libraries:
            runs = in_subprocess(measure, library, env_id, seeds)
            steps, simulator_steps, seconds = (median(run[column] for run in runs) for column in range(3))
            # HybridGRPO goes first on each task.
            lead = seconds / ours.setdefault(env_id, seconds)
            leads[library].append(lead)
            missed = sum(not run[3] for run in runs)
            cell = f"{seconds:.2f}" + f" ({missed} capped)" * bool(missed)
            rows.append([env_id, library, cell, f"{lead:.1f}", f"{steps:,.0f}", f"{simulator_steps:,.0f}"])
            print(rows[-1], [round(run[2], 2) for run in runs], file=sys.stderr, flush=True)
    print(hardware())
    print_table(["Task", "Library", "Seconds", "Times ours", "Timesteps", "Simulator steps"], rows)
    print("\nGeometric means:", {library: round(geometric_mean(each), 1) for library, each in leads.items()})


if __name__ == "__main__":
    main()
