"""The part of the snapshot simulator that lives beside each env, so that workers branch in parallel."""

import itertools
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sb3_hybrid_grpo.observations import Observations, as_batch, concatenate, empty
from sb3_hybrid_grpo.simulators import luck
from sb3_hybrid_grpo.simulators.base import Transitions
from sb3_hybrid_grpo.simulators.env_state import EnvState
from sb3_hybrid_grpo.simulators.graph import Snapshot
from sb3_hybrid_grpo.simulators.replay_check import ReplayCheck

# Hidden state may show only late in training, so the check is repeated after this many real steps of an env.
RECHECK_INTERVAL = 2000


class Played(NamedTuple):
    """H steps of L lanes."""

    observations: np.ndarray  # (H + 1, L, ...), with a new episode's first after an end
    following: np.ndarray  # (H, L, ...): the last of an episode that the step ended, and zeros elsewhere
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Brancher:
    """Holds the snapshots of one env and runs its branches, in turns, on the env itself."""

    def __init__(self, env: gym.Env) -> None:
        self.env, self.state = env, EnvState(env)
        self.snapshots: dict[int, Snapshot] = {}
        self.keys = itertools.count()
        self.unchecked_steps = 0
        # Which ambient generators the env was seen to use. Reseeding them all at every step would be slow.
        self.used: set[int] = set()
        self.draws_in_steps = True
        self.cleanup = ExitStack()

    def check(self, may_reset: bool) -> tuple[str, bool]:
        # A reset might use up what an iterator or a file holds, so such an env is checked after its own first one.
        self.check_pending = may_reset and self.state.holds_streams()
        if not self.check_pending:
            self._run_check(may_reset)
        return self.state.method, self.state.exact

    def _run_check(self, may_reset: bool) -> None:
        if may_reset and self.state.owners:
            self.state.make_saveable()
        with self.state.protected():
            ambient = self.state.ambient_generators()
            luck.reseed(ambient, 0)
            before = Snapshot(ambient)
            ReplayCheck(self.state, may_reset).run_in_full()
            self._note_use(ambient, before)
        self.state.accept_writes()

    def obstacle_to_restarts(self, may_reset: bool) -> str | None:
        if self.check_pending or self.state.holds_streams():
            return "it holds an iterator or a file, which a reset might use up"
        with self.state.protected():
            check = ReplayCheck(self.state, may_reset)
            obstacle = check.obstacle_to_restarts()
            self.draws_in_steps = obstacle is not None or check.draws_in_steps()
        # What a reset writes to shared data is copied from now on, and must be tried again.
        return self.obstacle_to_restarts(may_reset) if self.state.undo_writes() else obstacle

    def _note_use(self, ambient: list[Any], before: Snapshot) -> None:
        moved = set(map(id, before.changes()))
        self.used |= {place for place, generator in enumerate(ambient) if id(generator) in moved}

    def snapshot(self, released: list[int]) -> tuple[int, int]:
        for key in released:
            del self.snapshots[key]
        self.state.core.np_random  # noqa: B018  # It is created on first use, and must not be created anew in each branch.
        if self.check_pending:
            self.check_pending = False
            self._run_check(may_reset=False)
        self.latest = self.state.save()
        self.unchecked_steps += 1
        return self._keep(self.latest)

    def _keep(self, snapshot: Snapshot) -> tuple[int, int]:
        self.snapshots[key := next(self.keys)] = snapshot
        return key, snapshot.nbytes

    def watch(self) -> None:
        self.latest = self.state.glance()
        self.unchecked_steps += 1

    def changed(self, thorough: bool) -> bool:
        return (thorough and self.state.accept_writes()) or bool(self.latest.changes())

    def start(self, roots: dict[int, int], seed: int) -> None:
        """:param roots: the key of the snapshot that each branch continues"""
        self.statistics = Snapshot(self.state.statistics)
        due = self.unchecked_steps >= RECHECK_INTERVAL
        self.cleanup.enter_context(self.state.protected(restores_first=not due))
        if due:
            self.unchecked_steps = 0
            ReplayCheck(self.state, may_reset=False).run(points=1)
        self.branches = {branch: self.snapshots[key] for branch, key in roots.items()}
        self.at_roots = True
        ambient = self.state.ambient_generators()
        luck.reseed(ambient, seed)
        self.ambient = [generator for place, generator in enumerate(ambient) if place in self.used]
        self.cleanup.callback(self._note_use, ambient, Snapshot(ambient))

    def _restore(self, root: Snapshot) -> None:
        self.state.restore(root)
        self.statistics.restore()  # An old state must not be paid on an old scale.

    def _reset(self, generators: list[Any], seed: int) -> Any:
        luck.reseed(generators, seed + 1)
        return self.env.reset()[0]

    def step(self, branches: list[int], actions: np.ndarray, seeds: list[int]) -> Transitions:
        space, size, state = self.env.observation_space, len(branches), self.state
        observations, rewards, flags = empty(space, size), np.empty(size), np.empty((2, size), dtype=bool)
        terminated, truncated = flags
        for row, (branch, action, seed) in enumerate(zip(branches, actions, seeds, strict=True)):
            snapshot = self.branches.pop(branch)
            if self.at_roots:
                self._restore(snapshot)
            else:
                state.resume(snapshot)
            # Luck is drawn anew at each step, so branches that use up different amounts of it still share the next.
            luck.reseed(state.generators(snapshot) + self.ambient, seed)
            observation, rewards[row], terminated[row], truncated[row], _ = self.env.step(action)
            # At once, for the env may reuse its array.
            if type(observations) is dict:
                for key, array in observations.items():
                    array[row] = observation[key]
            else:
                observations[row] = observation
            self.branches[branch] = state.pause(with_luck=False)
        self.at_roots = False
        return Transitions(observations, rewards, terminated, truncated)

    def restart(self, branches: list[int], seeds: list[int]) -> Observations:
        starts = []
        for branch, seed in zip(branches, seeds, strict=True):
            self.state.resume(snapshot := self.branches.pop(branch))
            start = self._reset(self.state.generators(snapshot) + self.ambient, seed)
            starts.append(as_batch([start], self.env.observation_space))
            self.branches[branch] = self.state.pause(with_luck=False)
        return concatenate(starts)

    def tips(self, branches: list[int]) -> list[tuple[int, int]]:
        kept = []
        for branch in branches:
            self.state.resume(self.branches.pop(branch))
            kept.append(self._keep(self.state.save_tip()))
        return kept

    def play(
        self, branches: list[int], starts: np.ndarray, noise: np.ndarray, seeds: np.ndarray, actor: Any, tips: list[int]
    ) -> tuple[Played, list[tuple[int, int]]]:
        """Run each branch for all its steps, and restart it when an episode ends.

        :param starts: the observation that each begins with
        :param noise: the policy's, shape (branches, H, ...)
        :param seeds: the env's, shape (branches, H)
        :param actor: a ``RowActor``
        :param tips: the branches whose last states are kept
        :return: the steps, with the lanes on the first axis, and the key and size of each tip
        """
        shape, discrete = seeds.shape, actor.std is None
        played = Played(
            observations=np.zeros((shape[0], shape[1] + 1, *starts.shape[1:]), starts.dtype),
            following=np.zeros((*shape, *starts.shape[1:]), starts.dtype),
            actions=np.zeros((*shape, 1), np.int64) if discrete else np.zeros(noise.shape, np.float32),
            rewards=np.zeros(shape),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
        )
        played.observations[:, 0], kept = starts, []
        noise = actor.start(noise)
        for row, branch in enumerate(branches):
            self._restore(root := self.branches[branch])
            self._play_lane(Played(*[each[row] for each in played]), root, actor, noise[row], seeds[row].tolist())
            if branch in tips:
                kept.append(self._keep(self.state.save_tip()))
        return played, kept

    def _play_lane(self, lane: Played, root: Snapshot, actor: Any, noise: np.ndarray, seeds: list[int]) -> None:
        observations, step, rewards = lane.observations, self.env.step, lane.rewards
        rows = observations.reshape(len(observations), -1) if observations.ndim > 1 else observations
        generators = self.state.generators(root) + self.ambient
        for depth, (seed, draw, drawn) in enumerate(zip(seeds, noise, lane.actions, strict=True)):
            if (action := actor(rows[depth], draw, drawn)) is None:
                return  # The caller finds the NaN among the observations.
            # An env that draws unnoticed goes on in the stream of the first seed, which its siblings share too.
            if self.draws_in_steps or depth == 0:
                luck.reseed(generators, seed)
            observations[depth + 1], rewards[depth], terminated, truncated, _ = step(action)
            if terminated or truncated:
                lane.following[depth], lane.terminated[depth], lane.truncated[depth] = (
                    observations[depth + 1],
                    terminated,
                    truncated,
                )
                observations[depth + 1] = self._reset(generators, seed)
                generators = self.state.generators(self.state.pause(with_luck=False)) + self.ambient

    def stop(self) -> bool:
        """:return: whether the branches wrote to shared data"""
        self.branches = {}
        self.cleanup.close()
        return self.state.undo_writes()
