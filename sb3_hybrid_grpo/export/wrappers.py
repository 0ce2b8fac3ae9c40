"""The VecEnv wrappers between the env and the policy, as a graph."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.error import ClosedEnvironmentError
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.export.graph import Node, joined
from sb3_hybrid_grpo.export.network import refusal
from sb3_hybrid_grpo.vec.view import VecView
from sb3_hybrid_grpo.vec.wrapping import Wrapping

Shape = tuple[int, ...]


def has_step(wrapping: Wrapping, kind: str) -> bool:
    return any(step["kind"] == kind for step in wrapping)


def wrapping_for(model: Any) -> Wrapping:
    """A file that lacked the statistics of the training would run, and act wrongly. So that is refused."""
    saved = model._state.wrapping
    was_normalized = model._last_original_obs is not None if saved is None else has_step(saved, "normalize")
    if was_normalized and (saved if model.env is None else model.get_vec_normalize_env()) is None:
        if saved is not None:
            raise refusal("it was trained under VecNormalize, and its env has none. Load it with no env")
        raise refusal(
            "it was trained under VecNormalize, and its file is too old to hold the statistics. "
            "Load it with env=VecNormalize.load(statistics, env), or give the command --vecnormalize"
        )
    return model._wrapping() or []


def require_open_to_view(venv: Any) -> None:
    """Statistics that ``wrapping_for`` cannot see would be missing from the file."""
    try:
        view = VecView(venv, whole=False)
    except BranchingError:
        raise refusal("its env has two VecFrameStack wrappers") from None
    if getattr(unwrap_vec_normalize(view.inner), "norm_obs", False):
        raise refusal(f"{type(view.inner).__name__}, a wrapper with a step of its own, lies between it and VecNormalize")
    with contextlib.suppress(OSError, EOFError, ClosedEnvironmentError):  # The env's workers have been closed.
        if view.hides_statistics:
            raise refusal("its env normalises observations itself, as NormalizeObservation does. Train with VecNormalize")


class Wrappers:
    """:param read: gives the env's own observation, by its key and its shape
    :param state: the frame stacks of the last step, side by side
    """

    def __init__(self, read: Callable[[str | None, Shape], Node], state: Node) -> None:
        self.read, self.state = read, state
        self.stacks: list[Node] = []

    def shown(self, wrapping: Wrapping, key: str | None, shape: Shape) -> Node:
        """One part of what the outermost wrapper shows. The key is None unless that is a dict."""
        if not wrapping:
            return self.read(key, shape)
        *inner, step = wrapping
        if step["kind"] == "extract":
            return self.shown(inner, next(iter(step["parts"])), shape)
        if (key or "") not in step["parts"]:
            return self.shown(inner, key, shape)
        if step["kind"] == "transpose":
            places = _places((*shape[1:], shape[0]))
            return self.shown(inner, key, places.shape)[np.moveaxis(places, -1, 0)]
        if step["kind"] == "stack":
            return self._stacked(inner, key, shape, step["depth"], axis=min(step["parts"][key or ""], 0))
        mean, std = step["parts"][key or ""]
        if mean.shape != shape:
            raise refusal(f"VecNormalize's statistics have the shape {mean.shape}, and its observations {shape}")
        # In two parts, since a float32 is too coarse for a mean that is large beside the spread.
        rounded = mean.astype(np.float32)
        return ((self.shown(inner, key, shape) - rounded - (mean - rounded)) / std).clip(-step["clip"], step["clip"])

    def _stacked(self, inner: Wrapping, key: str | None, shape: Shape, depth: int, axis: int) -> Node:
        frames = np.split(_places(shape) + sum(stack.size for stack in self.stacks), depth, axis)
        newest = self.shown(inner, key, frames[0].shape)
        places = np.concatenate([*frames[1:], self.state.size + _places(frames[0].shape)], axis)
        self.stacks.append(joined([self.state, newest])[places])
        return self.stacks[-1]


def _places(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)
