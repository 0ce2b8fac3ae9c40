"""One run: a model built as rl-zoo would build it, trained with the clock stopped for its evaluations."""

import argparse
import contextlib
import io
import json
import math
import pickle
import platform
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import torch as th
from gymnasium.envs.registration import load_env_creator
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed
from threadpoolctl import threadpool_limits

from sb3_hybrid_grpo.common.files import atomic_write
from sb3_hybrid_grpo.compare.fingerprint import package_digest, versions
from sb3_hybrid_grpo.compare.jobs import CONTROLLER, Job, register_algorithms
from sb3_hybrid_grpo.compare.scoring import Scorer, score_controller
from sb3_hybrid_grpo.model.training import GroupPPO
from sb3_hybrid_grpo.run.budget import Budget, simulator_steps_of
from sb3_hybrid_grpo.run.run import RunOptions
from sb3_hybrid_grpo.zoo.budgets import budget_of, learn_within, run_options_of
from sb3_hybrid_grpo.zoo.registration import as_config

FIRST_EVALUATION, EVALUATION_GROWTH = 256, math.sqrt(2)


class Point(NamedTuple):
    timesteps: int
    simulator_steps: int
    seconds: float
    score: float


class CurveCallback(BaseCallback):
    """Scores the policy before training, after the first update past each of a series of timesteps, and at the end.

    :param score: the time that it takes is not counted
    :param first: the first of that series
    :param growth: the factor from each to the next
    """

    def __init__(self, score: Callable[[BaseAlgorithm], float], first: float, growth: float) -> None:
        super().__init__()
        self.score, self.next_evaluation, self.growth = score, first, growth

    def run(
        self, model: BaseAlgorithm, budget: Budget, *others: BaseCallback, run_options: RunOptions | None = None
    ) -> list[Point]:
        self.model, self.points, self.budget = model, [Point(0, 0, 0.0, self.score(model))], budget
        self.file = (
            Path(run_options.checkpoint, "curve.json")
            if run_options is not None and run_options.checkpoint is not None
            else None
        )
        if self.file is not None and self.file.exists():
            self.points = [Point(*point) for point in json.loads(self.file.read_bytes())]
        learn_within(model, budget, [self, *others], run_options)
        self._evaluate()
        return self.points

    def _on_training_start(self) -> None:
        """A run that goes on from a checkpoint keeps its curve up to there. A new clone gets a point."""
        self.points = [point for point in self.points if point.timesteps <= self.model.num_timesteps]
        while self.next_evaluation <= self.points[-1].timesteps:
            self.next_evaluation *= self.growth
        if not self.model.num_timesteps and simulator_steps_of(self.model) > self.points[-1].simulator_steps:
            self._evaluate()

    def _evaluate(self) -> None:
        costs = self.model.num_timesteps, simulator_steps_of(self.model), self.budget.seconds
        with self.budget.paused():
            self.points.append(Point(*costs, self.score(self.model)))
            if self.file is not None:
                with atomic_write(self.file) as file:
                    file.write(json.dumps(self.points).encode())

    def _evaluate_if_due(self) -> None:
        if self.model.num_timesteps >= self.next_evaluation:
            while self.next_evaluation <= self.model.num_timesteps:
                self.next_evaluation *= self.growth
            self._evaluate()

    def _on_rollout_start(self) -> None:
        self._evaluate_if_due()

    def _on_step(self) -> bool:
        if getattr(self.model, "_controller", None) is not None:  # Its tuning has no rollouts.
            self._evaluate_if_due()
        return True


@contextlib.contextmanager
def experiment(algo: str, env_id: str, entry: dict[str, Any], seed: int) -> Iterator[tuple[Any, ExperimentManager]]:
    """A new model on one CPU thread, and the zoo's manager, which knows the length of the run and makes its envs."""
    register_algorithms()
    th.set_num_threads(1)
    set_random_seed(seed)  # The model does that too, but only after the env has been made.
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1), as_config("compare", {env_id: entry}) as conf:
        with contextlib.redirect_stdout(io.StringIO()):
            manager = ExperimentManager(
                argparse.Namespace(), algo, env_id, scratch, eval_freq=-1, seed=seed, verbose=0, device="cpu", config=conf
            )
            # The zoo would write the entry as YAML, which a function in it does not survive.
            manager._save_config = lambda _: None  # type: ignore[method-assign, assignment]
            model, _ = manager.setup_experiment()  # type: ignore[misc]
        with contextlib.closing(model.env):  # type: ignore[type-var]
            yield model, manager


def train(job: Job) -> dict[str, Any]:
    expected = job.settings["versions"] | job.settings["other_versions"]
    if other := {name: found for name, found in versions(expected).items() if found != expected[name]}:
        raise RuntimeError(f"The worker has {other}, but the comparison was started with {expected}.")
    if job.settings.get("package") not in (None, package_digest()):
        raise RuntimeError("The worker's source of sb3_hybrid_grpo is not the one that the comparison was started with.")
    if isinstance(job.spec.entry_point, str):
        load_env_creator(job.spec.entry_point)  # Now, for its module may register the id in another way.
    gym.registry[job.spec.id] = job.spec
    if job.algo == CONTROLLER:
        return score_controller(job)._asdict()
    with experiment(job.algo, job.spec.id, job.entry, job.seed) as (model, manager):
        with contextlib.closing(Scorer(job, model, manager)) as scorer:
            curve_callback = CurveCallback(
                lambda _: fmean(scorer.score(job.protocol.curve_episodes).returns), FIRST_EVALUATION, EVALUATION_GROWTH
            )
            run_options = run_options_of(job.entry)._replace(
                checkpoint=job.checkpoint, checkpoint_seconds=job.checkpoint_seconds
            )
            curve = curve_callback.run(
                model,
                budget_of(job.entry),
                *manager.callbacks,
                run_options=run_options if isinstance(model, GroupPPO) else None,
            )
            final = scorer.score(job.protocol.eval_episodes, job.costs)
        files = _files_of(model) if job.keep_model else {}
        metrics = job.protocol.metrics(model) if job.protocol.metrics else {}
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics returned {metrics!r}. It must return a dict from names to numbers.")
    return {
        "score": fmean(final.returns),
        **final._asdict(),
        "curve": [point._asdict() for point in curve],
        "metrics": {str(name): float(value) for name, value in metrics.items()},
        "processor": processor(),
        "files": files,
    }


def _files_of(model: BaseAlgorithm) -> dict[str, bytes]:
    """By suffix, with the model last: a run counts as kept once that is there."""
    normalizer = model.get_vec_normalize_env()
    model.save(file := io.BytesIO())
    return ({} if normalizer is None else {"_vecnormalize.pkl": pickle.dumps(normalizer)}) | {".zip": file.getvalue()}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text(encoding="utf-8").splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
