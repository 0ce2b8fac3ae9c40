"""Calling a user's controller as it expects to be called."""

import inspect
import math
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np
import torch as th

from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.control import experts
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.simulators.reach.search import way_out
from sb3_hybrid_grpo.vec.elements import without_tensors
from sb3_hybrid_grpo.vec.observations import Observations, map_arrays, take

# What a controller gets besides the observation, if it names it.
OFFERED = ("state", "episode_start", "deterministic", "action_masks")


def owner_of(controller: Any) -> Any:
    """The object, if a method of it was given."""
    return controller.__self__ if inspect.ismethod(controller) else controller


def resolved(given: Any) -> Any:
    """A function or an object with ``predict``, which may be given by its dotted name."""
    controller = config.parse("controller", given, config.CONTROLLER)
    if isinstance(controller, str):
        controller = config.import_object(controller)
    is_predict = experts.is_expert(owner_of(controller)) and getattr(controller, "__name__", "") == "predict"
    return owner_of(controller) if is_predict else controller


def _keywords_of(function: Callable[..., Any]) -> dict[str, bool]:
    """Its parameters after the observation, and whether each is required."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Compiled code may have no signature.
        return {}
    named = [each for each in parameters[1:] if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {each.name: each.default is each.empty for each in named}


class Caller:
    """Calls one controller object as it expects, and carries the state that it returns.

    A function gets one env's observation, and an object with ``predict`` the batch.
    """

    def __init__(self, given: Any, space: Any) -> None:
        self.given, self.space, self.size = given, space, math.prod(space.shape or ())
        self.is_batched = hasattr(given, "predict")
        self.function: Callable[..., Any] = given.predict if self.is_batched else given
        self.keywords = _keywords_of(self.function)
        missing = [name for name, is_required in self.keywords.items() if is_required and name not in OFFERED]
        if missing:
            raise OptionError(
                f"The controller is given one observation, but also needs {', '.join(missing)}. Pass a function or an object "
                "that takes the observation, and reads from it all that it needs, such as the set point."
            )
        if experts.is_expert(given):  # whose predict may hand on **kwargs
            self.keywords |= dict.fromkeys(["state", "episode_start", "deterministic"], False)
        self.states: dict[int | None, Any] = {}  # by row, or under None for the batch

    def __call__(self, observations: Observations, starts: np.ndarray, masks: np.ndarray | None, rows: np.ndarray) -> Any:
        """:param rows: those that need an answer
        :return: the answers for them, unchecked
        """
        observations = map_arrays(np.array, observations)  # It may write to what it is given.
        reset = getattr(owner_of(self.given), "reset", None)
        if starts.all() and callable(reset):
            reset()
        if self.is_batched:
            return self._predict(observations, starts, masks)[rows]
        return [self._ask(row, take(observations, row), starts, masks) for row in rows.tolist()]

    def _call(self, observations: Any, **offered: Any) -> Any:
        offered["deterministic"] = True
        taken = {name: value for name, value in offered.items() if name in self.keywords}
        options = {name: value for name, value in taken.items() if value is not None or self.keywords[name]}
        return self.function(observations, **options)

    def _ask(self, row: int, observation: Any, starts: np.ndarray, masks: np.ndarray | None) -> Any:
        if isinstance(self.given, th.nn.Module):
            like = next(self.given.parameters(), th.zeros(0))
            observation = map_arrays(lambda array: th.as_tensor(array).to(like), observation)
        state = None if starts[row] else self.states.get(row)
        mask = None if masks is None else masks[row].copy()
        answer = self._call(observation, state=state, episode_start=starts[[row]], action_masks=mask)
        if self._has_state(answer):
            answer, self.states[row] = answer
        return answer

    def _has_state(self, answer: Any) -> bool:
        """Whether it is a pair of an action and a state, as SB3's ``predict`` returns, and no action of two parts."""
        if not isinstance(answer, tuple) or len(answer) != 2 or np.size(without_tensors(answer[0])) != self.size:
            return False
        return "state" in self.keywords or not isinstance(answer[1], Number)

    def _predict(self, observations: Observations, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        answers = self._call(observations, state=self.states.get(None), episode_start=starts, action_masks=masks)
        if isinstance(answers, tuple):
            answers, self.states[None] = answers
        answers = np.atleast_1d(without_tensors(answers))
        if len(answers) != len(starts) or answers.size != len(starts) * self.size:
            raise OptionError(
                f"The controller's predict returned an array of shape {answers.shape} for {len(starts)} rows of observations. "
                f"It must return an action of {self.space} for each, as SB3's does. For one at a time, pass the method itself."
            )
        return answers


class _AsEnv:
    """Lets the search that decides on branches start from a controller."""

    def __init__(self, controller: Any) -> None:
        self.step = getattr(controller, "predict", controller)
        self.reset = getattr(owner_of(controller), "reset", None)


def way_out_of(controller: Any) -> str:
    """How its code could act on the world, if it could."""
    return way_out([_AsEnv(controller)], render_mode=None)
