"""The search from ``step`` and ``reset`` for a way out of the env. It calls none of the env's functions.

Code leads to the objects that it names, and objects lead to more code. The class of a local variable is not known,
so ``job.finish`` is taken for the ``finish`` of every object that is reached. That errs on the side of finding too much.
"""

import builtins
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym

from sb3_hybrid_grpo.common.installed import is_librarys
from sb3_hybrid_grpo.simulators.reach import libraries, objects
from sb3_hybrid_grpo.simulators.reach.bytecode import ENV, SELF, Import, Use, uses_in
from sb3_hybrid_grpo.simulators.reach.holders import ALL, ANY_NAME, ENVS, MAKERS, Holder, Scope, called_unseen, scopes_of
from sb3_hybrid_grpo.simulators.reach.libraries import Trust, package_of, plain_name, trust_in
from sb3_hybrid_grpo.simulators.reach.objects import name_of_class, name_of_function
from sb3_hybrid_grpo.simulators.reach.threads import held_by_other_threads
from sb3_hybrid_grpo.simulators.snapshots.outside import display_names
from sb3_hybrid_grpo.simulators.snapshots.own_state import keeps_own_state

# Functions that take the name of an attribute, and methods that only hand on a name that was read elsewhere.
BY_NAME = {"getattr", "attrgetter", "methodcaller", "get_wrapper_attr"}
FORWARDERS = {"__getattr__", "__getattribute__", "__setattr__", "__delattr__"}


class Place(NamedTuple):
    """Where code names something. With no code, it is a method that is called from outside."""

    text: str
    code: CodeType | None = None
    line: int = 0

    def __str__(self) -> str:
        if self.code is None:
            return f"its {self.text}"
        return f"{self.text} in {self.code.co_name}() ({Path(self.code.co_filename).name}, line {self.line})"


class Found(Exception):
    """The search has ended at something that is not inert."""


def way_out(layers: list[Any], render_mode: str | None, skip: Collection[int] = (), skim: bool = False) -> str:
    """What could take a branch out of its env, as words to follow "because". Empty if the env is self-contained.

    :param layers: the env and its wrappers
    :param render_mode: the one that branches run under
    :param skip: the ids of objects to leave out
    :param skim: see ``Snapshot``
    """
    try:
        Search(layers, render_mode, skip, skim).run()
    except Found as found:
        return str(found)
    except Exception as error:
        return f"reading its code met with {error!r}, so it may act outside the env"
    return ""


class Search:
    def __init__(self, layers: list[Any], render_mode: str | None, skip: Collection[int], skim: bool) -> None:
        self.render_mode, self.skim = render_mode, skim
        self.has_get_state = any(map(keeps_own_state, layers))
        self.elsewhere = held_by_other_threads()
        self.displayed = display_names(layers)
        self.seen: dict[int, Any] = dict.fromkeys(skip)  # With the objects, so that their ids stay theirs.
        self.waiting = deque((layer, Place(f"class {type(layer).__name__}")) for layer in layers)
        # Each name is tried once on each holder: the new ones on all, and all on the new ones.
        self.names: dict[Scope, dict[str, Place]] = defaultdict(dict)
        self.new_names: dict[Scope, dict[str, Place]] = defaultdict(dict)
        self.holders: list[Holder] = []
        self.new_holders: list[Holder] = []
        #: For each class that is reached, how far its bases are trusted.
        self.classes: dict[type, set[Trust]] = {}
        self.held_classes: set[type] = set()
        #: The packages that are reached, and those of them that define an env.
        self.packages, self.env_packages = {"numpy"}, set[str]()
        #: The methods that are called on objects of unknown class, in a way that could write.
        self.called: dict[str, Place] = {}
        for name in ["step", "reset", "action_masks", *(("get_state", "set_state") if self.has_get_state else ())]:
            for layer in layers:
                self._want(name, Place(name), Scope(type(layer).__qualname__))

    def run(self) -> None:
        """:raises Found: at the first way out"""
        while self.waiting or self.new_names or self.new_holders:
            while self.waiting:
                self._visit(*self.waiting.popleft())
            names, self.new_names = self.new_names, defaultdict(dict)
            holders, self.new_holders = self.new_holders, []
            for holder in self.holders:
                self._look_up(holder, names)
            for holder in holders:
                self._look_up(holder, self.names)
            self.holders += holders
        for package, methods in libraries.WRITING_METHODS.items():
            for name, place in self.called.items():
                if package in self.packages and name in methods:
                    raise Found(f"{place} may write through {package}")

    def _want(self, name: str, place: Place, scope: Scope = ALL) -> None:
        if name not in self.names[scope]:
            self.names[scope][name] = self.new_names[scope][name] = place

    def _reach(self, items: Iterable[Any], place: Place) -> None:
        self.waiting.extend([(item, place) for item in items if type(item) not in objects.ATOMS])

    def _judge(self, name: str, place: Place) -> Trust:
        """:param name: the dotted name of a function or a class"""
        trust = trust_in(name)
        if trust is Trust.SYSTEM:
            raise Found(f"{place} leads to {plain_name(name)}, which may act outside the env")
        self.packages.add(package_of(name))
        return trust

    # From objects to more objects

    def _visit(self, item: Any, place: Place) -> None:
        if id(item) in self.seen:
            return
        self.seen[id(item)], cls = item, type(item)
        if id(item) in self.elsewhere:
            raise Found(f"{place} is shared with another thread")
        if item is sys.modules:
            raise Found(f"{place} could lead to any module")
        if cls in (list, tuple, dict):
            self._reach(objects.contents_of(item, self.skim), place)
        elif issubclass(cls, ModuleType):
            self.packages.add(package_of(item.__name__))
            self.new_holders.append(Holder(vars(item), module=item.__name__))
        elif issubclass(cls, type):
            self._visit_class(item, place)
        elif cls is FunctionType:
            self._visit_function(item, place)
        elif cls is FrameType:
            self._read(item.f_code, item.f_globals, {}, "")
            self._reach(item.f_locals.values(), place)
        elif objects.is_compiled_function(item):
            self._visit_compiled(item, place)
        else:
            self._visit_object(item, place)

    def _visit_class(self, cls: type, place: Place) -> None:
        """Code that holds a class may make objects of it."""
        if not issubclass(cls, BaseException) or trust_in(name_of_class(cls)) is Trust.UNKNOWN:
            self._hold_class(cls, place)
            self._look_up(Holder({}, cls), {ALL: dict.fromkeys(MAKERS, place)})

    def _visit_compiled(self, function: Any, place: Place) -> None:
        owner, name = getattr(function, "__self__", None), name_of_function(function)
        if name.startswith(".") and name != ".":
            name = libraries.home_of(function) + name
        if not isinstance(owner, ModuleType | type) and not getattr(function, "__module__", None):
            self._reach([owner], place)
        if libraries.leads_out(owner, self.has_get_state) is None and self._judge(name, place) is Trust.UNKNOWN:
            raise Found(f"{place} leads to {name.lstrip('.')}, compiled code that is not known to be inert")

    def _visit_object(self, item: Any, place: Place) -> None:
        leads_out = libraries.leads_out(item, self.has_get_state)
        if leads_out:
            raise Found(f"{place} leads to an open {plain_name(name_of_class(type(item)))}, which branches could write to")
        if leads_out is not None:
            return
        trusts = self._trust_in_bases(type(item), place)
        if Trust.INERT in trusts:  # There is no telling which of its contents a library uses.
            self._reach(objects.contents_of(item, self.skim), place)
        if trusts == {Trust.INERT}:
            if callable(item):  # As NumPy's functions are.
                self._judge(name_of_function(item), place)
            return self._hold_class(type(item), place)
        attributes = objects.attributes_of(item)
        if objects.ATOMS.issuperset(map(type, attributes.values())):  # Of records there may be very many.
            return self._hold_class(type(item), place)
        self.new_holders.append(Holder(attributes, type(item)))
        for name, value in attributes.items():
            if issubclass(type(value), threading.Thread):
                raise Found(f"{type(item).__name__}.{name} is a thread, which may share what branches change")

    def _hold_class(self, cls: type, place: Place) -> None:
        if cls not in self.held_classes:
            self.held_classes.add(cls)
            self._trust_in_bases(cls, place)
            self.new_holders.append(Holder({}, cls))

    def _trust_in_bases(self, cls: type, place: Place) -> set[Trust]:
        if cls not in self.classes:
            bases = [name_of_class(base) for base in cls.__mro__ if base.__name__ not in ("object", "ABC", "Generic")]
            self.classes[cls] = {self._judge(base, place) for base in bases}
            if issubclass(cls, gym.Env):
                self.env_packages.update(map(package_of, bases))
            for name in called_unseen(cls):
                self._want(name, Place(f"{cls.__name__}.{name}"), Scope(cls.__qualname__))
        return self.classes[cls]

    # From names to objects

    def _look_up(self, holder: Holder, wanted: dict[Scope, dict[str, Place]]) -> None:
        for scope in scopes_of(holder.cls):
            names = wanted.get(scope)
            if not names:
                continue
            for name, owner, value in holder.look_up(names.keys(), scope, self.displayed):
                place = names.get(name) or names.get(ANY_NAME) or names["__dict__"]
                if owner is None:
                    self._reach_variable(value, holder.module, place)
                else:
                    self._reach_member(holder.cls, owner, name, value, place)
            if scope.cls and hasattr(holder.cls, "__getattr__"):  # It may hand a name on to any other object.
                for name, place in list(names.items()):
                    if name not in holder.attributes and not hasattr(holder.cls, name):
                        self._want(name, place)

    def _reach_member(self, cls: type, owner: type, name: str, value: Any, place: Place) -> None:
        """:param owner: the base of ``cls`` that defines it"""
        if trust_in(name_of_class(owner)) is Trust.INERT and type(value) is not FunctionType:
            if callable(value):
                self._judge(f"{name_of_class(owner)}.{name}", place)
            return
        self._reach_variable(value, owner.__module__, place)
        if isinstance(value, classmethod):
            self._reach([cls], place)

    def _reach_variable(self, value: Any, module: str, place: Place) -> None:
        """:param module: the one that keeps the value, itself or in a class. Empty if an object does."""
        if module == "sys" and (value is sys.stdout or value is sys.stderr):
            return  # They are muted.
        if module and objects.is_variable(value):
            self._require_restored(module, place)
        self._reach([value], place)

    def _require_restored(self, module: str, place: Place) -> None:
        """A library may hand what it keeps to a thread of its own, or write it out at the end."""
        if trust_in(module) is Trust.UNKNOWN and package_of(module) not in self.env_packages and is_librarys(module):
            raise Found(f"{place} is a variable of the library {package_of(module)}, which is not put back after a branch")

    # From code to names

    def _visit_function(self, function: FunctionType, place: Place) -> None:
        trust = self._judge(name_of_function(function), place)
        code, closure, cls = function.__code__, objects.closure_of(function), objects.class_of(function)
        if trust is Trust.UNKNOWN:
            self._read(code, function.__globals__, closure, cls)
            self._reach([closure.get("self"), function.__defaults__, function.__kwdefaults__], place)
            if vars(function):
                self.new_holders.append(Holder(vars(function)))
        else:  # A decorator has the user's function there.
            self._reach([value for value in closure.values() if callable(value) and not isinstance(value, type)], place)
        if trust is Trust.FRAMEWORK:
            for use in uses_in(code, self.render_mode, bool(cls)):
                if isinstance(use, Use) and use.start in ("self", "super", "any"):
                    self._want_attributes(use, Place(use.text, code, use.line), cls)

    def _read(self, code: CodeType, namespace: dict[str, Any], closure: dict[str, Any], cls: str) -> None:
        """:param cls: the class of ``self``, if that is known"""
        for use in uses_in(code, self.render_mode, bool(cls)):
            if isinstance(use, Import):
                self._follow_import(use, code, namespace)
                continue
            place = Place(use.text, code, use.line)
            if use.start == "new global":
                self._require_restored(namespace.get("__name__", ""), place)
            elif use.start == "variable":
                self._follow_variable(use, place, namespace, closure)
            else:
                self._want_attributes(use, place, cls)
                if use.start == "any" or len(use.names) > 1:
                    self._note_call(use, place)
            if use.names == ("vars",) or (use.names[-1] in BY_NAME and code.co_name not in FORWARDERS):
                self._want_by_name(use, place, cls)

    def _follow_import(self, use: Import, code: CodeType, namespace: dict[str, Any]) -> None:
        try:
            module = __import__(use.module, namespace, None, use.names or (), use.level)
        except Exception:  # Then the env's own import fails too.
            return
        if not use.names:
            self._reach([module], Place(use.module, code, use.line))
        for name in use.names or ():
            self._reach_variable(getattr(module, name, None), module.__name__, Place(name, code, use.line))

    def _want_attributes(self, use: Use, place: Place, cls: str) -> None:
        first, *others = use.names
        if use.start != "any":
            self._want(first, place, Scope(cls, after=use.start == "super"))
        elif first not in MAKERS:
            self._want(first, place)
        for name in others:
            self._want(name, place)

    def _note_call(self, use: Use, place: Place) -> None:
        if libraries.may_write(use.names[-1], use.arguments):
            self.called.setdefault(use.names[-1], place)

    def _want_by_name(self, use: Use, place: Place, cls: str) -> None:
        """For ``getattr`` and its like. A name that is computed could be any.

        It is taken for a method of an env only on ``self``, ``env`` or ``unwrapped``, since most envs have one that plots.
        """
        arguments = use.arguments or (None,)
        scope = Scope(cls) if arguments[0] is SELF else ALL
        name = arguments[1] if use.names[-1] == "getattr" and len(arguments) > 1 else arguments[0]
        if use.names == ("vars",):
            self._want("__dict__", place, scope)
        elif isinstance(name, str):
            for part in name.split("."):
                self._want(part, place, scope)
                self.called.setdefault(part, place)
        else:
            self._want(ANY_NAME, place, scope)
            if arguments[0] is ENV or (arguments[0] is SELF and not cls):
                self._want(ANY_NAME, place, ENVS)

    def _follow_variable(self, use: Use, place: Place, namespace: dict[str, Any], closure: dict[str, Any]) -> None:
        """Through modules and classes a chain is followed exactly, so ``os.path.join`` does not reach all of ``os``."""
        name, *rest = use.names
        module = "" if name in closure else namespace.get("__name__", "")
        value = closure.get(name, namespace.get(name, vars(builtins).get(name)))
        while rest and isinstance(value, ModuleType):
            module, name = value.__name__, rest.pop(0)
            value = getattr(value, name, None)
        if libraries.only_reads(value, use):
            return
        if rest:
            self._note_call(use, place)
        if rest and isinstance(value, type) and trust_in(name_of_class(value)) is not Trust.INERT:
            self._hold_class(value, place)
            self._look_up(Holder({}, value), {ALL: {rest.pop(0): place}})
        else:
            self._reach_variable(value, module, place)
        for name in rest:
            self._want(name, place)
