"""Run the suites, and write their tables into docs/results.md, their plots and their runs into docs/results.

Each suite leaves its full report under runs/results. Finished runs are kept there, so this can be stopped and started again.
After a change to the package, `make clean` first.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks import suites
from benchmarks.harness import FIRST_SEED
from sb3_hybrid_grpo.compare import compare, plots, report, store, tables
from sb3_hybrid_grpo.compare.plain_text import markdown_table
from sb3_hybrid_grpo.compare.statistics import interquartile_mean, median_cost

ROOT = Path(__file__).parent.parent
REPORTS, PAGE, RUNS = ROOT / "runs" / "results", ROOT / "docs" / "results.md", ROOT / "docs" / "results" / "runs.csv"
SUITES = (
    *("classic", "longer", "shipped", "ablations", "frozen_lake", "inverted_pendulum"),
    *("lost_sales", "lead_times", "maze_search", "maze", "maze_shipped", "lunar_lander", "hopper"),
)


def run(name, jobs):
    arguments = suites.maze(run("maze_search", jobs).runs) if name == "maze" else getattr(suites, name)()
    folder = REPORTS / name
    # Suites that have runs in common find them in one place.
    for each in (folder, REPORTS / "runs"):
        each.mkdir(parents=True, exist_ok=True)
    if not (folder / "runs").exists():
        (folder / "runs").symlink_to(Path("..", "runs"), target_is_directory=True)
    if failures := compare(**{"first_seed": FIRST_SEED} | arguments, out=folder, jobs=jobs).failures:
        raise RuntimeError(f"{name}: {failures}")
    return store.read(folder)


def per_env(results):
    parts = []
    for env in results.envs:
        parts += [f"**{env}**", tables.final_table(results, env)]
        parts += [tables.threshold_table(results, env)] if env in results.thresholds else []
    return "\n\n".join(parts)


def grid(results):
    """A row for each variant, with its final score on each env, and how many of its runs ended at the threshold."""
    runs, rows = results.runs, []
    for variant, own in runs.groupby("variant", sort=False):
        scores = [interquartile_mean([own.score[own.env == env].to_numpy()]).value for env in results.envs]
        solved = (own.score >= own.env.map(results.thresholds)).sum()
        rows.append([variant, *map(tables.number, scores), f"{solved} of {len(own)}", *tables.median_costs(own)])
    return markdown_table(["", *results.envs, "Ended solved", *tables.COST_TITLES], rows)


def soonest(results):
    """The seconds to the threshold, for the variants that get there on all envs, or on all but one."""
    seconds = results.runs.groupby(["variant", "env"], sort=False).seconds_to_threshold.agg(median_cost).unstack()
    seconds = seconds.loc[results.variants, results.envs]
    seconds = seconds[np.isinf(seconds).sum(axis=1) <= 1]
    rows = [[name, *(tables.number(each, 2) for each in own)] for name, own in seconds.iterrows()]
    return markdown_table(["", *results.envs], rows)


def compact(results):
    """One table for all envs."""
    rows, metrics = [], results.runs.columns.drop(list(store.COLUMNS))
    for (env, variant), own in sorted(results.runs.groupby(["env", "variant"], sort=False), key=lambda item: item[0][0]):
        solved = f"{(own.score >= results.thresholds[env]).sum()} of {len(own)}" if env in results.thresholds else ""
        score = tables.with_interval(interquartile_mean([own.score.to_numpy()]))
        measured = [own[name].dropna().to_numpy(float) for name in metrics]
        extras = [tables.number(interquartile_mean([values]).value, 3) if len(values) else "" for values in measured]
        rows.append([env, variant, score, solved, *tables.median_costs(own), *extras])
    return markdown_table(["Task", "", "Final score", "Ended solved", *tables.COST_TITLES, *metrics], rows)


def search(results):
    names, rows = ["pass@1", "pass@64"], []
    for variant, own in results.runs.groupby("variant", sort=False):
        rows.append([variant, *(f"{own[name].mean():.2f}" for name in names), *tables.median_costs(own)])
    return markdown_table(["", *names, *tables.COST_TITLES], rows)


def overall(results):
    return tables.overall_table(tables.overall(results), results.variants)


TABLES = {"tasks": per_env, "compact": compact, "grid": grid, "soonest": soonest, "search": search, "overall": overall}


def overview(results, variants, costs):
    figure = Figure((13, 0.5 + 2.5 * len(costs)), layout="constrained")
    for cost, row in zip(costs, figure.subplots(len(costs), len(results.envs), squeeze=False), strict=True):
        for axes, env in zip(row, results.envs, strict=True):
            plots.draw_curves(axes, results.curves[results.curves.env == env], variants, cost, results.thresholds[env])
            axes.set_title(env if cost == costs[0] else "", fontsize=11)
        row[0].set_ylabel("return")
    plots.add_legend(figure, variants)
    return figure


def figures(name, results):
    if name == "classic":
        yield "headline", overview(results, results.variants[:3], ["seconds"])
        yield name, overview(results, results.variants, store.COSTS)
    elif name == "ablations":
        yield name, plots.intervals_figure(tables.overall(results), results.variants)
    elif name in ("lost_sales", "maze", "lunar_lander", "hopper"):
        (env,) = results.envs
        yield name, plots.curves_figure(env, results.curves, results.variants, results.thresholds.get(env))


def publish(name, results):
    """Replaces this suite's tables, rows and plots, and leaves those of the others."""

    def block(match):
        return f"{match[1]}\n{TABLES[match[2]](results)}\n{match[3]}"

    pattern = rf"(<!-- {name}: (\w+) -->).*?(<!-- end -->)"
    PAGE.write_text(re.sub(pattern, block, PAGE.read_text(encoding="utf-8"), flags=re.DOTALL), encoding="utf-8")
    others = [pd.read_csv(RUNS).query("suite != @name and suite in @SUITES")] if RUNS.exists() else []
    runs = pd.concat([*others, results.runs.assign(suite=name)]).set_index("suite").sort_index(kind="stable")
    report.write_csv(runs.round(3).reset_index(), RUNS)
    for stem, figure in figures(name, results):
        plots.save(figure, RUNS.with_name(f"{stem}.png"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    for name in options.only:
        publish(name, run(name, options.jobs))


if __name__ == "__main__":
    main()
