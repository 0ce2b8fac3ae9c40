"""The report's figures. They are drawn without pyplot, which would change the caller's state."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullFormatter

from sb3_hybrid_grpo.common.files import atomic_write
from sb3_hybrid_grpo.common.plain_text import for_plot
from sb3_hybrid_grpo.compare.statistics import held
from sb3_hybrid_grpo.compare.store import COSTS
from sb3_hybrid_grpo.maths.intervals import Interval, interquartile_mean

CONTROLLER: dict = {"color": "black", "linewidth": 1.2, "linestyle": "--"}


def _style(index: int) -> dict:
    return {"color": matplotlib.color_sequences["tab10"][index % 10], "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


def draw_curves(
    axes: Axes,
    curves: pd.DataFrame,
    variants: Sequence[str],
    cost: str,
    threshold: float | None,
    controller: float | None = None,
) -> None:
    """The interquartile mean of each variant's runs on one env, with its interval, until the median run has ended."""
    lows, bands, first = [], [], curves[cost][curves[cost] > 0].min()
    for index, variant in enumerate(variants):
        runs = [run for _, run in curves[curves.variant == variant].groupby("seed")]
        if not runs:
            continue
        ends = [run[cost].iloc[-1] for run in runs]
        grid = np.geomspace(first, np.quantile(ends, 0.5, method="higher"), 120)
        scores = np.column_stack([held(run[cost].to_numpy(), run.score.to_numpy(), grid) for run in runs])
        middle, low, high = interquartile_mean([scores])
        axes.plot(grid, middle, marker="o", markevery=[-1], markersize=4, **_style(index))
        bands.append((grid, low, high, _style(index)["color"]))
        lows += [middle[0], middle[-1]]
    if threshold is not None:
        axes.axhline(threshold, color="black", linewidth=0.8, linestyle=":")
    if controller is not None:
        axes.axhline(controller, **CONTROLLER)
        lows.append(controller)
    # An early dip, or the interval of a few runs, can be so large that it would flatten all the rest.
    axes.margins(y=0.12)
    bottom, top = axes.get_ylim()
    for grid, low, high, color in bands:
        axes.fill_between(grid, low, high, color=color, alpha=0.15, linewidth=0)
    axes.set(xscale="log", xlabel=cost.replace("_", " "), ylim=(max(bottom, min(lows) - 0.15 * (top - min(lows))), top))
    axes.xaxis.set_major_formatter("{x:g}" if cost == "seconds" else EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)


def add_legend(figure: Figure, variants: Sequence[str], with_controller: bool = False) -> None:
    # Labels are set afterwards, since Matplotlib may hide one that starts with an underscore.
    lines = [Line2D([], [], label="variant", **_style(index)) for index in range(len(variants))]
    if with_controller:
        lines, variants = [*lines, Line2D([], [], label="variant", **CONTROLLER)], [*variants, "controller"]
    legend = figure.legend(handles=lines, loc="outside lower center", ncols=min(len(variants), 5), frameon=False)
    for text, variant in zip(legend.get_texts(), variants, strict=True):
        text.set_text(for_plot(variant))


def curves_figure(
    env: str, curves: pd.DataFrame, variants: Sequence[str], threshold: float | None, controller: float | None
) -> Figure:
    figure = Figure((11, 3.4 + 0.25 * math.ceil(len(variants) / 5)), layout="constrained")
    for axes, cost in zip(figure.subplots(1, len(COSTS), sharey=True), COSTS, strict=True):
        draw_curves(axes, curves, variants, cost, threshold, controller)
    figure.axes[0].set_ylabel("return")
    figure.suptitle(for_plot(env))
    add_legend(figure, variants, controller is not None)
    return figure


def intervals_figure(panels: Mapping[str, Mapping[str, Interval]], variants: Sequence[str]) -> Figure:
    """:param panels: by title, the estimates of those variants that have one"""
    figure = Figure((11, 1 + 0.35 * len(variants)), layout="constrained")
    for axes, (title, estimates) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        for index, variant in enumerate(variants):
            if estimate := estimates.get(variant):
                axes.hlines(index, estimate.low, estimate.high, color=_style(index)["color"], linewidth=8, alpha=0.4)
                axes.plot(estimate.value, index, "o", color=_style(index)["color"])
        axes.set(title=for_plot(title), ylim=(len(variants) - 0.5, -0.5))
        axes.set_yticks(range(len(variants)), [for_plot(variant) for variant in variants])
        axes.grid(alpha=0.25, axis="x")
    return figure


def save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)
