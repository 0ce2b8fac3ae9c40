"""Cutting the steps of a VecEnv into episodes, in the env's own units."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, unwrap_vec_normalize

from sb3_hybrid_grpo.collect.base import Step
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.data import Episode
from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.infos import LazyInfos
from sb3_hybrid_grpo.vec.masks import split
from sb3_hybrid_grpo.vec.observations import Observations, assign, empty, map_arrays, take
from sb3_hybrid_grpo.vec.view import OBSERVERS
from sb3_hybrid_grpo.vec.wrappers import steps_like

RAW_ENDING = "raw_terminal_observation"


def _last_to_change(venv: VecEnv) -> VecEnv:
    """The outermost layer that does more than watch."""
    while isinstance(venv, VecEnvWrapper) and steps_like(venv, OBSERVERS):
        venv = venv.venv
    return venv


@contextmanager
def raw_endings(venv: VecEnv) -> Iterator[None]:
    """Keep each episode's last observation for the recorder before VecNormalize clips it."""
    venv = _last_to_change(venv)
    if not isinstance(venv, VecNormalize):
        yield
        return
    inner = venv.venv.step_wait

    def step_wait() -> Any:
        _, _, dones, infos = result = inner()
        for env in np.flatnonzero(dones):
            infos[env][RAW_ENDING] = infos[env]["terminal_observation"]
        return result

    with overridden(venv.venv, step_wait=step_wait):
        yield


class EpisodeRecorder:
    """Within ``raw_endings``, make it after a reset or a step of the VecEnv, and then add each step."""

    def __init__(self, venv: VecEnv) -> None:
        self.space, self.normalizer, self.batched = venv.observation_space, unwrap_vec_normalize(venv), batched_of(venv)
        # The statistics move at every step, so raw observations cannot be worked out afterwards.
        self.outermost: Any = self.normalizer if self.normalizer is _last_to_change(venv) else None
        self.raw = self.outermost and self.outermost.old_obs
        self._tape: list[Any] = []  # inputs, actions, rewards and perhaps raw observations, each of shape (steps, envs, ...)
        self._infos: list[Any] = []
        self._starts = np.zeros(venv.num_envs, int)

    @property
    def lengths(self) -> np.ndarray:
        """Of the episodes that are under way."""
        return len(self._infos) - self._starts

    def add(self, step: Step) -> Iterator[tuple[int, Episode, Observations]]:
        """:return: for each episode that this step ends, the env's index, the episode, and what the policy saw of it"""
        rewards = step.rewards if self.normalizer is None else self.normalizer.old_reward
        row: list[Any] = [step.inputs, step.actions, rewards.astype(np.float64), *([self.raw] if self.outermost else [])]
        self.raw = self.outermost and self.outermost.old_obs
        if not self._tape or len(self._infos) == len(self._tape[1]):
            self._make_room(row)
        for field, values in zip(self._tape, row, strict=True):
            assign(field, len(self._infos), values)
        self._infos.append(step.infos)
        if self.batched:
            self._starts[~self.batched.taken] = len(self._infos)
        return map(self._cut, step.dones.nonzero()[0].tolist())

    def _make_room(self, row: list[Any]) -> None:
        """Drop the steps that all envs are done with, and leave room for as many again as are left."""
        first, size = self._starts.min(), max(2 * self.lengths.max(), 8)
        tape = [map_arrays(lambda array: np.empty((size, *array.shape), array.dtype), field) for field in row]
        for new, old in zip(tape, self._tape, strict=False):
            assign(new, slice(len(self._infos) - first), take(old, slice(first, None)))
        self._tape, self._infos, self._starts = tape, self._infos[first:], self._starts - first

    def so_far(self, env: int, skip: int = 0) -> list[Any]:
        """The tape of one env's present episode."""
        rows = slice(self._starts[env] + skip, len(self._infos))
        return [map_arrays(lambda array: array[rows, env].copy(), field) for field in self._tape]

    def _cut(self, env: int) -> tuple[int, Episode, Observations]:
        (inputs, actions, rewards, *raw), steps = self.so_far(env), self._infos[self._starts[env] :]
        self._starts[env] = len(self._infos)
        infos: Any = LazyInfos(len(steps), lambda step: steps[step][env]) if self.batched else [each[env] for each in steps]
        seen, last = (raw[0], infos[-1].pop(RAW_ENDING)) if raw else (split(inputs)[0], infos[-1]["terminal_observation"])
        observations = empty(self.space, len(steps) + 1)
        assign(observations, slice(-1), seen)
        assign(observations, -1, last)
        terminated = not infos[-1].get("TimeLimit.truncated", False)
        return env, Episode(observations, actions, rewards, infos, terminated), inputs
