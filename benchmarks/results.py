"""The comparisons of docs/results.md at equal seconds and at equal steps. This writes their tables, plots and CSV files.

Each comparison leaves its full report under runs/results. Finished runs are kept there, so this can be stopped and resumed.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.harness import SEEDS
from benchmarks.harness.measuring import run_parts
from benchmarks.harness.publishing import PUBLISHED, ROOT, publish_table
from benchmarks.harness.suites import ABLATIONS, OFF_POLICY, OURS, PPO, TASKS, Task
from sb3_hybrid_grpo.common.plain_text import for_file_name, number
from sb3_hybrid_grpo.compare import compare, plots, report, store
from sb3_hybrid_grpo.compare.statistics import median_cost
from sb3_hybrid_grpo.compare.tables import with_interval
from sb3_hybrid_grpo.maths.intervals import interquartile_mean

REPORTS = ROOT / "runs" / "results"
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

    @property
    def was_branched(self):
        runs = self.results.runs.query("variant == @OURS")
        return "yes" if (runs.simulator_steps > 2 * runs.timesteps).any() else "no"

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
        options = {"seeds": len(SEEDS), "first_seed": SEEDS[0], "metrics": task.metrics, **arguments_of(task)}
        options["curve_episodes"], options["eval_episodes"] = task.episodes
        comparison = compare(task.env, out=REPORTS / question / for_file_name(task.title), **options)
        if comparison.failures:
            raise RuntimeError(f"{task.title}: {comparison.failures}")
        done.append(Done(task, store.read(comparison.path)))
    runs = [each.results.runs.assign(processor=[run["processor"] for run in each.results.records.values()]) for each in done]
    for name, frames in (("runs", runs), ("curves", [each.results.curves for each in done])):
        report.write_csv(pd.concat(frames).dropna(axis="columns", how="all").round(3), PUBLISHED / f"{question}_{name}.csv")
    return done


def publish_plot(name, done, cost):
    height = math.ceil(len(done) / 3)
    figure = Figure((10, 0.6 + 2.4 * height), layout="constrained")
    for place, each in enumerate(done, 1):
        axes = figure.add_subplot(height, 3, place)
        axes.set_title(each.task.title, fontsize="medium")
        plots.draw_curves(axes, each.results.curves, RIVALS, cost, None)
    figure.supylabel("return")
    plots.add_legend(figure, RIVALS)
    plots.save(figure, PUBLISHED / f"{name}.png")


def seconds():
    done = run("seconds", TASKS, Task.at_equal_seconds)
    rows = [
        [each.label, each.was_branched, *(each.cell(name, "simulator_steps") for name in RIVALS), each.times_sooner()]
        for each in done
    ]
    publish_table("seconds", ["Task", "Branched", *RIVALS, "Times sooner"], rows)
    publish_plot("seconds", done, "seconds")
    rows = [[each.label, *(each.cell(name, "simulator_steps") for name in ABLATIONS)] for each in done if each.task.ablated]
    publish_table("ablations", ["Task", *ABLATIONS], rows)


def steps():
    done = run("steps", [task for task in TASKS if task.steps], Task.at_equal_steps)
    rows = [
        [each.label, each.was_branched, f"{each.task.steps:,}", *(each.cell(name, "seconds") for name in RIVALS)]
        for each in done
    ]
    publish_table("steps", ["Task", "Branched", "Steps", *RIVALS], rows)
    publish_plot("steps", done, "simulator_steps")


if __name__ == "__main__":
    run_parts(seconds, steps)
