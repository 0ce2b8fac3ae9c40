"""Copies of a controller, each with a memory of its own.

``deepcopy`` would share a function, and with it whatever that keeps in its closure, its defaults and its module's variables.
"""

import io
import pickle
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym

from sb3_hybrid_grpo.common.installed import is_users
from sb3_hybrid_grpo.control.experts import Expert
from sb3_hybrid_grpo.errors import OptionError

# They hold no memory of an episode. An env is the world that a controller looks at, and no part of it.
SHARED = (type, ModuleType, CodeType, gym.Space, gym.Env, Expert)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, root: Any) -> None:
        super().__init__(file)
        self.root, self.shared = root, list[Any]()

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, SHARED):
            return None
        self.shared.append(obj)
        return len(self.shared) - 1

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType) and (obj is self.root or is_users(obj.__module__ or "")):
            return self._dynamic_function_reduce(obj)
        return super().reducer_override(obj)


class Frozen:
    """An object as it is now.

    :param function: one that is copied too, though it is a library's
    """

    def __init__(self, value: Any, function: Any = None) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, function)
        try:
            pickler.dump(value)
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            raise OptionError(
                f"The controller cannot be copied: {error}. Each episode needs a copy of its own, so keep files, locks and "
                "connections out of it, or give it a __getstate__ that leaves them out."
            ) from error
        self.data, self.shared = file.getvalue(), pickler.shared

    @property
    def envs(self) -> list[gym.Env]:
        """Those that it holds."""
        return [each for each in self.shared if isinstance(each, gym.Env)]

    def copy(self) -> Any:
        unpickler = _Unpickler(io.BytesIO(self.data))
        unpickler.shared = self.shared
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    shared: list[Any]

    def persistent_load(self, pid: int) -> Any:
        return self.shared[pid]
