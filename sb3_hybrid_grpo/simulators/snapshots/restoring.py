"""Going back to a state by restoring a snapshot."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sb3_hybrid_grpo.common import randomness
from sb3_hybrid_grpo.simulators.backend import Backend
from sb3_hybrid_grpo.simulators.base import StartOver
from sb3_hybrid_grpo.simulators.snapshots.env_state import EnvState
from sb3_hybrid_grpo.simulators.snapshots.graph import Snapshot
from sb3_hybrid_grpo.simulators.snapshots.kinds import Kind
from sb3_hybrid_grpo.simulators.snapshots.own_state import OwnState, keeps_own_state


class Restorer(Backend):
    method = "snapshots"

    def __init__(self, state: EnvState) -> None:
        super().__init__(state)
        core = state.core
        self.owners = [layer for layer in state.layers if keeps_own_state(layer)]
        self._lasting: dict[int, Kind] = {id(owner): OwnState() for owner in self.owners}
        if self.owners:
            self.method = "the env's get_state and set_state"
            self._lasting.setdefault(id(core), Kind())
        self._fleeting, self._fingerprinted = dict(self._lasting), dict(self._lasting)
        if not self.owners and any(type(value).__name__ == "b2World" for value in vars(core).values()):
            from sb3_hybrid_grpo.simulators.snapshots import box2d  # Optional, and already loaded by the env.

            self.method, self.exact = "copies of the Box2D world", False
            self._lasting[id(core)], self._fleeting[id(core)] = box2d.Copied(), box2d.Running()
            self._fingerprinted[id(core)] = box2d.Fingerprint()
        #: Why its snapshots may be incomplete, if they may.
        self.doubt = ""
        #: Whether a new doubt ends its use.
        self.wary = False
        self.draws_in_steps = True
        # The places of the ambient generators that the env was seen to use. Reseeding them all at every step would be slow.
        self._used: set[int] = set()

    def present(self) -> Snapshot:
        return self._noting_windows(self.state.walk(self._lasting))

    def _noting_windows(self, snapshot: Snapshot) -> Snapshot:
        """What is only displayed can be told from state only while the env holds it."""
        if snapshot.unsure and not self.doubt:
            self.doubt_about(snapshot.hidden())
        return snapshot

    def fingerprint(self) -> Snapshot:
        return self.state.walk(self._fingerprinted, with_generators=False)

    def doubt_about(self, hidden: list[Any]) -> str:
        # What an env with get_state keeps in a global is that method's business too.
        return "" if self.owners else self.state.doubt(hidden)

    def _vouch_for(self, snapshot: Snapshot) -> None:
        if snapshot.unsure and not self.doubt and (doubt := self.doubt_about(snapshot.hidden())):
            self.doubt = doubt
            if self.wary:
                raise StartOver(doubt)

    @contextmanager
    def away(self) -> Iterator[None]:
        home, self._statistics = self._noting_windows(self.state.walk(self._fleeting)), Snapshot(self.state.statistics)
        with self.state.unobserved():
            try:
                yield
            finally:
                try:
                    self._vouch_for(home)
                finally:
                    home.restore()
                    self.disturbed = self.state.undo_writes()

    @contextmanager
    def noting_ambient(self, seed: int) -> Iterator[None]:
        """Reseed the ambient generators, and note which of them are then drawn from."""
        ambient = self.state.ambient_generators()
        randomness.reseed(ambient.values(), seed)
        self._ambient = [ambient[place] for place in sorted(self._used & ambient.keys())]
        before = Snapshot(ambient.values())
        yield
        moved = set(map(id, before.changes()))
        self._used |= {place for place, generator in ambient.items() if id(generator) in moved}

    def rewind(self, root: Snapshot) -> None:
        """With the random numbers that it had."""
        self.state.restore_unshared()
        self.resume(root)

    def enter(self, root: Snapshot, seed: int) -> None:
        self.rewind(root)
        self._statistics.restore()  # An old state must not be paid on an old scale.
        root.reseed_engines(seed)

    def resume(self, paused: Snapshot) -> None:
        self._vouch_for(paused)
        paused.restore()
        self.state.hide()
        self._take_generators(paused)

    def generators(self) -> list[Any]:
        return self._generators_in(self.pause())

    def _generators_in(self, snapshot: Snapshot) -> list[Any]:
        # set_state may have put new ones in.
        return [each for owner in self.owners for each in OwnState().children(owner)] + snapshot.generators

    def _take_generators(self, snapshot: Snapshot) -> None:
        self._generators, self._seeded = self._generators_in(snapshot) + self._ambient, False

    def step(self, action: Any, seed: int) -> Any:
        # Seeded anew at each step, branches that use up different amounts of random numbers still share the next.
        if self.draws_in_steps or not self._seeded:
            randomness.reseed(self._ambient if self.state.seeds_itself else self._generators, seed)
            self._seeded = True
        return self.env.step(action)

    def reset(self, seed: int) -> Any:
        randomness.reseed(self._generators, seed)
        observation = self.env.reset()[0]
        self._take_generators(self.pause())
        return observation

    def end_state(self) -> Snapshot:
        # With new kinds, since Box2D's takes its states for those of one trajectory.
        return self.state.walk({key: type(kind)() for key, kind in self._lasting.items()})

    def pause(self) -> Snapshot:
        return self.state.walk(self._fleeting, with_generators=self.state.seeds_itself)
