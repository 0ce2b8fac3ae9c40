"""Branching through a user's batched model of the env."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sb3_hybrid_grpo.errors import BranchingError, OptionError
from sb3_hybrid_grpo.simulators.base import Simulator, Transitions
from sb3_hybrid_grpo.vec.observations import Observations, assign, count, map_arrays, stack, take


class FunctionSimulator(Simulator):
    """Branches with ``fn(observations, actions, rng) -> (next_observations, rewards, terminated)``.

    The observation must be the whole state. Each argument and result has one row per branch, in the env's own terms: after
    its Gymnasium wrappers, and before VecNormalize or VecFrameStack. Draw all randomness from ``rng``, one number per row at
    a time, and the branches of a state will share their random numbers.

    A function that returns only rewards makes a branch of one step, which is judged by that reward alone.

    :param fn: the model
    :param action_masks: for ``use_masking``, a function from observations to their masks, a row each
    """

    method = "a function of yours"
    _masks_of: Callable[[Any], Any] | None = None

    def __init__(
        self, fn: Callable[[Any, np.ndarray, np.random.Generator], Any], action_masks: Callable[[Any], Any] | None = None
    ) -> None:
        if not callable(fn):
            raise TypeError(f"FunctionSimulator needs a function fn(observations, actions, rng), not {fn!r}.")
        self.fn, self._masks_of = fn, action_masks

    def snapshot(self, observations: Observations) -> Sequence[Any]:
        return [map_arrays(np.array, take(observations, row)) for row in range(count(observations))]

    def start(self, states: Sequence[Any], group_size: int, rng: np.random.Generator) -> None:
        self._observations = map_arrays(lambda array: array.repeat(group_size, axis=0), stack(states))
        self._actions: np.ndarray | None = None
        self._group_size, self._rng = group_size, rng

    def step(self, branches: np.ndarray, actions: np.ndarray) -> Transitions:
        total = count(self._observations)
        if self._actions is None:
            self._actions = np.repeat(actions[:1], total, axis=0)
        self._actions[branches] = actions
        following = map_arrays(np.empty_like, self._observations)
        rewards, terminated = np.zeros(total), np.zeros(total, dtype=bool)

        # One call for each member of the groups, with equal generators. Branches that have ended repeat their last step,
        # which keeps every group at the same row, and so at the same random numbers.
        first_rows, seed = np.unique(branches // self._group_size) * self._group_size, self._rng.integers(2**63)
        for member in range(self._group_size):
            rows = first_rows + member
            outcome, rewards[rows], terminated[rows] = self._call(rows, np.random.default_rng(seed))
            assign(following, rows, outcome)

        running = branches[~terminated[branches]]
        assign(self._observations, running, take(following, running))
        return Transitions(take(following, branches), rewards[branches], terminated[branches], np.zeros(len(branches), bool))

    def action_masks(self, branches: np.ndarray) -> np.ndarray:
        if self._masks_of is None:
            raise OptionError("use_masking=True needs FunctionSimulator(fn, action_masks=...), a function of observations.")
        return self._masks_of(take(self._observations, branches))

    def _call(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[Observations, np.ndarray, np.ndarray]:
        assert self._actions is not None
        observations = take(self._observations, rows)
        result = self.fn(observations, self._actions[rows], rng)
        if not isinstance(result, tuple):
            result = observations, result, True
        if len(result) != 3:
            raise BranchingError(
                f"fn must return (next_observations, rewards, terminated) or rewards, not {len(result)} values."
            )
        shapes = [map_arrays(np.shape, result[0]), np.shape(result[1]), np.shape(result[2]) or rows.shape]
        expected = [map_arrays(np.shape, observations), rows.shape, rows.shape]
        for name, shape, wanted in zip(("next_observations", "rewards", "terminated"), shapes, expected, strict=True):
            if shape != wanted:
                raise BranchingError(f"fn returned {name} of shape {shape} for {len(rows)} rows; it must be {wanted}.")
        return result

    def stop(self) -> None:
        self._observations, self._actions = {}, None
