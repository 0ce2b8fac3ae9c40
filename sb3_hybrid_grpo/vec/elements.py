"""Taking what a user's function or log gives for an element of a space."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_hybrid_grpo.errors import OptionError

# A Box's bound may be passed by this share of itself, as happens when an action is rescaled or written with few digits.
ROUNDING = 1e-4


def without_tensors(value: Any) -> Any:
    """NumPy refuses a tensor that has a gradient, is on a GPU or holds bfloat16, and a list of those."""
    if isinstance(value, list | tuple):
        return [without_tensors(each) for each in value]
    if isinstance(value, th.Tensor):
        return value.detach().cpu().double().numpy() if value.is_floating_point() else value.cpu().numpy()
    return value


def outside(space: spaces.Box, numbers: np.ndarray) -> np.ndarray:
    """Which of them pass its bounds by more than rounding."""
    nearest = numbers.clip(space.low, space.high)
    return np.abs(numbers - nearest) > ROUNDING * np.abs(nearest) + 1e-7


def as_element(space: Any, value: Any, where: str, bounded: bool = True) -> Any:
    """In the space's shape and dtype. Axes of length 1 make no difference.

    :param where: the start of an error, such as "Row 3 of the actions is"
    :param bounded: whether a Box's bounds hold
    """
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or not value.keys() >= space.keys():
            raise OptionError(f"{where} {value!r}, but the space has the keys {', '.join(space)}.")
        return {key: as_element(part, value[key], f"{where} under {key!r}", bounded) for key, part in space.items()}
    try:
        numbers = np.asarray(without_tensors(value)).astype(np.float64)
    except (TypeError, ValueError):
        raise OptionError(f"{where} {value!r}, which is no array of numbers.") from None
    if numbers.squeeze().shape != tuple(size for size in space.shape if size != 1):
        raise OptionError(f"{where} an array of shape {numbers.shape}, but {space} needs {space.shape}.")
    if not np.isfinite(numbers := numbers.reshape(space.shape)).all():
        raise OptionError(f"{where} {value}, which is not finite.")
    if isinstance(space, spaces.Box):
        if bounded and outside(space, numbers).any():
            raise OptionError(
                f"{where} {value}, which lies outside {space}. Convert it from any other units, or clip it if the env would."
            )
        return np.asarray(numbers.clip(space.low, space.high) if bounded else numbers, space.dtype)
    element = numbers.astype(space.dtype)
    if (element != numbers).any() or element not in space:
        raise OptionError(f"{where} {value}, which is not in {space}.")
    return element
