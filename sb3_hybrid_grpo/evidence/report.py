"""What an evaluation found, as numbers, as a table and as sentences."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_hybrid_grpo.common.plain_text import number, on_one_line
from sb3_hybrid_grpo.control.constants import as_numbers
from sb3_hybrid_grpo.maths import intervals
from sb3_hybrid_grpo.maths.evidence import excess

WORST_NAMED = 3
# The report speaks of an action that moves this many times as far as under the controller.
NOTABLE_TRAVEL = 2


class Task(NamedTuple):
    env: str
    measure: str  # "return", or "score" where success or reward_funcs judges an episode
    seeds: range
    limits: dict[str, float]
    constants: dict[str, tuple[Any, Any]]  # before and after tuning
    is_corrected: bool  # whether a network corrects the controller


class Played(NamedTuple):
    """One side's episodes."""

    returns: np.ndarray
    lengths: np.ndarray
    costs: np.ndarray  # (episodes, limits)
    traces: list[dict[str, np.ndarray]]  # parts of the observations and actions, by name


class Report:
    """What ``evaluate`` found. It prints as a few sentences.

    :ivar mean: the model's mean return, or its score under ``success`` or ``reward_funcs``
    :ivar gain: by how much that exceeds the controller's; None without a controller
    :ivar gain_interval: its 95% interval, as ``(low, high)``; None without a controller
    :ivar costs: the mean of each cost that has a limit
    :ivar limits_met: whether all of those are within their limits
    :ivar episodes: a DataFrame with each episode's seed, return, length and costs, the controller's too, and the gain
    """

    def __init__(self, task: Task, result: Played, controller: Played | None = None) -> None:
        self._task, self._result, self._controller = task, result, controller
        self.mean = float(result.returns.mean())
        self.costs = dict(zip(task.limits, result.costs.mean(axis=0).tolist(), strict=True))
        self.limits_met = not any(map(self._is_broken, task.limits))
        self.gain: float | None = None
        self.gain_interval: tuple[float, float] | None = None
        columns = {"seed": task.seeds, **self._columns(result, "")}
        if controller is not None:
            gains = result.returns - controller.returns
            gain, low, high = map(float, intervals.mean(gains))
            self.gain, self.gain_interval = gain, (low, high)
            columns |= self._columns(controller, "controller_") | {"gain": gains}
        self.episodes = pd.DataFrame(columns)

    def _columns(self, side: Played, prefix: str) -> dict[str, Any]:
        costs = {f"{prefix}cost_{key}": column for key, column in zip(self._task.limits, side.costs.T, strict=True)}
        return {f"{prefix}return": side.returns, f"{prefix}length": side.lengths, **costs}

    def _is_broken(self, key: str) -> bool:
        return bool(excess(np.array([self.costs[key]]), np.array([self._task.limits[key]])))

    def save(self, folder: str | Path) -> Path:
        """Write ``report.html``, ``episodes.csv``, ``typical.png`` and ``worst.png``, and return the page's path."""
        from sb3_hybrid_grpo.evidence import page  # Matplotlib is slow to import.

        sides = {"model": self._result} | ({} if self._controller is None else {"controller": self._controller})
        return page.write(Path(folder), self._task, sides, self.episodes, self._sentences())

    def __repr__(self) -> str:
        return "\n".join(map(on_one_line, self._sentences()))

    def _sentences(self) -> list[str]:
        task, size = self._task, len(self.episodes)
        first = f"Over {size} episode{'s' * (size > 1)} of {task.env}, the model had a mean {task.measure} of "
        if self._controller is None:
            sentences = [f"{first}{_with_interval(self._result.returns)}."]
        else:
            theirs = self._controller.returns
            sentences = [f"{first}{number(self.mean)}, and your controller {number(theirs.mean())}."]
            sentences += [_about_the_model(task), *_about_gains(self._result.returns - theirs, task.seeds)]
            sentences += _about_travel(_travel(self._result), _travel(self._controller))
        sentences += [self._about_limit(column, key) for column, key in enumerate(task.limits)]
        sentences.append(self._about_the_worst())
        if size >= 6:
            sentences.append(f"{size} episodes can miss a failure that is rarer than 1 in {size // 3}.")
        return sentences

    def _about_limit(self, column: int, key: str) -> str:
        limit, high = self._task.limits[key], intervals.mean(self._result.costs[:, column]).high
        verdict = "is broken" if self._is_broken(key) else "is met"
        sentence = f"The limit of {number(limit)} on {key} {verdict}: the mean was {number(self.costs[key])}"
        if self._controller is not None:
            sentence += f", and the controller's {number(self._controller.costs[:, column].mean())}"
        if not self._is_broken(key) and excess(np.array([high]), np.array([limit])) > 0:
            return f"{sentence}. That may be luck, since the true mean could be {number(high, 3)}."
        return f"{sentence}."

    def _about_the_worst(self) -> str:
        named = []
        for episode in np.argsort(self._result.returns, kind="stable")[:WORST_NAMED]:
            theirs = "" if self._controller is None else f", controller {number(self._controller.returns[episode])}"
            named.append(f"{self._task.seeds[episode]} ({number(self._result.returns[episode])}{theirs})")
        return f"The model's worst episodes, by their seeds: {', '.join(named)}."


def _with_interval(values: np.ndarray) -> str:
    value, low, high = intervals.mean(values)
    return number(value) + (f" (95% interval: {number(low)} to {number(high)})" if len(values) > 1 else "")


def _about_the_model(task: Task) -> str:
    is_tuned = any(not np.array_equal(as_numbers(old), as_numbers(new)) for old, new in task.constants.values())
    constants = "tuned constants" if is_tuned else "its own constants"
    return f"The model is your controller with {constants}, and {'a' if task.is_corrected else 'no'} learned correction."


def _travel(side: Played) -> dict[str, float]:
    """The mean change from one step to the next, for each action that is no whole number."""
    names = [name for name, values in side.traces[0].items() if name.startswith("action") and values.dtype.kind == "f"]
    changes = {name: np.concatenate([abs(np.diff(trace[name])) for trace in side.traces]) for name in names}
    return {name: float(each.mean()) for name, each in changes.items() if len(each)}


def _about_travel(ours: dict[str, float], theirs: dict[str, float]) -> list[str]:
    """A reward seldom charges for chatter, so no return would show it."""
    figures = [
        f"{name} by {number(ours[name], 3)} a step, where your controller moves it by {number(theirs[name], 3)}"
        for name in ours
        if ours[name] > NOTABLE_TRAVEL * theirs.get(name, np.inf)
    ]
    advice = "If that does harm, put the movement into the reward or a limit."
    return [f"The model moves {'; and '.join(figures)}. {advice}"] if figures else []


def _about_gains(gains: np.ndarray, seeds: range) -> list[str]:
    if not gains.any():
        return ["They tied in every episode, so the controller won none, and there is no evidence of a gain."]
    if intervals.is_gain(gains):
        finding = "The model is better"
    elif intervals.is_gain(-gains):
        finding = "The model is worse"
    elif len(gains) < 5:
        finding = "So few episodes are no evidence that either is better"
    else:
        finding = "There is no evidence that either is better"
    wins = f"The controller won {np.sum(gains < 0)} of the {len(gains)} episodes"
    if gains.min() < 0:
        wins += f", by as much as {number(-gains.min())} at seed {seeds[gains.argmin()]}"
    return [f"{finding}: the gain is {_with_interval(gains)}.", f"{wins}."]
