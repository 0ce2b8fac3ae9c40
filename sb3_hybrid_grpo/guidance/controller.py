"""A user's controller: what it is shown, how it is called, and the check of what it returns."""

import inspect
import math
import warnings
from collections.abc import Callable
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.guidance import experts
from sb3_hybrid_grpo.maths.imitation import is_constant
from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.elements import as_element, without_tensors
from sb3_hybrid_grpo.vec.masks import Layout, VecMasks, offers_masks
from sb3_hybrid_grpo.vec.observations import Observations, map_arrays, take
from sb3_hybrid_grpo.vec.view import FrameStack, VecView


def owner_of(controller: Any) -> Any:
    """The object, if its ``predict`` method was given."""
    return controller.__self__ if inspect.ismethod(controller) and controller.__name__ == "predict" else controller


def resolved(given: Any) -> Any:
    """A function or an object with ``predict``, which may be given by its dotted name."""
    controller = config.parse("controller", given, config.CONTROLLER)
    if isinstance(controller, str):
        controller = config.import_object(controller)
    return owner_of(controller) if experts.is_expert(owner_of(controller)) else controller


def _keywords_of(function: Callable[..., Any]) -> dict[str, bool]:
    """Its parameters after the observation, and whether each is required."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Compiled code may have no signature.
        return {}
    return {each.name: each.default is each.empty for each in parameters[1:]}


class Caller:
    """Calls one controller object as it expects, and carries the state that it returns.

    A function gets one env's observation, and an object with ``predict`` the batch.
    """

    def __init__(self, given: Any, space: Any) -> None:
        self.given, self.space, self.size = given, space, math.prod(space.shape or ())
        self.is_batched = hasattr(given, "predict")
        self.function: Callable[..., Any] = given.predict if self.is_batched else given
        self.keywords = _keywords_of(self.function)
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


class Controller:
    """Ask it at every step of a VecEnv, from a reset on. It sees the env's own observations, or an expert's as in training."""

    def __init__(self, given: Any, venv: VecEnv) -> None:
        self.given, self.space, self.view = resolved(given), venv.action_space, VecView(venv, whole=False)
        self.caller, self.batched = Caller(self.given, self.space), batched_of(venv)
        self.stack = FrameStack(experts.view_for(self.given, venv)) if experts.is_expert(self.given) else None
        wants_masks = "action_masks" in self.caller.keywords and getattr(self.given, "use_masking", True)
        self.read_masks = VecMasks(venv) if wants_masks and offers_masks(venv) else None
        self.steps, self.actions = 0, np.zeros((venv.num_envs, *(self.space.shape or ())), self.space.dtype)
        self.late_starts = np.zeros(venv.num_envs, bool)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.space)

    def __call__(self, observations: Observations, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """:param observations: as the VecEnv has just shown them
        :param starts: whether each env has just been reset, or has just ended an episode
        :return: as the envs take them
        """
        # An idle slot still shows the end of its last episode, and ignores its action.
        idle = self.batched.idle if self.batched else np.zeros(len(starts), bool)
        starts = starts | self.late_starts
        starts, self.late_starts = starts & ~idle, starts & idle
        if masks is None and self.read_masks:
            masks = self.read_masks(f"At step {self.steps} of the controller")
        shown = self.view.raw(observations)
        if self.stack is not None:
            shown = self.stack.view.show(self.stack.push(shown, starts))
        rows = np.flatnonzero(~idle)
        answers = self.caller(shown, starts, masks, rows) if len(rows) else []
        for row, answer in zip(rows, answers, strict=True):
            where = f"At step {self.steps}, in row {row} of the envs, the controller returned"
            self.actions[row] = as_element(self.space, answer, where)
            if masks is not None and not self.layout.allows(masks[row], self.actions[row]):
                raise OptionError(
                    f"{where} {answer}, which the action mask forbids. With a parameter action_masks, it is given the mask."
                )
        self.steps += 1
        return self.actions.copy()

    def check_units(self, raw: Observations, actions: np.ndarray) -> None:
        """Look at its first steps for signs that it expects observations in other units."""
        if self.view.hides_statistics and is_constant(actions):
            warnings.warn(
                f"The controller took the same action in all of its {len(actions)} steps, in which it saw what Gymnasium's "
                "NormalizeObservation had made of the observations. Use VecNormalize instead, and it gets them raw.",
                stacklevel=2,
            )
        elif self.stack is not None and self.stack.view.depth == 1 and not self.stack.view.normalizes:
            experts.check_units(self.given, self.stack.view.show_alone(raw), actions)
