"""What an object is and holds, found without running its code."""

import copyreg
import gc
import inspect
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import cached_property, partialmethod
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from sb3_hybrid_grpo.simulators.snapshots.catalog import KINDS, module_of
from sb3_hybrid_grpo.simulators.snapshots.graph import skimmed_children
from sb3_hybrid_grpo.simulators.snapshots.kinds import Frozen, Function, Opaque

ATOMS = {type(None), bool, int, float, complex, str, bytes, np.float32, np.float64, np.int64}
DESCRIPTORS = (property, cached_property, staticmethod, classmethod, partialmethod)
HEAP_TYPE = 1 << 9


def name_of_class(cls: type) -> str:
    """With its module. A class whose maker named none claims to be built in, and gets none here."""
    module = module_of(cls)
    if not module or module.startswith("swig_runtime") or (module == "builtins" and cls.__flags__ & HEAP_TYPE):
        return cls.__qualname__
    return f"{module}.{cls.__qualname__}"


def name_of_function(function: Any) -> str:
    """With the module that it was written in, whatever a decorator has made it claim."""
    if isinstance(function, FunctionType):
        return f"{function.__globals__.get('__name__', '')}.{function.__qualname__}"
    owner, name = getattr(function, "__objclass__", getattr(function, "__self__", None)), getattr(function, "__name__", "")
    module = getattr(function, "__module__", None)
    if isinstance(module, str):
        return f"{module}.{name}"
    if owner is None or isinstance(owner, ModuleType):
        return f"{getattr(owner, '__name__', '')}.{name}"
    return f"{name_of_class(owner if isinstance(owner, type) else type(owner))}.{name}"


def is_compiled_function(item: Any) -> bool:
    cls = type(item)
    if cls.__name__ in ("cython_function_or_method", "fused_cython_function", "nb_func", "nb_method", "nb_bound_method"):
        return True
    return name_of_class(cls).startswith("builtins.") and callable(item) and cls not in (MethodType, staticmethod)


def class_of(function: FunctionType) -> str:
    """The qualified name of the class that it was written in. Empty if it is no method with a ``self``."""
    parent, code = function.__qualname__.rpartition(".")[0], function.__code__
    return parent if code.co_varnames[: min(code.co_argcount, 1)] == ("self",) and not parent.endswith(">") else ""


def closure_of(function: FunctionType) -> dict[str, Any]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is empty.
            closure[name] = cell.cell_contents
    return closure


def attributes_of(item: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for name in copyreg._slotnames(type(item)):  # type: ignore[attr-defined]
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(item, name)
    with suppress(AttributeError):
        attributes |= object.__getattribute__(item, "__dict__")
    return attributes


def contents_of(item: Any, skim: bool) -> Iterable[Any]:
    """As a snapshot goes, but into compiled objects too."""
    cls = type(item)
    if issubclass(cls, DESCRIPTORS):
        return [getattr(item, link, None) for link in ("fget", "fset", "fdel", "func", "__func__")]
    if issubclass(cls, weakref.ref):
        return [weakref.ref.__call__(item)]
    if cls in weakref.ProxyTypes:
        with suppress(ReferenceError):
            return [getattr(item.__repr__, "__self__", None)]
    kind = KINDS[cls]
    if kind is None:
        return ()
    if issubclass(cls, np.ndarray):
        return [item.base, *kind.children(item)]
    if type(kind) is Opaque:
        return [each for each in gc.get_referents(item) if each is not cls]
    return skimmed_children(kind, item) if skim else kind.children(item)


def reachable(root: Any, skip: Iterable[int], barred: Callable[[Any], bool] = lambda item: False) -> list[Any]:
    """It and all that it holds, however deep."""
    found, seen, waiting = [], set(skip), [root]
    for item in waiting:
        if type(item) not in ATOMS and id(item) not in seen and not barred(item):
            seen.add(id(item))
            found.append(item)
            waiting += contents_of(item, skim=True)
    return found


def is_variable(value: Any) -> bool:
    """Whether a module or a class could keep a record in it. Arrays are taken for tables."""
    kind = KINDS[type(value)]
    if kind is None or isinstance(kind, Frozen | Function) or issubclass(type(value), np.ndarray | Enum):
        return False
    return inspect.getattr_static(type(value), "__get__", None) is None
