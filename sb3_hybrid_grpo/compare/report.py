"""report.md, with its plots and CSV files."""

import json
from pathlib import Path

import pandas as pd

from sb3_hybrid_grpo.common.files import atomic_write
from sb3_hybrid_grpo.common.plain_text import for_csv, for_file_name, for_markdown, markdown_table
from sb3_hybrid_grpo.compare import plots, tables
from sb3_hybrid_grpo.compare.jobs import limits_of
from sb3_hybrid_grpo.compare.store import Results

METHOD = """\
- A run's final score is its last policy's mean return over {eval_episodes} episodes, on envs and seeds that it did not train
  on. Each point of a curve has {curve_episodes}. Actions are {actions}.
- Scores and curves are interquartile means over runs, with 95% intervals. These cannot know of a failure that no run
  had. A final score's counts the luck of the episodes too, which all variants share.
- A normalised score is 1 for the best run on its env, and 0 for the worst run or the median untrained policy, if lower.
  Where all of these tie, it is 0.
- The baseline is {baseline}. Beating it is the chance that a run ends above one of its runs; a tie counts half.
- Simulator steps are timesteps plus branch steps. Seconds are those of training on one thread, without evaluations. All three
  are medians. For the threshold they are taken at the first evaluation after the start that met it, and the seconds to
  stay at the first from which all met it. A dash means that half the runs or more never did. Evaluations lie about 41% apart,
  but each waits for an update, which rounds up the costs of long rollouts.
- Measured on {processors}, with {versions}."""
GAIN = """
- The controller plays the episodes of the final scores, each with the same seed, and with no wrappers. A run's gain over it
  is the mean difference. Its line in the plots is its mean in the episodes of the curves."""
LIMITS = """
- A cost is an episode's sum of that key of `info`, averaged over the episodes of the final score. Beside it are the runs
  within the variant's limit, or within the tightest of the others' if it has none."""


def write(results: Results, folder: Path) -> Path:
    write_csv(results.runs, folder / "runs.csv")
    write_csv(results.curves, folder / "curves.csv")
    parts = ["# Comparison", *_unfinished(results)]
    if results.records:
        estimates = tables.overall(results)
        plots.save(plots.intervals_figure(estimates, results.variants), folder / "overall.png")
        parts += [
            "## All envs",
            tables.overall_table(estimates, results.variants),
            "![Estimates with their intervals](overall.png)",
        ]
        for env in results.runs.env.unique():
            parts += _about_env(results, env, folder)
        parts += ["## Method", _method(results), "## Settings", tables.settings_table(results)]
    with atomic_write(path := folder / "report.md") as file:
        file.write("\n\n".join(parts).encode() + b"\n")
    return path


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    frame = frame.assign(env=frame.env.map(for_csv), variant=frame.variant.map(for_csv)).rename(columns=for_csv)
    with atomic_write(path) as file:
        frame.to_csv(file, index=False, float_format="%.10g", lineterminator="\n", encoding="utf-8")


def _unfinished(results: Results) -> list[str]:
    parts = []
    if waiting := results.asked - len(results.records) - len(results.controller_returns) - len(results.failures):
        parts.append(f"**{waiting} of {results.asked} runs have not ended yet.**")
    if results.failures:
        rows = [[for_markdown(str(cell)) for cell in (*label, error)] for label, error in results.failures.items()]
        parts.append(f"**{len(rows)} of {results.asked} runs failed**, and no figure below includes them.")
        parts += [markdown_table(["Env", "Variant", "Seed", "Error"], rows), "Their files under runs/ have the tracebacks."]
    return parts


def _about_env(results: Results, env: str, folder: Path) -> list[str]:
    image, threshold = f"curves_{for_file_name(env)}.png", results.thresholds.get(env)
    curves, level = results.curves[results.curves.env == env], results.controller_level(env)
    plots.save(plots.curves_figure(env, curves, results.variants, threshold, level), folder / image)
    parts = [f"## {for_markdown(env)}", f"![Learning curves]({image})", tables.final_table(results, env)]
    if threshold is not None:
        parts.append(tables.threshold_table(results, env))
    given = [
        record["settings"]["entry"].get("env_kwargs") or {} for label, record in results.records.items() if label.env == env
    ]
    if len({json.dumps(kwargs | {"max_episode_steps": None}, sort_keys=True) for kwargs in given}) > 1:
        parts.append("**The variants have different `env_kwargs`, so their scores come from different envs.**")
    return parts


def _method(results: Results) -> str:
    settings = next(iter(results.records.values()))["settings"]
    has_limits = any(limits_of(record["settings"]["entry"]) for record in results.records.values())
    return (METHOD + GAIN * bool(results.controller_returns) + LIMITS * has_limits).format(
        eval_episodes=settings["eval_episodes"],
        curve_episodes=settings["curve_episodes"],
        actions="sampled" if settings.get("stochastic") else "deterministic, except on Atari and MiniGrid, as in rl-zoo",
        baseline=for_markdown(results.variants[0]),
        processors=for_markdown(" and ".join(sorted({record["processor"] for record in results.records.values()}))),
        versions=for_markdown(", ".join(f"{name} {version}" for name, version in settings["versions"].items())),
    )
