"""Visited states, kept to be branched again."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_hybrid_grpo.vec.observations import arrays, stack, take
from sb3_hybrid_grpo.vec.view import Frames

MAX_STATES = 10_000
MAX_BYTES = 256 * 2**20


class Visit(NamedTuple):
    """A state: the simulator's snapshot, and one row of ``Frames``."""

    state: Any
    history: Any
    age: int
    nbytes: int
    mask: np.ndarray | None = None
    costs: np.ndarray | float = np.nan  # the sums of its episode's signals so far, where they are known


def visits_of(states: Sequence[Any], frames: Frames) -> list[Visit]:
    history, ages = frames.history, frames.age.tolist()
    masks: Any = [None] * len(ages) if frames.masks is None else frames.masks
    row_bytes = sum([array.nbytes for array in arrays(history)]) // len(ages)
    return [
        Visit(state, take(history, row), ages[row], row_bytes + getattr(state, "nbytes", 0), masks[row])
        for row, state in enumerate(states)
    ]


def frames_of(visits: Sequence[Visit]) -> Frames:
    masks = None if visits[0].mask is None else np.array([visit.mask for visit in visits])
    return Frames(stack([visit.history for visit in visits]), np.array([visit.age for visit in visits]), masks)


class StatePool:
    """The latest visits, bounded in count and in bytes."""

    def __init__(self, max_states: int = MAX_STATES, max_bytes: int = MAX_BYTES) -> None:
        self.max_states, self.max_bytes = max_states, max_bytes
        self.visits: deque[Visit] = deque()
        self.nbytes = 0

    def add(self, visits: Iterable[Visit]) -> None:
        for visit in visits:
            self.visits.append(visit)
            self.nbytes += visit.nbytes
        while len(self.visits) > self.max_states or (self.nbytes > self.max_bytes and len(self.visits) > 1):
            self.nbytes -= self.visits.popleft().nbytes

    def sample(self, size: int, rng: np.random.Generator) -> list[Visit]:
        return [self.visits[index] for index in rng.integers(max(len(self.visits), 1), size=size).tolist()]

    def clear(self) -> None:
        self.visits.clear()
        self.nbytes = 0
