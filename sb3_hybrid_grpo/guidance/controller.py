"""A controller that is asked at each step of a VecEnv, as a teacher or a baseline: what it is shown, and may return."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.control import experts
from sb3_hybrid_grpo.control.calling import Caller, resolved
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.maths.imitation import is_constant
from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.elements import as_element
from sb3_hybrid_grpo.vec.masks import Layout, VecMasks, offers_masks
from sb3_hybrid_grpo.vec.observations import Observations
from sb3_hybrid_grpo.vec.view import FrameStack, VecView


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
