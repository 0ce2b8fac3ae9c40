"""SB3's VecEnv wrappers as frozen functions, so that a branch sees what a real step would have shown.

Simulators and the pool deal in raw observations, because the statistics of VecNormalize move.
"""

from copy import copy, deepcopy
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_hybrid_grpo.errors import BranchingError, WayOut
from sb3_hybrid_grpo.vec.masks import join, split
from sb3_hybrid_grpo.vec.observations import Observations, count, map_arrays, take
from sb3_hybrid_grpo.vec.wrappers import steps_like
from sb3_hybrid_grpo.vec.wrapping import unwrapped, wrapping_of

OBSERVERS = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)
TRANSFORMS = (VecNormalize, VecTransposeImage, VecFrameStack, vec_env.VecExtractDictObs)


class Frames(NamedTuple):
    """The latest raw observations of several envs or branches, as many as a frame stack needs."""

    history: Observations  # (n, depth, ...), the newest last
    age: np.ndarray  # (n,): how many of them belong to the present episode
    masks: np.ndarray | None = None  # (n, choices), of the latest

    def latest(self) -> Observations:
        return take(self.history, (slice(None), -1))

    def select(self, rows: Any) -> "Frames":
        return Frames(take(self.history, rows), self.age[rows], None if self.masks is None else self.masks[rows])


class VecView:
    """:param whole: False takes what the outermost unknown wrapper shows for raw, and does not refuse it"""

    def __init__(self, venv: VecEnv, whole: bool = True) -> None:
        self.wrappers: list[Any] = []  # from the inside out
        while isinstance(venv, VecEnvWrapper):
            if steps_like(venv, TRANSFORMS):
                self.wrappers.insert(0, venv)
            elif not steps_like(venv, OBSERVERS):
                if not whole:
                    break
                raise BranchingError(
                    f"Branches cannot pass through {type(venv).__name__}, a VecEnv wrapper with a step of its own. "
                    "Written as a Gymnasium wrapper around each env, it would be branched with the env."
                ).offering(WayOut.REAL_STEPS, WayOut.SUCCESS_CRITIC)
            venv = venv.venv
        self.inner = venv
        stacks = [wrapper for wrapper in self.wrappers if isinstance(wrapper, VecFrameStack)]
        if len(stacks) > 1:
            raise BranchingError(
                "Branches cannot pass through two VecFrameStack wrappers. Use one, with more frames."
            ).offering(WayOut.REAL_STEPS)
        self.depth = stacks[0].stacked_obs.n_stack if stacks else 1
        self.cut = self.wrappers.index(stacks[0]) if stacks else len(self.wrappers)

    @property
    def normalizes(self) -> bool:
        return any(isinstance(each, VecNormalize) and each.norm_obs for each in self.wrappers)

    @property
    def hides_statistics(self) -> bool:
        """Whether even raw observations are normalised, as by Gymnasium's NormalizeObservation."""
        return self.inner.has_attr("obs_rms")

    def frozen(self, normalizing: bool = True) -> "VecView":
        """For ``show`` alone: with the statistics of VecNormalize as they are now, or without any."""
        view = copy(self)
        view.wrappers = [deepcopy(each) if isinstance(each, VecNormalize) else each for each in self.wrappers]
        for each in view.wrappers:
            if isinstance(each, VecNormalize):
                each.norm_obs &= normalizing
        return view

    def raw(self, shown: Any) -> Observations:
        """The raw observations of the real step that has just shown these."""
        for wrapper in reversed(self.wrappers):
            if isinstance(wrapper, VecNormalize):
                shown = wrapper.old_obs
            else:
                shown, _ = unwrapped(wrapping_of([wrapper]), shown)
        return shown

    def first_frames(self, raw: Observations, size: int) -> Frames:
        raw, masks = split(raw)
        return Frames(map_arrays(lambda array: array[:, None].repeat(self.depth, axis=1), raw), np.ones(size, int), masks)

    def next_frames(self, frames: Frames, raw: Observations, restarted: np.ndarray | bool = False) -> Frames:
        raw, masks = split(raw)
        if self.depth == 1:
            return Frames(take(raw, (slice(None), None)), frames.age, masks)
        # The history's keys lead, since VecExtractDictObs hides the others from real steps.
        history = map_arrays(lambda old, new: np.concatenate([old[:, 1:], new[:, None]], axis=1), frames.history, raw)
        return Frames(history, np.where(restarted, 1, frames.age + 1), masks)

    def show(self, frames: Frames) -> Observations:
        """What the policy is given."""
        return join(self._observations(frames), frames.masks)

    def show_alone(self, raw: Observations) -> Observations:
        """What the policy is given if each begins an episode."""
        return self.show(self.first_frames(raw, count(raw)))

    def _observations(self, frames: Frames) -> Observations:
        if self.cut == len(self.wrappers):
            return _through(self.wrappers, frames.latest())

        def stacked(axis: int, *parts: np.ndarray) -> np.ndarray:
            present = [frames.age >= self.depth - place for place in range(self.depth)]
            return np.concatenate([(part.T * mask).T for part, mask in zip(parts, present, strict=True)], axis)

        inner = [
            _through(self.wrappers[: self.cut], take(frames.history, (slice(None), place))) for place in range(self.depth)
        ]
        return _through(self.wrappers[self.cut + 1 :], _per_stack(self.wrappers[self.cut], stacked, *inner))

    def rewards(self, rewards: np.ndarray) -> np.ndarray:
        for wrapper in self.wrappers:
            if isinstance(wrapper, VecNormalize):
                rewards = wrapper.normalize_reward(rewards)
        return rewards


class FrameStack:
    """Follows the real envs from a reset on."""

    def __init__(self, view: VecView) -> None:
        self.view = view
        self.frames: Frames | None = None

    def push(self, raw: Observations, starts: np.ndarray | bool) -> Frames:
        """:param starts: whether each observation is the first of an episode"""
        raw = map_arrays(np.array, raw)  # A VecEnv may reuse its arrays.
        if self.frames is None:
            self.frames = self.view.first_frames(raw, count(raw))
        else:
            self.frames = self.view.next_frames(self.frames, raw, starts)
        return self.frames


def _through(wrappers: list[Any], observations: Any) -> Observations:
    for wrapper in wrappers:
        if isinstance(wrapper, VecNormalize):
            observations = wrapper.normalize_obs(observations)
        elif isinstance(wrapper, VecTransposeImage):
            observations = wrapper.transpose_observations(observations)
        else:
            observations = observations[wrapper.key]
    return observations


def _per_stack(wrapper: VecFrameStack, function: Any, *batches: Any) -> Observations:
    """Call ``function(axis, *arrays)`` for each array that the wrapper stacks."""
    stacks = getattr(wrapper.stacked_obs, "sub_stacked_observations", wrapper.stacked_obs)
    return map_arrays(lambda stack, *parts: function(stack.stack_dimension, *parts), stacks, *batches)
