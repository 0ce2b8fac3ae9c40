"""Where an object's attributes come from, by reading the source of its class. Nothing is run.

Python keeps no record of a constructor's arguments. What is known here errs toward DRAWN, which is never compared.
"""

import ast
import builtins
import dataclasses
import inspect
import random
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from enum import Flag, auto
from functools import cache, reduce
from operator import or_
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from sb3_hybrid_grpo.common.installed import is_installed

# Their functions give the same for the same arguments, but for those named in DRAWS.
PURE = {"builtins", "math", "copy", "collections", "itertools", "functools", "operator", "dataclasses", "json", "csv", "yaml"}
PURE |= {"io", "_io", "pathlib", "numpy", "pandas", "gymnasium", "types", "sb3_hybrid_grpo"}
PURE_METHODS = {name for kind in (dict, list, set, str, np.ndarray, Path) for name in dir(kind)}
PURE_METHODS |= {"read", "readlines", "tensor", "as_tensor", "from_numpy", "float", "long", "to", "clone"}
DRAWS = {*dir(np.random), *dir(random.Random), "np_random", "now", "today", "empty", "empty_like", "id", "hash", "next"}
DRAWS = {name for name in DRAWS if not name.startswith("_")} - {"f", "gamma", "beta", "power", "seed", "bytes", "test"}
GENERATORS = {"default_rng", "RandomState", "Random"}
MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "pop", "popleft", "remove", "clear", "fill", "sort"}
# They change only what is shown.
NO_SETTINGS = {"render_mode", "verbose"}


class Origin(Flag):
    FIXED = 0
    GIVEN = auto()  # an argument of the constructor
    DRAWN = auto()  # chance, the clock, or code that is not followed
    OPTIONAL = auto()  # an argument that may be None, which as a seed means chance
    SEEDED = auto()  # a generator that will draw the same again


class Origins(NamedTuple):
    """Attributes go by their paths, such as "config.size"."""

    parameters: set[str]
    built: dict[str, Origin]  # what the constructor writes
    running: set[str]  # what is written later
    takes_any: bool  # whether attributes are set by names that the source does not show


def origins_of(holder: Any) -> Origins:
    return _of_class(holder.__class__)


@cache
def _of_class(cls: type) -> Origins:
    constructors = [method for each in cls.__mro__ if isinstance(method := vars(each).get("__init__"), FunctionType)]
    parameters = {name for each in constructors for name in list(inspect.signature(each).parameters)[1:]} - NO_SETTINGS
    built, running = _Trace(cls), _Trace(cls)
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        made = Origin.FIXED if field.default_factory is dataclasses.MISSING else built.call(field.default_factory, [], {})
        built.attributes[field.name] = made | (Origin.GIVEN if field.init and field.name in parameters else Origin.FIXED)
        if Origin.DRAWN in made:  # An id or a start time, which is hardly ever passed.
            parameters.discard(field.name)
    for method in (*constructors[:1], getattr(cls, "__post_init__", None)):
        built.call(method, [Origin.FIXED], {}, default=Origin.GIVEN)
    for name in ("step", "reset") if hasattr(cls, "step") else [name for name in dir(cls) if not name.startswith("_")]:
        running.call(inspect.getattr_static(cls, name, None), [Origin.FIXED], {})
    names = {name for each in constructors for name in each.__code__.co_names}
    takes_any = bool(names & {"setattr", "__dict__", "vars", "__pydantic_validator__"}) or not (
        constructors or hasattr(cls, "step")
    )
    return Origins(parameters, dict(built.attributes), set(running.attributes), takes_any)


@cache
def _definition(code: CodeType) -> ast.FunctionDef | None:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except Exception:  # There is no file, or it has been edited since.
        return None
    return node if isinstance(node, ast.FunctionDef) and node.name == code.co_name else None


def _any(origins: Iterable[Origin]) -> Origin:
    return reduce(or_, origins, Origin.FIXED)


def _module(thing: Any) -> str:
    return (thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)) or type(thing).__module__


def _package(thing: Any) -> str:
    return _module(thing).partition(".")[0]


def _is_trusted(thing: Any) -> bool:
    """Whether it is pure, or is the user's own code, which is followed."""
    if (package := _package(thing)) in PURE:
        return "random" not in _module(thing) and getattr(thing, "__name__", "") not in DRAWS
    if package == "torch":
        return getattr(thing, "__name__", "") in PURE_METHODS
    file = getattr(sys.modules.get(package), "__file__", None)
    return package not in sys.stdlib_module_names and not (file and is_installed(Path(file)))


def _is_pure_method(name: str) -> bool:
    pandas = sys.modules.get("pandas")
    return name in PURE_METHODS or (pandas is not None and name in {*dir(pandas.DataFrame), *dir(pandas.Series)})


class _Trace:
    """The attributes that calls of an object's methods write."""

    def __init__(self, cls: type) -> None:
        self.cls, self.attributes = cls, defaultdict[str, Origin](lambda: Origin.FIXED)
        members = [getattr(each, "fset", each) for base in cls.__mro__ for each in vars(base).values()]
        self.methods = {inspect.unwrap(each) for each in members if isinstance(each, FunctionType)}
        self.stack: list[CodeType] = []

    def call(
        self, function: Any, positional: list[Origin], keywords: dict[Any, Origin], default: Origin = Origin.FIXED
    ) -> Origin:
        """:param positional: gets what the function has drawn into its arguments
        :param default: of the parameters that get no argument
        """
        function, arguments = inspect.unwrap(function), _any([*positional, *keywords.values()])
        is_method = isinstance(function, FunctionType) and function in self.methods
        is_users = isinstance(function, FunctionType) and _is_trusted(function) and _package(function) not in PURE
        if not (is_method or is_users):
            return arguments if _is_trusted(function) else arguments | Origin.DRAWN
        if function.__code__ in self.stack or len(self.stack) > 8:
            return arguments | Origin.DRAWN
        if (node := _definition(function.__code__)) is None:  # as of a lambda
            names = function.__code__.co_names
            used = [function.__globals__[name] for name in names if name in function.__globals__]
            pure = DRAWS.isdisjoint(names) and all(_is_trusted(each) and not isinstance(each, FunctionType) for each in used)
            return arguments if pure else arguments | Origin.DRAWN
        frame, parameters = _Frame(self, function, is_method), inspect.signature(function).parameters
        for name, parameter in parameters.items():
            starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            origin = keywords.get(name, (arguments if starred else keywords.get(None, Origin.FIXED)) | default)
            optional = Origin.OPTIONAL if parameter.default is None or starred else Origin.FIXED
            frame.names[name] = Origin.FIXED if name in {*NO_SETTINGS, "env"} else origin | optional
        frame.names.update(zip(parameters, positional, strict=False))
        self.stack.append(function.__code__)
        frame.run(node.body, Origin.FIXED)
        self.stack.pop()
        positional[:] = [frame.names[name] for name, _ in zip(parameters, positional, strict=False)]
        return frame.result


class _Frame:
    """One call of a function. Every branch counts, and a name keeps each origin that it has had."""

    def __init__(self, trace: _Trace, function: FunctionType, is_method: bool) -> None:
        self.trace, self.function, self.names, self.result = trace, function, dict[str, Origin](), Origin.FIXED
        self.own = next(iter(inspect.signature(function).parameters), None) if is_method else None
        self.outer = vars(builtins) | function.__globals__ | enclosed(function)

    def run(self, statements: Iterable[ast.AST], around: Origin) -> None:
        """:param around: of the conditions that they run under"""
        for node in statements:
            self.around, children = around, list(ast.iter_child_nodes(node))
            match node:
                case ast.Assign(targets=targets, value=value):
                    for target in targets:
                        self.assign(target, value)
                case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.AugAssign(target=target, value=value):
                    self.assign(target, value)
                case ast.withitem(context_expr=value, optional_vars=ast.expr() as target):
                    self.assign(target, value)
                case ast.Return(value=ast.expr() as value):
                    self.result |= self.of(value) | around
                case ast.Expr(value=value):
                    self.of(value)
                case ast.Import() | ast.ImportFrom() | ast.Global() | ast.Nonlocal():
                    names = [ast.unparse(each).split()[-1] if isinstance(each, ast.alias) else each for each in node.names]
                    self.names |= dict.fromkeys(names, Origin.DRAWN)
                case ast.FunctionDef(name=name):
                    self.names[name] = _any(map(self.of, node.body))
                case _:
                    if isinstance(node, ast.For):
                        self.assign(node.target, node.iter)
                    condition = _any(self.of(each) for each in children if isinstance(each, ast.expr))
                    self.run([each for each in children if not isinstance(each, ast.expr)], around | condition)

    def assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            for pair in zip(target.elts, value.elts, strict=True):
                self.assign(*pair)
        elif isinstance(value, ast.Dict) and value.keys and all(isinstance(key, ast.Constant) for key in value.keys):
            for key, each in zip(value.keys, value.values, strict=True):
                self.assign(ast.Subscript(target, key), each)  # type: ignore[arg-type]
        else:
            self.write(target, self.of(value))

    def write(self, target: ast.expr, origin: Origin) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for each in target.elts:
                self.write(each, origin)
            return
        origin |= self.around | _any(self.of(each.slice) for each in ast.walk(target) if isinstance(each, ast.Subscript))
        root, _, path = _path(target).partition(".")
        if root == self.own and path:
            self.trace.attributes[path] |= origin
            if setter := getattr(inspect.getattr_static(self.trace.cls, path, None), "fset", None):
                self.trace.call(setter, [Origin.FIXED, origin], {})
        elif root in self.names or isinstance(target, ast.Name):
            self.names[root] = self.names.get(root, Origin.FIXED) | origin
        else:  # It outlives the object, as a count of instances does.
            self.names[ast.unparse(target)] = Origin.DRAWN

    def of(self, node: ast.AST) -> Origin:
        match node:
            case ast.Name() | ast.Attribute() if (name := ast.unparse(node)) in self.names:
                return self.names[name]
            case ast.Name(id=name):
                thing = self.outer.get(name)
                return Origin.DRAWN if isinstance(thing, ModuleType) and not _is_trusted(thing) else Origin.FIXED
            case ast.Attribute(attr="np_random" | "random"):
                return Origin.DRAWN
            case ast.Attribute(value=ast.Name(id=self.own), attr=name):
                member = inspect.getattr_static(self.trace.cls, name, None)
                written = [origin for path, origin in self.trace.attributes.items() if path.partition(".")[0] == name]
                return Origin.DRAWN if isinstance(member, property) else _any(written)
            case ast.Call():
                return self.of_call(node)
        return _any(map(self.of, ast.iter_child_nodes(node)))

    def of_call(self, node: ast.Call) -> Origin:
        positional, keywords = list(map(self.of, node.args)), {each.arg: self.of(each.value) for each in node.keywords}
        arguments, name = _any([*positional, *keywords.values()]), ast.unparse(node.func).rpartition(".")[2]
        if name in GENERATORS and (positional or keywords) and Origin.OPTIONAL not in arguments:
            return arguments | Origin.SEEDED
        function, bound = self.callee(node.func)
        if function is not None:
            positional = [Origin.FIXED] * bound + positional
            spread = arguments if any(isinstance(each, ast.Starred) for each in node.args) else Origin.FIXED
            result = self.trace.call(function, positional, keywords, spread)
            for argument, origin in zip(node.args, positional[bound:], strict=False):
                if Origin.DRAWN in origin and Origin.DRAWN not in self.of(argument):
                    self.write(argument, origin)
        elif isinstance(node.func, ast.Attribute):
            receiver = self.of(node.func.value)
            known = Origin.SEEDED in receiver if name in DRAWS else _is_pure_method(name)
            result = (receiver | arguments | (Origin.FIXED if known else Origin.DRAWN)) & ~Origin.SEEDED
            if name in MUTATORS:
                self.write(node.func.value, arguments)
        else:
            result = arguments | Origin.DRAWN
        if name == "shuffle" and node.args:
            self.write(node.args[0], result)
        return result

    def callee(self, node: ast.expr) -> tuple[Any, bool]:
        """:return: None if it is known only at run time, and whether it takes the object first"""
        match node:
            case ast.Attribute(value=ast.Name(id=self.own) | ast.Call(func=ast.Name(id="super")) as base, attr=name):
                classes = self.trace.cls.__mro__
                start = classes.index(self.outer["__class__"]) + 1 if isinstance(base, ast.Call) and self.own else 0
                member = next((vars(cls)[name] for cls in classes[start:] if name in vars(cls)), None)
                return getattr(member, "__func__", member), not isinstance(member, staticmethod)
            case ast.Attribute(value=value, attr=name) if isinstance(holder := self.callee(value)[0], ModuleType | type):
                return getattr(holder, name, None), False
            case ast.Name(id=name) if name not in self.names:
                return self.outer.get(name), False
        return None, False


def _path(node: ast.expr) -> str:
    """Of ``self.config["limits"][index].low`` it is "self.config.limits"."""
    match node:
        case ast.Attribute(value=value, attr=name) | ast.Subscript(value=value, slice=ast.Constant(value=str(name))):
            indexed = re.search(r"\[[^']", ast.unparse(value))
            return _path(value) if indexed else f"{_path(value)}.{name}"
        case ast.Subscript(value=value):
            return _path(value)
    return getattr(node, "id", "")


def enclosed(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if "empty" not in repr(cell)[-7:]}
