"""How long a run may take: in timesteps, in seconds or in simulator steps."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

from stable_baselines3.common.callbacks import ProgressBarCallback
from tqdm.rich import tqdm

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.plan.facts import Length

# SB3 wants a number of timesteps even where another budget ends the run.
UNLIMITED = 10**15
# A run that will take more seconds than this gets a warning, once its pace has been watched for the second number.
LONG_RUN, PACE_SECONDS = 1800, 2
# The share of its steps by which a run may pass its budget, to finish a rollout.
OVERDRAFT = 0.05
# Under a budget in seconds, this many real steps are timed. In seconds: a step that is slow, and what learning adds to a step.
PACED_STEPS, SLOW_STEP = 8, 5e-4
LEARNING = {"slow": 1.5e-3, "quick": 1e-4}
UNITS = [(86_400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds")]


def simulator_steps_of(model: Any) -> int:
    return int(getattr(model, "num_simulator_steps", model.num_timesteps))


class Amounts(NamedTuple):
    total_timesteps: float
    seconds: float
    simulator_steps: float


class Budget:
    """The first limit to run out ends the run. A limit of None is none."""

    def __init__(self, timesteps: float | None, seconds: float | None = None, simulator_steps: float | None = None) -> None:
        for name, value in (("total_timesteps", timesteps), ("seconds", seconds), ("simulator_steps", simulator_steps)):
            if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not value >= 0):
                raise OptionError(f"{name}={value!r} is not valid: it must be a number of at least 0.")
        self.limits = Amounts(
            *[math.inf if limit is None else float(limit) for limit in (timesteps, seconds, simulator_steps)]
        )
        #: Whether the user named no limit, so that the plan gives one.
        self.is_default = timesteps is seconds is simulator_steps is None
        #: For the progress bar.
        self.note = ""
        self.start()

    @property
    def counts_timesteps_alone(self) -> bool:
        return self.limits.seconds == self.limits.simulator_steps == math.inf and not self.is_default

    @property
    def timesteps(self) -> int:
        """The most that it allows. Each timestep is a simulator step too."""
        return math.ceil(min(self.limits.total_timesteps, self.limits.simulator_steps, UNLIMITED))

    def start(self, timesteps: int = 0, seconds: float = 0.0, simulator_steps: int = 0, now: float | None = None) -> None:
        """The arguments are what earlier runs have used. As in SB3, schedules go on from their share of the sum.

        :param now: what the clock read, for a run that goes on from a checkpoint
        """
        self._before = timesteps, seconds, simulator_steps
        self._totals = Amounts(*[used + limit for used, limit in zip(self._before, self.limits, strict=True)])
        self._origin = time.perf_counter() - (seconds if now is None else now)
        self._pace_from: tuple[float, float] | None = None
        self._pace_known = self.limits.seconds != math.inf

    def length(self, step_seconds: float | None) -> Length:
        """What a plan follows. :param step_seconds: the env's pace, if it has been timed"""
        if self.is_default:
            return Length()
        timesteps, seconds, simulator_steps = self.limits
        length = Length(timesteps, simulator_steps, seconds, steps_before=self._before[2])
        if step_seconds is None:
            return length
        kind = "slow" if step_seconds >= SLOW_STEP else "quick"
        affordable = seconds / (step_seconds + LEARNING[kind])
        short_of_time = kind == "quick" and affordable < min(timesteps, simulator_steps)
        return replace(length, affordable_steps=affordable, short_of_time=short_of_time)

    def is_overdrawn(self, model: Any) -> bool:
        timesteps, _, simulator_steps = (
            total + OVERDRAFT * limit for total, limit in zip(self._totals, self.limits, strict=True)
        )
        return model.num_timesteps + model.n_envs > timesteps or simulator_steps_of(model) + model.n_envs > simulator_steps

    def reserve(self, simulator_steps: int, share_of_seconds: float) -> None:
        """Keep these for after the training, in place of any that were kept."""
        _, seconds, steps = self.limits
        seconds = self._before[1] + (1 - share_of_seconds) * seconds
        self._totals = self._totals._replace(seconds=seconds, simulator_steps=self._before[2] + steps - simulator_steps)

    def count_every_step(self) -> None:
        """A limit of timesteps becomes one of simulator steps."""
        timesteps, seconds, simulator_steps = self.limits
        self.limits = Amounts(math.inf, seconds, min(timesteps, simulator_steps))

    def steps_left(self, model: Any) -> float:
        """In simulator steps. Seconds count by the run's pace so far."""
        steps, seconds = simulator_steps_of(model) - self._before[2], self.seconds - self._before[1]
        affordable = (self._totals.seconds - self.seconds) * steps / seconds if steps > 0 else math.inf
        return min(self._totals.simulator_steps - simulator_steps_of(model), affordable)

    def expected_steps(self, model: Any) -> float:
        """The simulator steps at the end of the run, by its pace so far."""
        return self._before[2] + (simulator_steps_of(model) - self._before[2]) / max(self.done(model), 1e-9)

    def follow(self, length: Length) -> None:
        """A default budget goes on toward the plan's length, from the same start."""
        if self.is_default:
            limits = Amounts(length.timesteps, math.inf, length.simulator_steps)
            if limits != self.limits:
                self.limits, self._totals = limits, Amounts(*map(sum, zip(self._before, limits, strict=True)))

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._origin

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = self.seconds
        yield
        self._origin = time.perf_counter() - before

    def out_of_time(self) -> bool:
        return self.seconds >= self._totals.seconds

    def _used(self, model: Any) -> tuple[float, ...]:
        return model.num_timesteps, self.seconds, simulator_steps_of(model)

    def remaining(self, model: Any) -> float:
        """SB3's progress remaining, from 1 to 0, of the limit that is most spent."""
        return 1.0 - max(map(_share, self._used(model), self._totals))

    def remaining_of_call(self, model: Any, calls: int) -> float:
        """From 1 to 0 in each call of ``learn``, so that a run in pieces explores and learns as fast as a whole one.

        A call that is shorter than the mean of the ``calls`` so far only tops the run up, and starts that much lower.
        """
        return self.remaining_at_start(calls) * self.remaining(model) / max(self._share_of_call(), 1e-12)

    def remaining_at_start(self, calls: int) -> float:
        return min(calls * self._share_of_call(), 1.0)

    def _share_of_call(self) -> float:
        return 1.0 - max(map(_share, self._before, self._totals))

    def done(self, model: Any) -> float:
        """From 0 to 1, counting from ``start``."""
        return max(map(_share, [now - then for now, then in zip(self._used(model), self._before, strict=True)], self.limits))

    def warn_if_long(self, model: Any) -> None:
        """Call it before each rollout. The pace counts from the first call, which comes after the start-up check."""
        if self._pace_known:
            return
        self._pace_from = then, done = self._pace_from or (self.seconds, self.done(model))
        if self.seconds - then >= PACE_SECONDS and self.done(model) > done:
            self._pace_known = True
            if (total := (self.seconds - then) / (self.done(model) - done)) > LONG_RUN:
                warnings.warn(
                    f"At this pace the run will take about {in_words(total)}. "
                    "To fit it, schedules included, into the time that you have, call learn(seconds=...).",
                    stacklevel=2,
                )


def in_words(seconds: float) -> str:
    size, unit = next(((size, unit) for size, unit in UNITS if seconds >= 1.5 * size), UNITS[-1])
    return f"{max(round(seconds / size), 2)} {unit}"


def _share(used: float, limit: float) -> float:
    return 1.0 if used >= limit else float(used) / float(limit)


class BudgetBar(ProgressBarCallback):
    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.budget = budget

    def _on_training_start(self) -> None:
        self.pbar = tqdm(total=100, unit="%")

    def _on_step(self) -> bool:
        self.pbar.desc = self.budget.note
        self.pbar.update(int(100 * self.budget.done(self.model)) - self.pbar.n)
        return True

    def _on_training_end(self) -> None:
        if hasattr(self, "pbar") and not self.pbar.disable:  # It has begun, and is not closed yet.
            self._on_step()
            super()._on_training_end()
