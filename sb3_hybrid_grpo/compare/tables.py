"""The report's tables, as Markdown."""

import json
from typing import Any

import numpy as np
import pandas as pd

from sb3_hybrid_grpo.common.plain_text import for_markdown, markdown_table, number
from sb3_hybrid_grpo.compare.jobs import limits_of
from sb3_hybrid_grpo.compare.statistics import median_cost, normalized
from sb3_hybrid_grpo.compare.store import COLUMNS, COSTS, Results, cost_column
from sb3_hybrid_grpo.maths.evidence import excess
from sb3_hybrid_grpo.maths.intervals import Interval, interquartile_mean, of_runs, probability_of_improvement

COST_TITLES = ("Timesteps", "Simulator steps", "Seconds")


def with_interval(estimate: Interval | None, digits: int = 4) -> str:
    if estimate is None:
        return ""
    value, low, high = (number(each, digits) for each in estimate)
    return value if np.isnan(estimate.low) else f"{value} ({low} to {high})"


def _scores(results: Results, env: str, variant: str) -> np.ndarray:
    return results.runs.score[(results.runs.env == env) & (results.runs.variant == variant)].to_numpy(float)


def _improvement(results: Results, envs: list[str], variant: str) -> Interval | None:
    strata, baselines = ([_scores(results, env, each) for env in envs] for each in (variant, results.variants[0]))
    if variant == results.variants[0] or not all(map(len, strata + baselines)):
        return None
    return probability_of_improvement(strata, baselines)


def _records(results: Results, env: str, variant: str) -> list[dict[str, Any]]:
    return [record for label, record in results.records.items() if label[:2] == (env, variant)]


def _final_score(records: list[dict[str, Any]]) -> Interval:
    if all("returns" in record for record in records):
        return of_runs(np.array([record["returns"] for record in records]))
    return interquartile_mean([np.array([record["score"] for record in records])])  # The first releases kept no episodes.


def gain_over_controller(results: Results, env: str, variant: str) -> Interval:
    returns = np.array([record["returns"] for record in _records(results, env, variant)])
    return of_runs(returns - results.controller_returns[env])


def _limits(results: Results, env: str, variant: str = "") -> dict[str, float]:
    """Its own, and for the other variants' keys the tightest."""
    stated = {
        label.variant: limits_of(record["settings"]["entry"]) for label, record in results.records.items() if label.env == env
    }
    keys = dict.fromkeys(key for limits in stated.values() for key in limits)
    return {key: min(limits[key] for limits in stated.values() if key in limits) for key in keys} | stated.get(variant, {})


def _cost_cell(costs: list[list[float] | None], limit: float) -> str:
    """:param costs: those of each run's episodes, or None for a run in which the env never reported any"""
    episodes = max(len(own or ()) for own in costs)
    if not episodes:
        return "0, never reported"
    table = np.array([own or [0] * episodes for own in costs])
    estimate = of_runs(table)
    if table.min() >= 0:
        estimate = estimate._replace(low=np.maximum(estimate.low, 0))
    within = np.count_nonzero(excess(table.mean(axis=1, keepdims=True), np.array([limit])) == 0)
    return f"{with_interval(estimate, 3)}; {within} of {len(table)} within {number(limit)}"


def _cost_cells(limits: dict[str, float], costs: list[dict[str, Any]]) -> list[str]:
    return [_cost_cell([own.get(key) for own in costs], limit) for key, limit in limits.items()]


def overall(results: Results) -> dict[str, dict[str, Interval]]:
    """By the title of each estimate, its value for those variants that have a finished run on every env."""
    runs, starts = results.runs, results.curves[results.curves.simulator_steps == 0]
    means, chances = {}, {}
    for variant in results.variants:
        strata = {env: _scores(results, env, variant) for env in results.envs}
        if not all(map(len, strata.values())):
            continue
        means[variant] = interquartile_mean(
            [
                normalized(scores, runs.score[runs.env == env].to_numpy(), starts.score[starts.env == env].median())
                for env, scores in strata.items()
            ]
        )
        if chance := _improvement(results, results.envs, variant):
            chances[variant] = chance
    return {"Normalised score": means, f"Chance of beating {results.variants[0]}": chances}


def overall_table(estimates: dict[str, dict[str, Interval]], variants: list[str]) -> str:
    rows = [[for_markdown(name), *(with_interval(each.get(name), 3) for each in estimates.values())] for name in variants]
    return markdown_table(["", *map(for_markdown, estimates)], rows)


def median_costs(runs: pd.DataFrame) -> list[str]:
    return [number(runs[cost].median(), 3) for cost in COSTS]


def final_table(results: Results, env: str) -> str:
    runs, rows = results.runs[results.runs.env == env].dropna(axis="columns", how="all"), []
    records = [record for label, record in results.records.items() if label.env == env]
    not_metrics = {*COLUMNS, *(cost_column(key) for record in records for key in record.get("costs", ()))}
    metrics = [name for name in runs.columns if name not in not_metrics]
    controller, limits = results.controller_returns.get(env), _limits(results, env)
    for variant, own in runs.groupby("variant", sort=False):
        extras = [own[name].dropna().to_numpy(float) for name in metrics]
        costs = [record.get("costs", {}) for record in _records(results, env, variant)]
        rows.append(
            [
                for_markdown(variant),
                len(own),
                with_interval(_final_score(_records(results, env, variant))),
                *_cost_cells(_limits(results, env, variant), costs),
                number(own.score.min()),
                with_interval(_improvement(results, [env], variant), 2),
                *([with_interval(gain_over_controller(results, env, variant), 3)] if controller else []),
                *median_costs(own),
                *(with_interval(interquartile_mean([values]), 3) if len(values) else "" for values in extras),
            ]
        )
    header = ["", "Runs", "Final score", *map(for_markdown, limits), "Worst", "Beats baseline"]
    header += [*["Gain over controller"] * bool(controller), *COST_TITLES, *map(for_markdown, metrics)]
    if controller:
        row = ["controller", "", number(float(np.mean(controller))), *_cost_cells(limits, [results.controller_costs[env]])]
        rows.append([*row, *[""] * (len(header) - len(row))])
    return markdown_table(header, rows)


def threshold_table(results: Results, env: str) -> str:
    rows, threshold = [], results.thresholds[env]
    for variant, own in results.runs[results.runs.env == env].groupby("variant", sort=False):
        costs = [own[name].to_numpy(float) for name in (*(f"{cost}_to_threshold" for cost in COSTS), "seconds_to_stay")]
        counts = (f"{np.sum(each)} of {len(own)}" for each in (~np.isnan(costs[0]), own.score >= threshold))
        rows.append([for_markdown(variant), *counts, *(number(median_cost(each), 3) for each in costs)])
    header = ["", f"Reached {number(threshold)}", "Ended there", "Timesteps to it", "Simulator steps to it", "Seconds to it"]
    return markdown_table([*header, "Seconds to stay"], rows)


def settings_table(results: Results) -> str:
    seeds: dict[tuple[str, str, str, str], list[int]] = {}
    for (env, variant, seed), record in results.records.items():
        entry = json.dumps(record["settings"]["entry"], ensure_ascii=False).replace('"', "")[1:-1]
        seeds.setdefault((env, variant, record["settings"]["algo"], entry), []).append(seed)
    rows = [[*map(for_markdown, cells), ", ".join(map(str, each))] for cells, each in seeds.items()]
    return markdown_table(["Env", "Variant", "Algorithm", "Hyperparameters", "Seeds"], rows)
