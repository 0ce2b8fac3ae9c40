"""PyBullet's ``BulletClient`` as a kind of object."""

from contextlib import suppress
from typing import Any

import pybullet

from sb3_hybrid_grpo.simulators.kinds import Kind


class _State:
    """One that the engine keeps, until this is dropped."""

    def __init__(self, client: Any) -> None:
        self.client, self.bodies, self.number = client, client.getNumBodies(), client.saveState()

    def __del__(self) -> None:
        with suppress(pybullet.error):  # The env may have been closed.
            self.client.removeState(self.number)


class Client(Kind):
    """A state has the poses and the contacts that an episode inherits, which lets a replay be exact."""

    may_hide = True

    def save(self, item: Any) -> _State:
        return _State(item)

    def restore(self, item: Any, saved: _State) -> None:
        if item.getNumBodies() == saved.bodies:
            with suppress(pybullet.error):  # A reset that builds the scene anew drops all states, and needs none.
                item.restoreState(saved.number)

    def is_whole(self, item: Any, saved: _State) -> bool:
        """Masses, motors, constraints and the scene itself are not in it."""
        return False

    def matches(self, item: Any, saved: _State) -> bool:
        return True

    def nbytes(self, saved: _State) -> int:
        return 20_000 * saved.bodies
