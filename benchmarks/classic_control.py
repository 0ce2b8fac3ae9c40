"""Seconds until each classic-control task is first solved, by HybridGRPO's defaults and by rl-zoo's tuned PPO."""

from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean, median

from benchmarks.harness import THRESHOLDS
from benchmarks.harness.first_solution import first_solutions
from benchmarks.harness.measuring import in_subprocess, print_table, run_parts, zoo_entry

SEEDS = list(range(800, 815))


def runs_on(env_id):
    """Both take their turn on one core, so that the ratio holds on a machine whose pace drifts."""
    sides = {"hybrid_grpo": {}, "ppo": zoo_entry("ppo", env_id)}
    return [in_subprocess(first_solutions, algo, env_id, entry, THRESHOLDS[env_id], SEEDS) for algo, entry in sides.items()]


def middle(runs, key):
    return median(run[key] for run in runs)


def cell(runs, threshold):
    missed = sum(run["score"] < threshold for run in runs)
    return f"{middle(runs, 'seconds'):.2f} s; {middle(runs, 'simulator_steps'):,.0f}" + f" ({missed} unsolved)" * bool(missed)


def times():
    rows, ratios = [], []
    with ThreadPoolExecutor(2) as pool:
        for (env_id, threshold), (ours, theirs) in zip(THRESHOLDS.items(), pool.map(runs_on, THRESHOLDS), strict=True):
            ratios.append(middle(theirs, "seconds") / middle(ours, "seconds"))
            rows.append([f"{env_id} ({threshold})", cell(ours, threshold), cell(theirs, threshold), f"{ratios[-1]:.1f}"])
    rows.append(["Geometric mean", "", "", f"{geometric_mean(ratios):.1f}"])
    print_table(["Task (threshold)", "HybridGRPO", "Tuned PPO", "Times sooner"], rows)


if __name__ == "__main__":
    run_parts(times)
