"""Describing a Box2D world in plain values, and building another from the description, through its public API alone.

The copy is approximate: Box2D does not show its solver's memory of the last step.
"""

import math
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import Box2D

from sb3_hybrid_grpo.errors import BranchingError

# Box2D puts bodies to sleep once all have stayed under these speeds for half a second.
REST_SPEED, REST_SPIN = 0.01, math.radians(2)
# Steps that a copy takes and takes back, so that its solver starts from nearly the impulses that the real one has.
WARM_UP_STEPS = 3
BODY_SETTINGS = ("type", "linearDamping", "angularDamping", "fixedRotation", "bullet", "active", "gravityScale")
JOINT_SETTINGS = {
    "enableLimit": "limitEnabled",
    "enableMotor": "motorEnabled",
    "lowerAngle": "lowerLimit",
    "upperAngle": "upperLimit",
    "motorSpeed": "motorSpeed",
    "collideConnected": "collideConnected",
}


class World(NamedTuple):
    gravity: tuple[float, float]
    shapes: tuple[Any, ...]  # for each body: its settings, fixtures and mass, which seldom change
    motions: list[tuple[Any, ...]]  # for each body: position, angle, velocity, spin, awake
    joints: list[dict[str, Any]]
    touching: set[tuple[Any, ...]]

    def is_at_rest(self) -> bool:
        return all(math.hypot(*velocity) <= REST_SPEED and abs(spin) <= REST_SPIN for _, _, velocity, spin, _ in self.motions)


def address(item: Any) -> int:
    """What identifies an object of Box2D's, which may have many Python proxies."""
    return int(item.this)


def refuse(what: str) -> BranchingError:
    return BranchingError(f"This Box2D world cannot be copied, because it has {what}.")


def _describe_fixture(fixture: Any) -> tuple[Any, ...]:
    shape, collisions = fixture.shape, fixture.filterData
    if fixture.userData is not None:
        raise refuse("fixtures with userData")
    if isinstance(shape, Box2D.b2CircleShape):
        form: tuple[Any, ...] = (("radius", shape.radius), ("pos", tuple(shape.pos)))
    elif isinstance(shape, Box2D.b2PolygonShape | Box2D.b2EdgeShape):
        form = (("vertices", tuple(map(tuple, shape.vertices))),)
    else:
        raise refuse(f"a {type(shape).__name__}")
    material = fixture.density, fixture.friction, fixture.restitution, fixture.sensor
    return type(shape), form, material, (collisions.categoryBits, collisions.maskBits, collisions.groupIndex)


@lru_cache(maxsize=20_000)
def _fixture_definition(description: tuple[Any, ...]) -> Any:
    shape_class, form, material, collisions = description
    shape = shape_class(**{name: list(value) if name == "vertices" else value for name, value in form})
    names = ("density", "friction", "restitution", "isSensor", "categoryBits", "maskBits", "groupIndex")
    definition = Box2D.b2FixtureDef(shape=shape, **dict(zip(names, material + collisions, strict=True)))
    return definition, shape  # The definition only points to its shape.


@lru_cache(maxsize=100)
def _body_definition(settings: tuple[Any, ...]) -> Any:
    return Box2D.b2BodyDef(**dict(zip(BODY_SETTINGS, settings, strict=True)))


def _describe_mass(body: Any) -> tuple[Any, ...]:
    return (mass, body.inertia, tuple(body.localCenter)) if (mass := body.mass) else ()


def _describe_joint(joint: Any, places: dict[int, int]) -> dict[str, Any]:
    if not isinstance(joint, Box2D.b2RevoluteJoint):
        raise refuse(f"a {type(joint).__name__}")
    return {name: getattr(joint, source) for name, source in JOINT_SETTINGS.items()} | {
        "bodyA": places[address(joint.bodyA)],
        "bodyB": places[address(joint.bodyB)],
        "localAnchorA": tuple(joint.GetLocalAnchorA()),
        "localAnchorB": tuple(joint.GetLocalAnchorB()),
        "referenceAngle": joint.GetReferenceAngle(),
        "maxMotorTorque": joint.GetMaxMotorTorque(),
    }


def _touching(world: Any, fixtures: dict[int, tuple[int, int]]) -> set[tuple[Any, ...]]:
    pairs = [(address(contact.fixtureA), address(contact.fixtureB)) for contact in world.contacts if contact.touching]
    return {(fixtures[one], fixtures[other]) for one, other in pairs if one in fixtures and other in fixtures}


def _fixture_places(fixtures: list[list[Any]]) -> dict[int, tuple[int, int]]:
    return {address(fixture): (body, place) for body, own in enumerate(fixtures) for place, fixture in enumerate(own)}


def describe(world: Any, bodies: list[Any]) -> World:
    if any(body.userData is not None for body in bodies):
        raise refuse("bodies with userData")
    places, fixtures = {address(body): place for place, body in enumerate(bodies)}, [body.fixtures for body in bodies]
    return World(
        tuple(world.gravity),
        tuple(
            (tuple(getattr(body, name) for name in BODY_SETTINGS), tuple(map(_describe_fixture, own)), _describe_mass(body))
            for body, own in zip(bodies, fixtures, strict=True)
        ),
        [(tuple(body.position), body.angle, tuple(body.linearVelocity), body.angularVelocity, body.awake) for body in bodies],
        [_describe_joint(joint, places) for joint in world.joints],
        _touching(world, _fixture_places(fixtures)),
    )


class Copy:
    """A new world like the described one.

    :param rest_steps: for how many steps all bodies have been at rest. The copy sits out as many, which sets the sleep
        timers that cannot be written: LunarLander pays its bonus when they run out.
    """

    def __init__(self, source: World, rest_steps: int, time_step: float) -> None:
        self.source, self.world = source, Box2D.b2World(gravity=source.gravity)
        self.bodies, self.fixtures = [], []
        for (settings, fixtures, mass), (position, angle, *_) in zip(source.shapes, source.motions, strict=True):
            definition = _body_definition(settings)
            definition.position, definition.angle = position, angle
            self.bodies.append(body := self.world.CreateBody(definition))
            self.fixtures.append([body.CreateFixture(_fixture_definition(fixture)[0]) for fixture in fixtures])
            if mass and _describe_mass(body) != mass:  # It was set by hand, and does not follow from the fixtures.
                body.massData = Box2D.b2MassData(mass=mass[0], I=mass[1], center=mass[2])
        self.joints = [
            self.world.CreateJoint(
                Box2D.b2RevoluteJointDef(**joint | {end: self.bodies[joint[end]] for end in ("bodyA", "bodyB")})
            )
            for joint in source.joints
        ]
        self._set_motions()
        for step in range(WARM_UP_STEPS + rest_steps):
            self.world.Step(time_step, 180, 60)
            if step < WARM_UP_STEPS:  # Setting a velocity restarts the sleep timer.
                self._set_motions()
        self.world.Step(0, 0, 0)  # Finds the contacts, and moves nothing.

    def _set_motions(self) -> None:
        for body, (settings, *_), motion in zip(self.bodies, self.source.shapes, self.source.motions, strict=True):
            if settings[0] != Box2D.b2_staticBody:
                position, angle, body.linearVelocity, body.angularVelocity, awake = motion
                body.transform = position, angle
                if awake != body.awake:
                    body.awake = awake

    def listen(self, listener: Any) -> None:
        """Attach a contact listener, and tell it what the real one would hear at the start of the next step."""
        touching = _touching(self.world, _fixture_places(self.fixtures))
        for event, pairs in (
            ("EndContact", self.source.touching - touching),
            ("BeginContact", touching - self.source.touching),
        ):
            for pair in sorted(pairs):
                one, other = (self.fixtures[body][place] for body, place in pair)
                getattr(listener, event)(SimpleNamespace(fixtureA=one, fixtureB=other))
        self.world.contactListener = listener
