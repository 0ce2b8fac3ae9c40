"""Whole episodes of the real envs with the controller in the loop: for tuning, for verdicts and for reports."""

from contextlib import suppress

import numpy as np

from sb3_hybrid_grpo.collect.stepping import RealEnvs
from sb3_hybrid_grpo.control.loop import Loop
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.observations import take
from sb3_hybrid_grpo.vec.view import VecView


class AllFailed(Exception):
    """No row is left that could get a score."""


class LoopPlayer:
    """A ``Player``. :param is_trusted: False lets a controller fail. Its row then holds its last action."""

    def __init__(self, loop: Loop, learner: Learner | None, envs: RealEnvs, is_trusted: bool) -> None:
        self.loop, self.learner, self.is_trusted = loop, learner, is_trusted
        self.view, self.batched = VecView(envs.venv, whole=False), batched_of(envs.venv)
        #: The rows that have failed in their first episode, and those that have ended it.
        self.failed, self.ended = np.zeros((2, envs.venv.num_envs), bool)
        space = loop.correction.action_space
        loop.proposed[:] = loop.correction.center.reshape(space.shape) if loop.correction.adds else getattr(space, "start", 0)

    def __call__(self, envs: RealEnvs) -> np.ndarray:
        loop, raw, masks = self.loop, self.view.raw(envs.observations), envs.masks
        self.ended |= envs.starts & (envs.steps > 0)
        loop.forget(np.flatnonzero(envs.starts))
        rows = np.flatnonzero(~self.batched.idle if self.batched else np.ones_like(self.failed)).tolist()
        if self.is_trusted:
            loop.ask_each(rows, raw, masks)
            return loop.actions(self.learner, masks)
        for row in rows:
            mask = None if masks is None else masks[[row]]
            if not self.failed[row]:
                with suppress(Exception), np.errstate(all="ignore"):  # The user's code may raise anything.
                    loop.ask(row, take(raw, [row]), mask)
                    continue
            self.failed[row] |= not self.ended[row]
            if mask is not None:
                loop.proposed[row] = loop.correction.layout.nearest_legal(mask[0], loop.proposed[row])
        if (self.failed | self.ended).all():
            raise AllFailed
        return loop.actions(self.learner, masks)
