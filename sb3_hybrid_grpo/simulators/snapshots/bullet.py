"""PyBullet's ``BulletClient`` as a kind of object."""

from contextlib import suppress
from typing import Any

import pybullet

from sb3_hybrid_grpo.simulators.snapshots.engine import Engine
from sb3_hybrid_grpo.simulators.snapshots.kinds import MISSING


class _State:
    """One that the engine keeps, until this is dropped."""

    def __init__(self, client: Any) -> None:
        self.client, self.bodies, self.number = client, client.getNumBodies(), client.saveState()

    def __del__(self) -> None:
        with suppress(Exception):  # The env may have been closed, or the state never saved.
            self.client.removeState(self.number)


class Client(Engine):
    """A state has the poses and the contacts that an episode inherits, which lets a replay be exact."""

    def read(self, item: Any) -> _State:
        return _State(item)

    def write(self, item: Any, state: _State) -> None:
        if item.getNumBodies() == state.bodies:
            with suppress(pybullet.error):  # A reset that builds the scene anew drops all states, and needs none.
                item.restoreState(state.number)

    def is_complete(self, item: Any) -> bool:
        """Masses, motors, constraints and the scene itself are not in it."""
        return False

    def holds(self, item: Any, state: _State) -> bool:
        return True

    def nbytes(self, saved: Any) -> int:
        return 0 if saved is MISSING else 20_000 * saved.bodies
