"""Compare on each task at equal seconds, and publish the runs, the tables and the plot of docs/results.md.

Each task leaves its full report under runs/results. Finished runs are kept there, so this can be stopped and resumed.
"""

import argparse
import math
import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.harness.suites import ABLATIONS, OURS, PPO, TASKS
from sb3_hybrid_grpo.compare import compare, plots, report, store, tables
from sb3_hybrid_grpo.compare.plain_text import for_file_name, markdown_table
from sb3_hybrid_grpo.compare.statistics import interquartile_mean

ROOT = Path(__file__).parent.parent
REPORTS, PAGE, PUBLISHED = ROOT / "runs" / "results", ROOT / "docs" / "results.md", ROOT / "docs" / "results"
# The other benchmarks report on seeds from 200, and these are kept apart from them.
FIRST_SEED, SEEDS = 300, 5
OFF_POLICY = ("SAC", "DQN")
PLOTTED = [OURS, PPO, *OFF_POLICY, "MaxRL", "GRPO"]


def run(task, jobs):
    """:return: the rows of the task in runs.csv and curves.csv"""
    options = {"seconds": task.seconds, "seeds": SEEDS, "first_seed": FIRST_SEED, "jobs": jobs, **task.protocol}
    comparison = compare(task.env, task.algos, out=REPORTS / for_file_name(task.title), **options)
    if comparison.failures:
        raise RuntimeError(f"{task.title}: {comparison.failures}")
    processors = [record["processor"] for record in store.read(comparison.path).records.values()]
    return {"runs": comparison.runs.assign(processor=processors), "curves": comparison.curves}


def replace_rows(name, task, rows):
    path = PUBLISHED / f"{name}.csv"
    others = [pd.read_csv(path).query("task != @task.title")] if path.exists() else []
    report.write_csv(pd.concat([*others, rows.assign(task=task.title)]).round(3), path)


def by_task(name):
    rows = dict(list(pd.read_csv(PUBLISHED / f"{name}.csv").groupby("task")))
    return [(task, rows[task.title].dropna(axis="columns", how="all")) for task in TASKS if task.title in rows]


def measure_of(runs):
    """A task's own metric where it has one, or else the return."""
    return next((name for name in runs if name not in (*store.COLUMNS, "processor", "task")), "score")


def cell(runs, *variants):
    if (runs := runs[runs.variant.isin(variants)]).empty:
        return ""
    score = tables.with_interval(interquartile_mean([runs[measure_of(runs)].to_numpy(float)]), 3)
    return f"{score}; {runs.simulator_steps.median() / 1000:,.0f}k"


def label(task, runs):
    return task.title + ("" if (measure := measure_of(runs)) == "score" else f", {measure}")


def scores(done):
    rows = [
        [label(task, runs), task.seconds, cell(runs, OURS), cell(runs, PPO), cell(runs, *OFF_POLICY)] for task, runs in done
    ]
    return markdown_table(["Task", "Seconds", OURS, PPO, " or ".join(OFF_POLICY)], rows)


def ablations(done):
    done = [(task, runs) for task, runs in done if cell(runs, *ABLATIONS)]
    rows = [[name, *(cell(runs, name) for _, runs in done)] for name in ABLATIONS]
    return markdown_table(["", *(label(*pair) for pair in done)], rows)


def episode_groups(done):
    rows = [[task.title, cell(runs, "GRPO"), cell(runs, "MaxRL")] for task, runs in done if cell(runs, "MaxRL")]
    return markdown_table(["Task", "GRPO", "MaxRL"], rows)


def figure_of(done):
    height = math.ceil(len(done) / 4)
    figure = Figure((13, 0.5 + 2.6 * height), layout="constrained")
    for place, (task, curves) in enumerate(done, 1):
        axes = figure.add_subplot(height, 4, place)
        axes.set_title(task.title, fontsize="medium")
        plots.draw_curves(axes, curves, PLOTTED, "seconds", threshold=None)
    figure.supylabel("return")
    plots.add_legend(figure, PLOTTED)
    return figure


def publish():
    page, done = PAGE.read_text(encoding="utf-8"), by_task("runs")
    for table in (scores, ablations, episode_groups):
        page = re.sub(rf"(?s)(?<=<!-- {table.__name__} -->).*?(?=<!-- end -->)", f"\n{table(done)}\n", page)
    PAGE.write_text(page, encoding="utf-8")
    plots.save(figure_of(by_task("curves")), PUBLISHED / "curves.png")


def main():
    parser, tasks = argparse.ArgumentParser(description=__doc__), {task.title: task for task in TASKS}
    parser.add_argument("--only", nargs="*", choices=tasks, default=tasks, help="The other tasks keep their published runs.")
    parser.add_argument("--jobs", type=int, help="runs at a time; by default one for each core")
    options = parser.parse_args()
    for task in map(tasks.get, options.only):
        for name, rows in run(task, options.jobs).items():
            replace_rows(name, task, rows)
    publish()


if __name__ == "__main__":
    main()
