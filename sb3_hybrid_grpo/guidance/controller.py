"""A user's controller: what it is shown, how it is called, and the check of what it returns."""

import inspect
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.vec.elements import as_element
from sb3_hybrid_grpo.vec.masks import Layout
from sb3_hybrid_grpo.vec.observations import Observations, count, map_arrays, take
from sb3_hybrid_grpo.vec.view import FrameStack, VecView


def resolved(given: Any) -> Any:
    """A function or an object with ``predict``, which may be given by its dotted name."""
    controller = config.parse("controller", given, config.CONTROLLER)
    return config.import_object(controller) if isinstance(controller, str) else controller


def was_normalized(model: BaseAlgorithm) -> bool:
    """Whether it has trained under VecNormalize, which even its saved file shows."""
    return model._last_original_obs is not None or model.get_vec_normalize_env() is not None


class Controller:
    """Ask it at every step of a VecEnv, from a reset on.

    A function gets one env's own observation, and ``predict`` the batch of those. SB3's models get theirs as in training.
    """

    def __init__(self, given: Any, venv: VecEnv) -> None:
        self.given, self.space, self.view = resolved(given), venv.action_space, VecView(venv, whole=False)
        self.is_batched = hasattr(self.given, "predict")
        self.function: Callable[..., Any] = self.given.predict if self.is_batched else self.given
        self.parameters = inspect.signature(self.function).parameters
        self.own_view = self._view_of(self.given, venv)
        self.stack = self.own_view and FrameStack(self.own_view)
        self.state, self.steps = None, 0
        self.can_be_asked_aside = self.own_view is None or self.own_view.depth == 1

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.space)

    def _view_of(self, model: Any, venv: VecEnv) -> VecView | None:
        if not isinstance(model, BaseAlgorithm):
            return self.view.frozen() if isinstance(model, BasePolicy) else None
        if model.env is not None:
            return VecView(model.env, whole=False).frozen()
        if was_normalized(model) and ((normalizer := unwrap_vec_normalize(venv)) is None or normalizer.ret_rms.count < 1):
            raise OptionError(
                "The controller was trained under VecNormalize, and has no env to take the statistics from. "
                "Load it with its env: load(path, VecNormalize.load(statistics, env))."
            )
        return self.view.frozen(normalizing=was_normalized(model))

    def __call__(self, observations: Observations, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """:param observations: as the VecEnv has just shown them
        :param starts: whether each env begins an episode
        :return: as the envs take them
        """
        if starts.all() and callable(reset := getattr(self.given, "reset", None)):
            reset()
        actions = []
        for row, answer in enumerate(self._answers(self.view.raw(observations), starts, masks)):
            where = f"At step {self.steps}, in row {row} of the envs, the controller returned"
            actions.append(as_element(self.space, answer, where))
            if masks is not None and not self.layout.allows(masks[row], actions[-1]):
                raise OptionError(
                    f"{where} {answer}, which the action mask forbids. With a parameter action_masks, it is given the mask."
                )
        self.steps += 1
        return np.array(actions)

    def ask_aside(self, raw: Observations) -> np.ndarray | None:
        """About observations that no env shows now. None if it has no legal answer."""
        rows, kept = count(raw), (self.stack, self.state)
        self.stack, self.state = self.own_view and FrameStack(self.own_view), None
        try:
            answers = self._answers(raw, np.ones(rows, bool), None)
            return np.array([as_element(self.space, answer, "") for answer in answers])
        except Exception:  # It owes no answer to what the env might never show.
            return None
        finally:
            self.stack, self.state = kept

    def _answers(self, raw: Observations, starts: np.ndarray, masks: np.ndarray | None) -> Any:
        raw = map_arrays(np.array, raw)  # It may write to what it is given.
        return self._predict(raw, starts, masks) if self.is_batched else self._ask_each(raw, len(starts), masks)

    def _taken(self, **offered: Any) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if name in self.parameters and value is not None}

    def _ask_each(self, raw: Observations, rows: int, masks: np.ndarray | None) -> list[Any]:
        return [
            self.function(take(raw, row), **self._taken(action_masks=None if masks is None else masks[row].copy()))
            for row in range(rows)
        ]

    def _predict(self, raw: Observations, starts: np.ndarray, masks: np.ndarray | None) -> Any:
        rows = len(starts)
        if self.stack is not None:
            raw = self.stack.view.show(self.stack.push(raw, starts))
        options = self._taken(state=self.state, episode_start=starts, deterministic=True, action_masks=masks)
        answers = self.function(raw, **options)
        if isinstance(answers, tuple):
            answers, self.state = answers
        if len(answers := np.atleast_1d(answers)) != rows or answers.size != rows * math.prod(self.space.shape or ()):
            raise OptionError(
                f"At step {self.steps}, the controller's predict returned an array of shape {answers.shape} for {rows} rows "
                f"of observations. It must return an action of {self.space} for each, as SB3's does."
                " For one at a time, pass the method itself."
            )
        return answers
