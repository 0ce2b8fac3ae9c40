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
from sb3_hybrid_grpo.control.verdict import CHALLENGER, MOST_EPISODES, SHARE, SHARE_FOR_ANY, verdict_steps
from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.options import FOLDER
from sb3_hybrid_grpo.run.budget import OVERDRAFT, Budget
from sb3_hybrid_grpo.run.checkpoint import Checkpoints
from sb3_hybrid_grpo.run.curve import REWARD, Curve, plot_by_simulator_steps, record
from sb3_hybrid_grpo.run.ending import have_equal_weights, keep, put_back, warn_of_limits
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
    "imitate": config.CONTROLLER.or_none(),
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
    imitate: Any = None  # an entry's controller. A new model clones it first, within the run's budget.
    imitation_steps: int | None = None

    def checked(self) -> "RunOptions":
        if self.imitation_steps is not None and self.imitate is None:
            raise OptionError(
                "imitation_steps needs the key imitate. The key controller keeps one in the loop, with no clone."
            )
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
        options, self.target_return = model.describe(), run_options.target_return
        self.is_controlled = options["controller"] is not None  # The search then scores policies itself.
        keep_best = run_options.keep_best or options["limits"] is not None
        self.curve = Curve() if self.is_controlled else Curve(run_options.target_return, keep_best)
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
        self.iteration = 0
        self._reserved = 0  # simulator steps, for the last verdict
        self._fallback: dict[str, Any] | None = None
        self.checkpoints, self._statistics = None, dict[str, Any]()
        if run_options.checkpoint is not None:
            limits = {} if budget.is_default else budget.limits._asdict()
            arguments = limits | {
                "the default length": budget.is_default,
                "target_return": run_options.target_return,
                "keep_best": run_options.keep_best,
            }
            arguments |= {"imitate": run_options.imitate, "imitation_steps": run_options.imitation_steps}
            job = describe_job(options | arguments, model.env)
            origin = Origin(model, budget.timesteps, run_options.imitate)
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

    def begin(self, log_folder: str | None, fallback: dict[str, Any] | None) -> None:
        """The model is set up. :param fallback: see ``take_up``"""
        self._is_set_up, self.log_folder, self._fallback = True, log_folder, fallback
        curve, model = self.curve, self.model
        if curve.best is None and fallback is not None:
            curve.best = fallback["clone"]
        elif curve.best is None and curve.keep_best and (model.n_updates or self.is_pretrained):
            curve.best = keep(model)  # A policy that is being fine-tuned may never be better than it is now.
        self._reserve()
        self._save()

    @property
    def has_log_output(self) -> bool:
        return bool(self.model.logger.output_formats)

    def updating(self) -> AbstractContextManager[None]:
        """A checkpoint must not hold half an update."""
        return nullcontext() if self.checkpoints is None else signals.deferred()

    def before_update(self) -> None:
        """Sampled episodes stand in where nothing can be evaluated."""
        model = self.model
        ended = model.sampled_scores() if self.has_log_output and not self.is_controlled else []
        if ended and not model.evaluator(self.curve.has_goal):
            record(model.logger, Scores(*np.transpose(ended), steps=0))  # type: ignore[misc]

    def after_update(self) -> None:
        self.has_updated = True
        self._evaluate(last=False)
        self._reserve()
        self.save_if_due()

    def save_if_due(self) -> None:
        if self.checkpoints is not None and self.checkpoints.is_due():
            self._save()
        elif self.checkpoints is not None and workers.has_workers(self.model.env):
            # When the run is stopped, workers may no longer answer.
            self._look_at_envs()

    def _evaluate(self, last: bool) -> None:
        model, is_wanted = self.model, (self.has_log_output or self.curve.has_goal) and not self.is_controlled
        evaluate = model.evaluator(self.curve.has_goal) if is_wanted else None
        if evaluate is not None:
            self.curve.update(model, evaluate, model.num_simulator_steps - self.before[2], last, partial(self._room, last))

    def _steps_left(self) -> float:
        return self.before[2] + self.budget.limits.simulator_steps - self.model.num_simulator_steps

    def _room(self, at_end: bool) -> float:
        """The simulator steps that the next scoring may take. Only those of a goal come out of the budget."""
        limit = self.budget.limits.simulator_steps
        if not self.curve.has_goal:
            return math.inf
        room = self._steps_left() + OVERDRAFT * limit if at_end else self._steps_left() - self._reserved
        return min(room, MOST_FOR_A_SCORE * limit)

    def _verdict_steps(self, steps: float) -> int:
        """For a run of so many. Until an episode has ended, there is no telling whether it can afford a verdict."""
        episode = self.curve.episode_steps(self.model) or (self._fallback or {}).get("episode", math.inf)
        return verdict_steps(steps, episode, self.model.env.num_envs) if episode < math.inf else int(SHARE_FOR_ANY / 2 * steps)

    def _reserve(self) -> None:
        if self.curve.keep_best or self._fallback is not None:
            limit = self.budget.limits.simulator_steps
            self._reserved = self._verdict_steps(limit) if limit < math.inf else 0
            self.budget.reserve(self._reserved, SHARE)

    def end(self, spent: bool) -> None:
        """A run that a callback has stopped is not finished, and goes on when the script runs again.

        :param spent: whether the training has used up its budget
        """
        model, curve = self.model, self.curve
        is_finished, has_incumbent = spent or curve.reached, curve.best is not None
        # Where the steps are counted, the last verdict gives the last point too.
        if curve.best is None or not curve.keep_best or self.budget.limits.simulator_steps == math.inf:
            self._evaluate(last=True)
        if not is_finished:
            self._save()
        # A best policy that was only found just now needs no verdict against itself.
        if not curve.reached and has_incumbent and (curve.keep_best or spent):
            self._last_verdict()
        elif curve.keep_best and curve.best is not None:
            put_back(model, curve.best)
        if curve.reached and self._fallback is not None:
            self._fallback |= {"clone": keep(model), "was_beaten": True}
        if curve.keep_best:
            warn_of_limits(model.plan.limits or {}, curve.best_costs)
        if curve.keep_best and curve.best_score > -math.inf:
            model.logger.record("eval/best_policy_mean_reward", curve.best_score)
        if is_finished or curve.reached:
            self.finished = True
            self._save()
        self._is_set_up = False
        if self.has_log_output and model.logger.name_to_value.keys() & {REWARD, "verdict/gain"}:
            plot_by_simulator_steps(model.logger, model.num_simulator_steps)
            model.logger.dump(model.num_timesteps)

    def _last_verdict(self) -> None:
        """Its steps come out of ``simulator_steps``, and on top of timesteps."""
        model, curve, fallback, limit = self.model, self.curve, self._fallback, self.budget.limits.simulator_steps
        self.budget.reserve(0, 0)
        room = min(max(self._steps_left(), self._reserved), self._reserved + OVERDRAFT * limit) + OVERDRAFT / 2 * limit
        if limit == math.inf and not curve.keep_best:
            room = self._verdict_steps(model.num_simulator_steps - self.before[2])
        evaluate = model.evaluator(has_goal=True)
        assert evaluate is not None
        verdict = curve.challenge(model, evaluate, room, MOST_EPISODES, self.budget.out_of_time)
        assert curve.best is not None
        if verdict.episodes and limit < math.inf and not verdict.has_failed(CHALLENGER):
            model.logger.record(REWARD, float(verdict.results(CHALLENGER)[:, 0].mean()))
        if fallback is not None and verdict.winner != CHALLENGER:
            fallback["set_aside"] = keep(model)
        if fallback is not None and have_equal_weights(curve.best, fallback["clone"]):
            finding = verdict.finding("the clone", "the trained policy")
            outcome = "the earlier result" if fallback.get("was_beaten") else "the clone"
            warnings.warn(
                f"{finding} So the model acts as {outcome}, and a further learn() goes on from the trained policy.",
                stacklevel=2,
            )
        elif fallback is not None:
            fallback |= {"clone": curve.best, "was_beaten": True}
        elif not verdict.can_tell and not verdict.has_failed(CHALLENGER):
            warnings.warn(
                "The run's simulator_steps cannot pay for whole episodes to test the last policy, so it ends on the best "
                "before that. Give it more simulator_steps.",
                stacklevel=2,
            )
        put_back(model, curve.best)
