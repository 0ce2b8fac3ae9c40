"""The public face: running a comparison, and opening one."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import loky
from tqdm.auto import tqdm

from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.common.files import locked
from sb3_hybrid_grpo.common.keys import key_in
from sb3_hybrid_grpo.compare import executors, report, store
from sb3_hybrid_grpo.compare.jobs import (
    Job,
    Metrics,
    Protocol,
    Variant,
    find_specs,
    find_thresholds,
    plan,
    plan_controllers,
)
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.run.run import RUN_OPTIONS


class Comparison:
    """The results in a folder that ``compare`` wrote, finished or not. Opening them unpickles nothing.

    :param path: that folder
    :ivar runs: a DataFrame with a row for each finished run, as in ``runs.csv``
    :ivar curves: a DataFrame with a row for each evaluation, as in ``curves.csv``
    :ivar controller_returns: by env, those of the controller in the episodes of the final scores
    :ivar failures: the error of each run that failed, by (env, variant, seed)
    :ivar models: likewise, the path of each model that was kept
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._results = store.read(self.path)
        self.runs, self.curves, self.failures = self._results.runs, self._results.curves, self._results.failures
        self.models, self.controller_returns = self._results.models, self._results.controller_returns

    def write_report(self) -> Path:
        """Write ``report.md`` with its plots and CSV files, and return its path."""
        return report.write(self._results, self.path)


def compare(
    envs: str | Sequence[str],
    algos: str | Variant | Sequence[str | Variant],
    *,
    out: str | Path,
    seeds: int = 5,
    first_seed: int = 0,
    timesteps: int | None = None,
    seconds: float | None = None,
    simulator_steps: int | None = None,
    thresholds: Mapping[str, float] | None = None,
    controller: Any = None,
    eval_episodes: int = 100,
    curve_episodes: int = 20,
    stochastic: bool = False,
    metrics: Metrics | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    progress_bar: bool = True,
    keep_models: bool = False,
    checkpoint_seconds: float | None = None,
) -> Comparison:
    """Train each algorithm on each env with each seed, and write a report. Runs that ``out`` already holds are not repeated.

    A run that fails is listed in the report and in one warning, and is tried again by the next call.

    :param envs: ids of registered envs; "module:Id" imports the module first
    :param algos: rl-zoo's names, such as "ppo" and "hybrid_grpo", or ``Variant`` objects. The first is the baseline.
    :param out: the folder for the runs and the report
    :param seeds: runs of each algorithm on each env
    :param first_seed: the seeds count up from this
    :param timesteps: replaces each entry's length, but not one in a variant's ``params``
    :param seconds: likewise, for equal training time. Evaluations do not count.
    :param simulator_steps: likewise. If several budgets are given, the first to run out ends a run.
    :param thresholds: the return that counts as solved, by env; by default the env's ``reward_threshold``
    :param controller: yours, as a model takes it, or a dict of them by env. The report gives each variant's gain over it.
    :param eval_episodes: episodes behind the final score
    :param curve_episodes: episodes behind each point of a curve
    :param stochastic: evaluate with sampled actions, and not the likeliest
    :param metrics: a function from the trained model to a dict of further numbers, which become columns
    :param jobs: local processes, of one thread each; by default one for each physical core that this process may use
    :param ray: the address of a Ray cluster, to run there instead
    :param progress_bar: show how many runs have ended
    :param keep_models: save each trained model in ``out/models``
    :param checkpoint_seconds: save the runs of this package's algorithms so often, so that they go on after a stop
    """
    protocol = Protocol(eval_episodes, curve_episodes, metrics, stochastic).checked()
    jobs = config.parse("jobs", jobs, config.integer(1).or_none()) or loky.cpu_count(only_physical_cores=True)
    specs = find_specs([envs] if isinstance(envs, str) else envs)
    lengths = {"n_timesteps": timesteps, "seconds": seconds, "simulator_steps": simulator_steps}
    planned = plan(specs, [algos] if isinstance(algos, str | Variant) else algos, seeds, first_seed, lengths, protocol)
    folder, keep_models = Path(out), config.parse("keep_models", keep_models, config.FLAG)
    every = config.parse("checkpoint_seconds", checkpoint_seconds, RUN_OPTIONS["checkpoint_seconds"].or_none())
    if every is not None and ray is not None:
        raise OptionError("checkpoint_seconds needs a disk that the runs share with this process, so it cannot go with ray.")
    solved, controllers = find_thresholds(specs, thresholds or {}), plan_controllers(planned, controller)
    store.refuse_other_files(folder)
    with locked(folder, "comparison"):
        key = key_in(folder)
        controllers = {env: dataclasses.replace(job, key=key) for env, job in controllers.items()}
        for label, job in planned.items():
            planned[label] = job = dataclasses.replace(job, key=key, keep_model=keep_models)
            if every is not None:
                checkpoint = folder.resolve() / "checkpoints" / job.name
                planned[label] = dataclasses.replace(job, checkpoint=checkpoint, checkpoint_seconds=every)
        store.start(folder, planned, solved, controllers)
        _run_what_is_missing(folder, [*controllers.values(), *planned.values()], jobs, ray, progress_bar)
        comparison = Comparison(folder)
        path = comparison.write_report()
    if comparison.failures:
        warnings.warn(
            f"{len(comparison.failures)} of {len(planned) + len(controllers)} runs failed. {path} says why.", stacklevel=2
        )
    return comparison


def _run_what_is_missing(folder: Path, planned: Sequence[Job], jobs: int, ray: str | None, progress_bar: bool) -> None:
    # Variants with the same settings share their runs.
    distinct = {job.name: job for job in planned}
    if not (waiting := [job for job in distinct.values() if not store.holds(folder, job)]):
        return
    outcomes = executors.run_locally(waiting, jobs) if ray is None else executors.run_on_ray(waiting, ray)
    done = len(distinct) - len(waiting)
    with closing(outcomes), tqdm(total=len(distinct), initial=done, unit="run", disable=not progress_bar) as bar:
        for job, outcome in outcomes:
            store.keep(folder, job, outcome)
            if "error" in outcome and progress_bar:
                bar.write(f"{job.algo} failed on {job.spec.id} with seed {job.seed}: {outcome['error']}")
            bar.update()
