"""The arguments of an env and its wrappers, as Gymnasium has recorded them. They may be secret, so never store them."""

import dataclasses
import hashlib
import os
import re
import tempfile
from collections.abc import Mapping
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.common.tokens import without_tokens
from sb3_hybrid_grpo.text_spaces import is_text
from sb3_hybrid_grpo.vec.batched import vector_layers
from sb3_hybrid_grpo.vec.workers import ask_each
from sb3_hybrid_grpo.vec.wrappers import VECTOR_OBSERVERS, is_envpool, is_observer, is_time_limit, layers

# They change what is shown, or how it is computed.
FREE = {"render_mode", "verbose", "vectorization_mode", "num_threads", "thread_affinity_offset", "base_path"}
# A credential may be renewed while a job runs.
CREDENTIAL = re.compile(r"(.*_)?(password|passwd|pin|secret|token|api_?key|credentials?)", re.IGNORECASE)
TEMPORARY = "<temporary>"
DEEPEST = 12


def read_arguments(venv: VecEnv) -> dict[str, Any]:
    """As JSON that is the same in every process, under names such as "PendulumEnv.g"."""
    arguments = _of_layers([layer for layer in vector_layers(venv) if not isinstance(layer, VECTOR_OBSERVERS)])
    for index, each in enumerate(ask_each(venv, _of_env)):
        suffix = f" of env {index}" if index else ""
        arguments |= {name + suffix: value for name, value in each.items()}
    return arguments


def _of_env(env: gym.Env) -> dict[str, Any]:
    *wrappers, core = layers(env)
    arguments = _of_layers([*(each for each in wrappers if not (is_observer(each) or is_time_limit(each))), core])
    if is_text(env.action_space) and hasattr(core, "rows"):
        rows = hashlib.sha256()
        for row in core.rows:
            rows.update(ascii(_comparable(row)).encode())
        arguments |= {"TextEnv.rows": rows.hexdigest(), "TextEnv.reward": core.task["rewards"]}
    return arguments


def _of_layers(chain: list[Any]) -> dict[str, Any]:
    arguments = {}
    for layer in chain:
        for name, value in _comparable(_record_of(layer, is_core=layer is chain[-1])).items():
            path = f"{type(layer).__name__}.{name}"
            while path in arguments:  # The same wrapper, once more.
                path += "'"
            arguments[path] = value
    return arguments


def _record_of(layer: Any, is_core: bool) -> dict[Any, Any]:
    if is_envpool(layer):
        return layer.config
    made_with = getattr(layer.spec, "kwargs", None) if is_core else None
    own = vars(layer)
    if made_with is None and "_ezpickle_args" in own:
        return dict(enumerate(own["_ezpickle_args"])) | own["_ezpickle_kwargs"]
    return made_with or own.get("_saved_kwargs", {})


def _comparable(value: Any, depth: int = 0) -> Any:
    """Plain data count by their content. Code and other objects count by their names."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Enum | range | bytes | complex | date | timedelta | Decimal):
        return repr(value)
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, str | os.PathLike):
        temporary = re.escape(os.path.join(tempfile.gettempdir(), tempfile.gettempprefix())) + r"\w{8}"
        return re.sub(temporary, TEMPORARY, without_tokens(str(value)))
    contents = _contents(value, depth + 1) if depth < DEEPEST and not isinstance(value, type) else None
    return getattr(value, "__qualname__", type(value).__qualname__) if contents is None else contents


def _contents(value: Any, depth: int) -> Any:
    """Those of a container or an array. None for any other object."""
    if dataclasses.is_dataclass(value):
        # A factory may give the time, or a new id.
        fields = [each for each in dataclasses.fields(value) if each.default_factory is dataclasses.MISSING]
        value = {each.name: getattr(value, each.name, None) for each in fields}
    if isinstance(value, Mapping):
        named = {str(_comparable(name, depth)): each for name, each in value.items()}
        return {name: _comparable(each, depth) for name, each in named.items() if _counts(name)}
    if isinstance(value, set | frozenset):
        return sorted((_comparable(each, depth) for each in value), key=str)
    if isinstance(value, list | tuple):
        return [_comparable(each, depth) for each in value]
    if isinstance(value, th.Tensor):
        return None if value.is_meta else _of_array(value.detach().to_dense().cpu().double().numpy(), depth)
    if hasattr(type(value), "__array__") and not isinstance(value, np.memmap):  # That may be far too large to read.
        return _of_array(np.asarray(value), depth)
    return None


def _counts(name: str) -> bool:
    return name not in FREE and not CREDENTIAL.fullmatch(name)


def _of_array(array: np.ndarray, depth: int) -> Any:
    if array.dtype.hasobject or array.size <= 16:
        return _comparable(array.tolist(), depth)
    return [hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest(), *array.shape]
