"""Which kind each class is. One that is not known to be a value, and has state that Python cannot see, is opaque."""

import array
import copyreg
import functools
import importlib
import io
import logging
import operator
import os
import random
import struct
import threading
import types
from collections import OrderedDict, defaultdict, deque
from concurrent.futures import Executor
from contextvars import ContextVar
from multiprocessing.pool import Pool
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.common import randomness
from sb3_hybrid_grpo.simulators.snapshots import bulk, kinds
from sb3_hybrid_grpo.simulators.snapshots.kinds import Kind

CONSTANTS = (
    # Values
    *(type(None), type(...), range, slice, np.generic, np.dtype, th.dtype, th.device, os.PathLike, struct.Struct),
    # Code
    *(type, types.ModuleType, types.CodeType, types.GenericAlias, types.UnionType, np.ufunc),
    *(property, staticmethod, classmethod, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, operator.itemgetter, operator.attrgetter),
    # Services that are idle between steps
    *(logging.Filterer, random.SystemRandom, Executor, Pool),
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition),
    # What an env may refer to, but is no part of it
    *(spaces.Space, EnvSpec, BaseAlgorithm, BaseCallback, Logger, VecEnv),
)
# The same, for classes that are known by the start of their dotted names.
CONSTANT_NAMES = (
    *("datetime.", "zoneinfo.", "decimal.", "fractions.", "re.", "typing.", "shapely.", "jax.", "jaxlib."),
    *("equinox.", "diffrax."),
    *("numpy._ArrayFunctionDispatcher", "numba.core.registry."),
    *("pandas._libs.tslibs.", "pandas.Timestamp", "pandas.Timedelta", "pandas.Period"),
    *("mujoco._enums.", "mujoco._structs._Mj", "gymnasium.envs.mujoco.mujoco_rendering.", "matplotlib."),
)
# They are written in Python, but work for another thread or process.
OPAQUE_NAMES = ("threading.", "multiprocessing.", "concurrent.", "asyncio.", "subprocess.")
# By package and class: the module of this folder, and the kind in it. A module is loaded once an env has loaded its engine.
ENGINES = {
    ("mujoco", "MjData"): ("mujoco", "Data"),
    ("mujoco", "MjModel"): ("mujoco", "Model"),
    ("dm_control", "Physics"): ("mujoco", "Physics"),
    ("ale_py", "ALEInterface"): ("ale", "Emulator"),
    ("pybullet_utils", "BulletClient"): ("bullet", "Client"),
    ("pandas", "DataFrame"): ("bulk", "Table"),
    ("pandas", "Series"): ("bulk", "Table"),
}
PANDAS_VALUES = {("pandas", name) for name in ("Index", "ExtensionDtype", "NAType", "Interval")}
# Their kinds see all that matters, whatever a subclass adds.
WHOLE: list[tuple[Any, Kind]] = [
    (randomness.GENERATORS, kinds.GENERATOR),
    (th.Tensor, bulk.Tensor()),
    ((io.StringIO, io.BytesIO), kinds.Memory()),
    (io.IOBase, kinds.File()),
    ((types.FunctionType, types.MethodType, types.BuiltinMethodType, types.MethodWrapperType), kinds.Function()),
    (functools.partial, kinds.Function()),
    (types.CellType, kinds.Slots(["cell_contents"])),
    (ContextVar, kinds.Variable()),
    (types.GeneratorType, kinds.Suspended()),
]
# The built-in classes that others are made from, and the kinds of their contents.
BASES: dict[type, Kind | None] = {
    **dict.fromkeys((object, bool, int, float, complex, str, bytes)),
    **dict.fromkeys((dict, defaultdict), kinds.Dict()),
    **dict.fromkeys((list, deque), kinds.List()),
    **dict.fromkeys((bytearray, array.array), kinds.Buffer()),
    **dict.fromkeys((tuple, frozenset), kinds.Frozen()),
    OrderedDict: kinds.Dict(OrderedDict),
    set: kinds.Set(),
    np.ndarray: bulk.Array(),
}
POINTER = struct.calcsize("P")


def module_of(defined: Any) -> str:
    return str(getattr(defined, "__module__", ""))  # SWIG's types have none.


def _has_fields_in_c(cls: type, base: type, slots: int) -> bool:
    """Whether an instance is larger than its base's, its slots and its pointers to attributes and weak references."""
    attributes = cls.__dictoffset__ not in (0, -1) and not base.__dictoffset__
    weak_references = cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__
    return cls.__basicsize__ > base.__basicsize__ + POINTER * (slots + attributes + weak_references)


def kind_of(cls: type) -> Kind | None:
    """None for objects that never need saving."""
    lineage = [(module_of(base).split(".")[0], base.__name__) for base in cls.__mro__]
    name = f"{module_of(cls)}.{cls.__name__}"
    if name.endswith(("cython_function", "cython_function_or_method")):
        return None
    if issubclass(cls, CONSTANTS) or name.startswith(CONSTANT_NAMES) or PANDAS_VALUES.intersection(lineage):
        return None
    for module, kind_name in (ENGINES[each] for each in lineage if each in ENGINES):
        return getattr(importlib.import_module(f"{__package__}.{module}"), kind_name)()
    for classes, kind in WHOLE:
        if issubclass(cls, classes):
            return kind
    if any(f"{module_of(base)}.".startswith(OPAQUE_NAMES) for base in cls.__mro__):
        return kinds.Opaque()
    base, slots = next(each for each in cls.__mro__ if each in BASES), copyreg._slotnames(cls)  # type: ignore[attr-defined]
    layers = [
        kinds.Opaque() if _has_fields_in_c(cls, base, len(slots)) else BASES[base],
        kinds.Object() if any("__dict__" in vars(each) for each in cls.__mro__) else None,
        kinds.Slots(slots) if slots else None,
    ]
    found = [kind for kind in layers if kind is not None]
    return kinds.Several(found) if len(found) > 1 else next(iter(found), None)


class _Kinds(dict[type, Kind | None]):
    def __missing__(self, cls: type) -> Kind | None:
        self[cls] = kind_of(cls)
        return self[cls]


KINDS = _Kinds()
