"""Compare on each task at equal seconds, and write the tables into docs/results.md, and the plot and the runs beside it.

Each task leaves its full report under runs/results. Finished runs are kept there, so this can be stopped and resumed.
"""

import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.suites import ABLATIONS, OURS, PPO, TASKS
from sb3_hybrid_grpo.compare import compare, plots, report, store, tables
from sb3_hybrid_grpo.compare.plain_text import for_file_name, markdown_table
from sb3_hybrid_grpo.compare.statistics import interquartile_mean

ROOT = Path(__file__).parent.parent
REPORTS, PAGE, PUBLISHED = ROOT / "runs" / "results", ROOT / "docs" / "results.md", ROOT / "docs" / "results"
# The other benchmarks report on seeds from 200, and these have prompted no choice at all.
FIRST_SEED, SEEDS = 300, 5
OFF_POLICY = ("SAC", "DQN")
PLOTTED = [OURS, PPO, *OFF_POLICY, "MaxRL", "GRPO"]


def run(task):
    folder = REPORTS / for_file_name(task.title)
    comparison = compare(
        task.env, task.algos, seconds=task.seconds, seeds=SEEDS, first_seed=FIRST_SEED, out=folder, **task.protocol
    )
    if comparison.failures:
        raise RuntimeError(f"{task.title}: {comparison.failures}")
    return comparison


def measure_of(comparison):
    """A task's own metric where it has one, or else the return."""
    return next(iter(comparison.runs.columns.drop(list(store.COLUMNS))), "score")


def cell(comparison, *variants):
    runs = comparison.runs[comparison.runs.variant.isin(variants)]
    if runs.empty:
        return ""
    score = tables.with_interval(interquartile_mean([runs[measure_of(comparison)].to_numpy(float)]), 3)
    return f"{score}; {runs.simulator_steps.median() / 1000:,.0f}k"


def label(task, comparison):
    return task.title + ("" if (measure := measure_of(comparison)) == "score" else f", {measure}")


def scores(done):
    rows = [
        [label(task, each), task.seconds, cell(each, OURS), cell(each, PPO), cell(each, *OFF_POLICY)] for task, each in done
    ]
    return markdown_table(["Task", "Seconds", OURS, PPO, " or ".join(OFF_POLICY)], rows)


def ablations(done):
    done = [(task, each) for task, each in done if cell(each, *ABLATIONS)]
    rows = [[name, *(cell(each, name) for _, each in done)] for name in ABLATIONS]
    return markdown_table(["", *(label(*pair) for pair in done)], rows)


def episode_groups(done):
    rows = [[task.title, cell(each, "GRPO"), cell(each, "MaxRL")] for task, each in done if cell(each, "MaxRL")]
    return markdown_table(["Task", "GRPO", "MaxRL"], rows)


def figure_of(done):
    figure = Figure((13, 11), layout="constrained")
    for axes, (task, comparison) in zip(figure.subplots(4, 4).flat, done, strict=True):
        plots.draw_curves(axes, comparison.curves, PLOTTED, "seconds", threshold=None)
        axes.set_title(task.title, fontsize=11)
    figure.supylabel("return")
    plots.add_legend(figure, PLOTTED)
    return figure


def publish(done):
    page = PAGE.read_text(encoding="utf-8")
    for table in (scores, ablations, episode_groups):
        page = re.sub(rf"(?s)(?<=<!-- {table.__name__} -->).*?(?=<!-- end -->)", f"\n{table(done)}\n", page)
    PAGE.write_text(page, encoding="utf-8")
    report.write_csv(pd.concat([each.runs for _, each in done]).round(3), PUBLISHED / "runs.csv")
    plots.save(figure_of(done), PUBLISHED / "curves.png")


if __name__ == "__main__":
    publish([(task, run(task)) for task in TASKS])
