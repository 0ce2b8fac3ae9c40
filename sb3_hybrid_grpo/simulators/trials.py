"""The start-up checks. Each records what the env does by itself, goes back to states of earlier episodes, and compares."""

import pickle
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from sb3_hybrid_grpo.common.randomness import get_state, global_generators, preserved, reseed
from sb3_hybrid_grpo.policies import random_actions
from sb3_hybrid_grpo.simulators.backend import Backend
from sb3_hybrid_grpo.simulators.base import StartOver
from sb3_hybrid_grpo.simulators.replay.carry import Carry
from sb3_hybrid_grpo.simulators.replay.journal import own_copy
from sb3_hybrid_grpo.simulators.replay.replaying import Diverged, Replayer
from sb3_hybrid_grpo.simulators.snapshots.catalog import KINDS
from sb3_hybrid_grpo.simulators.snapshots.graph import Snapshot
from sb3_hybrid_grpo.simulators.snapshots.restoring import Restorer
from sb3_hybrid_grpo.vec.observations import arrays, as_batch, as_number

# The steps of a recording, and those of the detour that comes between it and its repeat.
STEPS, DETOUR = 16, 4
# Whether each recording begins a new episode. One new episode may happen to be like the last.
NEW_EPISODES = (False, False, False, True, True)
# An approximate copy may drift, but its first step must be nearly right in most recordings.
APPROXIMATE_TOLERANCE = 0.05
# Of an env that seeds a generator from a few hundred scenarios, two among this many resets nearly always take the same.
MAX_RESETS = 48


class Failed(Exception):
    """The backend on trial does not serve this env. The message is the cause."""


class Recording(NamedTuple):
    root: Snapshot
    ambient: Snapshot
    numbers: dict[str, Any]  # those of an env with get_state
    actions: list[Any]
    rows: np.ndarray  # for each step: the mask, the observation, the reward and the two flags


class Trial:
    def __init__(self, backend: Backend) -> None:
        self.state, self.env, self.rng = backend.state, backend.env, np.random.default_rng(0)

    def _find_own_seeds(self, backend: Backend, root: Any) -> None:
        """A generator that two resets leave alike, though all were reseeded before each, is seeded by the env."""
        ambient, seen = global_generators(), set[tuple[int, bytes]]()
        for seed in range(MAX_RESETS):
            backend.rewind(root)
            reseed(held := ambient + backend.generators(), seed)
            before = Snapshot(ambient)
            self.env.reset()
            now = ambient + backend.generators()
            states = {(place, _digest(generator)) for place, generator in enumerate(now)}
            if alike := sorted(place for place, _ in states & seen):
                return self.state.keep_streams([ambient[place] for place in alike if place < len(ambient)])
            seen |= states
            if seed and not before.changes() and {*map(id, now)} <= {*map(id, held)}:
                return

    def _legal(self, action: Any, step: int) -> tuple[Any, np.ndarray]:
        """:return: an action that may be taken now, and the mask"""
        mask, layout = self.state.mask(f"At step {step} of the start-up check"), self.state.layout
        return own_copy(action) if layout is None else layout.nearest_legal(mask, action), mask

    def _actions(self, steps: int = STEPS) -> list[Any]:
        return list(random_actions(self.env.action_space, steps, self.rng))


class SnapshotTrial(Trial):
    """Use it within ``away`` and ``noting_ambient``."""

    def __init__(self, backend: Restorer) -> None:
        super().__init__(backend)
        self.backend = backend
        #: A list or dict that grows at each step, and would make each snapshot slower than the last.
        self.history = ""
        self._growing: list[tuple[Any, int]] = []

    def _play(self, actions: list[Any]) -> np.ndarray:
        rows = []
        for step, requested in enumerate(actions):
            action, mask = self._legal(requested, step)
            observation, reward, terminated, truncated, _ = self.env.step(action)
            outcome = [as_number(reward), bool(terminated), bool(truncated)]
            rows.append(
                np.concatenate(
                    [mask, *arrays(as_batch([observation], self.env.observation_space)), outcome], None, dtype=float
                )
            )
            if terminated or truncated:
                break
        return np.array(rows)

    def _numbers(self) -> dict[str, Any]:
        attributes = vars(self.state.core) if self.backend.owners else {}
        return {name: value for name, value in attributes.items() if isinstance(value, Number) and name != "_np_random_seed"}

    def _record(self) -> Recording:
        root, ambient, actions = self.backend.present(), self.state.save_ambient(), self._actions()
        return Recording(root, ambient, self._numbers(), actions, self._play(actions))

    def _move_to_a_copy(self) -> None:
        """An approximate restore could not undo a step of the real env."""
        if self.backend.exact is False:
            self.backend.rewind(self.backend.present())

    def run(self, resets: bool) -> None:
        """:param resets: False keeps it to the episode that is under way"""
        self._move_to_a_copy()
        recordings, changed, draws = list[Recording](), set[int](), False
        for new_episode in NEW_EPISODES:
            if recordings and (new_episode or recordings[-1].rows[-1, -2:].any()):
                if not resets:
                    break
                self.env.reset()
                changed.update(map(id, recordings[0].root.changes()))
                if new_episode and not self.state.shared:
                    self.state.share_constants(recordings[0].root, changed)
            generators = Snapshot([*self.backend.generators(), *self.state.ambient_generators().values()])
            recordings.append(recording := self._record())
            draws = draws or bool(generators.changes())
            changed.update(map(id, recording.root.changes()))
            self._note_growth(recording)
            if self.backend.doubt and len(recordings) == 1:
                self._verify([recording])  # Before a reset frees what an old snapshot points to.
        self.backend.draws_in_steps = draws
        self._find_history()
        self.state.undo_writes()
        self._verify(recordings)
        if resets:
            with preserved(global_generators()):  # Or they would pass for generators that the env draws from.
                self._find_own_seeds(self.backend, recordings[-1].root)

    def run_briefly(self) -> None:
        self._move_to_a_copy()
        self._verify([self._record()])

    def _note_growth(self, recording: Recording) -> None:
        for kind, item, saved in recording.root.pieces():
            if kind.can_grow and len(item) - len(saved) >= max(len(recording.rows), DETOUR):
                self._growing.append((item, len(item)))
                if not self.history and any(KINDS[type(each)] for each in kind.last_children(item, 1)):
                    self.history = self.state.describe(item)

    def _find_history(self) -> None:
        """Plain numbers are cheap to copy, unless no reset clears them."""
        if self._growing and not self.history:
            item, length = self._growing[0]
            if len(item) > length + STEPS and any(each is item for each in self.backend.pause().items()):
                self.history = self.state.describe(item)

    def _repeat(self, recording: Recording, actions: list[Any]) -> np.ndarray:
        try:
            self.backend.rewind(recording.root)
            recording.ambient.restore()
            left = [f"self.{name}" for name, value in self._numbers().items() if value != recording.numbers.get(name, value)]
            if left:
                self.backend.doubt = self.backend.obstacle = f"get_state() leaves out {', '.join(left)}"
            return self._play(actions)
        except Exception as error:
            raise Failed(f"after a restore it raised {error!r}") from error

    def _verify(self, recordings: list[Recording]) -> None:
        first_errors = []
        for recording in recordings:
            # Copies must agree with each other to the bit, even where they only approximate the env.
            expected = self._repeat(recording, recording.actions) if self.backend.exact is False else recording.rows
            self._repeat(recording, self._actions(DETOUR))
            if not np.array_equal(rows := self._repeat(recording, recording.actions), expected, equal_nan=True):
                raise Failed(f"restored and given the same actions, it gave another {_first_difference(expected, rows)}")
            first_errors.append(np.nan_to_num(np.abs(rows[0, :-3] - recording.rows[0, :-3])).max())
        if (error := np.median(first_errors)) > APPROXIMATE_TOLERANCE:
            raise Failed(f"a copy is off by {error:.2g} after one step")


def _digest(generator: Any) -> bytes:
    return bytes(state.numpy()) if hasattr(state := get_state(generator), "numpy") else pickle.dumps(state)


def _first_difference(expected: np.ndarray, rows: np.ndarray) -> str:
    step = next(i for i, pair in enumerate(zip(expected, rows, strict=False)) if not np.array_equal(*pair, equal_nan=True))
    wrong = expected[step] != rows[step]
    return f"{'observation' if wrong[:-3].any() else 'reward' if wrong[-3] else 'end of episode'} at step {step + 1}"


class ReplayTrial(Trial):
    """Use it within ``away``."""

    def __init__(self, backend: Replayer) -> None:
        super().__init__(backend)
        self.backend, self.journal, self._home = backend, backend.journal, backend.end_state()

    def run(self) -> None:
        self._watch_a_second_reset()
        try:
            self._repeat_episodes()
        except Failed:
            if self.journal.needs_seeds:
                raise
            self.journal.needs_seeds = True
            self._repeat_episodes()
        self._find_own_seeds(self.backend, self._home)

    def _watch_a_second_reset(self) -> None:
        origin, warm, self.journal.warm = self.journal.origin, self.journal.warm, None
        if origin is not None and warm is not None:
            origin.carry.restore_generators()
            origin.ambient.restore()
            if self.journal.reset(self._home, origin.arguments)[0].origin is origin:
                return  # A wrapper has only played on, which says nothing of what is set up once.
            if self._keeps_a_new_iterator(origin.carry, Carry(warm)):
                raise StartOver  # The next episode inherits it, which is how a stream is known.
            origin.carry.spare_what_was_set_up(warm)
            try:
                self.backend.resume(self._home)
            except Diverged:  # It was no set-up, but what tells the env to begin a new game.
                origin.carry.spared.clear()

    def _keeps_a_new_iterator(self, cold: Carry, warm: Carry) -> bool:
        """Whether the first reset has made one that the second has left."""
        made = {*map(id, warm.iterators())} - {*map(id, cold.iterators())}
        return any(id(item) in made for item in self.state.walk(skim=True).hidden())

    def _repeat_episodes(self) -> None:
        with suppress(Diverged):  # The way home will tell of that.
            self.backend.resume(self._home)
        start, changed, ends = self.state.walk(), set[int](), []
        for seed in range(2):
            self.backend.reset(seed)
            for step, requested in enumerate(self._actions()):
                *_, terminated, truncated, _ = self.backend.step(self._legal(requested, step)[0], seed)
                end = self.backend.end_state()
                if terminated or truncated:
                    break
            ends.append(end)
            changed.update(map(id, start.changes()))
        try:
            for end in ends:
                self.backend.resume(end)
        except Diverged as error:
            raise Failed(str(error)) from error
        if not self.state.shared:
            self.state.share_constants(start, changed)
