"""Settings as JSON that changes whenever they, or the code that they name, change."""

import ast
import hashlib
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
from gymnasium import spaces

import sb3_hybrid_grpo
from sb3_hybrid_grpo.common.installed import LIBRARIES, is_installed
from sb3_hybrid_grpo.simulators.snapshots.outside import names_in

ENGINES = {"gymnasium.envs.mujoco": "mujoco", "gymnasium.envs.box2d": "Box2D"}
# What Python keeps in a class, or Gymnasium in a space, and changes as it is used.
BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__annotations__", "__firstlineno__", "_abc_impl"}
BOOKKEEPING |= {"_np_random", "low_repr", "high_repr"}


def versions(packages: Iterable[str]) -> dict[str, str]:
    """By the names that they are imported by. One that is not installed has an empty version."""
    found = {name: _version(name) for name in packages}
    if "sb3_hybrid_grpo" in found:  # An editable install's record may be out of date.
        found["sb3_hybrid_grpo"] = sb3_hybrid_grpo.__version__
    return {name: version.partition("+")[0] for name, version in found.items()}


_distributions = cache(importlib.metadata.packages_distributions)


def _version(package: str) -> str:
    # Python 3.10 maps only the distributions that list their top-level names, and NumPy does not.
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(_distributions().get(package, [package])[0])
    return ""


def fingerprint(inputs: dict[str, Any], algorithm: type) -> tuple[dict[str, Any], dict[str, bytes]]:
    """:return: the settings, and the text of the user's modules among them, by their paths below an entry of sys.path"""
    describer = _Describer()
    settings = describer.describe(inputs)
    sources = read_sources(describer.names)
    names = {algorithm.__module__, *describer.names}
    names |= {name for path, text in sources.items() for name in _imports(path, text)}
    names |= {engine for family, engine in ENGINES.items() if any(name.startswith(family) for name in names)}
    others = {name.partition(".")[0] for name in names if _top_level(name) and not _is_users(name)} - {*LIBRARIES}
    digests = {path: _digest(text) for path, text in sources.items()}
    code: dict[str, Any] = {"versions": versions(LIBRARIES), "other_versions": versions(sorted(others)), "sources": digests}
    # Not for the zoo's own algorithms, whose runs it cannot change, unless they train on an env of this package.
    if any(name.partition(".")[0] == "sb3_hybrid_grpo" for name in names):
        code["package"] = package_digest()
    return settings | code, sources


def package_digest() -> str:
    """Of this package's own code, which an editable install changes without a new version."""
    root = Path(sb3_hybrid_grpo.__file__).parent
    return _digest(b"".join(_digest(path.read_bytes()).encode() for path in sorted(root.rglob("*.py"))))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


class _Describer:
    """Pickles would not do: those of a script's own classes differ from one process to the next."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # of what may be imported
        self.seen: dict[int, Any] = {}  # Holding them keeps their ids from being reused.
        self.depth = 0  # of objects and definitions around the value at hand

    def describe(self, value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(r"[A-Za-z_]\w*([.:]\w+)+", value):
            self.names.add(value.replace(":", "."))
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Mapping):
            pairs = [[str(self.describe(key)), self.describe(each)] for key, each in value.items()]
            # The order of an entry's keys means nothing, but code may depend on the order of its own dicts.
            return pairs if self.depth else dict(pairs)
        if isinstance(value, list | tuple):
            return [self.describe(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, value), key=str)
        if isinstance(value, ModuleType):
            self.names.add(value.__name__)
            return value.__name__
        self.depth += 1
        described = self._definition(value) if isinstance(value, type | FunctionType) else self.describe(self._parts(value))
        self.depth -= 1
        return described

    def _is_new(self, value: Any) -> bool:
        new = id(value) not in self.seen
        self.seen[id(value)] = value
        return new

    def _parts(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return [_digest(value.co_code), value.co_consts, value.co_names]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, staticmethod | classmethod):
            return value.__func__
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, Enum):
            return [type(value), value.name, value.value]
        if isinstance(value, spaces.Space):
            return [type(value), {key: each for key, each in vars(value).items() if key not in BOOKKEEPING}]
        if type(value).__module__ == "__main__" and hasattr(value, "__dict__"):
            return [type(value), vars(value)] if self._is_new(value) else list(self.seen).index(id(value))
        return [type(value), _digest(cloudpickle.dumps(value))]

    def _definition(self, value: Any) -> Any:
        name = f"{value.__module__}.{value.__qualname__}"
        if not (value.__module__ == "__main__" or "<" in name) or not self._is_new(value):
            return self.describe(name)
        if isinstance(value, type):
            members = {key: each for key, each in vars(value).items() if key not in BOOKKEEPING}
            return self.describe([name, value.__bases__, members])
        used = sorted(set(names_in(value.__code__)))
        # Of an import inside the function there is only the name.
        self.names.update(each for each in used if _is_users(each))
        outside = {key: value.__globals__[key] for key in used if key in value.__globals__}
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        return self.describe([name, value.__code__, value.__defaults__, value.__kwdefaults__, outside, enclosed])


def _top_level(name: str) -> Path | None:
    """The file or folder of the package that a dotted name starts with. Nothing is imported."""
    top = name.partition(".")[0]
    if top in ("__main__", "sb3_hybrid_grpo", *sys.stdlib_module_names) or not top.isidentifier():
        return None
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # A module that was made at run time.
        return None
    places = spec and [*(spec.submodule_search_locations or ()), spec.origin]
    return Path(places[0]) if places and places[0] else None


def _is_users(name: str) -> bool:
    return (path := _top_level(name)) is not None and not is_installed(path)


def read_sources(names: Iterable[str]) -> dict[str, bytes]:
    """The modules behind these names that are not installed libraries, and all such that they import."""
    sources, waiting = {}, list(names)
    while waiting:
        name = waiting.pop()
        if (top := _top_level(name)) is None or not _is_users(name):
            continue
        parts = name.split(".")
        for stem in ("/".join(parts[:end]) for end in range(1, len(parts) + 1)):
            for path in (f"{stem}.py", f"{stem}/__init__.py"):
                if path not in sources and (top.parent / path).is_file():
                    sources[path] = (top.parent / path).read_bytes()
                    waiting += _imports(path, sources[path])
    return sources


def _imports(path: str, source: bytes) -> Iterator[str]:
    package = path.split("/")[:-1]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
