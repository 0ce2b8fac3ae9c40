"""One call of ``learn``: its budget, its curve and its checkpoints."""

import math
import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_hybrid_grpo import migrations
from sb3_hybrid_grpo.common import config, signals
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.options import FOLDER
from sb3_hybrid_grpo.run.budget import OVERDRAFT, Budget
from sb3_hybrid_grpo.run.checkpoint import Checkpoints
from sb3_hybrid_grpo.run.curve import REWARD, Curve, keep, plot_by_simulator_steps, record
from sb3_hybrid_grpo.run.job import describe_job
from sb3_hybrid_grpo.run.normalizers import read_statistics, write_statistics
from sb3_hybrid_grpo.run.origin import Origin
from sb3_hybrid_grpo.run.trainee import Trainee
from sb3_hybrid_grpo.vec import workers

# The share of a budget in simulator steps that one scoring of a policy may take.
MOST_FOR_A_SCORE = 0.2
RUN_OPTIONS = {
    "target_return": config.real("a number").or_none(),
    "keep_best": config.FLAG,
    "controller": config.CONTROLLER.or_none(),
    "imitation_steps": config.integer(2).or_none(),
    "checkpoint": FOLDER.or_none(),
    "checkpoint_seconds": config.real("a number of at least 0", allow_inf_nan=True, ge=0),
}


class RunOptions(NamedTuple):
    """The arguments of ``learn``, and the keys of an entry, by which a run looks after itself."""

    target_return: float | None = None
    keep_best: bool = False
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_seconds: float = 60
    controller: Any = None  # of an entry. A new model imitates it first, within the run's budget.
    imitation_steps: int | None = None

    def checked(self) -> "RunOptions":
        if self.imitation_steps is not None and self.controller is None:
            raise OptionError("imitation_steps needs a controller to imitate.")
        return RunOptions(**{name: config.parse(name, value, RUN_OPTIONS[name]) for name, value in self._asdict().items()})


def _awaits_workers(venv: Any, stop: BaseException) -> bool:
    """Whether the run was stopped with a request in the pipes, whose reply would be taken for that of the next."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(stop.__traceback__)}
    talking = bool(modules & {SubprocVecEnv.__module__, AsyncVectorEnv.__module__, workers.__name__})
    return workers.has_workers(venv) and (talking or not workers.can_be_asked(venv))


class Run:
    """:param before: the timesteps, seconds and simulator steps that earlier runs have used
    :param is_pretrained: whether the policy knows something before its first update
    """

    def __init__(
        self, model: Trainee, budget: Budget, run_options: RunOptions, before: tuple[int, float, int], is_pretrained: bool
    ) -> None:
        self.model, self.budget, self.before, self.is_pretrained = model, budget, before, is_pretrained
        self.curve, options = Curve(run_options.target_return, run_options.keep_best), model.describe()
        by_success = options.get("success") is not None and not options["reward_funcs"]
        if by_success and run_options.target_return is not None and not 0 < run_options.target_return <= 1:
            raise OptionError(
                f"target_return={run_options.target_return:g} is not valid: with success set, it is the share of episodes "
                "that succeed, above 0 and up to 1."
            )
        if (run_options.imitation_steps or 0) >= budget.limits.simulator_steps > 0:
            raise OptionError(f"imitation_steps={run_options.imitation_steps} would leave none of the run's simulator_steps.")
        self.finished = self.resumed = self.has_updated = self._is_set_up = False
        self.log_folder: str | None = None
        self._reserved = 0  # simulator steps, for scoring the last policy
        self.checkpoints, self._statistics = None, dict[str, Any]()
        if run_options.checkpoint is not None:
            limits = {} if budget.is_default else budget.limits._asdict()
            arguments = limits | {
                "the default length": budget.is_default,
                "target_return": run_options.target_return,
                "keep_best": run_options.keep_best,
            }
            if run_options.controller is not None:
                arguments |= {"controller": run_options.controller, "imitation_steps": run_options.imitation_steps}
            job = describe_job(options | arguments, model.env)
            origin = Origin(model, budget.timesteps, run_options.controller)
            self.checkpoints = Checkpoints(run_options.checkpoint, run_options.checkpoint_seconds, job, origin)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Take up the folder's job, if it has one, and save when told to stop."""
        if self.checkpoints is None:
            yield
            return
        with self.checkpoints.held():
            if (progress := self.checkpoints.load(self.model)) is not None:
                self._resume(progress, self.checkpoints.path.parent)
            try:
                yield
            except (KeyboardInterrupt, SystemExit) as stop:
                if self._is_set_up:
                    with suppress(EOFError, ConnectionError):  # The signal may have ended the workers too.
                        if not _awaits_workers(self.model.env, stop):
                            self._look_at_envs()
                    self._write()
                raise
            finally:
                self.checkpoints.origin.leave()

    def _resume(self, progress: dict[str, Any], folder: Path) -> None:
        migrations.upgrade_progress(progress)
        self.model.resume(progress["model"])
        vars(self.curve).update(progress["curve"])
        write_statistics(self.model.env, progress)
        self.before, self.finished, self.log_folder = progress["before"], progress["finished"], progress["log_folder"]
        self.budget.start(*progress["before"], progress["seconds"])  # type: ignore[call-arg]
        self.resumed = True
        if self.finished:
            warnings.warn(
                f"The job in {folder} has finished, so its model was loaded and nothing was trained. "
                "To train, name another folder.",
                stacklevel=2,
            )

    def _look_at_envs(self) -> None:
        self._statistics = read_statistics(self.model.env)

    def _save(self) -> None:
        if self.checkpoints is not None:
            self._look_at_envs()
            self._write()

    def _write(self) -> None:
        if self.checkpoints is not None:
            model = self.model
            progress = {
                "model": model.progress(),
                "curve": vars(self.curve),
                # VecNormalize's can always be read, and those in workers may date from the last update.
                **self._statistics | read_statistics(model.env, with_wrappers=False),
                "before": self.before,
                "seconds": self.budget.seconds,
                "finished": self.finished,
                "log_folder": self.log_folder,
            }
            self.checkpoints.save(model, progress)

    def begin(self, log_folder: str | None) -> None:
        """The model is set up."""
        self._is_set_up, self.log_folder = True, log_folder
        self._reserve()
        self._save()

    @property
    def has_log_output(self) -> bool:
        return bool(self.model.logger.output_formats)

    def updating(self) -> AbstractContextManager[None]:
        """A checkpoint must not hold half an update."""
        return nullcontext() if self.checkpoints is None else signals.deferred()

    def before_update(self) -> None:
        if self.curve.keep_best and not self.curve.calls and (self.model.n_updates or self.is_pretrained):
            self._evaluate(last=True)  # A policy that is being fine-tuned may never be better than it is now.
            if self.is_pretrained and self.curve.best is None and not self.model.n_updates:
                self.curve.best = keep(self.model)  # It is not given up for a policy that has no score either.
        # Sampled episodes stand in where nothing can be evaluated.
        if self.has_log_output and (ended := self.model.sampled_scores()) and not self.model.evaluator(self.curve.has_goal):
            record(self.model.logger, *np.transpose(ended))

    def after_update(self) -> None:
        self.has_updated = True
        self._evaluate(last=False)
        self._reserve()
        if self.checkpoints is not None and self.checkpoints.is_due():
            self._save()
        elif self.checkpoints is not None and workers.has_workers(self.model.env):
            # When the run is stopped, workers may no longer answer.
            self._look_at_envs()

    def _evaluate(self, last: bool, at_end: bool = False) -> None:
        model = self.model
        if (self.has_log_output or self.curve.has_goal) and (evaluate := model.evaluator(self.curve.has_goal)) is not None:
            self.curve.update(model, evaluate, model.num_simulator_steps - self.before[2], last, partial(self._room, at_end))

    def _room(self, at_end: bool) -> float:
        """The simulator steps that the next scoring may take. Only those of a goal come out of the budget."""
        limit = self.budget.limits.simulator_steps
        if not self.curve.has_goal:
            return math.inf
        left = self.before[2] + limit - self.model.num_simulator_steps
        room = max(left + OVERDRAFT * limit, self._reserved) if at_end else left - self._reserved
        return min(room, MOST_FOR_A_SCORE * limit)

    def _reserve(self) -> None:
        limit = self.budget.limits.simulator_steps
        if self.curve.keep_best and limit < math.inf:
            steps = self.curve.cost_of_last_score(self.model, MOST_FOR_A_SCORE * limit)
            self.budget.reserve(steps - self._reserved, 0)
            self._reserved = steps

    def end(self, spent: bool) -> None:
        """A run that a callback has stopped is not finished, and goes on when the script runs again.

        :param spent: whether the training has used up its budget
        """
        model = self.model
        self._evaluate(last=True, at_end=True)
        if not (spent or self.curve.reached):
            self._save()
        self.curve.restore_best(model)
        if spent or self.curve.reached:
            self.finished = True
            self._save()
        self._is_set_up = False
        if self.has_log_output and REWARD in model.logger.name_to_value:
            plot_by_simulator_steps(model.logger, model.num_simulator_steps)
            model.logger.dump(model.num_timesteps)
