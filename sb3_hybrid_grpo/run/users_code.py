"""Keeping the user's functions out of a checkpoint. A pickle of one holds all that it refers to: an env, a config, a key."""

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.utils import FloatSchedule

from sb3_hybrid_grpo.control.constants import is_constant
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.options import attribute_of
from sb3_hybrid_grpo.run.arguments import CREDENTIAL, DEEPEST
from sb3_hybrid_grpo.run.job import SCHEDULES
from sb3_hybrid_grpo.simulators.function import FunctionSimulator

FUNCTIONS = ("reward_funcs", "success", "reward_transform", "simulator", "controller")
# Their objects hold only numbers.
LIBRARIES = ("sb3_hybrid_grpo", "stable_baselines3")
SCHEDULE_POINTS = 257


class LeftOut:
    """Stands for a function of this option. Checkpoints name this class, so it stays here."""

    def __init__(self, option: str, name: str) -> None:
        self.option, self.__name__ = option, name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise OptionError(
            f"A checkpoint does not hold {self.__name__}, which may refer to secrets. "
            f"Pass it again: load(path, env, {self.option}=...)."
        )


def stand_ins(options: Mapping[str, Any]) -> dict[str, Any]:
    """What is saved in place of the options that hold code. The script that resumes a job brings the code itself."""
    functions = {attribute_of(name): _without_code(name, options[name]) for name in FUNCTIONS if options.get(name) is not None}
    return functions | {name: _as_table(options[name]) for name in SCHEDULES if callable(options.get(name))}


def _without_code(option: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_without_code(option, each) for each in value]
    if type(value) is FunctionSimulator:
        twin = copy.copy(value)
        vars(twin).update({name: _without_code(option, each) for name, each in vars(value).items()})
        return twin
    if not (callable(value) or hasattr(value, "predict")) or is_only_named(value):
        return value
    if option == "controller" and _holds_only_numbers(value):
        return value
    return LeftOut(option, getattr(value, "__name__", type(value).__name__))


def _holds_only_numbers(value: Any, depth: int = 0) -> bool:
    """As most controllers do. The pickle of a class that can be imported is its name."""
    if value is None or isinstance(value, bool) or is_constant(value):
        return True
    kind = type(value)
    is_named = kind.__module__ not in ("__main__", "builtins", "functools") and "<" not in kind.__qualname__
    if depth == DEEPEST or not is_named or not hasattr(value, "__dict__") or kind.__base__ is not object:
        return False
    return all(not CREDENTIAL.fullmatch(name) and _holds_only_numbers(each, depth + 1) for name, each in vars(value).items())


def _as_table(schedule: Any) -> Any:
    if is_only_named(schedule):
        return schedule
    remaining = np.linspace(0, 1, SCHEDULE_POINTS)
    return partial(np.interp, xp=remaining, fp=[float(schedule(each)) for each in remaining.tolist()])


def is_only_named(function: Any) -> bool:
    """Whether its pickle holds no data of the user's."""
    if inspect.isfunction(function):
        return function.__module__ != "__main__" and "<" not in function.__qualname__
    if isinstance(function, FloatSchedule):
        return is_only_named(function.value_schedule)
    return isinstance(function, np.ufunc) or type(function).__module__.partition(".")[0] in LIBRARIES
