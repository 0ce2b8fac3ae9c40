"""A controller's constants by name, such as "kp" or "inner.ki": finding them, reading them, and setting them in a copy."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th

from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.vec.elements import without_tensors

# The objects that are looked into for a list of all constants. Properties may lead on to new ones for ever.
MOST_HOLDERS = 100


def is_constant(value: Any) -> bool:
    """Whether it is a number, or an array, a tensor, a list or a tuple of numbers."""
    if not isinstance(value, int | float | np.number | np.ndarray | th.Tensor | list | tuple):
        return False
    with suppress(ValueError):  # It is ragged.
        numbers = np.asarray(without_tensors(value))
        return numbers.dtype.kind in "iuf" and numbers.size > 0
    return False


def as_numbers(value: Any) -> np.ndarray:
    return np.asarray(without_tensors(value))


def like(model: Any, numbers: Any) -> Any:
    """In the shape and the type of a constant. Whole numbers become floats only where they have to."""
    numbers = np.reshape(as_numbers(numbers), as_numbers(model).shape)
    if isinstance(model, th.Tensor):
        tensor = th.as_tensor(numbers).to(model)
        return th.nn.Parameter(tensor, model.requires_grad) if isinstance(model, th.nn.Parameter) else tensor
    if isinstance(model, list | tuple):
        return getattr(model, "_make", type(model))(map(like, model, numbers))
    dtype = as_numbers(model).dtype
    if dtype.kind == "f" or (numbers % 1 == 0).all():
        numbers = numbers.astype(dtype)
    if isinstance(model, np.ndarray):
        return numbers.copy()
    return numbers[()] if isinstance(model, np.generic) else numbers.item()


def _defaults_of(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _parts_of(holder: Any) -> dict[str, Any]:
    if isinstance(holder, MethodType):
        return _parts_of(holder.__self__)
    if isinstance(holder, partial):
        return _parts_of(holder.func) | holder.keywords
    if isinstance(holder, FunctionType):
        variables = {name: holder.__globals__[name] for name in holder.__code__.co_names if name in holder.__globals__}
        cells = {name: cell.cell_contents for name, cell in _cells_of(holder).items()}
        return variables | vars(holder) | cells | _defaults_of(holder)
    if isinstance(holder, Mapping):
        return {str(key): value for key, value in holder.items()}
    if isinstance(holder, list | tuple) or (isinstance(holder, np.ndarray) and holder.ndim):
        return dict(zip(getattr(holder, "_fields", map(str, range(len(holder)))), holder, strict=True))
    if is_constant(holder) or isinstance(holder, type | str | gym.Env | gym.Space) or inspect.ismodule(holder):
        return {}
    parts = {}
    for name in dir(holder):
        with suppress(Exception):  # A property may raise anything.
            if not name.startswith("__") and not inspect.isroutine(getattr(type(holder), name, None)):
                parts[name] = getattr(holder, name)
    return parts


def _with_part(holder: Any, name: str, value: Any) -> Any:
    """It changes the holder where that can be changed."""
    if isinstance(holder, MethodType):
        return MethodType(holder.__func__, _with_part(holder.__self__, name, value))
    if isinstance(holder, partial):
        if name in holder.keywords or name in _defaults_of(holder.func):
            return partial(holder, **{name: value})
        return partial(_with_part(holder.func, name, value), *holder.args, **holder.keywords)
    if isinstance(holder, FunctionType):
        _set_in_function(holder, name, value)
    elif isinstance(holder, dict):
        holder[next(key for key in holder if str(key) == name)] = value
    elif isinstance(holder, list | tuple | np.ndarray):
        items = (_parts_of(holder) | {name: value}).values()
        return np.array([*items]) if isinstance(holder, np.ndarray) else getattr(holder, "_make", type(holder))(items)
    elif _is_made_anew(holder, name):
        return dataclasses.replace(holder, **{name: value})
    else:
        setattr(holder, name, value)
    return holder


def _is_made_anew(holder: Any, name: str) -> bool:
    """A dataclass is, if it is frozen or works out other fields from this one."""
    is_argument = dataclasses.is_dataclass(holder) and any(
        each.init and each.name == name for each in dataclasses.fields(holder)
    )
    return is_argument and (holder.__dataclass_params__.frozen or hasattr(holder, "__post_init__"))


def _set_in_function(function: Any, name: str, value: Any) -> None:
    if name in (function.__kwdefaults__ or ()):
        function.__kwdefaults__[name] = value
    elif name in _defaults_of(function):
        function.__defaults__ = tuple((_defaults_of(function) | {name: value}).values())[: len(function.__defaults__)]
    elif name in _cells_of(function):
        _cells_of(function)[name].cell_contents = value
    elif name in vars(function):
        setattr(function, name, value)
    else:
        function.__globals__[name] = value


def holders_in(controller: Any) -> Iterator[tuple[str, Any]]:
    """It and the objects that it holds, the nearest first, each with the start of its constants' names."""
    holders = [("", controller.__self__ if isinstance(controller, MethodType) else controller)]
    for prefix, holder in holders:
        yield prefix, holder
        for name, value in _parts_of(holder).items():
            if not is_constant(value) and len(holders) < MOST_HOLDERS and not any(value is each for _, each in holders):
                holders.append((f"{prefix}{name}.", value))


def all_constants(controller: Any) -> Iterator[tuple[str, Any]]:
    for prefix, holder in holders_in(controller):
        yield from ((prefix + name, value) for name, value in _parts_of(holder).items() if is_constant(value))


def has(controller: Any, name: str, numbers: np.ndarray) -> bool:
    """Whether it has this constant, with this value."""
    try:
        return np.array_equal(as_numbers(read(controller, name)), numbers)
    except OptionError:
        return False


def read(controller: Any, name: str) -> Any:
    value = controller
    for part in name.split("."):
        parts = _parts_of(value)
        if part not in parts:
            known = [each for each, _ in all_constants(controller)]
            by_ending = [each for each in known if each.lower().endswith(f".{name.lower()}")]
            hint = f" Did you mean {by_ending[0]!r}?" if by_ending else config.nearest(name, known)
            others = f" It has {', '.join(known[:12])}." if known else " It has none that can be seen."
            raise OptionError(f"tune names {name!r}, but the controller has no such constant.{hint or others}")
        value = parts[part]
    if not is_constant(value) or not np.isfinite(as_numbers(value)).all():
        kind = "not finite" if is_constant(value) else f"a {type(value).__name__}"
        raise OptionError(f"tune names {name!r}, which is {kind}. Only finite numbers, and arrays of them, can be tuned.")
    return value


def written(controller: Any, values: Mapping[str, Any]) -> Any:
    """:param controller: a copy, which is changed"""
    for name, numbers in values.items():
        controller = _written(controller, name.split("."), numbers)
    return controller


def _written(holder: Any, path: list[str], numbers: Any) -> Any:
    if not path:
        return like(holder, numbers)
    part = _parts_of(holder)[path[0]]
    changed = _written(part, path[1:], numbers)
    return holder if changed is part and len(path) > 1 else _with_part(holder, path[0], changed)
