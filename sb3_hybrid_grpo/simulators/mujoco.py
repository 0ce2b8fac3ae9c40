"""MuJoCo's structures as kinds of object. ``deepcopy`` of an env is no use here: it silently builds a fresh one."""

import copy
import weakref
from collections.abc import Iterable
from typing import Any

import mujoco
import numpy as np

from sb3_hybrid_grpo.simulators.kinds import Kind, Object

STATE = mujoco.mjtState.mjSTATE_INTEGRATION
# What a copy of an MjData takes beyond its arrays. The rest of its arena is never touched.
DATA_OVERHEAD = 450_000


class _Copy:
    """Allocating an MjData takes a millisecond, so one that is no longer needed goes back among the spares."""

    __slots__ = ("data", "spares")

    def __init__(self, source: Any, spares: list[Any]) -> None:
        self.spares, self.data = spares, spares.pop() if spares else copy.copy(source)
        mujoco.mj_copyData(self.data, source.model, source)

    def __del__(self) -> None:
        self.spares.append(self.data)


def _state_of(data: Any) -> bytes:
    state = np.empty(mujoco.mj_stateSize(data.model, STATE))
    mujoco.mj_getState(data.model, data, state, STATE)
    return state.tobytes()


class Data(Kind):
    """All of it is copied: contacts and other results of the last step lag the state, and cannot be computed from it."""

    def __init__(self) -> None:
        self.spares: dict[int, list[Any]] = {}

    def save(self, item: Any) -> _Copy:
        if id(item) not in self.spares:
            self.spares[id(item)] = []
            weakref.finalize(item, self.spares.pop, id(item))
        return _Copy(item, self.spares[id(item)])

    def restore(self, item: Any, saved: _Copy) -> None:
        mujoco.mj_copyData(item, item.model, saved.data)

    def matches(self, item: Any, saved: _Copy) -> bool:
        return _state_of(item) == _state_of(saved.data)

    def children(self, item: Any) -> Iterable[Any]:
        return (item.model,)

    def nbytes(self, saved: _Copy) -> int:
        return DATA_OVERHEAD + saved.data.nbuffer + saved.data.parena


class Model(Kind):
    """Its numbers, and the way to its arrays. Most envs never write to them, and then the whole model is shared."""

    def __init__(self) -> None:
        self.fields: dict[type, tuple[list[str], list[str]]] = {}

    def _fields(self, owner: Any) -> tuple[list[str], list[str]]:
        """:return: the names of the numbers that can be set, and of the arrays"""
        if (cls := type(owner)) not in self.fields:
            values = {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}
            numbers = [name for name, value in values.items() if isinstance(value, int | float) and getattr(cls, name).fset]
            self.fields[cls] = numbers, [name for name, value in values.items() if isinstance(value, np.ndarray)]
        return self.fields[cls]

    def _numbers(self, model: Any) -> list[tuple[Any, str]]:
        return [(owner, name) for owner in (model, model.opt, model.stat) for name in self._fields(owner)[0]]

    def save(self, item: Any) -> list[float]:
        return [getattr(*place) for place in self._numbers(item)]

    def restore(self, item: Any, saved: Any) -> None:
        for place, value in zip(self._numbers(item), saved, strict=True):
            setattr(*place, value)

    def children(self, item: Any) -> Iterable[Any]:
        arrays = [getattr(owner, name) for owner in (item, item.opt, item.stat) for name in self._fields(owner)[1]]
        return [array for array in arrays if array.size]


class Physics(Object):
    """dm_control's. Its indices by name, and its rendering contexts, only point into the two structures."""

    def children(self, item: Any) -> Iterable[Any]:
        own = [value for name, value in vars(item).items() if name not in ("_data", "_named", "_contexts")]
        return [item.data.ptr, *own]
