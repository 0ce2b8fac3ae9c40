"""A comparison's folder: comparison.json lists the runs that were asked for, and runs/ has a file for each that has ended."""

import json
import shutil
import warnings
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd

from sb3_hybrid_grpo.common.files import atomic_write
from sb3_hybrid_grpo.compare.jobs import CONTROLLER, Job, Label
from sb3_hybrid_grpo.compare.shown import shown_error, shown_settings
from sb3_hybrid_grpo.errors import OptionError

# Raise it when a change would make earlier releases misread a folder, and add a migration and a fixture for the old one.
FORMAT_VERSION = 1
INDEX = "comparison.json"
# A failure has a file of its own until the next call, since it may be of a repeat of a finished run.
FAILED = ".failed.json"
COSTS = ("timesteps", "simulator_steps", "seconds")
COLUMNS = (*Label._fields, "score", *COSTS, *(f"{cost}_to_threshold" for cost in COSTS), "seconds_to_stay")


class Results(NamedTuple):
    labels: list[Label]  # of all runs that were asked for
    thresholds: dict[str, float]
    runs: pd.DataFrame
    curves: pd.DataFrame
    failures: dict[Label, str]
    records: dict[Label, dict[str, Any]]  # the files of the finished runs
    models: dict[Label, Path]
    controller_returns: dict[str, list[float]]
    controller_costs: dict[str, dict[str, list[float] | None]]
    asked: int  # runs, with those of the controllers

    @property
    def envs(self) -> list[str]:
        return list(dict.fromkeys(label.env for label in self.labels))

    @property
    def variants(self) -> list[str]:
        return list(dict.fromkeys(label.variant for label in self.labels))

    def controller_level(self, env: str) -> float | None:
        """Its mean return in the episodes of the curves, which are the first of the final score's."""
        if env not in self.controller_returns:
            return None
        return fmean(self.controller_returns[env][: next(iter(self.records.values()))["settings"]["curve_episodes"]])


def refuse_other_files(folder: Path) -> None:
    others = folder.is_dir() and any(not path.name.startswith(".") and path.name != "runs" for path in folder.iterdir())
    if others and not (folder / INDEX).exists():
        raise OptionError(f"{folder} holds files, but no {INDEX}. Name a new or empty folder, so that none is overwritten.")


def start(folder: Path, planned: Mapping[Label, Job], thresholds: dict[str, float], controllers: Mapping[str, Job]) -> None:
    """Call it with the folder locked."""
    for leftover in [*folder.glob(".*.partial"), *folder.glob("*/.*.partial"), *folder.glob(f"runs/*{FAILED}")]:
        leftover.unlink()
    if (folder / INDEX).exists():
        _warn_of_dropped(folder, planned)
    runs = [label._asdict() | {"name": job.name} for label, job in planned.items()]
    named = {env: job.name for env, job in controllers.items()}
    try:
        _write(folder / INDEX, {"thresholds": thresholds, "runs": runs, "controllers": named})
    except OSError as error:
        raise OptionError(f"{folder} cannot be written to: {error.strerror}.") from error


def _warn_of_dropped(folder: Path, planned: Mapping[Label, Job]) -> None:
    pairs, names = {label[:2] for label in planned}, {job.name for job in planned.values()}
    ended = [run for run in _read(folder / INDEX)["runs"] if _run_file(folder, run["name"]).exists()]
    dropped = [run for run in ended if (run["env"], run["variant"]) not in pairs and run["name"] not in names]
    if listed := ", ".join(dict.fromkeys(f"{run['variant']} on {run['env']}" for run in dropped)):
        message = f"The report in {folder} no longer shows {listed}. Their runs are kept: name them again to get them back."
        warnings.warn(message, stacklevel=4)


def holds(folder: Path, job: Job) -> bool:
    path = _run_file(folder, job.name)
    record = _read(path) if path.exists() else {}
    has_costs = set(job.costs) <= set(record.get("costs", ()))
    return "returns" in record and has_costs and (not job.keep_model or model_file(folder, job.name).exists())


def model_file(folder: Path, name: str) -> Path:
    return folder / "models" / f"{name}.zip"


def keep(folder: Path, job: Job, outcome: dict[str, Any]) -> None:
    for suffix, content in outcome.pop("files", {}).items():
        with atomic_write(folder / "models" / f"{job.name}{suffix}") as file:
            file.write(content)
    errors: dict[str, str] = {name: shown_error(outcome[name]) for name in ("error", "traceback") if name in outcome}
    path = folder / "runs" / f"{job.name}{FAILED}" if errors else _run_file(folder, job.name)
    _write(path, {"seed": job.seed, **outcome, **errors, "settings": shown_settings(job)})
    if job.checkpoint is not None and not errors:
        shutil.rmtree(job.checkpoint, ignore_errors=True)


def read(folder: Path) -> Results:
    if not (folder / INDEX).is_file():
        raise OptionError(f"{folder} holds no comparison: it has no {INDEX}.")
    index = _read(folder / INDEX)
    files = {Label(run["env"], run["variant"], run["seed"]): _run_file(folder, run["name"]) for run in index["runs"]}
    ended = {label: _read(path) for label, path in files.items() if path.exists()}
    records = {label: record for label, record in ended.items() if "error" not in record}
    paths = {env: _run_file(folder, name) for env, name in index.get("controllers", {}).items()}
    scored = {Label(env, CONTROLLER, 0): _read(path) for env, path in paths.items() if path.exists()}
    rows = [_row(label, record, index["thresholds"].get(label.env)) for label, record in records.items()]
    points = [label._asdict() | point for label, record in records.items() for point in record["curve"]]
    return Results(
        labels=list(files),
        thresholds=index["thresholds"],
        runs=pd.DataFrame(rows, columns=list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))),
        curves=pd.DataFrame(points, columns=[*Label._fields, *COSTS, "score"]),
        failures={label: record["error"] for label, record in (scored | ended).items() if "error" in record},
        records=records,
        models={label: path for label in records if (path := model_file(folder, files[label].stem)).exists()},
        controller_returns={label.env: record["returns"] for label, record in scored.items() if "error" not in record},
        controller_costs={label.env: record.get("costs", {}) for label, record in scored.items()},
        asked=len(files) + len(paths),
    )


def _row(label: Label, record: dict[str, Any], threshold: float | None) -> dict[str, Any]:
    row = label._asdict() | record["curve"][-1] | {"score": record["score"]}
    # An untrained policy that happens to meet the threshold has learned nothing yet.
    trained = record["curve"][1:]
    if threshold is not None and (first := next((each for each in trained if each["score"] >= threshold), None)):
        row |= {f"{cost}_to_threshold": first[cost] for cost in COSTS}
        if streak := list(takewhile(lambda each: each["score"] >= threshold, reversed(trained))):
            row["seconds_to_stay"] = streak[-1]["seconds"]
    costs = {cost_column(key): fmean(own or [0]) for key, own in record.get("costs", {}).items()}
    return (
        row
        | costs
        | {f"metric_{name}" if name in (*COLUMNS, *costs) else name: value for name, value in record["metrics"].items()}
    )


def cost_column(key: str) -> str:
    return f"cost_{key}"


def _run_file(folder: Path, name: str) -> Path:
    """The one with its latest outcome."""
    failure = folder / "runs" / f"{name}{FAILED}"
    return failure if failure.exists() else folder / "runs" / f"{name}.json"


def _write(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1).encode() + b"\n")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        remedy = (
            "Copy runs/ and .key to a new folder, and compare there" if path.name == INDEX else "Delete it to run it again"
        )
        raise OptionError(f"{path} is damaged ({error}). {remedy}.") from error
    if newer:
        raise OptionError(
            f"{path} has format version {content['format_version']}, and this release of sb3_hybrid_grpo reads up to "
            f"{FORMAT_VERSION}. Upgrade the package to open it."
        )
    return content
