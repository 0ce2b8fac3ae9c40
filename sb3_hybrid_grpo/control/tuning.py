"""Learning a controller's constants by CMA-ES. A generation is a group: all its members play the same seed."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from cmaes import CMA

from sb3_hybrid_grpo.control.constants import as_numbers
from sb3_hybrid_grpo.control.loop import Control, Values
from sb3_hybrid_grpo.maths.axes import Axes, sizes_of
from sb3_hybrid_grpo.maths.evidence import excess
from sb3_hybrid_grpo.maths.limits import aims

# The spread of the first group, in the steps of ``Axes``.
FIRST_SIGMA = 0.8
# The result is the mean of this last share of the groups' centres, since each has followed the luck of one seed.
AVERAGED_SHARE = 0.25
# A cost's noise is judged by the winners of this many of the latest groups.
LEVEL_GROUPS = 10
# A constant of 0 gets the size that moves the actions by this share of their spread. It is looked for within 10^±9.
EFFECT, MOST_EXPONENT, HALVINGS = 0.1, 9.0, 7
# A step of one constant moves the actions by at most this share of half their range. Twice a set point is no useful try.
MOST_EFFECT = 0.5

#: From constants to the actions that they give on recorded observations: flat, in halves of their range. It costs no step.
Replay = Callable[[Values], np.ndarray]


def _split(numbers: np.ndarray, control: Control) -> dict[str, list[float]]:
    ends = np.cumsum([as_numbers(value).size for value in control.start.values()])
    return {name: part.tolist() for name, part in zip(control.start, np.split(numbers, ends[:-1]), strict=True)}


def new_tuning(control: Control, values: Values, replay: Replay) -> dict[str, Any]:
    """The state of a ``Tuner`` that starts from these constants."""
    columns: list[tuple[float, ...]] = []
    for name, given in control.start.items():
        bounds = control.ranges[name] or ()
        is_whole = as_numbers(given).dtype.kind != "f" and all(isinstance(bound, int) for bound in bounds)
        columns += [(each, *(bounds or (-np.inf, np.inf)), is_whole) for each in as_numbers(values.get(name, given)).ravel()]
    start, low, high, whole = np.array(columns, float).T
    size = sizes_of(start, low, high)

    def actions(place: int, value: float) -> np.ndarray:
        """NaN where the controller refuses that value."""
        try:
            return replay({**values, **_split(np.where(np.arange(len(start)) == place, value, start), control)})
        except Exception:  # The user's code may raise anything.
            return np.full_like(usual, np.nan)

    usual, has_effect = replay(values), np.ones(len(start), bool)
    for place, value in enumerate(start.tolist()):
        changed = partial(actions, place)
        if np.isinf(size[place]):
            size[place] = _size_by_effect(changed, usual)
        if whole[place] and abs(value) <= 1:  # A gain may well be typed as 0 or 1.
            whole[place] = not abs(changed(value + 0.3) - usual).max() > 0
        has_effect[place] = any((changed(value + sign * size[place]) != usual).any() for sign in (1, -1))
    idle = [name for name, effects in _split(has_effect, control).items() if not any(effects)]
    if idle:
        warnings.warn(
            f"A change of {', '.join(idle)} changed none of the controller's first {len(usual)} actions. If only its "
            "constructor reads that, tune what the constructor works out from it.",
            stacklevel=2,
        )
    axes = Axes(start, low, high, size, whole.astype(bool), np.ones(len(start)))
    axes = axes._replace(pace=np.array([_pace(axes, place, partial(actions, place), usual) for place in range(len(start))]))
    others = {name: numbers for name, numbers in values.items() if name not in control.start}
    return {"axes": list(axes), "others": others, "groups": [], "group": None}


def _size_by_effect(changed: Callable[[float], np.ndarray], usual: np.ndarray) -> float:
    """For a constant of 0. It is 1 if nothing tells. :param changed: gives the actions under another value"""
    wanted, low, high = EFFECT * usual.std(axis=0).max(), -MOST_EXPONENT, MOST_EXPONENT
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        effect = np.fmax(*(abs(changed(sign * 10**middle) - usual).mean(axis=0).max() for sign in (1, -1)))
        low, high = (low, middle) if effect > wanted else (middle, high)
    return 10**high if wanted and high < MOST_EXPONENT else 1.0


def _pace(axes: Axes, place: int, changed: Callable[[float], np.ndarray], usual: np.ndarray) -> float:
    """It is halved while a step has too much effect, and half of that step would still have some."""

    def effect(pace: float) -> float:
        values = (axes.values(np.full(len(axes.start), sign * pace))[place] for sign in (1, -1))
        return np.fmax(*(abs(changed(float(value)) - usual).mean(axis=0).max() for value in values))

    pace, most = 1.0, MOST_EFFECT * max(usual.std(axis=0).max(), 1)  # Actions without bounds have no range to go by.
    while pace > 0.5**HALVINGS and effect(pace) > most and effect(pace / 2) > 0:
        pace /= 2
    return pace


def group_size(constants: int, n_envs: int) -> int:
    """About CMA-ES's own, in mirrored pairs that keep all envs busy."""
    unit = math.lcm(2, n_envs)
    return unit * max(round((4 + 3 * math.log(constants)) / unit), 1)


class Tuner:
    """:param state: from ``new_tuning``. It is plain data, from which the search distribution is worked out again."""

    def __init__(self, state: dict[str, Any], control: Control, n_envs: int, limits: np.ndarray) -> None:
        self.state, self.control, self.n_envs, self.limits = state, control, n_envs, limits
        self.axes = Axes(*state["axes"])
        self.bounds, self.centres = self.axes.bounds().clip(-30, 30), list[np.ndarray]()
        self.size = state.setdefault("size", group_size(len(self.bounds), n_envs))
        self.search = CMA(np.zeros(len(self.bounds)), FIRST_SIGMA, population_size=self.size)
        for group in state["groups"]:
            self._learn_from(group)

    def next_members(self, rng: np.random.Generator) -> tuple[list[Values], int]:
        """:return: the constants for each env, and their seed"""
        if self.state["group"] is None:
            self.search.reseed_rng(int(rng.integers(2**31)))
            draws = np.array([self.search.ask() for _ in range(self.size // 2)])
            points = np.vstack([draws, 2 * self.search.mean - draws]).clip(*self.bounds.T)
            self.state["group"] = {"points": points, "seed": int(rng.integers(2**30)), "results": []}
        group = self.state["group"]
        places = (len(group["results"]) + np.arange(self.n_envs)) % self.size
        return [self._values_at(point) for point in group["points"][places]], group["seed"]

    def add(self, results: np.ndarray) -> bool:
        """:param results: each member's return and costs. :return: whether that ends the group"""
        group = self.state["group"]
        group["results"] = [*group["results"], *results.tolist()][: self.size]
        if len(group["results"]) < self.size:
            return False
        self.state["groups"].append(group)
        self.state["group"], group["ranks"] = None, self._ranks(group)
        self._learn_from(group)
        return True

    def _ranks(self, group: dict[str, Any]) -> np.ndarray:
        """By the excess over the limits, and then by the return. Of equals, the one nearer to the start wins."""
        results = np.array(group["results"])
        returns, costs, played = results[:, 0], results[:, 1:], np.isfinite(results[:, 0])
        levels = [each["level"] for each in self.state["groups"] if "level" in each][-LEVEL_GROUPS:]
        limits = aims(np.array(levels or [self.limits]), self.limits)
        ranks = np.lexsort((np.linalg.norm(group["points"], axis=1), -returns, excess(costs, limits), ~played)).argsort()
        group["level"] = costs[ranks.argmin()]
        return ranks

    def _learn_from(self, group: dict[str, Any]) -> None:
        self.search.tell(list(zip(group["points"], map(float, group["ranks"]), strict=True)))
        self.centres.append(self.search.mean.copy())

    def result(self) -> Values | None:
        """None before the first group has ended."""
        latest = self.centres[-math.ceil(AVERAGED_SHARE * len(self.centres)) :]
        return self._values_at(np.mean(latest, axis=0)) if latest else None

    def _values_at(self, point: np.ndarray) -> Values:
        return self.state["others"] | _split(self.axes.values(point), self.control)
