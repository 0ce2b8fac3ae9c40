"""What SB3's VecEnv wrappers do to observations just now, as plain data that needs no env. Saved models hold it."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from sb3_hybrid_grpo.vec.observations import Observations, map_arrays

#: From the inside out. Each step has a "kind", and its "parts" by the keys that it acts on, or by "" for a single array.
Wrapping: TypeAlias = list[dict[str, Any]]


def by_key(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"": value}


def wrapping_of(wrappers: Iterable[Any]) -> Wrapping:
    """:param wrappers: those of a ``VecView``"""
    return [step for step in map(_step_of, wrappers) if step["parts"]]


def _step_of(wrapper: Any) -> dict[str, Any]:
    if isinstance(wrapper, VecNormalize):
        moments = by_key(wrapper.obs_rms) if wrapper.norm_obs else {}
        parts = {key: (each.mean.copy(), np.sqrt(each.var + wrapper.epsilon)) for key, each in moments.items()}
        return {"kind": "normalize", "parts": parts, "clip": wrapper.clip_obs}
    if isinstance(wrapper, VecFrameStack):
        stacks = by_key(getattr(wrapper.stacked_obs, "sub_stacked_observations", wrapper.stacked_obs))
        axes = {key: each.stack_dimension for key, each in stacks.items()}
        return {"kind": "stack", "parts": axes, "depth": wrapper.stacked_obs.n_stack}
    if isinstance(wrapper, VecTransposeImage):
        keys = [] if wrapper.skip else getattr(wrapper, "image_space_keys", [""])
        return {"kind": "transpose", "parts": dict.fromkeys(keys)}
    return {"kind": "extract", "parts": {wrapper.key: None}}


def _changed(batch: Observations, step: dict[str, Any], change: Callable[..., np.ndarray]) -> Observations:
    """:param change: gets the step, a key, and the array under it"""
    if not isinstance(batch, dict):
        return change(step, "", batch)
    return batch | {key: change(step, key, batch[key]) for key in step["parts"]}


def _undo(step: dict[str, Any], key: str, array: np.ndarray) -> np.ndarray:
    if step["kind"] == "normalize":
        mean, std = step["parts"][key]
        return array * std + mean
    if step["kind"] == "stack":
        return np.split(array, step["depth"], step["parts"][key])[-1]
    return np.moveaxis(array, 1, -1)


def unwrapped(wrapping: Wrapping, batch: Observations) -> tuple[Observations, bool]:
    """:return: the env's own observations, and whether VecNormalize had clipped any"""
    was_clipped = False
    for step in reversed(wrapping):
        if step["kind"] == "normalize":
            was_clipped |= any((abs(by_key(batch)[key]) >= step["clip"]).any() for key in step["parts"])
        batch = dict.fromkeys(step["parts"], batch) if step["kind"] == "extract" else _changed(batch, step, _undo)  # type: ignore[arg-type]
    return batch, was_clipped


def wrapped(wrapping: Wrapping, batch: Any, stack: Observations | None) -> tuple[Observations, Observations | None]:
    """:param stack: from the last call, or None at the start of the episodes
    :return: what the wrappers show, and the frame stack
    """

    def do(step: dict[str, Any], key: str, array: np.ndarray) -> np.ndarray:
        if step["kind"] == "normalize":
            mean, std = step["parts"][key]
            return ((array - mean) / std).clip(-step["clip"], step["clip"]).astype(np.float32)
        if step["kind"] == "stack":
            axis, depth = step["parts"][key], step["depth"]
            frames = [np.zeros_like(array)] * depth if stack is None else np.split(by_key(stack)[key], depth, axis)
            return np.concatenate([*frames[1:], array], axis)
        return np.moveaxis(array, -1, 1)

    for step in wrapping:
        batch = batch[next(iter(step["parts"]))] if step["kind"] == "extract" else _changed(batch, step, do)
        if step["kind"] == "stack":
            stack = map_arrays(np.array, batch)
    return batch, stack
