"""Taking what a user's function or log gives for an element of a space."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.errors import OptionError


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
        numbers = np.asarray(value).astype(np.float64)
    except (TypeError, ValueError):
        raise OptionError(f"{where} {value!r}, which is no array of numbers.") from None
    if numbers.squeeze().shape != tuple(size for size in space.shape if size != 1):
        raise OptionError(f"{where} an array of shape {numbers.shape}, but {space} needs {space.shape}.")
    if not np.isfinite(numbers := numbers.reshape(space.shape)).all():
        raise OptionError(f"{where} {value}, which is not finite.")
    element = numbers.astype(space.dtype)
    if isinstance(space, spaces.Box):
        # In the space's own precision, where 0.1 is 0.1.
        compared = element if element.dtype.kind == "f" else numbers
        if bounded and ((compared < space.low) | (compared > space.high)).any():
            raise OptionError(f"{where} {value}, which lies outside {space}. If the env would clip it, clip it yourself.")
    elif (element != numbers).any() or element not in space:
        raise OptionError(f"{where} {value}, which is not in {space}.")
    return element
