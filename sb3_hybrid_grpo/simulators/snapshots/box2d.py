"""An env that holds a Box2D world, as a kind of object.

Such a world cannot be restored, so every branch gets a copy, and the env's attributes are swapped for a set that refers
to that copy. The real world is never touched.
"""

import io
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

import Box2D

from sb3_hybrid_grpo.common.installed import is_instance_named
from sb3_hybrid_grpo.simulators.snapshots import box2d_world
from sb3_hybrid_grpo.simulators.snapshots.box2d_world import address, refuse
from sb3_hybrid_grpo.simulators.snapshots.catalog import KINDS
from sb3_hybrid_grpo.simulators.snapshots.graph import generators_of
from sb3_hybrid_grpo.simulators.snapshots.kinds import GENERATOR, Function, Kind, Opaque

CALLBACKS = (Box2D.b2ContactListener, Box2D.b2RayCastCallback, Box2D.b2QueryCallback)
MAX_REST_STEPS = 30


class Running(Kind):
    """An env that goes on in the world that it has now: its attributes need only be set aside."""

    def save(self, item: Any) -> Any:
        return item.__dict__

    def restore(self, item: Any, saved: Any) -> None:
        item.__dict__ = saved

    def matches(self, item: Any, saved: Any) -> bool:
        return False

    def children(self, item: Any) -> Iterable[Any]:
        return generators_of(item)


def _world_of(env: Any) -> Any:
    return next(value for value in vars(env).values() if isinstance(value, Box2D.b2World))


class Fingerprint(Kind):
    """What outlasts an episode: the env's attributes, and gravity."""

    def save(self, item: Any) -> Any:
        return vars(item).copy(), tuple(_world_of(item).gravity)


class Description(NamedTuple):
    world: box2d_world.World
    attributes: bytes  # pickled, with places in `kept` and in the world for what cannot be
    kept: list[Any]
    rest_steps: int


def _new_callback(cls: Any) -> Any:
    callback = cls.__new__(cls)
    next(base for base in CALLBACKS if issubclass(cls, base)).__init__(callback)
    return callback


def _add_attributes(proxy: Any, attributes: dict[str, Any]) -> None:
    vars(proxy).update(attributes)


def _part(copy: box2d_world.Copy, name: str, place: int | None) -> Any:
    return getattr(copy, name) if place is None else getattr(copy, name)[place]


def _kept(place: int) -> Any:
    """A name in a pickle, for which ``_Reader`` puts its own look-up."""


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, env: Any, places: dict[int, tuple[str, int | None]]) -> None:
        super().__init__(file)
        self.env, self.places = env, places
        self.kept: list[Any] = [self]  # The first stands for the copy that does not exist yet.

    def _is_kept(self, item: Any) -> bool:
        kind = KINDS[type(item)]
        definition = type(item).__module__.startswith("Box2D") and type(item).__name__.endswith(("Def", "Shape"))
        return kind is None or kind is GENERATOR or isinstance(kind, Function | Opaque) or item is self.env or definition

    # Not persistent_id, which would be called for each of the thousands of numbers in a terrain.
    def reducer_override(self, item: Any) -> Any:
        if item is _kept or item is _part:
            return NotImplemented
        if item is self:
            return _kept, (0,)
        if not isinstance(item, float | int | str | tuple | list | bytes) and self._is_kept(item):
            self.kept.append(item)
            return _kept, (len(self.kept) - 1,)
        if isinstance(item, Box2D.b2Vec2):
            return Box2D.b2Vec2, tuple(item)
        if not hasattr(item, "this"):
            return NotImplemented
        own = {name: value for name, value in vars(item).items() if name != "this"}
        if isinstance(item, CALLBACKS):
            return _new_callback, (type(item),), own, None, None, _add_attributes
        if address(item) not in self.places:
            raise refuse(f"an env that holds a {type(item).__name__}")
        return _part, (self, *self.places[address(item)]), own, None, None, _add_attributes


class _Reader(pickle.Unpickler):
    def __init__(self, attributes: bytes, kept: list[Any]) -> None:
        super().__init__(io.BytesIO(attributes))
        self.kept = kept

    def find_class(self, module: str, name: str) -> Any:
        return self.kept.__getitem__ if (module, name) == (__name__, "_kept") else super().find_class(module, name)


class Copied(Running):
    """An env that can be returned to any number of times."""

    def __init__(self) -> None:
        self.last: Description | None = None

    def _describe(self, env: Any) -> Description:
        world = _world_of(env)
        attributes = vars(env) | {"render_mode": None}
        # LunarLander's exhaust is only there to be drawn, and piles up in an env that could render but does not.
        decoration = set()
        if is_instance_named(env, "LunarLander"):
            decoration, attributes["particles"] = set(map(address, env.particles)), []
        bodies = [body for body in world.bodies if address(body) not in decoration]
        places: dict[int, tuple[str, int | None]] = {address(world): ("world", None)}
        places |= {address(body): ("bodies", place) for place, body in enumerate(bodies)}
        places |= {address(joint): ("joints", place) for place, joint in enumerate(world.joints)}
        described, file = box2d_world.describe(world, bodies), io.BytesIO()
        writer = _Writer(file, env, places)
        writer.dump((attributes, world.contactListener))
        return Description(described, file.getvalue(), writer.kept[1:], 0)

    def save(self, item: Any) -> Description:
        new, last = self._describe(item), self.last
        if last is not None and last.world.shapes == new.world.shapes:
            moved = last.world.motions != new.world.motions
            steps = min(last.rest_steps + moved, MAX_REST_STEPS) if new.world.is_at_rest() else 0
            new = new._replace(world=new.world._replace(shapes=last.world.shapes), rest_steps=steps)
        self.last = new
        return new

    def restore(self, item: Any, saved: Description) -> None:
        copy = box2d_world.Copy(saved.world, saved.rest_steps, 1 / item.metadata.get("render_fps", 50))
        item.__dict__, listener = _Reader(saved.attributes, [copy, *saved.kept]).load()
        if listener is not None:
            copy.world.listener_in_use = listener  # Box2D holds no reference to it.
            copy.listen(listener)

    def matches(self, item: Any, saved: Description) -> bool:
        return self._describe(item)[:2] == saved[:2]

    def nbytes(self, saved: Description) -> int:
        return len(saved.attributes) + 500 * len(saved.world.motions) + 1000 * len(saved.world.joints)
