"""Branching any env by saving and restoring it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.observations import Observations, concatenate, take
from sb3_hybrid_grpo.simulators.base import BranchAgain, EpisodeSimulator, Transitions
from sb3_hybrid_grpo.simulators.brancher import Brancher, Played
from sb3_hybrid_grpo.workers import PerEnv


class Handle:
    """Stands for a snapshot that stays beside its env, and releases it when dropped."""

    __slots__ = ("env_index", "key", "nbytes", "released")

    def __init__(self, env_index: int, key: int, nbytes: int, released: list[int]) -> None:
        self.env_index, self.key, self.nbytes, self.released = env_index, key, nbytes, released

    def __del__(self) -> None:
        self.released.append(self.key)


class SnapshotSimulator(EpisodeSimulator):
    """:param may_reset: whether the start-up check may try whole episodes. Either way it leaves the env as it was."""

    def __init__(self, venv: VecEnv, may_reset: bool) -> None:
        self._envs = PerEnv(venv, Brancher)
        self._released: list[list[int]] = [[] for _ in range(venv.num_envs)]
        methods, exact = zip(*self._envs.call("check", may_reset), strict=True)
        self._method, self.exact = " and ".join(dict.fromkeys(methods)), all(exact)

    @property
    def method(self) -> str:
        return self._method

    def snapshot(self, observations: Observations) -> Sequence[Any]:
        released = {index: ([keys.pop() for _ in range(len(keys))],) for index, keys in enumerate(self._released)}
        replies = self._envs.call_each("snapshot", released)
        return [self._handle(index, kept) for index, kept in enumerate(replies)]

    def _handle(self, index: int, kept: tuple[int, int]) -> Handle:
        return Handle(index, *kept, self._released[index])

    def watch(self) -> None:
        self._envs.call("watch")

    def obstacle_to_restarts(self, may_reset: bool) -> str | None:
        return next(filter(None, self._envs.call("obstacle_to_restarts", may_reset)), None)

    def changed(self, thorough: bool) -> bool:
        return any(self._envs.call("changed", thorough))

    def start(self, states: Sequence[Any], group_size: int, rng: np.random.Generator) -> None:
        roots: list[dict[int, int]] = [{} for _ in self._released]
        for branch in range(len(states) * group_size):
            state = states[branch // group_size]
            roots[state.env_index][branch] = state.key
        self._owners = np.repeat([state.env_index for state in states], group_size)
        self._groups, self._group_size, self._rng = len(states), group_size, rng
        self._envs.call_each("start", {index: (each, int(rng.integers(2**63))) for index, each in enumerate(roots)})

    def _spread(self, method: str, branches: np.ndarray, *columns: np.ndarray) -> tuple[list[Any], np.ndarray]:
        """Call the owners of these branches, each with its own rows of ``columns``.

        :return: the replies, and the order that brings their rows, once joined, back into that of ``branches``
        """
        rows = self._rows(branches)
        work = {index: (branches[each].tolist(), *(column[each] for column in columns)) for index, each in rows.items()}
        return self._envs.call_each(method, work), np.concatenate(list(rows.values())).argsort()

    def _rows(self, branches: np.ndarray) -> dict[int, np.ndarray]:
        owners = self._owners[branches]
        return {int(index): np.flatnonzero(owners == index) for index in np.unique(owners)}

    def _draw_seeds(self) -> np.ndarray:
        """One step's, for all branches."""
        return self._rng.integers(2**63, size=self._groups).repeat(self._group_size).astype(object)

    def step(self, branches: np.ndarray, actions: np.ndarray) -> Transitions:
        self._seeds = self._draw_seeds()
        replies, order = self._spread("step", branches, actions, self._seeds[branches])
        return Transitions(*[take(concatenate(part), order) for part in zip(*replies, strict=True)])  # type: ignore[arg-type]

    def restart(self, branches: np.ndarray) -> Observations:
        replies, order = self._spread("restart", branches, self._seeds[branches])
        return take(concatenate(replies), order)

    def tips(self, branches: np.ndarray) -> Sequence[Any]:
        return self._handles(branches, self._spread("tips", branches)[0])

    def _handles(self, branches: np.ndarray, replies: list[list[tuple[int, int]]]) -> list[Handle]:
        """:param replies: owner by owner"""
        kept = [each for reply in replies for each in reply]
        places = self._owners[branches].argsort(kind="stable").argsort()
        return [self._handle(int(self._owners[branch]), kept[place]) for branch, place in zip(branches, places, strict=True)]

    def play(self, actor: Any, starts: np.ndarray, noise: np.ndarray, tips: np.ndarray) -> tuple[Played, Sequence[Any]]:
        """In place of all calls of ``step``, ``restart`` and ``tips``. See ``Brancher.play``.

        :param noise: shape (H, branches, ...)
        """
        seeds, rows = np.array([self._draw_seeds() for _ in noise]).T, self._rows(np.arange(len(starts)))
        noise, wanted = noise.swapaxes(0, 1), tips.tolist()
        work = {index: (each.tolist(), starts[each], noise[each], seeds[each], actor, wanted) for index, each in rows.items()}
        lanes, kept = zip(*self._envs.call_each("play", work), strict=True)
        order = np.concatenate(list(rows.values())).argsort()
        played = Played(*[np.concatenate(part)[order].swapaxes(0, 1) for part in zip(*lanes, strict=True)])
        return played, self._handles(tips, list(kept))

    def stop(self) -> None:
        if any(self._envs.clean_up("stop")):
            raise BranchAgain
