"""What a budget of steps buys: on MuJoCo, with and without groups, and as the budget grows."""

from benchmarks.harness.measuring import print_table, run_parts
from benchmarks.harness.short_runs import by_seed, result, summary

MUJOCO = ("HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Ant-v4")
BUDGETS = (30_000, 100_000, 240_000, 260_000, 1_000_000)


def cells(cases):
    """:param cases: each a task, its steps and the model's options"""
    digits = [2 if task == "LostSales-v0" else 0 for task, *_ in cases]
    return [summary(runs, digits=each) for runs, each in zip(by_seed(result, cases), digits, strict=True)]


def mujoco():
    print_table(["Task", "100,000 steps"], list(zip(MUJOCO, cells([(task, 100_000, {}) for task in MUJOCO]), strict=True)))


def groups():
    """A run of this length has none by default."""
    tasks = ("LostSales-v0", "SimPy queue", "cstr")
    rows = [[task, *cells([(task, 30_000, {}), (task, 30_000, {"group_size": 2})])] for task in tasks]
    print_table(["Task", "Without groups", "Groups of 2"], rows)


def budgets():
    tasks = ("LostSales-v0", "LunarLander-v3", "cstr")
    rows = [[f"{steps:,}", *cells([(task, steps, {}) for task in tasks])] for steps in BUDGETS]
    print_table(["Steps", *tasks], rows)


if __name__ == "__main__":
    run_parts(mujoco, groups, budgets)
