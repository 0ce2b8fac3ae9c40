"""A vector env's arrays, which may be of any library, and lie in any container."""

import dataclasses
from copy import copy
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th
from array_api_compat import is_array_api_obj, is_cupy_array
from torch.utils._pytree import tree_map


def as_numpy(value: Any) -> Any:
    """With a NumPy copy of each array, since an env may reuse its own. Text and other objects stay as they are."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: as_numpy(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_numpy, value))
    if isinstance(value, th.Tensor):
        return (value.float() if value.dtype is th.bfloat16 else value).numpy(force=True).copy()
    if is_array_api_obj(value) and not isinstance(value, np.generic):
        return np.array(value.get() if is_cupy_array(value) else value)
    return value


def rows_of(state: Any, rows: np.ndarray) -> Any:
    """A state with these rows of each array that has a row for each slot.

    It may be any object with such attributes. Further in, containers and records are opened, and other objects are shared.
    """

    def of_leaf(leaf: Any) -> Any:
        if dataclasses.is_dataclass(type(leaf)):
            names = [field.name for field in dataclasses.fields(leaf)]
        elif hasattr(leaf, "shape"):
            return leaf[rows] if leaf.shape[:1] == rows.shape else leaf
        elif leaf is state or isinstance(leaf, SimpleNamespace):
            names = list(getattr(leaf, "__dict__", ()))
        else:
            return leaf
        record = copy(leaf)
        for name in names:
            object.__setattr__(record, name, tree_map(of_leaf, getattr(leaf, name)))  # It may be frozen.
        return record

    return tree_map(of_leaf, state)
