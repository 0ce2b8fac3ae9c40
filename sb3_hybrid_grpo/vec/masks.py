"""Action masks in sb3-contrib's layout: a flag for each choice of each part of the action, side by side."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.observations import Observations
from sb3_hybrid_grpo.vec.workers import vec_env_name

METHOD = "action_masks"
# The logit of an illegal choice is minus this. An infinity would make 0 log 0 NaN.
FAR = 1e30
# Masks travel with their observations as one more key of a dict, so whatever slices or stacks those takes them along.
MASKS, PLAIN = "<action masks>", "<observations>"


def join(observations: Observations, masks: np.ndarray | None) -> Observations:
    if masks is None:
        return observations
    return {**(observations if isinstance(observations, dict) else {PLAIN: observations}), MASKS: masks}


def split(inputs: Any) -> tuple[Any, np.ndarray | None]:
    """Undo ``join``."""
    if type(inputs) is not dict or MASKS not in inputs:
        return inputs, None
    return inputs[PLAIN] if PLAIN in inputs else {key: inputs[key] for key in inputs if key != MASKS}, inputs[MASKS]


def can_be_masked(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


class Layout:
    """Where the choices of an action space lie in its masks."""

    def __init__(self, space: Any) -> None:
        if not can_be_masked(space):
            raise OptionError(f"Action masks need a Discrete, MultiDiscrete or MultiBinary action space, not {space}.")
        self.space, self.binary, self.start = space, isinstance(space, spaces.MultiBinary), getattr(space, "start", 0)
        self.sizes = np.full(space.shape, 2) if self.binary else np.ravel(space.nvec if space.shape else space.n).astype(int)
        self.firsts, self.size = self.sizes.cumsum() - self.sizes, int(self.sizes.sum())

    def checked(self, masks: Any, rows: int, source: Callable[[], str], ended: Any = False) -> np.ndarray:
        """:param source: says who gave them and when; called only on failure
        :param ended: the rows whose masks mean nothing
        :return: shape (rows, size)
        """
        try:
            flags = np.asarray(masks).astype(bool).reshape(rows, self.size)
            if rows > 1 and np.ndim(masks) > 1 and len(masks) != rows:
                raise ValueError  # It has as many flags, but a row for each choice.
        except ValueError:
            ragged = np.array(masks, dtype=object)
            raise OptionError(
                f"{source()} gave action masks of shape {ragged.shape}, but {self.space} needs {self.size} flags in one flat "
                f"array{f' for each of {rows} states' * (rows > 1)}."
            ) from None
        flags[ended] = True
        if not np.logical_or.reduceat(flags, self.firsts, axis=1).all():
            raise OptionError(
                f"{source()} gave an action mask with no legal choice, though its episode has not ended. "
                "End the episode there, or allow an action that does nothing."
            )
        return flags

    def allows(self, mask: np.ndarray, action: Any) -> bool:
        return bool(mask[self.firsts + np.ravel(action - self.start).astype(int)].all())

    def nearest_legal(self, mask: np.ndarray, action: Any) -> Any:
        """Each part of the action moves up, and around, to the next legal choice."""
        wishes, parts = np.ravel(action - self.start).astype(int), np.split(mask, self.firsts[1:])
        choices = [
            (requested + np.roll(part, -requested).argmax()) % len(part) for requested, part in zip(wishes, parts, strict=True)
        ]
        return (np.reshape(choices, np.shape(action)) + self.start).astype(action.dtype)[()]


def restricted(logits: Any, masks: np.ndarray, binary: bool) -> Any:
    """Logits, as an array or a tensor, under which illegal choices have no chance and pass no gradient."""
    free, forced = masks, np.array([-FAR], np.float32)
    if binary:
        free, forced = masks[:, ::2] & masks[:, 1::2], np.where(masks[:, 1::2], FAR, -FAR).astype(np.float32)
    if isinstance(logits, np.ndarray):
        return np.where(free, logits, forced)
    return th.where(th.as_tensor(free, device=logits.device), logits, th.as_tensor(forced).to(logits))


@contextmanager
def masking(policy: Any, masks: np.ndarray | None) -> Iterator[None]:
    """In here any actor-critic policy obeys the masks, a row for each observation of its batch."""
    if masks is None:
        yield
        return
    calls = []

    def hook(module: Any, inputs: Any, logits: th.Tensor) -> th.Tensor:
        calls.append(module)
        return restricted(logits, masks, isinstance(policy.action_space, spaces.MultiBinary))

    with policy.action_net.register_forward_hook(hook):
        yield
    if not calls:
        raise OptionError(f"Masks act on the logits that action_net returns, but {type(policy).__name__} does not call it.")


def offers_masks(venv: VecEnv) -> bool:
    return can_be_masked(venv.action_space) and venv.has_attr(METHOD)


class VecMasks:
    """Reads the present masks of a VecEnv."""

    def __init__(self, venv: VecEnv) -> None:
        self.venv, self.layout = venv, Layout(venv.action_space)
        if not offers_masks(venv):
            raise OptionError(
                f"use_masking=True needs a method action_masks(), which {vec_env_name(venv)} does not have. "
                "Add one, or wrap the env in sb3-contrib's ActionMasker."
            )

    def __call__(self, when: str) -> np.ndarray:
        def source() -> str:
            return f"{when}, {vec_env_name(self.venv)}"

        masks = self.venv.env_method(METHOD)
        if (batched := batched_of(self.venv)) is None:
            return np.concatenate([self.layout.checked(mask, 1, source) for mask in masks])
        return self.layout.checked(masks.cpu() if th.is_tensor(masks) else masks, batched.num_envs, source, batched.idle)
