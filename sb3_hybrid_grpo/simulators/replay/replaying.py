"""Going back to a state by resetting the env and taking the same actions. Every replay is compared with its record."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from sb3_hybrid_grpo.common import randomness
from sb3_hybrid_grpo.simulators.backend import Backend
from sb3_hybrid_grpo.simulators.base import StartOver
from sb3_hybrid_grpo.simulators.replay.journal import Journal, Move, Past, own_copy
from sb3_hybrid_grpo.simulators.snapshots.graph import Snapshot
from sb3_hybrid_grpo.vec.observations import as_number


class Diverged(StartOver):
    """A replay did not do what its record says."""


class Replayer(Backend):
    method = "replay"

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal.state)
        self.journal, self.layer = journal, journal.layer
        self._left_home = False
        self._last: Any = None  # the result of the branch's last step

    def present(self) -> Past:
        with self.journal.unhooked():
            past = self.journal.present()
        if past is None:
            raise StartOver
        return past

    def fingerprint(self) -> Snapshot:
        return self.state.walk(with_generators=False, skim=True)

    @contextmanager
    def away(self) -> Iterator[None]:
        home, self.replayed_steps, self._left_home = self.present(), 0, False
        self._origin, self._moves, self._last = home.origin, list(home.moves), None
        self._statistics = Snapshot(self.state.statistics)
        self.journal.close()
        try:
            with self.state.unobserved():
                try:
                    yield
                finally:
                    self.disturbed = self.state.undo_writes()
                    if self._left_home:
                        self.resume(home)
        finally:
            self.journal.settle()
            self.journal.hook()

    def rewind(self, root: Past) -> None:
        self._left_home = True
        self.state.restore_unshared()
        root.origin.carry.restore(self.state.walk(skim=True))
        root.origin.ambient.restore()
        self.state.hide()

    def generators(self) -> list[Any]:
        return self.fingerprint().generators

    def resume(self, paused: Past) -> None:
        origin, moves, length = paused
        self.rewind(paused)
        self._origin, self._moves, self._last = origin, moves[:length], None
        if self.journal.digest(self.layer.reset(**origin.arguments)[0]) != origin.seen:
            raise Diverged("the same reset gave another first observation")
        step, digest, taken, layout, ended = self.layer.step, self.journal.digest, 0, self.state.layout, False
        for before, action, reward, seen in self._moves:
            if before is not None:
                before()
            if action is not None:
                if layout is not None and not layout.allows(self.state.mask(f"At step {taken} of a replay"), action):
                    raise Diverged(f"the same reset and actions gave another action mask at step {taken}")
                result, taken = step(own_copy(action)), taken + 1
                ended = result[2] or result[3]
                if as_number(result[1]) != reward and reward == reward:
                    raise Diverged(f"the same reset and actions gave another reward at step {taken}")
                if seen is not None and digest(result[0]) != seen:
                    raise Diverged(f"the same reset and actions gave another observation at step {taken}")
        if not ended:
            self.state.mask(f"At step {taken} of a replay")  # The next step may count on that call.
        self.replayed_steps += taken

    def enter(self, root: Past, seed: int) -> None:
        self.resume(root)
        self._moves.append(Move(branch_off := partial(self._branch_off, seed, self._statistics)))
        branch_off()

    def _branch_off(self, seed: int, statistics: Snapshot) -> None:
        statistics.restore()  # An old state must not be paid on an old scale.
        self._reseed(seed, own=not self.state.seeds_itself)

    def _reseed(self, seed: int, own: bool = True) -> None:
        now = self.fingerprint()
        randomness.reseed([*(now.generators if own else ()), *self.state.ambient_generators().values()], seed)
        now.reseed_engines(seed)

    def step(self, action: Any, seed: int) -> Any:
        taken = own_copy(action)
        self._last = result = self.layer.step(action)
        self._moves.append(Move(None, taken, as_number(result[1])))
        return result

    def reset(self, seed: int) -> Any:
        self._left_home = True
        self._moves.append(Move(reseed := partial(self._reseed, seed)))
        reseed()
        self._last, arguments = None, {"seed": seed % 2**31} if self.journal.needs_seeds else {}
        (self._origin, self._moves, _), result = self.journal.reset(self.end_state(), arguments)
        return result[0]

    def end_state(self) -> Past:
        if self._last is not None:
            self._moves[-1] = self._moves[-1]._replace(seen=self.journal.digest(self._last[0]))
        return Past(self._origin, self._moves, len(self._moves))

    def pause(self) -> Past:
        return self.end_state()
