"""The three questions of docs/results.md. This writes its tables, its plots and its CSV files.

Each comparison leaves its full report under runs/results. Finished runs are kept there, so this can be stopped and resumed.
"""

import math
import re
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.harness.measuring import print_table, run_parts
from benchmarks.harness.suites import ABLATIONS, CLONED, OFF_POLICY, OURS, PPO, TASKS, Task
from sb3_hybrid_grpo.common.plain_text import for_file_name, markdown_table, number
from sb3_hybrid_grpo.compare import compare, plots, report, store
from sb3_hybrid_grpo.compare.statistics import median_cost
from sb3_hybrid_grpo.compare.tables import gain_over_controller, with_interval
from sb3_hybrid_grpo.maths.intervals import interquartile_mean

ROOT = Path(__file__).parent.parent
REPORTS, PAGE, PUBLISHED = ROOT / "runs" / "results", ROOT / "docs" / "results.md", ROOT / "docs" / "results"
# No other benchmark uses these, so they have prompted no choice.
FIRST_SEED, SEEDS = 600, 5
RIVALS = [OURS, PPO, OFF_POLICY]


class Done(NamedTuple):
    task: Task
    results: store.Results

    @property
    def measure(self):
        """The task's own metric where it has one, or else the return."""
        return next((name for name in self.results.runs if name not in store.COLUMNS), "score")

    @property
    def label(self):
        return self.task.title + ("" if self.measure == "score" else f", {self.measure}")

    def cell(self, variant, cost):
        if (runs := self.results.runs.query("variant == @variant")).empty:
            return ""
        score = with_interval(interquartile_mean([runs[self.measure].to_numpy(float)]), 3)
        spent = runs[cost].median()
        return f"{score}; " + (f"{spent:,.0f} s" if cost == "seconds" else f"{spent / 1000:,.0f}k")

    def times_sooner(self):
        """Than PPO, to the score on which PPO's median curve ends. Not where its runs end below their start."""
        curves = {name: [run for _, run in runs.groupby("seed")] for name, runs in self.results.curves.groupby("variant")}
        start, end = (np.median([run.score.iloc[place] for run in curves[PPO]]) for place in (0, -1))
        ours, theirs = (median_cost(np.array([first_reached(run, end) for run in curves[name]])) for name in (OURS, PPO))
        return number(theirs / ours, 2) if end > start else "–"


def first_reached(curve, score):
    """The seconds of the first evaluation after the start that has this score, or NaN."""
    return curve.seconds[1:][curve.score[1:] >= score].min()


def run(question, tasks, arguments_of):
    done = []
    for task in tasks:
        options = {"seeds": SEEDS, "first_seed": FIRST_SEED, "metrics": task.metrics, **arguments_of(task)}
        options["curve_episodes"], options["eval_episodes"] = task.episodes
        comparison = compare(task.env, out=REPORTS / question / for_file_name(task.title), **options)
        if comparison.failures:
            raise RuntimeError(f"{task.title}: {comparison.failures}")
        done.append(Done(task, store.read(comparison.path)))
    runs = [each.results.runs.assign(processor=[run["processor"] for run in each.results.records.values()]) for each in done]
    for name, frames in (("runs", runs), ("curves", [each.results.curves for each in done])):
        report.write_csv(pd.concat(frames).dropna(axis="columns", how="all").round(3), PUBLISHED / f"{question}_{name}.csv")
    return done


def publish_table(name, header, rows):
    print_table(header, rows)
    table, page = markdown_table(header, rows), PAGE.read_text(encoding="utf-8")
    PAGE.write_text(re.sub(rf"(?s)(?<=<!-- {name} -->).+?(?=<!-- end -->)", f"\n{table}\n", page), encoding="utf-8")


def publish_plot(name, done, variants, cost):
    height, with_controller = math.ceil(len(done) / 3), CLONED in variants
    figure = Figure((10, 0.6 + 2.4 * height), layout="constrained")
    for place, each in enumerate(done, 1):
        axes = figure.add_subplot(height, 3, place)
        axes.set_title(each.task.title, fontsize="medium")
        level = each.results.controller_level(each.task.env) if with_controller else None
        plots.draw_curves(axes, each.results.curves, variants, cost, None, level)
    figure.supylabel("return")
    plots.add_legend(figure, variants, with_controller)
    plots.save(figure, PUBLISHED / f"{name}.png")


def seconds():
    done = run("seconds", TASKS, Task.at_equal_seconds)
    rows = [[each.label, *(each.cell(name, "simulator_steps") for name in RIVALS), each.times_sooner()] for each in done]
    publish_table("seconds", ["Task", *RIVALS, "Times sooner"], rows)
    publish_plot("seconds", done, RIVALS, "seconds")
    rows = [[each.label, *(each.cell(name, "simulator_steps") for name in ABLATIONS)] for each in done if each.task.ablated]
    publish_table("ablations", ["Task", *ABLATIONS], rows)


def steps():
    done = run("steps", [task for task in TASKS if task.steps], Task.at_equal_steps)
    rows = [[each.label, f"{each.task.steps:,}", *(each.cell(name, "seconds") for name in RIVALS)] for each in done]
    publish_table("steps", ["Task", "Steps", *RIVALS], rows)
    publish_plot("steps", done, RIVALS, "simulator_steps")

    rows, done = [], [each for each in done if each.task.controller]
    for each in done:
        gains = [with_interval(gain_over_controller(each.results, each.task.env, name), 2) for name in (CLONED, OURS)]
        level = fmean(each.results.controller_returns[each.task.env])
        rows.append([each.label, number(level, 3), each.cell(CLONED, "seconds"), *gains])
    publish_table("controller", ["Task", "The controller", CLONED, "Its gain", "The gain from nothing"], rows)
    publish_plot("controller", done, [OURS, CLONED], "simulator_steps")


if __name__ == "__main__":
    run_parts(seconds, steps)
