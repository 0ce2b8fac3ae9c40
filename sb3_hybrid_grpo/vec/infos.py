"""Reading numbers from infos, and turning a vector env's dict of arrays into SB3's list of dicts."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from sb3_hybrid_grpo.vec.observations import Observations, as_number, take

#: For each key of ``info`` that the estimator names, an array in the shape of the rewards. It is never normalised.
Signals: TypeAlias = dict[str, np.ndarray]


def signal_of(info: dict[str, Any], key: str) -> float:
    """0 on a step that does not report it."""
    value = info.get(key, 0)
    try:
        number = as_number(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"The env returned {value!r:.100} as info[{key!r}]. It must be one finite number.")
    return number


class LazyInfos(Sequence[dict[str, Any]]):
    """Only those that are read get made. :param make: gives the info at a place. What is written to it is kept."""

    def __init__(self, size: int, make: Callable[[int], dict[str, Any]]) -> None:
        self._places, self._make, self._made = range(size), make, dict[int, dict[str, Any]]()

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := self._places[index], range):
            return [self[each] for each in place]
        if place not in self._made:
            self._made[place] = self._make(place)
        return self._made[place]


class StepInfos(LazyInfos):
    """:param truncated: the slots whose episodes were cut, and had not terminated
    :param finals: the observations before any reset
    :param totals: the return and the length of each episode, shape (2, slots)
    :param report: makes ``info["episode"]`` from the env's own, which may be empty, and from the totals
    """

    def __init__(
        self,
        info: dict[str, Any],
        dones: np.ndarray,
        truncated: np.ndarray,
        finals: Observations,
        totals: np.ndarray,
        report: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]],
    ) -> None:
        self.truncated, self.finals = truncated, finals

        def make(slot: int) -> dict[str, Any]:
            row = row_of(info, slot, len(dones))
            outer, last = row.pop("episode", None), row.pop("final_info", None)
            if not dones[slot]:
                return row | {"TimeLimit.truncated": False}
            row = row if last is None else dict(last)
            given = next((each for each in (outer, row.pop("episode", None)) if isinstance(each, dict)), {})
            episode = report(given, {"r": float(totals[0, slot]), "l": int(totals[1, slot])})
            row |= {"TimeLimit.truncated": bool(truncated[slot]), "terminal_observation": take(finals, slot)}
            return row | {"episode": episode} if episode else row

        super().__init__(len(dones), make)


def row_of(value: Any, slot: int, slots: int) -> Any:
    """Beside a key, Gymnasium puts one with an underscore that says which slots have it."""
    if isinstance(value, dict):
        keys = value.keys() - {f"_{key}" for key in value}
        present = [key for key in value if key in keys and row_of(value.get(f"_{key}", True), slot, slots)]
        return {key: row_of(value[key], slot, slots) for key in present}
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return value[slot] if shape[:1] == (slots,) else value
