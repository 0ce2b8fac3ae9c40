"""Asking each Gymnasium env of a VecEnv, also of a SyncVectorEnv or an AsyncVectorEnv."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.workers import ask_each, is_reachable
from sb3_hybrid_grpo.vec.wrappers import layers

ENTRY_POINT = "_sb3_hybrid_grpo_answer"
# They record, and hand on what they get as it is.
VECTOR_OBSERVERS = (vector.RecordEpisodeStatistics, vector.RecordVideo, vector.HumanRendering)


class _Question:
    def __init__(self, function: Callable[[gym.Env], Any]) -> None:
        self.function = function

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A worker calls nothing but methods of its env, so a question brings its own as it is unpickled there.
        setattr(gym.Env, ENTRY_POINT, lambda env, question: question.function(env))
        vars(self).update(state)


def ask_envs(venv: VecEnv, function: Callable[[gym.Env], Any]) -> list[Any]:
    """What a function says of each env. Nothing, where there are only arrays or the envs are hidden."""
    if is_reachable(venv):
        return ask_each(venv, function)
    core = vector_layers(venv)[-1] if batched_of(venv) else None
    if isinstance(core, SyncVectorEnv):
        return [function(env) for env in core.envs]
    if isinstance(core, AsyncVectorEnv):
        return list(core.call(ENTRY_POINT, _Question(function)))
    return []


def vector_layers(venv: VecEnv) -> list[VectorEnv]:
    """Those of the Gymnasium vector env behind a VecEnv, from the outside in, if there is one."""
    batched = batched_of(venv)
    return [] if batched is None else layers(batched.given)


def vec_wrappers(venv: VecEnv) -> list[VecEnvWrapper]:
    """From the outside in."""
    return [venv, *vec_wrappers(venv.venv)] if isinstance(venv, VecEnvWrapper) else []


def is_envpool(env: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "envpool" for kind in type(env).__mro__)
