"""The part of a simulator that lives beside each env, so that workers branch in parallel."""

import itertools
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sb3_hybrid_grpo.simulators.backend import Backend
from sb3_hybrid_grpo.simulators.base import Disturbed, StartOver, Verdict
from sb3_hybrid_grpo.simulators.chooser import Chooser, SimulatorName, checking
from sb3_hybrid_grpo.simulators.snapshots.restoring import Restorer
from sb3_hybrid_grpo.simulators.trials import Failed, SnapshotTrial
from sb3_hybrid_grpo.vec.infos import Signals, signal_of
from sb3_hybrid_grpo.vec.masks import join
from sb3_hybrid_grpo.vec.observations import Observations, as_batch, as_number, concatenate, empty, take
from sb3_hybrid_grpo.vec.wrappers import name_of

# Hidden state may show only late in training, so snapshots are checked again after this many real steps of an env.
RECHECK_INTERVAL = 2000


class BranchSteps(NamedTuple):
    """H steps of L branches."""

    observations: np.ndarray  # (H + 1, L, ...), with a new episode's first after an end
    following: np.ndarray  # (H, L, ...): the last of an episode that the step ended, and zeros elsewhere
    actions: np.ndarray
    rewards: np.ndarray
    signals: Signals
    terminated: np.ndarray
    truncated: np.ndarray
    masks: np.ndarray  # (H + 1, L, choices), with no choices where there is no masking


class Kept(NamedTuple):
    """A state that stays here."""

    key: int
    nbytes: int
    prefix: int  # the steps that it takes to get there


class Brancher:
    """Holds the states of one env and runs its branches, in turns, on the env itself.

    A branch has a seed, which its siblings share. Its step at depth t takes that seed plus 2t, and a reset the next number.
    """

    backend: Backend

    def __init__(self, env: gym.Env, requested: SimulatorName, masked: bool, signal_keys: tuple[str, ...]) -> None:
        with checking(name_of(env), requested):
            self.env, self.chooser = env, Chooser(env, requested, masked)
        self.layout, self.tally, self.signal_keys = self.chooser.state.layout, self.chooser.state.tally, signal_keys
        self.verdict: Verdict | None = None
        self.states: dict[int, Any] = {}
        self.keys, self.cleanup = itertools.count(), ExitStack()
        self.checked_at = 0  # in real steps

    def inspect(self, skim: bool) -> str:
        return self.chooser.inspect(skim)

    def open(self) -> None:
        if self.verdict is None or self.verdict.replays:
            self.chooser.journal.open()

    def close(self) -> None:
        self.chooser.journal.close()

    def choose(self) -> Verdict | None:
        """:return: None if the env must be reset first"""
        if self.verdict is None:
            try:
                self.backend, self.verdict = self.chooser.choose()
            except StartOver:
                return None
        return self.verdict

    def snapshot(self, released: list[int]) -> Kept:
        for key in released:
            del self.states[key]
        kept = self._keep(self.backend.present())
        self.mark_unchanged()
        return kept

    def _keep(self, state: Any) -> Kept:
        self.states[key := next(self.keys)] = state
        return Kept(key, state.nbytes, getattr(state, "length", 0))

    def mark_unchanged(self) -> None:
        self.latest = self.backend.fingerprint()

    def changed(self, thorough: bool) -> bool:
        if self.verdict is None:
            return False
        return (thorough and self.chooser.state.accept_writes()) or bool(self.latest.changes())

    def start(self, roots: dict[int, int], seeds: dict[int, int], seed: int, real_steps: int) -> None:
        """:param roots: the key of the state that each branch continues"""
        self.roots, self.seeds = {branch: self.states[key] for branch, key in roots.items()}, seeds
        self.paused: dict[int, Any] = {}
        self.first_seeds = dict(seeds)
        self.running: int | None = None
        self.infos: dict[int, Any] = {}
        self.cleanup.enter_context(self.backend.away())
        if isinstance(self.backend, Restorer):
            self.cleanup.enter_context(self.backend.noting_ambient(seed))
            if real_steps - self.checked_at >= RECHECK_INTERVAL:
                self.checked_at = real_steps
                self._recheck(self.backend)

    def _recheck(self, backend: Restorer) -> None:
        try:
            SnapshotTrial(backend).run_briefly()
        except Failed as error:
            self.chooser.rule_out_snapshots(error)
            raise StartOver(str(error)) from error

    def _turn_to(self, branch: int) -> None:
        if branch != self.running:
            if self.running is not None:
                self.paused[self.running] = self.backend.pause()
            self.running = branch
            if branch in self.paused:
                self.backend.resume(self.paused.pop(branch))
            else:
                self.backend.enter(self.roots.pop(branch), self.seeds[branch])
                if self.tally is not None:
                    self.tally.episode = None

    def _mask(self, depth: int) -> np.ndarray:
        return self.chooser.state.mask(f"At step {depth} of a branch")

    def _masks_of(self, branch: int) -> np.ndarray | None:
        return None if self.layout is None else self._mask((self.seeds[branch] - self.first_seeds[branch]) // 2)[None]

    def step(self, branches: list[int], actions: np.ndarray) -> tuple[Any, ...]:
        """:return: the fields of ``Transitions``, and then the signals"""
        observations, rewards = empty(self.env.observation_space, len(branches)), np.empty(len(branches))
        terminated, truncated = np.empty((2, len(branches)), dtype=bool)
        signals = {key: np.empty(len(branches)) for key in self.signal_keys}
        masks = None if self.layout is None else np.ones((len(branches), self.layout.size), bool)
        for row, (branch, action) in enumerate(zip(branches, actions, strict=True)):
            self._turn_to(branch)
            self.seeds[branch] += 2
            observation, reward, *flags, info = self.backend.step(action, self.seeds[branch])
            rewards[row], terminated[row], truncated[row] = as_number(reward), *map(bool, flags)
            self.infos[branch] = info
            # At once, for the env may reuse its dict and its array.
            for key in signals:
                signals[key][row] = signal_of(info, key)
            if type(observations) is dict:
                for key, array in observations.items():
                    array[row] = observation[key]
            else:
                observations[row] = observation
            if masks is not None and not (terminated[row] or truncated[row]):
                masks[row] = self._masks_of(branch)
        return join(observations, masks), rewards, terminated, truncated, signals

    def monitor_infos(self, branches: list[int]) -> list[dict[str, Any] | None]:
        return [{"episode": self.infos[branch].get("episode")} if self.tally else None for branch in branches]

    def restart(self, branches: list[int]) -> Observations:
        starts = []
        for branch in branches:
            self._turn_to(branch)
            start = as_batch([self.backend.reset(self.seeds[branch] + 1)], self.env.observation_space)
            starts.append(join(start, self._masks_of(branch)))
        return concatenate(starts)

    def tips(self, branches: list[int]) -> list[Kept]:
        kept = []
        for branch in branches:
            self._turn_to(branch)
            kept.append(self._keep(self.backend.end_state()))
        return kept

    def unroll(
        self, branches: list[int], starts: np.ndarray, masks: np.ndarray, noise: np.ndarray, actor: Any, end_states: list[int]
    ) -> tuple[BranchSteps, list[Kept]]:
        """Run each branch for all its steps, and restart it when an episode ends.

        :param starts: the observation that each begins with, and ``masks`` its mask
        :param noise: the policy's, shape (branches, H, ...)
        :param actor: a ``RowActor``
        :param end_states: the branches whose last states are kept
        :return: the steps, with the branches on the first axis, and the end states
        """
        shape, discrete = noise.shape[:2], actor.std is None
        played = BranchSteps(
            observations=np.zeros((shape[0], shape[1] + 1, *starts.shape[1:]), starts.dtype),
            following=np.zeros((*shape, *starts.shape[1:]), starts.dtype),
            actions=np.zeros((*shape, 1), np.int64) if discrete else np.zeros(noise.shape, np.float32),
            rewards=np.zeros(shape),
            signals={key: np.zeros(shape) for key in self.signal_keys},
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            masks=masks[:, None].repeat(shape[1] + 1, axis=1),
        )
        played.observations[:, 0], kept = starts, []
        noise = actor.start(noise)
        for row, branch in enumerate(branches):
            self.backend.enter(self.roots.pop(branch), self.seeds[branch])
            own = BranchSteps(*[take(field, row) for field in played])  # type: ignore[arg-type]
            self._play_branch(own, actor, noise[row], self.seeds[branch])
            if branch in end_states:
                kept.append(self._keep(self.backend.end_state()))
        return played, kept

    def _play_branch(self, played: BranchSteps, actor: Any, noise: np.ndarray, seed: int) -> None:
        observations, step, rewards, masked = played.observations, self.backend.step, played.rewards, self.layout is not None
        rows = observations.reshape(len(observations), -1) if observations.ndim > 1 else observations
        for depth, (draw, drawn) in enumerate(zip(noise, played.actions, strict=True)):
            if masked:
                draw = np.where(played.masks[depth], draw, np.inf)  # The noise is subtracted from the logits.
            if (action := actor(rows[depth], draw, drawn)) is None:
                return  # The caller finds the NaN among the observations.
            seed += 2
            observations[depth + 1], reward, terminated, truncated, info = step(action, seed)
            rewards[depth] = as_number(reward)
            for key in self.signal_keys:
                played.signals[key][depth] = signal_of(info, key)
            if terminated or truncated:
                played.following[depth] = observations[depth + 1]
                played.terminated[depth], played.truncated[depth] = bool(terminated), bool(truncated)
                observations[depth + 1] = self.backend.reset(seed + 1)
            if masked:
                played.masks[depth + 1] = self._mask(depth + 1)

    def stop(self) -> tuple[int, bool, Exception | None]:
        """It raises nothing, so that every env of the process is put back.

        :return: the steps that were replayed, whether its backend still serves, and what went wrong
        """
        self.roots, self.paused, self.infos, backend = {}, {}, {}, self.backend
        trouble: Exception | None = None
        try:
            self.cleanup.close()
        except Exception as error:
            trouble = error
        if isinstance(backend, Restorer) and (self.chooser.against_snapshots or (backend.wary and backend.doubt)):
            self.chooser.doubt, self.verdict = backend.doubt, None
            self.chooser.journal.origin = None
            self.open()
        replayed, backend.replayed_steps, disturbed, backend.disturbed = backend.replayed_steps, 0, backend.disturbed, False
        if trouble is None and self.verdict is not None and self.verdict.replays:
            self.latest = backend.fingerprint()  # The replay has made the episode's objects anew.
        return replayed, self.verdict is not None, trouble or (Disturbed() if disturbed else None)
