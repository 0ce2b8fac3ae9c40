"""The visible state that a replay must put back by hand: what an episode inherits, and what a callback changes in it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sb3_hybrid_grpo.simulators.snapshots.graph import Snapshot, skimmed_children
from sb3_hybrid_grpo.simulators.snapshots.kinds import GENERATOR, MISSING, Keyed, Opaque


def _tied_to_opaque(snapshot: Snapshot) -> set[int]:
    """The ids of the opaque objects, and of all that leads to one."""
    tied = [id(item) for kind, item, _ in snapshot.pieces() if isinstance(kind, Opaque)]
    holders = defaultdict(list)
    for kind, item, _ in snapshot.parts if tied else ():
        for child in skimmed_children(kind, item):
            holders[id(child)].append(id(item))
    for key in tied:
        tied += holders.pop(key, ())
    return set(tied)


def _equal(one: Any, other: Any) -> bool:
    try:
        return one is other or (type(one) is type(other) and bool(one == other))
    except Exception:  # Arrays refuse to say.
        return False


class Carry:
    """The plain values of an env just before a reset: counters, generators, the settings of a curriculum.

    What leads to an opaque object is left as it is. The reset must clear that away, and an old one may have been freed.
    """

    def __init__(self, before: Snapshot) -> None:
        self.pieces, self.tied = list(before.pieces()), _tied_to_opaque(before)
        self.spared: set[tuple[int, Any]] = set()

    def iterators(self) -> list[Any]:
        return [item for _, item, _ in self.pieces if isinstance(item, Iterator)]

    def restore(self, now: Snapshot) -> None:
        tied, held = self.tied | _tied_to_opaque(now), set(map(id, now.items()))
        for kind, item, saved in self.pieces:
            if id(item) not in tied and not self.spared:
                kind.restore(item, saved)
            elif isinstance(kind, Keyed) and (id(item) in held or id(item) not in tied):
                for key, value in kind.differences(item, saved).items():
                    earlier = saved.get(key, MISSING)
                    if tied.isdisjoint((id(key), id(value), id(earlier))) and (id(item), key) not in self.spared:
                        kind.put(item, key, earlier)
            elif id(item) not in tied and (id(item), MISSING) not in self.spared:
                kind.restore(item, saved)

    def restore_generators(self) -> None:
        for kind, item, saved in self.pieces:
            if kind is GENERATOR:
                kind.restore(item, saved)

    def spare_what_was_set_up(self, warm: Snapshot) -> None:
        """A first reset may load a model or connect to an engine, and must not be told to do that again.

        :param warm: the env after that reset. A second has followed, and what it left the same is spared.
        """
        cold = {(id(item), type(kind)): saved for kind, item, saved in self.pieces}
        for kind, item, saved in warm.pieces():
            if (first := cold.get((id(item), type(kind)), MISSING)) is MISSING or kind is GENERATOR:
                continue
            if isinstance(kind, Keyed):
                now = kind.save(item)
                set_up = [key for key, value in saved.items() if value is not first.get(key, MISSING)]
                self.spared |= {(id(item), key) for key in set_up if _equal(saved[key], now.get(key, MISSING))}
            elif kind.matches(item, saved) and not kind.matches(item, first):
                self.spared.add((id(item), MISSING))


class Edit:
    """What was written to an env between two steps.

    :param before: the env after the first of them
    :param skip: the ids of the objects that the written values may refer to, but do not own
    """

    def __init__(self, before: Snapshot, skip: set[int]) -> None:
        self.writes = [
            (place, kind, item, kind.differences(item, saved) if isinstance(kind, Keyed) else kind.save(item))
            for place, (kind, item, saved) in enumerate(before.pieces())
            if not kind.matches(item, saved)
        ]
        values = [
            value
            for _, kind, item, new in self.writes
            for value in (new.values() if isinstance(kind, Keyed) else skimmed_children(kind, item))
        ]
        self.contents = Snapshot(values, skip, skim=True)

    def apply(self, now: Snapshot) -> None:
        """A replay has made the episode's objects anew, but in the same order."""
        pieces, held = list(now.pieces()), set(map(id, now.items()))
        self.contents.restore()
        for place, kind, item, new in self.writes:
            if id(item) not in held and place < len(pieces) and type(pieces[place][1]) is type(item):
                item = pieces[place][1]
            if isinstance(kind, Keyed):
                for key, value in new.items():
                    if value is not MISSING or key in kind.save(item):
                        kind.put(item, key, value)
            else:
                kind.restore(item, new)
