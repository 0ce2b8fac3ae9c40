"""Copies of a controller that share no state with it.

``deepcopy`` shares functions and classes, and with them closures, globals and class attributes. Here all of the user's own
code is copied by value.
"""

import io
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import cloudpickle

from sb3_hybrid_grpo.common.installed import is_users
from sb3_hybrid_grpo.control.calling import way_out_of


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, obj: Any) -> Any:
        """Pickle calls it for every object."""
        if hasattr(type(obj), "__del__"):
            raise pickle.PicklingError(f"It holds a {type(obj).__name__}, whose copy might close what both refer to.")
        # By this id, cloudpickle would find the user's class again instead of making a new one.
        if isinstance(obj, str) and obj in cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID:
            return obj
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> None:
        return None

    def find_class(self, module: str, name: str) -> Any:
        if is_users(module):
            raise pickle.UnpicklingError(f"{module}.{name} would be shared.")
        return super().find_class(module, name)


def _pickled(controller: Any) -> bytes:
    modules = [module for name, module in list(sys.modules.items()) if "." not in name and is_users(name)]
    if isinstance(controller, FunctionType) and controller.__module__ in sys.modules:  # even if it is installed
        modules.append(sys.modules[controller.__module__])
    with ExitStack() as stack:
        for module in modules:
            # A module may be listed under two names, as a script is, or under none that is its own.
            name = module.__name__
            if name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        file = io.BytesIO()
        _Pickler(file).dump(controller)
        return file.getvalue()


def copier_of(controller: Any) -> Callable[[], Any]:
    """What makes copies of it as it is now. It raises if they would share anything with it, such as a file or a connection."""
    cause = way_out_of(controller)
    if cause:
        raise pickle.PicklingError(f"{cause}.")
    pickled = _pickled(controller)

    def copy() -> Any:
        return _Unpickler(io.BytesIO(pickled)).load()

    copy()  # Some faults show only in loading.
    return copy
