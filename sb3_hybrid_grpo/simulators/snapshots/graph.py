"""Snapshots of a graph of objects. Contents go back into the same objects, so aliases and closures survive."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from sb3_hybrid_grpo.simulators.snapshots.catalog import KINDS
from sb3_hybrid_grpo.simulators.snapshots.kinds import GENERATOR, Kind, Object, Several

# Data is worth sharing once copying it costs about as much as this many bytes. Each object counts as OBJECT_COST.
HEAVY = 30_000
OBJECT_COST = 500
# A skimming walk follows only the last few entries of a list or dict that is longer than this.
LONG, LAST_FEW = 64, 2

Part: TypeAlias = tuple[Kind, Any, Any]  # an object between its kind and its saved contents


def generators_of(holder: Any, depth: int = 1) -> list[Any]:
    """The generators among an object's attributes, and down to ``depth`` among theirs."""
    found = []
    for value in vars(holder).values():
        if (kind := KINDS[type(value)]) is GENERATOR:
            found.append(value)
        elif depth > 1 and type(kind) is Object:
            found += generators_of(value, depth - 1)
    return found


def skimmed_children(kind: Kind, item: Any) -> Iterable[Any]:
    """Entries with generators of their own are all followed, since branches must reseed those."""
    if not kind.can_grow or len(item) <= LONG:
        return kind.children(item)
    last = list(kind.last_children(item, LAST_FEW))
    draws = any(KINDS[type(each)] is GENERATOR or (type(KINDS[type(each)]) is Object and generators_of(each)) for each in last)
    return kind.children(item) if draws else last


class Snapshot:
    """The contents of all that can be reached from ``roots``.

    :param skip: the ids of objects to leave out, with all that only they lead to
    :param special: kinds for single objects, by id
    :param with_generators: save their states too. They are listed either way.
    :param skim: take the old entries of long lists and dicts for constant, so that a history costs little
    """

    __slots__ = ("generators", "parts", "unsure")

    def __init__(
        self,
        roots: Iterable[Any],
        skip: Collection[int] = (),
        special: Mapping[int, Kind] = {},
        with_generators: bool = True,
        skim: bool = False,
    ) -> None:
        self.parts: list[Part] = []
        self.unsure: list[Part] = []
        self.generators: list[Any] = []
        kinds, seen, waiting = KINDS, set(skip), list(roots)
        for item in waiting:
            if (key := id(item)) in seen:
                continue
            seen.add(key)
            kind = special.get(key) or kinds[type(item)]
            if kind is GENERATOR:
                self.generators.append(item)
                if not with_generators:
                    waiting += kind.children(item)
                    continue
            if kind is not None:
                self.parts.append(part := (kind, item, kind.save(item)))
                if kind.may_hide:
                    self.unsure.append(part)
                children = skimmed_children(kind, item) if skim and kind.can_grow else kind.children(item)
                waiting += [child for child in children if kinds[type(child)]]

    def restore(self) -> None:
        for kind, item, saved in self.parts:
            kind.restore(item, saved)

    def changes(self) -> list[Any]:
        """The objects whose contents are no longer the saved ones."""
        return [item for kind, item, saved in self.parts if not kind.matches(item, saved)]

    def hidden(self) -> list[Any]:
        """The objects that a restore would not bring back in full."""
        return [item for kind, item, saved in self.unsure if not kind.is_whole(item, saved)]

    def items(self) -> list[Any]:
        return [item for _, item, _ in self.parts]

    def pieces(self) -> Iterator[Part]:
        """The parts, with an object of several kinds once for each."""
        for kind, item, saved in self.parts:
            if isinstance(kind, Several):
                yield from ((each, item, piece) for each, piece in zip(kind.kinds, saved, strict=True))
            else:
                yield kind, item, saved

    def reseed_engines(self, seed: int) -> None:
        for kind, item, _ in self.unsure:
            kind.reseed(item, seed)

    @property
    def nbytes(self) -> int:
        return sum(kind.nbytes(saved) + 200 for kind, _, saved in self.parts)

    def heavy_constants(self, changed: Collection[int]) -> list[Any]:
        """The outermost objects that cost much to copy, and lead to no generator and to none of the ``changed`` ids."""
        parents: dict[int, int] = {}
        costs = {id(item): OBJECT_COST + kind.nbytes(saved) for kind, item, saved in self.parts}
        order = {key: place for place, key in enumerate(costs)}
        for kind, item, _ in self.parts:
            for child in kind.children(item):
                if order.get(id(child), -1) > order[id(item)]:
                    parents.setdefault(id(child), id(item))
        moving = {*changed, *map(id, self.generators)}
        for key in reversed(order):  # The walk was breadth first, so this meets each child before its parent.
            if key in parents:
                costs[parents[key]] += costs[key]
                if key in moving:
                    moving.add(parents[key])
        constant = {key for key in costs if key not in moving}
        return [
            item
            for item in self.items()
            if id(item) in constant and costs[id(item)] >= HEAVY and parents.get(id(item)) not in constant
        ]
