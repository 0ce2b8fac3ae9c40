"""Objects that live beside the Gymnasium envs of a VecEnv or of a vector env: in this process, or in its workers."""

import pickle
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.vector.async_vector_env import AsyncState
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_hybrid_grpo.errors import Restarted
from sb3_hybrid_grpo.vec.batched import batched_of, vector_layers
from sb3_hybrid_grpo.vec.wrappers import name_of, time_limit

ENTRY_POINT = "_sb3_hybrid_grpo_serve"
# In a worker: its helpers, by token. In the parent: the tokens that no one holds any more, for the workers to drop.
_helpers: dict[str, Any] = {}
_abandoned: list[str] = []


def is_reachable(venv: VecEnv) -> bool:
    """Whether a VecEnv is one of SB3's collections of Gymnasium envs, which it resets one by one."""
    return isinstance(venv.unwrapped, DummyVecEnv | SubprocVecEnv)


def _base_of(venv: VecEnv) -> Any:
    """What holds the envs."""
    return [venv.unwrapped, *vector_layers(venv)][-1]


def has_workers(venv: VecEnv) -> bool:
    return isinstance(_base_of(venv), SubprocVecEnv | AsyncVectorEnv)


def can_be_asked(venv: VecEnv) -> bool:
    """False if its workers are known to have ended, or owe replies that would be taken for the next ones."""
    base = _base_of(venv)
    if isinstance(base, AsyncVectorEnv):
        return not base.closed and base._state is AsyncState.DEFAULT and None not in base.parent_pipes
    return not (isinstance(base, SubprocVecEnv) and (base.closed or base.waiting))


class _Question(NamedTuple):
    function: Callable[[gym.Env], Any]
    env: gym.Env

    def answer(self) -> Any:
        return self.function(self.env)


def ask_each(venv: VecEnv, function: Callable[[gym.Env], Any]) -> list[Any]:
    """What a function says of each env, wherever that lives. Nothing, where there are only arrays."""
    return PerEnv(venv, partial(_Question, function)).call("answer")


def vec_env_name(venv: VecEnv) -> str:
    if batched := batched_of(venv):
        return batched.name
    return ask_each(venv, name_of)[0] if is_reachable(venv) else type(venv.unwrapped).__name__


def time_limit_of(venv: VecEnv) -> int:
    """The longest among its envs, or 0 if there is none."""
    if batched := batched_of(venv):
        return batched.time_limit()
    return max(ask_each(venv, time_limit), default=0)


def restarts_of(venv: VecEnv) -> int:
    """How often one of its envs has been made anew, as on Ray."""
    return sum(getattr(remote, "restarts", 0) for remote in getattr(venv.unwrapped, "remotes", ()))


class _Failure(NamedTuple):
    error: Exception
    trace: str


def _serve(env: gym.Env, request: "_Request") -> Any:
    # An exception that escaped would end the worker, and the parent would only see a closed pipe.
    try:
        for token in request.abandoned:
            _helpers.pop(token, None)
        if request.token not in _helpers:
            _helpers[request.token] = request.factory(env)
        return getattr(_helpers[request.token], request.method)(*request.arguments)
    except Exception as error:
        trace = traceback.format_exc()
        try:
            return _Failure(pickle.loads(pickle.dumps(error)), trace)
        except Exception:
            return _Failure(RuntimeError(f"{type(error).__name__}: {error}"), trace)


class _Request:
    def __init__(self, token: str, factory: Callable[[gym.Env], Any], method: str, arguments: tuple[Any, ...]) -> None:
        self.token, self.factory, self.method, self.arguments, self.abandoned = token, factory, method, arguments, _abandoned

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A worker calls nothing but methods of its env, so a request brings its own as it is unpickled there.
        setattr(gym.Env, ENTRY_POINT, _serve)
        vars(self).update(state)


class PerEnv:
    """A helper, ``factory(env)``, for each env. Workers serve a call in parallel, and their errors are raised here.

    There are no helpers where the envs are arrays, or are hidden.
    """

    def __init__(self, venv: VecEnv, factory: Callable[[gym.Env], Any]) -> None:
        self._venv, self._base, self._factory, self._token = venv, _base_of(venv), factory, uuid.uuid4().hex
        envs = self._base.envs if isinstance(self._base, DummyVecEnv | SyncVectorEnv) else ()
        self._local = None if has_workers(venv) else [factory(env) for env in envs]
        self._indices = range(venv.num_envs if self._local is None else len(self._local))
        self._awaiting = False
        self._restarts: int | None = None  # as of its first call

    def __del__(self) -> None:
        if getattr(self, "_local", ()) is None:
            _abandoned[:] = [*_abandoned[-15:], self._token]

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self.call_each(method, dict.fromkeys(self._indices, arguments))

    def call_each(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """Call the helpers of the given env indices, each with its own arguments."""
        if self._local is not None:
            return [getattr(self._local[index], method)(*each) for index, each in arguments.items()]
        # Through the pipes, since env_method would send every worker the arguments of all.
        is_async = isinstance(self._base, AsyncVectorEnv)
        pipes, command = (self._base.parent_pipes, "_call") if is_async else (self._base.remotes, "env_method")
        self._awaiting = True
        for index, each in arguments.items():
            pipes[index].send((command, (ENTRY_POINT, (_Request(self._token, self._factory, method, each),), {})))
        replies = [pipes[index].recv() for index in arguments]
        if is_async:
            if not all(is_alive for _, is_alive in replies):
                raise ConnectionError("A worker of the AsyncVectorEnv has ended.")
            replies = [reply for reply, _ in replies]
        self._awaiting = False
        if self._restarts is None:
            self._restarts = restarts_of(self._venv)
        elif self._restarts != restarts_of(self._venv):
            raise Restarted
        for reply in replies:
            if isinstance(reply, _Failure):
                raise reply.error from RuntimeError(f"In a worker:\n{reply.trace}")
        return replies

    def clean_up(self, method: str) -> list[Any]:
        """As ``call``, but last env first, and quietly if workers have ended or Ctrl-C has left replies in the pipes."""
        if not self._awaiting and can_be_asked(self._venv):
            with suppress(*(() if self._local is not None else (EOFError, ConnectionError, Restarted))):
                return self.call_each(method, dict.fromkeys(reversed(self._indices), ()))
        return []


def step_during(venv: VecEnv, actions: np.ndarray, chores: Iterator[None]) -> Any:
    """``venv.step``, with the next of the chores done while any workers are busy."""
    if getattr(venv.step, "__func__", None) is not VecEnv.step:
        next(chores, None)
        return venv.step(actions)
    venv.step_async(actions)
    try:
        next(chores, None)
    finally:
        result = venv.step_wait()  # Or the replies would stay in the pipes.
    return result
