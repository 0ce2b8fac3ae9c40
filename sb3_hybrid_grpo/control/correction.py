"""The learned correction: what its policy is given, and how that policy's action changes the controller's."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.maths.action_range import action_range
from sb3_hybrid_grpo.maths.set_points import SetPoints, log_errors
from sb3_hybrid_grpo.vec.masks import Layout
from sb3_hybrid_grpo.vec.observations import Observations, count, stack, take

# A new policy's σ: as a share of half the range of the actions, and at most as a share of the largest correction.
FIRST_STD, MOST_STD = 0.12, 0.5


class Correction:
    """The policy is given the observation, its last change, its errors from any set points, and the controller's action.

    In a Box the policy's action runs from −1 to 1, and is added. A discrete one takes the place of the controller's, whose
    logit has a bonus. So either way, a network whose outputs are 0 leaves the controller's action as it is.

    :param observation_space: the env's own
    :param size: the option ``correction``
    :param set_points: from ``find_set_points``. Without them, all errors are 0.
    """

    def __init__(self, observation_space: Any, action_space: Any, size: float, set_points: SetPoints | None = None) -> None:
        self.observation_space, self.action_space, self.size = observation_space, action_space, size
        self.width, self.adds = spaces.flatdim(observation_space), isinstance(action_space, spaces.Box)
        self.set_points = set_points or (np.zeros(self.width, int), np.zeros(self.width, np.float32))
        if self.adds:
            self.center, self.unit, *_ = action_range(action_space.low, action_space.high)
        else:
            self.layout = Layout(action_space)
            self.unit = np.maximum(self.layout.sizes - 1, 1) / 2

    def policy_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        outputs = len(self.unit) if self.adds else self.layout.size // (2 if self.layout.binary else 1)
        inputs = spaces.Box(-np.inf, np.inf, (3 * self.width + outputs,))
        return inputs, spaces.Box(-1, 1, self.action_space.shape) if self.adds else self.action_space

    @property
    def first_log_std(self) -> float:
        return math.log(min(FIRST_STD / self.size, MOST_STD))

    def flat(self, observations: Observations) -> np.ndarray:
        if isinstance(self.observation_space, spaces.Box):
            return np.array(observations, np.float32).reshape(-1, self.width)
        rows = [take(observations, row) for row in range(count(observations))]
        return np.array([spaces.flatten(self.observation_space, row) for row in rows], np.float32)

    def inputs(self, flat: np.ndarray, previous: np.ndarray, proposed: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """:param proposed: the controller's actions"""
        proposed = proposed.reshape(len(flat), -1)
        own = (proposed - self.center) / self.unit if self.adds else self._bonuses(proposed, masks)
        return np.concatenate([flat, flat - previous, log_errors(flat, *self.set_points), own], axis=1, dtype=np.float32)

    def _bonuses(self, proposed: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """With these logits, each part of the action departs from the controller's with a chance of ``size``."""
        layout, odds = self.layout, (1 - self.size) / self.size
        if layout.binary:
            return math.log(odds) * (2.0 * proposed - 1)
        legal = layout.sizes if masks is None else np.add.reduceat(masks.astype(int), layout.firsts, axis=1)
        bonuses = np.zeros((len(proposed), layout.size))
        chosen = layout.firsts + (proposed - np.ravel(layout.start))
        bonuses[np.arange(len(proposed))[:, None], chosen] = np.log(odds * np.maximum(legal - 1, 1))
        return bonuses

    def applied(self, proposed: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """:param actions: the policy's, within its own space"""
        space = self.action_space
        if not self.adds:
            return actions
        step = self.size * self.unit.reshape(space.shape) * actions
        total = proposed + (step if space.dtype.kind == "f" else np.trunc(step + 0.5 * np.sign(step)))
        return np.minimum(np.maximum(total, space.low), space.high).astype(space.dtype)

    def as_played(self, inputs: np.ndarray, actions: np.ndarray) -> tuple[Observations, np.ndarray]:
        """An episode's observations and actions in the env's units, from the policy's."""
        observations = stack([spaces.unflatten(self.observation_space, row) for row in inputs[:, : self.width]])
        if not self.adds:
            return observations, actions
        proposed = self.center + self.unit * inputs[: len(actions), 3 * self.width :]
        return observations, self.applied(proposed.reshape(actions.shape), actions)
