"""An env or wrapper with ``get_state`` and ``set_state``, as a kind of object."""

import inspect
import pickle
from collections.abc import Iterable
from typing import Any

import cloudpickle

from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.simulators.graph import generators_of
from sb3_hybrid_grpo.simulators.kinds import Kind


class OwnState(Kind):
    """States are pickled, so they may alias the env's insides."""

    def save(self, item: Any) -> bytes:
        state = item.get_state()
        try:
            return cloudpickle.dumps(state)
        except (TypeError, pickle.PicklingError) as error:
            raise BranchingError(f"{type(item).__name__}.get_state() returned what cannot be copied: {error}.") from error

    def restore(self, item: Any, saved: Any) -> None:
        item.set_state(pickle.loads(saved))

    def children(self, item: Any) -> Iterable[Any]:
        return generators_of(item.unwrapped, depth=3) + ([] if item is item.unwrapped else generators_of(item))


def keeps_own_state(layer: Any) -> bool:
    """MuJoCo envs have a ``set_state`` too, which takes two arguments and means something else."""
    try:
        inspect.signature(type(layer).get_state).bind(layer)
        inspect.signature(type(layer).set_state).bind(layer, None)
    except (AttributeError, TypeError):
        return False
    return True
