"""Where an env's code can keep state outside its objects: in classes, modules and functions."""

import dis
import inspect
import itertools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from sb3_hybrid_grpo.common.installed import is_users
from sb3_hybrid_grpo.simulators.snapshots.catalog import KINDS, module_of
from sb3_hybrid_grpo.simulators.snapshots.kinds import GENERATOR, MISSING, Dict, Keyed, Kind

# Their envs and wrappers keep nothing outside themselves.
FRAMEWORKS = {"gymnasium", "stable_baselines3", "rl_zoo3", "shimmy", "ale_py"}
SET_METHODS = {"add", "remove", "discard", "pop", "clear", "update", "difference_update", "intersection_update"}


class ClassAttributes(Keyed):
    def save(self, item: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(item).items() if not name.endswith("__") and name != "_abc_impl"}

    def put(self, item: Any, key: Any, value: Any) -> None:
        delattr(item, key) if value is MISSING else setattr(item, key, value)

    def children(self, item: Any) -> Iterable[Any]:
        return [value for value in self.save(item).values() if type(value) is not FunctionType]


class Globals(Keyed):
    """Some entries of a module's dict."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(names)

    def save(self, item: Any) -> dict[str, Any]:
        return {name: item[name] for name in self.names if name in item}

    def put(self, item: Any, key: Any, value: Any) -> None:
        Dict().put(item, key, value)

    def children(self, item: Any) -> Iterable[Any]:
        return [value for value in self.save(item).values() if type(value) is not FunctionType]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def names_in(code: CodeType) -> set[str]:
    return {name for each in _nested(code) for name in each.co_names}


@cache
def _operands(code: CodeType, *operations: str) -> frozenset[str]:
    return frozenset(step.argval for each in _nested(code) for step in dis.get_instructions(each) if step.opname in operations)


@cache
def _changed_in_place(code: CodeType) -> frozenset[str]:
    """The attributes and globals on which it calls a method that would change a set."""
    steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
    return frozenset(str(step.argval) for step, after in itertools.pairwise(steps) if str(after.argval) in SET_METHODS)


def _functions_of(value: Any) -> list[FunctionType]:
    """Those behind an attribute of a class: a method, a property, or a decorated one."""
    links = ("__func__", "__wrapped__", "fget", "fset", "func")
    inner = [getattr(value, link, None) for link in links] if callable(value) or hasattr(type(value), "__get__") else []
    return [each for each in (value, *inner) if isinstance(each, FunctionType)]


def display_names(layers: Iterable[Any]) -> set[str]:
    """The attributes and methods that ``render`` and ``close`` use, and ``step`` and ``reset`` do not."""
    classes = {cls for layer in layers for cls in type(layer).__mro__}

    def behind(names: list[str], barred: Collection[str] = ()) -> set[str]:
        for name in names:
            for function in [each for cls in classes for each in _functions_of(vars(cls).get(name))]:
                names += names_in(function.__code__).difference(names, barred)
        return set(names)

    return behind(["render", "close"]) - behind(["step", "reset"], barred=["render"])


class Outside:
    """Follows the user's code, and that of the env's packages, from the classes and functions among ``items``.

    It does not follow other libraries. Only the start-up check can find state that they keep.
    """

    def __init__(self, layers: list[Any], items: Iterable[Any]) -> None:
        self._packages = {module_of(cls).split(".")[0] for layer in layers for cls in type(layer).__mro__}
        self._packages -= FRAMEWORKS | sys.stdlib_module_names
        self._display, self._seen = display_names(layers), set[int]()
        self._names: dict[int, set[str]] = defaultdict(set)
        self._holders: dict[int, Any] = {}
        #: The cells, defaults and attributes of functions, each with the function's name.
        self.loose: list[tuple[str, Any]] = []
        #: The names of what its functions add to or take from, once the objects are built.
        self.changed_in_place: set[str] = set()
        self._waiting = [each if isinstance(each, FunctionType) else type(each) for each in [*layers, *items]]
        for each in self._waiting:
            if id(each) not in self._seen and self._is_own(module_of(each)):
                self._seen.add(id(each))
                self._read_function(each) if isinstance(each, FunctionType) else self._read_class(each)
        #: For each class and each module's dict, by id.
        self.kinds: dict[int, Kind] = {
            key: Globals(self._names[key]) if key in self._names else ClassAttributes() for key in self._holders
        }
        self.roots = [*self._holders.values(), *(value for _, value in self.loose)]

    def values(self) -> list[tuple[str, Any]]:
        """All that it holds now, with names for messages."""
        named = list(self.loose)
        for key, holder in self._holders.items():
            prefix = holder.get("__name__") if isinstance(holder, dict) else holder.__name__
            named += [(f"{prefix}.{name}", value) for name, value in self.kinds[key].save(holder).items()]
        return [(name, value) for name, value in named if type(value) is not FunctionType]

    def generators(self) -> list[Any]:
        return [value for _, value in self.values() if KINDS[type(value)] is GENERATOR]

    def _is_own(self, module: str) -> bool:
        package = module.split(".")[0]
        return package in self._packages or (package not in FRAMEWORKS and is_users(module))

    def _read_class(self, cls: type) -> None:
        self._holders[id(cls)] = cls
        self._waiting += cls.__bases__
        for name, value in vars(cls).items():
            if name not in self._display and (not name.endswith("__") or callable(value)):
                self._follow(value)

    def _read_function(self, function: FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        cells = [cell for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True) if name != "__class__"]
        self._hold(function, *cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._waiting += _functions_of(function)
        if function.__name__ != "__init__":
            self.changed_in_place |= _changed_in_place(code)
        used = _operands(code, "STORE_GLOBAL") | (namespace.keys() & _operands(code, "LOAD_GLOBAL"))
        modules: list[Any] = [sys.modules.get(name) for name in sorted(_operands(code, "IMPORT_NAME"))]
        modules += self._read_globals(namespace, used)
        for module in modules:
            if isinstance(module, ModuleType) and self._is_own(module.__name__):
                used = _operands(code, "STORE_ATTR") | (vars(module).keys() & names_in(code))
                modules += [each for each in self._read_globals(vars(module), used) if each not in modules]

    def _read_globals(self, namespace: dict[str, Any], names: Collection[str]) -> list[Any]:
        """:return: the modules among them"""
        self._holders[id(namespace)], known = namespace, self._names[id(namespace)]
        for name in sorted(set(names) - known):
            self._follow(value := namespace.get(name))
            if isinstance(value, FunctionType) and self._is_own(module_of(value)):
                self._hold(value, vars(value))
        known.update(names)
        return [namespace[name] for name in sorted(names) if isinstance(namespace.get(name), ModuleType)]

    def _follow(self, value: Any) -> None:
        self._waiting += [value if inspect.isclass(value) else type(value), *_functions_of(value)]

    def _hold(self, function: FunctionType, *values: Any) -> None:
        self.loose += [(function.__qualname__, value) for value in values if KINDS[type(value)] is not None]
