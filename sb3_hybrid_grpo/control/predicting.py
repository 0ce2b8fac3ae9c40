"""``predict`` with a controller, whose memory travels in ``state`` as a recurrent policy's does."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose
from stable_baselines3.common.utils import is_vectorized_observation

from sb3_hybrid_grpo.control.copies import Frozen
from sb3_hybrid_grpo.control.loop import Loop
from sb3_hybrid_grpo.vec.observations import Observations


def as_rows(observation: Any, space: Any) -> tuple[Observations, bool]:
    """:return: a batch, and whether it was one"""
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("predict got the pair that reset() returns. Pass its first part, the observation.")
    if isinstance(space, spaces.Dict):
        parts = {key: as_rows(observation[key], part) for key, part in space.items()}
        return {key: rows for key, (rows, _) in parts.items()}, any(was for _, was in parts.values())  # type: ignore[misc]
    array = np.array(observation, space.dtype)
    if is_image_space(space):
        array = maybe_transpose(array, space)
    was_batch = is_vectorized_observation(array, space)
    return array.reshape(-1, *space.shape), was_batch


def restore(loop: Loop, state: Any, episode_start: Any) -> None:
    """It leaves the state as it is, so the same state gives the same action."""
    if state is None:
        return
    rows = len(loop.memories)
    if not (isinstance(state, tuple) and len(state) == 1 and np.shape(state[0]) == (rows,)):
        raise ValueError(f"state must be None, or what predict has returned for as many observations as these {rows}.")
    starts = np.broadcast_to(False if episode_start is None else np.ravel(episode_start), rows)
    frozen: list[Frozen] = state[0].tolist()
    loop.memories = [None if is_start else memory.copy() for memory, is_start in zip(frozen, starts, strict=True)]


def state_of(loop: Loop) -> tuple[np.ndarray]:
    return (np.array([memory and memory.freeze() for memory in loop.memories], dtype=object),)
