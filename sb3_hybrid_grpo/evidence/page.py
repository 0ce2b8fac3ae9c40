"""A report's folder: a page, with its plots and its table."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sb3_hybrid_grpo.common.files import atomic_write
from sb3_hybrid_grpo.common.plain_text import for_csv, for_plot, number
from sb3_hybrid_grpo.control.constants import as_numbers
from sb3_hybrid_grpo.evidence.report import Played, Task

HEAD = """\
<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 62em; margin: 2em auto; padding: 1em }
img { max-width: 100% }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 0.15em 0.8em; border-bottom: 1px solid #ddd; text-align: right; vertical-align: bottom }
</style>"""
LINES: dict[str, dict[str, Any]] = {
    "model": {"color": "tab:blue", "linewidth": 1.6},
    "controller": {"color": "tab:orange", "linewidth": 1.3, "linestyle": "--"},
}


def write(folder: Path, task: Task, sides: Mapping[str, Played], table: pd.DataFrame, sentences: Sequence[str]) -> Path:
    title = escape(f"Evaluation on {task.env}")
    parts = [HEAD, f"<title>{title}</title>", f"<h1>{title}</h1>", *(f"<p>{escape(each)}</p>" for each in sentences)]
    if task.constants:
        rows = [[name, *map(_constant, values)] for name, values in task.constants.items()]
        parts += ["<h2>Tuned constants</h2>", _table(["constant", "before", "after"], rows)]
    order = np.argsort(sides["model"].returns, kind="stable")
    for name, heading, episode in (("typical", "A typical", order[len(order) // 2]), ("worst", "The worst", order[0])):
        with atomic_write(folder / f"{name}.png") as file:
            figure({side: played.traces[episode] for side, played in sides.items()}).savefig(file, format="png", dpi=110)
        returns = ", and ".join(f"the {side}'s {number(played.returns[episode])}" for side, played in sides.items())
        parts += [f"<h2>{heading} episode</h2>", f"<p>Seed {task.seeds[episode]}. The {task.measure}: {returns}.</p>"]
        parts.append(f'<img src="{name}.png" alt="Observations and actions over time">')
    rows = [[str(seed), *map(number, others)] for seed, *others in table.itertuples(index=False)]
    header = [name.replace("_", " ") for name in table.columns]  # so that it can wrap
    parts += ["<h2>All episodes</h2>", '<p>Also in <a href="episodes.csv">episodes.csv</a>.</p>', _table(header, rows)]
    with atomic_write(folder / "episodes.csv") as file:
        table.rename(columns=for_csv).to_csv(file, index=False, lineterminator="\n", encoding="utf-8")
    with atomic_write(folder / "report.html") as file:
        file.write("\n".join([*parts, "</html>\n"]).encode())
    return folder / "report.html"


def _constant(value: Any) -> str:
    return ", ".join(f"{each:.6g}" for each in as_numbers(value).ravel())


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(["<div><table>", row("th", header), *(row("td", cells) for cells in rows), "</table></div>"])


def figure(traces: Mapping[str, Mapping[str, np.ndarray]]) -> Figure:
    """A panel for each part of the observations and actions. :param traces: by side"""
    names = list(traces["model"])
    width = 2 if len(names) == 4 else min(len(names), 3)
    height = math.ceil(len(names) / width)
    drawing = Figure((10, 1.1 + 1.9 * height), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = drawing.add_subplot(height, width, place)
        for side, trace in traces.items():
            style = "steps-post" if name.startswith("action") else "default"
            axes.plot(trace[name], label=side, drawstyle=style, marker="." if len(trace[name]) < 20 else "", **LINES[side])
        axes.set_title(for_plot(name), fontsize="medium")
        axes.set_xlabel("step" if place > len(names) - width else "")
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
        axes.grid(alpha=0.25)
    drawing.legend(handles=drawing.axes[0].lines, loc="outside upper center", ncols=2, frameon=False)
    return drawing
