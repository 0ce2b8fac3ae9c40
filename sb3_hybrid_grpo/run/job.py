"""What makes two runs the same job, as plain data that a checkpoint holds."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_hybrid_grpo.common.tokens import without_tokens
from sb3_hybrid_grpo.options import OPTIONS
from sb3_hybrid_grpo.vec.batched import vector_layers
from sb3_hybrid_grpo.vec.workers import ask_each, is_reachable, vec_env_name
from sb3_hybrid_grpo.vec.wrappers import (
    VECTOR_OBSERVERS,
    is_observer,
    is_time_limit,
    layers,
    name_of,
    vec_wrappers,
)

# They change what a run shows or how it computes, and not what it learns.
FREE_OPTIONS = {"verbose", "tensorboard_log", "stats_window_size", "learner"}
NORMALIZER_SETTINGS = ("norm_obs", "norm_obs_keys", "norm_reward", "clip_obs", "clip_reward", "gamma")
SCHEDULES = {name for name, option in OPTIONS.items() if option.is_schedule}


def plain(value: Any) -> Any:
    """As JSON that is the same in every process. Code is known by its name alone."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
        return value.tolist() if value.size <= 16 else hashlib.sha256(value.tobytes()).hexdigest()[:16]
    return getattr(value, "__qualname__", type(value).__qualname__)


def _describe_env(env: gym.Env) -> str:
    wrappers = [layer for layer in layers(env)[:-1] if not is_observer(layer)]
    names = [
        f"TimeLimit {vars(each)['_max_episode_steps']}" if is_time_limit(each) else type(each).__name__ for each in wrappers
    ]
    return json.dumps([name_of(env), *names])


def _describe_envs(venv: VecEnv) -> dict[str, Any]:
    """By names alone. The arguments may be secret."""
    each = sorted(set(ask_each(venv, _describe_env)))
    described: dict[str, Any] = {"env": each if is_reachable(venv) else [vec_env_name(venv)], "n_envs": venv.num_envs}
    if not is_reachable(venv):
        wrappers = [type(layer).__name__ for layer in vector_layers(venv)[:-1] if not isinstance(layer, VECTOR_OBSERVERS)]
        described["vector env"] = wrappers + each
    described["VecEnv wrappers"] = [type(wrapper).__name__ for wrapper in vec_wrappers(venv)]
    described |= {"observation space": str(venv.observation_space), "action space": str(venv.action_space)}
    for wrapper in vec_wrappers(venv):
        if isinstance(wrapper, VecNormalize):
            described["VecNormalize"] = {name: getattr(wrapper, name) for name in NORMALIZER_SETTINGS}
    return described


def describe_job(options: Mapping[str, Any], venv: VecEnv) -> dict[str, Any]:
    """All that must be the same for a job to go on. Defaults are not, since a later release may have better ones.

    :param options: from ``Trainee.describe``, and the arguments of ``learn`` that count
    """
    options = {name: value for name, value in options.items() if name not in FREE_OPTIONS}
    for name in SCHEDULES & options.keys():
        if callable(schedule := options[name]):
            options[name] = [float(schedule(remaining)) for remaining in (1.0, 0.5, 0.0)]
    named = {name: options[name] for name in ("algorithm", "policy")}
    return without_tokens(json.loads(json.dumps(plain(named | _describe_envs(venv) | options))))
