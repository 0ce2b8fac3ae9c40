"""Batches of observations: one array, or a dict of arrays for a Dict space."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

Observations: TypeAlias = np.ndarray | dict[str, np.ndarray]


def map_arrays(function: Callable[..., Any], *batches: Any) -> Any:
    """Apply ``function`` to the arrays of the batches, key by key where they are dicts."""
    if isinstance(batches[0], dict):
        return {key: function(*(batch[key] for batch in batches)) for key in batches[0]}
    return function(*batches)


def arrays(batch: Observations) -> list[np.ndarray]:
    return list(batch.values()) if isinstance(batch, dict) else [batch]


def count(batch: Observations) -> int:
    return len(arrays(batch)[0])


def take(batch: Observations, index: Any) -> Observations:
    return {key: array[index] for key, array in batch.items()} if isinstance(batch, dict) else batch[index]


def assign(target: Observations, rows: Any, source: Observations) -> None:
    if isinstance(target, dict):
        for key, array in target.items():
            array[rows] = source[key]
    else:
        target[rows] = source


def stack(items: Sequence[Any]) -> Observations:
    return map_arrays(lambda *rows: np.array(rows), *items)


def concatenate(batches: Sequence[Observations]) -> Observations:
    return map_arrays(lambda *parts: np.concatenate(parts), *batches)


def by_trajectory(array: np.ndarray) -> np.ndarray:
    """From (steps, trajectories, ...) to (trajectories * steps, ...), the order of PPO's buffer."""
    return array.swapaxes(0, 1).reshape(-1, *array.shape[2:])


def as_batch(items: Sequence[Any], space: spaces.Space) -> Observations:
    """Stack what an env returned as DummyVecEnv does: by writing it into arrays of the space's shape and dtype."""
    if isinstance(space, spaces.Dict):
        return {key: as_batch([item[key] for item in items], part) for key, part in space.items()}  # type: ignore[misc]
    batch = empty(space, len(items))
    for row, item in enumerate(items):
        batch[row] = item
    return batch


def as_number(reward: Any) -> float:
    """Likewise for a reward, which may be a tensor or an array of one element."""
    if isinstance(reward, float | int):
        return float(reward)
    holder = reward if hasattr(reward, "item") else np.asarray(reward)
    if math.prod(holder.shape) != 1:
        raise ValueError(f"The env returned a reward of shape {tuple(holder.shape)}. It must be one number.")
    return float(holder.item())


def empty(space: Any, size: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: empty(part, size) for key, part in space.items()}
    return np.empty((size, *space.shape), dtype=space.dtype)


def nbytes(space: spaces.Space) -> int:
    """The size of one element of a space."""
    if isinstance(space, spaces.Dict):
        return sum(map(nbytes, space.values()))
    return math.prod(space.shape or ()) * np.dtype(space.dtype).itemsize


def require_finite(batch: Observations, what: str, source: Callable[[], str]) -> None:
    """Raise a ``ValueError`` on NaN or infinity.

    :param what: "a reward" or "an observation"
    :param source: names the env; called only on failure, since it may have to ask another process
    """
    for array in arrays(batch):
        if array.dtype.kind == "f" and np.count_nonzero(finite := np.isfinite(array)) < array.size:
            raise ValueError(f"{source()} returned {what} of {array[~finite].flat[0]}. No weights were changed by it.")
