"""What a budget of few steps buys: on the tasks that the defaults were tuned on, and on others beside rivals."""

from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.harness.cache import cached
from benchmarks.harness.measuring import in_subprocess, print_table, run_parts
from benchmarks.harness.short_runs import run

SEEDS = range(800, 805)
# The task, its budget, the score to reach, and the episodes that score it. LostSales has minus its % over the optimal cost.
TUNED_ON = [
    *[("Pendulum-v1", steps, -200, 50) for steps in (7000, 15_000)],
    *[("LunarLander-v3", steps, 200, 20) for steps in (25_000, 50_000)],
    *[("HalfCheetah-v5", steps, target, 5) for steps, target in ((30_000, 3300), (100_000, 6100))],
    *[("Hopper-v5", steps, 2700, 10) for steps in (50_000, 100_000)],
    ("LostSales-v0", 20_000, -3, 0),
    ("motor", 20_000, -3.5, 20),
]
HELD_OUT = [
    ("highway_env:highway-fast-v0", 2400, 20),
    ("shimmy:dm_control/cartpole-swingup-v0", 12_000, 3),
    ("shimmy:dm_control/cheetah-run-v0", 12_000, 3),
    ("InvertedDoublePendulum-v5", 12_000, 5),
    ("Walker2d-v5", 12_000, 5),
    ("Taxi-v4", 12_000, 20),
]


@cached
def result(*arguments):
    return in_subprocess(run, *arguments)


def results(cells, seeds):
    """:param cells: each a task, an algorithm, steps and episodes. :return: their runs, two at a time"""
    with ThreadPoolExecutor(2) as pool:
        futures = [
            [pool.submit(result, task, name, steps, seed, episodes, options_for(task)) for seed in seeds]
            for task, name, steps, episodes in cells
        ]
    return [[future.result() for future in each] for each in futures]


def options_for(task):
    """Pendulum runs as a user's own env would."""
    return {"simulator": "snapshot"} if task == "Pendulum-v1" else {}


def middle(runs, key):
    return median(each[key] for each in runs)


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"


def summary(runs):
    scores = [each["score"] for each in runs]
    costs = f"{middle(runs, 'steps'):,.0f} steps, {middle(runs, 'seconds'):.0f} s"
    return f"{number(median(scores))} ({number(min(scores))} to {number(max(scores))}); {costs}"


def tuned_on():
    rows, cells = [], [(task, "HybridGRPO", steps, episodes) for task, steps, _, episodes in TUNED_ON]
    for (task, steps, target, _), runs in zip(TUNED_ON, results(cells, SEEDS), strict=True):
        scores = number(middle(runs, "score")), ", ".join(number(each["score"]) for each in runs)
        costs = (
            f"{max(each['steps'] for each in runs):,}",
            f"{middle(runs, 'seconds'):.0f}",
            f"{middle(runs, 'learning_ms'):.2f}",
        )
        rows.append([task, f"{steps:,}", target, *scores, sum(each["terminations"] for each in runs), *costs])
    print_table(["Task", "Budget", "Target", "Median", "By seed", "Terminations", "Steps", "Seconds", "ms of learning"], rows)


def held_out():
    rivals, rows = {"HybridGRPO": "HybridGRPO", "PPO": "PPO", "SAC or DQN": "off-policy"}, []
    for task, steps, episodes in HELD_OUT:
        cells = [(task, name, steps, episodes) for name in rivals.values()]
        # SAC takes twenty times as long as the others.
        runs = results(cells[:-1], SEEDS[:3]) + results(cells[-1:], SEEDS[: 3 if task.startswith(("highway", "Taxi")) else 1])
        rows.append([task.split(":")[-1], *map(summary, runs)])
    print_table(["Task", *rivals], rows)


if __name__ == "__main__":
    run_parts(tuned_on, held_out)
