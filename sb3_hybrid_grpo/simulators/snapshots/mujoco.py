"""MuJoCo's structures as kinds of object. ``deepcopy`` of an env is no use here: it silently builds a fresh one."""

import copy
import weakref
from collections.abc import Iterable
from typing import Any

import mujoco
import numpy as np

from sb3_hybrid_grpo.simulators.snapshots.engine import Engine
from sb3_hybrid_grpo.simulators.snapshots.kinds import MISSING, Object

# What a copy of an MjData takes beyond its arrays. The rest of its arena is never touched.
DATA_OVERHEAD = 450_000


class _Copy:
    """Allocating an MjData takes a millisecond, so one that is no longer needed goes back among the spares."""

    __slots__ = ("data", "spares")

    def __init__(self, data: Any, spares: list[Any]) -> None:
        self.data, self.spares = data, spares

    def __del__(self) -> None:
        self.spares.append(self.data)


def _state_of(data: Any) -> bytes:
    fields = mujoco.mjtState.mjSTATE_INTEGRATION
    state = np.empty(mujoco.mj_stateSize(data.model, fields))
    mujoco.mj_getState(data.model, data, state, fields)
    return state.tobytes()


class Data(Engine):
    """All of it is copied: contacts and other results of the last step lag the state, and cannot be computed from it."""

    def __init__(self) -> None:
        self.spares: dict[int, list[Any]] = {}

    def read(self, item: Any) -> _Copy:
        if id(item) not in self.spares:
            self.spares[id(item)] = []
            weakref.finalize(item, self.spares.pop, id(item))
        spares = self.spares[id(item)]
        state = _Copy(spares.pop() if spares else copy.copy(item), spares)
        mujoco.mj_copyData(state.data, item.model, item)
        return state

    def write(self, item: Any, state: _Copy) -> None:
        mujoco.mj_copyData(item, item.model, state.data)

    def holds(self, item: Any, state: _Copy) -> bool:
        return _state_of(item) == _state_of(state.data)

    def parts(self, item: Any) -> Iterable[Any]:
        return (item.model,)

    def nbytes(self, saved: Any) -> int:
        return 0 if saved is MISSING else DATA_OVERHEAD + saved.data.nbuffer + saved.data.parena


class Model(Engine):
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

    def read(self, item: Any) -> list[float]:
        return [getattr(*place) for place in self._numbers(item)]

    def write(self, item: Any, state: Any) -> None:
        for place, value in zip(self._numbers(item), state, strict=True):
            setattr(*place, value)

    def parts(self, item: Any) -> Iterable[Any]:
        arrays = [getattr(owner, name) for owner in (item, item.opt, item.stat) for name in self._fields(owner)[1]]
        return [array for array in arrays if array.size]


class Physics(Object):
    """dm_control's. Its indices by name, and its rendering contexts, only point into the two structures."""

    def children(self, item: Any) -> Iterable[Any]:
        own = [value for name, value in vars(item).items() if name not in ("_data", "_named", "_contexts")]
        return [item.data.ptr, *own]
