"""Learning a controller's constants by CMA-ES. A generation is a group: all its members play the same seed."""

import math
from collections.abc import Callable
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
# A cost's level is judged by this many of the latest groups.
LEVEL_GROUPS = 4
# A constant of 0 gets the size that moves the actions by this share of their spread. It is looked for within 10^±9.
EFFECT, MOST_EXPONENT, HALVINGS = 0.1, 9, 7

#: From constants to the actions that they give on recorded observations, flat. It costs no simulator step.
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
    for place in np.flatnonzero(np.isinf(size)):
        size[place], takes_fractions = _size_by_effect(lambda numbers: replay(_split(numbers, control)), start, place)
        whole[place] = whole[place] and (size[place] >= 1 or not takes_fractions)
    return {"axes": [start, low, high, size, whole.astype(bool)], "groups": [], "group": None}


def _size_by_effect(replay: Callable[[np.ndarray], np.ndarray], start: np.ndarray, place: int) -> tuple[float, bool]:
    """:return: the size for a constant of 0, which is 1 if nothing tells, and whether the controller takes a fraction there"""
    usual, axis = replay(start), np.arange(len(start)) == place
    wanted, low, high = EFFECT * usual.std(axis=0).max(), -MOST_EXPONENT, MOST_EXPONENT
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        try:
            effect = max(abs(replay(start + sign * 10**middle * axis) - usual).mean(axis=0).max() for sign in (1, -1))
        except Exception:  # The user's code may raise anything.
            return 1.0, False
        low, high = (low, middle) if effect > wanted else (middle, high)  # type: ignore[assignment]
    return (10**high if wanted and high < MOST_EXPONENT else 1.0), True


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
        limits = self.limits
        if played.any():
            # Limits hold for the mean over seeds, so the luck of this one is taken out.
            group["level"] = costs[played].mean(axis=0)
            levels = np.array([each["level"] for each in self.state["groups"] if "level" in each][-LEVEL_GROUPS:])
            costs, limits = costs - group["level"] + levels.mean(axis=0), aims(levels, limits)
        keys = np.linalg.norm(group["points"], axis=1), -returns, excess(costs, limits), ~played
        return np.lexsort(keys).argsort()

    def _learn_from(self, group: dict[str, Any]) -> None:
        self.search.tell(list(zip(group["points"], map(float, group["ranks"]), strict=True)))
        self.centres.append(self.search.mean.copy())

    def result(self) -> Values | None:
        """None before the first group has ended."""
        latest = self.centres[-math.ceil(AVERAGED_SHARE * len(self.centres)) :]
        return self._values_at(np.mean(latest, axis=0)) if latest else None

    def _values_at(self, point: np.ndarray) -> Values:
        return _split(self.axes.values(point), self.control)
