"""What a budget of steps buys: on MuJoCo, with and without groups, and as the budget grows."""

from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.harness.cache import cached
from benchmarks.harness.measuring import in_subprocess, print_table, run_parts
from benchmarks.harness.short_runs import run

SEEDS = range(800, 805)
MUJOCO = ("HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Ant-v4")
BUDGETS = (30_000, 100_000, 240_000, 260_000, 1_000_000)


@cached
def result(*arguments):
    return in_subprocess(run, *arguments)


def cells(cases):
    """:param cases: each a task, its steps and the model's options. They run two at a time."""
    with ThreadPoolExecutor(2) as pool:
        futures = [[pool.submit(result, *case, seed) for seed in SEEDS] for case in cases]
    return [summary([future.result() for future in each]) for each in futures]


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"


def summary(runs):
    scores, seconds = [each["score"] for each in runs], median(each["seconds"] for each in runs)
    return f"{number(median(scores))} ({number(min(scores))} to {number(max(scores))}); {seconds:.0f} s"


def mujoco():
    print_table(["Task", "100,000 steps"], list(zip(MUJOCO, cells([(task, 100_000, {}) for task in MUJOCO]), strict=True)))


def groups():
    rows = [
        [task, *cells([(task, 30_000, {"group_size": size}) for size in (1, 2)])]
        for task in ("LostSales-v0", "SimPy queue", "cstr")
    ]
    print_table(["Task", "Without groups", "Groups of 2"], rows)


def budgets():
    tasks = ("LostSales-v0", "LunarLander-v3", "cstr")
    rows = [[f"{steps:,}", *cells([(task, steps, {}) for task in tasks])] for steps in BUDGETS]
    print_table(["Steps", *tasks], rows)


if __name__ == "__main__":
    run_parts(mujoco, groups, budgets)
