"""How to save the contents of one object and put them back into the same object, for each of Python's kinds of object."""

import array
import functools
import gc
import itertools
import sys
import types
from collections.abc import Iterable
from typing import Any

from sb3_hybrid_grpo.common import randomness

# Stands for an entry that an object does not have.
MISSING = object()


class Kind:
    """The base kind has no contents of its own, and only leads on to other objects."""

    #: Whether ``is_whole`` can be False.
    may_hide = False
    #: Whether it has a length, and ``last_children``.
    can_grow = False

    def save(self, item: Any) -> Any:
        return None

    def restore(self, item: Any, saved: Any) -> None:
        pass

    def is_whole(self, item: Any, saved: Any) -> bool:
        """Whether restoring now would bring back all of the object's state."""
        return True

    def matches(self, item: Any, saved: Any) -> bool:
        """Whether the contents are still the saved ones."""
        try:
            return bool(self.save(item) == saved)
        except Exception:  # Only a value that was replaced gets compared, and arrays, tables and symbols refuse that.
            return False

    def children(self, item: Any) -> Iterable[Any]:
        return ()

    def last_children(self, item: Any, count: int) -> Iterable[Any]:
        """Those that were added last, for a kind that can grow."""
        return self.children(item)

    def reseed(self, item: Any, seed: int) -> None:
        """For an engine with a generator inside."""

    def nbytes(self, saved: Any) -> int:
        return sys.getsizeof(saved)


class Opaque(Kind):
    """An object whose state cannot be seen."""

    may_hide = True

    def is_whole(self, item: Any, saved: Any) -> bool:
        return False


class Suspended(Opaque):
    """A Python generator, such as a SimPy process. Its variables may be the only way to a random generator."""

    def children(self, item: Any) -> Iterable[Any]:
        parts = gc.get_referents(item)
        # Python 3.10 keeps them in a frame of their own.
        for frame in [each for each in parts if type(each) is types.FrameType]:
            parts += [each for each in gc.get_referents(frame) if each is not frame.f_globals and each is not frame.f_builtins]
        return parts


class File(Kind):
    """One that is only read has its position for a state. One that is only written has none."""

    may_hide = True

    def save(self, item: Any) -> int | None:
        try:
            return None if item.writable() else item.tell()
        except (OSError, ValueError):  # A pipe, a closed file, or text in the middle of a loop over its lines.
            return None

    def restore(self, item: Any, saved: Any) -> None:
        if saved is not None and not item.closed:
            item.seek(saved)

    def is_whole(self, item: Any, saved: Any) -> bool:
        return not item.closed and (saved is not None or not item.readable())


class Memory(Kind):
    """A ``StringIO`` or a ``BytesIO``."""

    def save(self, item: Any) -> Any:
        return None if item.closed else (item.getvalue(), item.tell())

    def restore(self, item: Any, saved: Any) -> None:
        if saved is not None and not self.matches(item, saved):
            item.__setstate__((saved[0], *item.__getstate__()[1:]))
            item.seek(saved[1])

    def nbytes(self, saved: Any) -> int:
        return 100 + len(saved[0] if saved else "")


class Frozen(Kind):
    def children(self, item: Any) -> Iterable[Any]:
        return item


class Function(Kind):
    def children(self, item: Any) -> Iterable[Any]:
        if isinstance(item, functools.partial):
            return item.func, item.args, item.keywords
        if isinstance(item, types.FunctionType):
            return *(item.__closure__ or ()), *(item.__defaults__ or ()), item.__kwdefaults__, vars(item) or None
        return item.__self__, getattr(item, "__func__", None)


class Keyed(Kind):
    """Its contents are saved as a dict, and can be written one entry at a time."""

    def put(self, item: Any, key: Any, value: Any) -> None:
        """:param value: ``MISSING`` deletes the entry"""
        raise NotImplementedError

    def differences(self, item: Any, saved: dict[Any, Any]) -> dict[Any, Any]:
        """The entries that are no longer the saved objects, as they are now."""
        now = self.save(item)
        gone = {key: MISSING for key in saved if key not in now}
        return gone | {key: value for key, value in now.items() if value is not saved.get(key, MISSING)}

    def restore(self, item: Any, saved: Any) -> None:
        for key in self.differences(item, saved):
            self.put(item, key, saved.get(key, MISSING))

    def children(self, item: Any) -> Iterable[Any]:
        return self.save(item).values()


class Dict(Keyed):
    """:param base: the built-in class, whose methods are used in place of a subclass's"""

    can_grow = True

    def __init__(self, base: Any = dict) -> None:
        self.base = base

    def save(self, item: Any) -> dict[Any, Any]:
        return item.copy() if type(item) is dict else dict(self.base.items(item))

    def put(self, item: Any, key: Any, value: Any) -> None:
        self.base.__delitem__(item, key) if value is MISSING else self.base.__setitem__(item, key, value)

    def restore(self, item: Any, saved: Any) -> None:
        self.base.clear(item)
        self.base.update(item, saved)

    def matches(self, item: Any, saved: Any) -> bool:
        return super().matches(item, saved) and list(self.base.keys(item)) == list(saved)

    def children(self, item: Any) -> Iterable[Any]:
        return *self.base.keys(item), *self.base.values(item)

    def last_children(self, item: Any, count: int) -> Iterable[Any]:
        return [each for entry in itertools.islice(reversed(self.base.items(item)), count) for each in entry]


class Set(Kind):
    """Its order depends on all that it has ever held, so one that has changed comes back with another."""

    may_hide = True

    def save(self, item: Any) -> list[Any]:
        return list(item)

    def restore(self, item: Any, saved: Any) -> None:
        if not self.matches(item, saved):
            set.clear(item)
            set.update(item, saved)

    def is_whole(self, item: Any, saved: Any) -> bool:
        return self.matches(item, saved)

    def children(self, item: Any) -> Iterable[Any]:
        return item


class List(Kind):
    can_grow = True

    def save(self, item: Any) -> list[Any]:
        return list(item)

    def restore(self, item: Any, saved: Any) -> None:
        if isinstance(item, list):
            list.__setitem__(item, slice(None), saved)
        else:
            item.clear()
            item.extend(saved)

    def children(self, item: Any) -> Iterable[Any]:
        return item

    def last_children(self, item: Any, count: int) -> Iterable[Any]:
        return list(itertools.islice(reversed(item), count))


class Buffer(List):
    """It is written in place, since it cannot be resized while a view of it exists."""

    def restore(self, item: Any, saved: Any) -> None:
        item[:] = array.array(item.typecode, saved) if isinstance(item, array.array) else saved


class Object(Keyed):
    def save(self, item: Any) -> dict[str, Any]:
        return item.__dict__.copy()

    def put(self, item: Any, key: Any, value: Any) -> None:
        item.__dict__.pop(key) if value is MISSING else item.__dict__.update({key: value})

    def restore(self, item: Any, saved: Any) -> None:
        attributes = item.__dict__
        attributes.clear()
        attributes.update(saved)

    def children(self, item: Any) -> Iterable[Any]:
        return item.__dict__.values()


class Slots(Keyed):
    def __init__(self, names: list[str]) -> None:
        self.names = names

    def save(self, item: Any) -> dict[str, Any]:
        saved = {}
        for name in self.names:
            try:
                saved[name] = getattr(item, name)
            except (AttributeError, ValueError):  # An empty slot, or an empty cell of a closure.
                continue
        return saved

    def put(self, item: Any, key: Any, value: Any) -> None:
        object.__delattr__(item, key) if value is MISSING else object.__setattr__(item, key, value)


class Variable(Kind):
    """A ``ContextVar``, which cannot be unset again."""

    may_hide = True

    def save(self, item: Any) -> Any:
        try:
            return item.get()
        except LookupError:
            return MISSING

    def restore(self, item: Any, saved: Any) -> None:
        if saved is not MISSING:
            item.set(saved)

    def is_whole(self, item: Any, saved: Any) -> bool:
        return saved is not MISSING or self.save(item) is MISSING

    def children(self, item: Any) -> Iterable[Any]:
        return (self.save(item),)


class Several(Kind):
    """An object that is more than one kind, such as a dict with attributes."""

    def __init__(self, kinds: list[Kind]) -> None:
        self.kinds, self.may_hide = kinds, any(kind.may_hide for kind in kinds)

    def save(self, item: Any) -> list[Any]:
        return [kind.save(item) for kind in self.kinds]

    def restore(self, item: Any, saved: Any) -> None:
        for kind, part in zip(self.kinds, saved, strict=True):
            kind.restore(item, part)

    def is_whole(self, item: Any, saved: Any) -> bool:
        return all(kind.is_whole(item, part) for kind, part in zip(self.kinds, saved, strict=True))

    def matches(self, item: Any, saved: Any) -> bool:
        return all(kind.matches(item, part) for kind, part in zip(self.kinds, saved, strict=True))

    def children(self, item: Any) -> Iterable[Any]:
        return [child for kind in self.kinds for child in kind.children(item)]

    def nbytes(self, saved: Any) -> int:
        return sum(kind.nbytes(part) for kind, part in zip(self.kinds, saved, strict=True))


class Generator(Kind):
    def save(self, item: Any) -> Any:
        return randomness.get_state(item)

    def restore(self, item: Any, saved: Any) -> None:
        randomness.set_state(item, saved)

    def matches(self, item: Any, saved: Any) -> bool:
        return randomness.has_state(item, saved)

    def nbytes(self, saved: Any) -> int:
        return 500 if isinstance(saved, dict) else 25_000

    def children(self, item: Any) -> Iterable[Any]:
        return randomness.spawners_of(item)


GENERATOR = Generator()
