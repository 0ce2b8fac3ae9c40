"""Labels for made-up observations. A few episodes show few situations, and a label takes no simulator step.

They come from copies of the controller, so the user's own sees nothing but the real steps, once each and in order.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_hybrid_grpo.control.calling import Caller
from sb3_hybrid_grpo.guidance.controller import Controller
from sb3_hybrid_grpo.guidance.copies import copier_of
from sb3_hybrid_grpo.maths.imitation import nearby
from sb3_hybrid_grpo.simulators.silence import muted
from sb3_hybrid_grpo.vec.elements import as_element
from sb3_hybrid_grpo.vec.observations import Observations, arrays, concatenate, count, map_arrays, take
from sb3_hybrid_grpo.vec.view import Frames

# The observations that are made up around each real one, and the real ones that a copy is tried on first.
MADE_UP, ASKED_AGAIN = 6, 50


class StandIn:
    def __init__(self, controller: Controller, copy: Callable[[], Any], rng: np.random.Generator) -> None:
        self.controller, self.copy, self.rng = controller, copy, rng

    def repeats(self, frames: Frames, labels: np.ndarray) -> bool:
        """Whether it goes by the observation alone."""
        rows = self.rng.permutation(len(labels))[:ASKED_AGAIN]
        answers = self._answers(take(frames.latest(), rows), batches=len(rows))  # A predict may take one row only.
        return answers is not None and _agree(answers, labels[rows])

    def made_up(self, frames: Frames, labels: np.ndarray) -> list[tuple[Frames, np.ndarray]]:
        """Examples near these real ones, or none.

        The real ones are mixed in. If the copy gets one wrong, a made-up one has tripped a latch, and no answer counts.
        """
        latest, space = frames.latest(), self.controller.view.inner.observation_space
        batches = [map_arrays(lambda rows, part: nearby(rows, part, self.rng), latest, space) for _ in range(MADE_UP)]
        if all(map(np.array_equal, arrays(batches[0]), arrays(latest))):
            return []
        order = np.random.default_rng(0).permutation((1 + MADE_UP) * len(labels))  # Any mix will do.
        answers = self._answers(take(concatenate([latest, *batches]), order))
        if answers is None:
            return []
        again, *new_labels = np.split(answers[order.argsort()], 1 + MADE_UP)
        if not _agree(again, labels):
            return []
        return [(_moved(frames, near), each) for near, each in zip(batches, new_labels, strict=True)]

    def _answers(self, raw: Observations, batches: int = 1) -> np.ndarray | None:
        """Of a new copy. None if it has no legal answer."""
        space, stack = self.controller.space, self.controller.stack
        shown = raw if stack is None else stack.view.show_alone(raw)
        try:
            caller, answers = Caller(self.copy(), space), []
            with muted():
                for rows in np.array_split(np.arange(count(raw)), batches):
                    answers.extend(caller(take(shown, rows), np.ones(len(rows), bool), None, np.arange(len(rows))))
            return np.array([as_element(space, answer, "") for answer in answers])
        except Exception:  # It owes no answer to what the env might never show.
            return None


def _agree(answers: np.ndarray, labels: np.ndarray) -> bool:
    return np.allclose(answers, labels, rtol=1e-3, atol=1e-4 * max(np.abs(labels).max(), 1))


def _moved(frames: Frames, latest: Observations) -> Frames:
    """All frames of a stack move with the last."""
    history = map_arrays(lambda old, was, new: old + (new - was)[:, None], frames.history, frames.latest(), latest)
    return frames._replace(history=history)


def stand_in_for(controller: Controller, rng: np.random.Generator) -> StandIn | None:
    """None if it needs masks or earlier frames, which cannot be made up, or if it cannot be copied."""
    if controller.read_masks or (controller.stack is not None and controller.stack.view.depth > 1):
        return None
    given = controller.given
    try:
        copy = copier_of(given.policy if isinstance(given, BaseAlgorithm) else given)
    except Exception as error:  # Pickling runs the user's code, which may raise anything.
        warnings.warn(
            "The controller cannot be copied, so it is not tested for memory, and the clone learns from real steps alone, "
            f"of which it needs more. The cause: {error}",
            stacklevel=2,
        )
        return None
    return StandIn(controller, copy, rng)
