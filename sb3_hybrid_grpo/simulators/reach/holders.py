"""Looking names up on objects, classes and modules, as Python would, but without calling anything."""

from collections.abc import Iterator, Mapping, Set
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import gymnasium as gym

from sb3_hybrid_grpo.simulators.reach.libraries import Trust, trust_in
from sb3_hybrid_grpo.simulators.reach.objects import class_of, name_of_class

# They run only where code makes an object.
MAKERS = {"__new__", "__init__", "__post_init__", "__del__"}
# They run as a class is defined.
DEFINERS = {"__init_subclass__", "__class_getitem__", "__subclasshook__", "__set_name__"}
# Stands for a name that is computed.
ANY_NAME = "*"


class Scope(NamedTuple):
    """The objects that a name is looked up on: those of one class, which is known by its qualified name."""

    cls: str
    after: bool = False  # only in the bases that follow it, as ``super()`` does


ALL, ENVS = Scope(""), Scope(gym.Env.__qualname__)


class Holder(NamedTuple):
    """Something with attributes. A class stands for the objects that code may make of it, and has none of its own."""

    attributes: Mapping[str, Any]
    cls: type = object
    module: str = ""  # the one whose variables the attributes are, if they are

    def look_up(self, names: Set[str], scope: Scope, unguessed: Set[str]) -> Iterator[tuple[str, type | None, Any]]:
        """:param unguessed: the names that a computed one is not taken for
        :return: each name that it has, with the base that defines it or else None, and its value
        """
        own = {} if scope.after else self.attributes
        members = _members(scopes_of(self.cls)[scope])
        found, inherited = own.keys() & names, members.keys() & names
        if ANY_NAME in names and (scope.cls or not issubclass(self.cls, gym.Env)):
            inherited |= {name for name, base in members.items() if _is_read(base) and not name.endswith("__")} - unguessed
        if (ANY_NAME in names and self.module) or ((ANY_NAME in names or "__dict__" in names) and _is_read(self.cls)):
            found |= {name for name in own if not name.endswith("__")} - unguessed
        for name in sorted(found - {"__dict__"}):
            yield name, None, own[name]
        for name in sorted(inherited):
            value = vars(members[name]).get(name)
            if name not in own or hasattr(type(value), "__set__"):
                yield name, members[name], value


@cache
def _is_read(cls: type) -> bool:
    return trust_in(name_of_class(cls)) is Trust.UNKNOWN


@cache
def _members(bases: tuple[type, ...]) -> dict[str, type]:
    """For each name, the first of the bases that defines it."""
    members = {name: base for base in reversed(bases) if base is not object for name in vars(base)}
    members.pop("_abc_impl", None)  # It lists every class that isinstance was ever asked about.
    return members


@cache
def scopes_of(cls: type) -> dict[Scope, tuple[type, ...]]:
    """Those that its objects are in, each with the bases to look in."""
    scopes = {ALL: cls.__mro__}
    for place, base in enumerate(cls.__mro__[:-1]):
        # A method may have been written in another class, and borrowed.
        authors = {class_of(value) for value in vars(base).values() if type(value) is FunctionType}
        for name in sorted({base.__qualname__, *authors} - {""}):
            scopes[Scope(name)] = cls.__mro__
            scopes.setdefault(Scope(name, after=True), cls.__mro__[place + 1 :])
    return scopes


@cache
def called_unseen(cls: type) -> list[str]:
    """Its methods that Python or an inert library may call: operators, ``write``, and those that override the library's."""
    trusts = {base: trust_in(name_of_class(base)) for base in cls.__mro__[:-1]}
    inherited = {name for base in trusts if trusts[base] is Trust.INERT for name in vars(base)}
    found = set()
    for base, trust in trusts.items():
        for name in vars(base):
            is_operator = name == "write" or (name.startswith("__") and callable(vars(base)[name]))
            if trust is Trust.UNKNOWN and is_operator:
                found.add(name)
            elif trust is not Trust.INERT and name in inherited and not name.startswith("__"):
                found.add(name)
    return sorted(found - MAKERS - DEFINERS)
