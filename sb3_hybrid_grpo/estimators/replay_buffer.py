"""The steps of earlier rollouts, in a ring of bounded size. They are kept as they were before any normalising wrapper."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sb3_hybrid_grpo.data import Experience, Rollout
from sb3_hybrid_grpo.maths.sizes import FEW_STEPS
from sb3_hybrid_grpo.vec.infos import Signals
from sb3_hybrid_grpo.vec.masks import join, split
from sb3_hybrid_grpo.vec.normalization import Normalization
from sb3_hybrid_grpo.vec.observations import Observations, arrays, assign, by_trajectory, map_arrays, stack, take

MAX_BYTES = 192 * 2**20


class Steps(NamedTuple):
    """A row for each. The steps of a branch follow one another."""

    observations: Observations  # with any action masks
    actions: np.ndarray
    rewards: np.ndarray
    following: Observations
    terminated: np.ndarray
    linked: np.ndarray  # whether the next row is the next step of the same episode
    sibling: np.ndarray  # how many rows on is the step that had the same random numbers; 0 if there is none
    signals: Signals = {}  # noqa: RUF012

    @property
    def kind(self) -> tuple[set[str], bool]:
        return set(self.signals), split(self.observations)[1] is None


def _siblings(taken: np.ndarray, group_size: int) -> np.ndarray:
    """The branches of a group go in pairs. :param taken: shape (H, L), as the result is"""
    rows, branches = by_trajectory(taken).cumsum().reshape(taken.T.shape).T, np.arange(taken.shape[1])
    places = branches % group_size
    others = branches - places + np.minimum(places ^ 1, group_size - 1)
    return ((rows[:, others] - rows) * taken[:, others]).astype(np.int32)


def steps_of(experience: Experience, normalizations: Sequence[Normalization] = (), group_size: int = 1) -> Steps:
    """:param normalizations: those before the first step and after each, to be undone"""
    observations, masks = split(experience.observations)
    last, finals = split(experience.last_observations)[0], split(experience.final_observations)[0]
    following = map_arrays(lambda seen, final: np.concatenate([seen[1:], final[None]]), observations, last)
    assign(following, experience.truncated, finals)
    linked, terminated = ~experience.dones, experience.dones & ~experience.truncated
    linked[-1] = False
    rewards = experience.rewards
    if normalizations:
        before = Normalization(*map(stack, zip(*normalizations[:-1], strict=True)))  # type: ignore[arg-type]
        after = Normalization(*map(stack, zip(*normalizations[1:], strict=True)))  # type: ignore[arg-type]
        observations, following, rewards = before.raw(observations), after.raw(following), rewards * after.reward_std
    taken = np.ones_like(linked) if experience.taken is None else experience.taken
    sibling = _siblings(taken, group_size)
    fields = join(observations, masks), experience.actions, rewards, following, terminated, linked, sibling, experience.signals
    rows = by_trajectory(taken)
    return Steps(*[take(map_arrays(by_trajectory, field), rows) for field in fields])  # type: ignore[arg-type]


def _grown(size: int, array: np.ndarray) -> np.ndarray:
    grown = np.zeros((size, *array.shape[1:]), np.float32 if array.dtype == np.float64 else array.dtype)
    grown[: len(array)] = array
    return grown


class ReplayBuffer:
    """:param state: where it keeps all that it has, as plain data"""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    @property
    def _ring(self) -> Steps:
        return Steps(*self.state["ring"])

    def __len__(self) -> int:
        return min(self.state["added"], len(self._ring.rewards))

    def add_rollout(self, rollout: Rollout, group_size: int = 1) -> int:
        """:return: how many steps it had"""
        normalizations = rollout.normalizations
        if self.state.pop("as_shown", False) and normalizations:  # Checkpoints of format 2 kept their steps so.
            self._undo(normalizations[0].averaged())
        parts = [] if rollout.real is None else [steps_of(rollout.real, normalizations)]
        if rollout.branches is not None:
            present = [each.averaged() for each in normalizations[-1:]]
            parts.append(steps_of(rollout.branches, present * (len(rollout.branches.rewards) + 1), group_size))
        for steps in parts:
            self.add(steps)
        return sum(len(steps.rewards) for steps in parts)

    def add(self, steps: Steps) -> None:
        """Steps of another kind begin a new ring, since no signals or masks can be made up for the earlier ones."""
        if "ring" not in self.state or self._ring.kind != steps.kind:
            self.state.update(ring=[map_arrays(lambda array: _grown(0, array[:0]), field) for field in steps], added=0)
        first, end, size = self.state["added"], self.state["added"] + len(steps.rewards), len(self._ring.rewards)
        row_bytes = sum(array.itemsize * array[:1].size for field in self._ring for array in arrays(field)) or 1
        # By degrees, so that a checkpoint holds few empty rows.
        if end > size and (larger := min(end * 5 // 4, FEW_STEPS, max(MAX_BYTES // row_bytes, 1))) > size >= first:
            self.state["ring"], size = [map_arrays(partial(_grown, larger), field) for field in self._ring], larger
        for target, field in zip(self._ring, steps, strict=True):
            assign(target, np.arange(first, end) % size, field)
        self.state["added"] = end

    def _undo(self, normalization: Normalization) -> None:
        ring = self._ring
        for observations in (ring.observations, ring.following):
            assign(observations, slice(None), normalization.raw(observations))
        ring.rewards[:] *= normalization.reward_std

    @property
    def rewards(self) -> np.ndarray:
        return self._ring.rewards[: len(self)]

    @property
    def signals(self) -> Signals:
        return {key: values[: len(self)] for key, values in self._ring.signals.items()}

    @property
    def terminated(self) -> np.ndarray:
        return self._ring.terminated[: len(self)]

    def _rows(self, ages: np.ndarray) -> np.ndarray:
        return (self.state["added"] - 1 - ages) % len(self._ring.rewards)

    def back(self, ages: np.ndarray) -> Steps:
        rows = self._rows(ages)
        return Steps(*[take(field, rows) for field in self._ring])  # type: ignore[arg-type]

    def sequences(self, pairs: int, length: int, rng: np.random.Generator) -> tuple[Steps, np.ndarray]:
        """Each is ``length`` rows in a row, or fewer if the buffer is smaller. A pair's second is its first's sibling, if any.

        :return: the steps, by depth, pair and place in it, and whether the two of each depth and pair are siblings
        """
        length = min(length, len(self))
        firsts, others = rng.integers(length - 1, len(self), (2, pairs))
        offsets = self._ring.sibling[self._rows(firsts)]
        has_sibling = (offsets != 0) & (length - 1 <= firsts - offsets) & (firsts - offsets < len(self))
        starts = np.stack([firsts, np.where(has_sibling, firsts - offsets, others)], axis=1)
        steps = self.back((starts.ravel() - np.arange(length)[:, None]).ravel())
        return steps, (has_sibling & (steps.sibling[::2].reshape(length, pairs) == offsets)).ravel()

    def states(self, latest: int, others: int, rng: np.random.Generator) -> Observations:
        return self.back(np.r_[: min(latest, len(self)), rng.integers(len(self), size=others)]).observations
