"""Which way one env is branched: through snapshots if they are proven, else by replay if it repeats."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import gymnasium as gym

from sb3_hybrid_grpo.errors import BranchingError, Harmful, OptionError
from sb3_hybrid_grpo.simulators.backend import Backend
from sb3_hybrid_grpo.simulators.base import StartOver, Verdict
from sb3_hybrid_grpo.simulators.reach.search import way_out
from sb3_hybrid_grpo.simulators.replay.journal import Journal
from sb3_hybrid_grpo.simulators.replay.replaying import Diverged, Replayer
from sb3_hybrid_grpo.simulators.snapshots.env_state import EnvState
from sb3_hybrid_grpo.simulators.snapshots.restoring import Restorer
from sb3_hybrid_grpo.simulators.trials import Failed, ReplayTrial, SnapshotTrial

SimulatorName = Literal["auto", "snapshot", "replay"]


@contextmanager
def checking(name: str, requested: SimulatorName) -> Iterator[None]:
    """What goes wrong in the check says that the env cannot be branched. A fault of its own will show in real steps."""
    try:
        yield
    except Exception as error:
        if requested != "auto" or isinstance(error, BranchingError | OptionError | StartOver):
            raise
        raise BranchingError(f"{name} cannot be branched, because the start-up check met with {error!r}.") from error


class Chooser:
    """A trial that fails may spoil the real episode, so it remembers its findings and asks for a new one."""

    def __init__(self, env: gym.Env, requested: SimulatorName, masked: bool = False) -> None:
        self.state, self.requested = EnvState(env, masked), requested
        self.journal = Journal(self.state)
        #: Why snapshots may be wrong, why they are, why they would be slow, and why replay is wrong.
        self.doubt = self.against_snapshots = self.history = self.against_replay = ""
        self._retried = False

    def inspect(self, skim: bool) -> str:
        """Read the env's code, and run none of it.

        :return: how branches could act outside the env, if they could and the user has asked for them all the same
        """
        state, mode = self.state, self.state.core.render_mode
        with self.journal.unhooked():
            cause = way_out(state.layers, None if mode == "human" else mode, state.skip, skim)
        if cause:
            self._refuse(cause)
        return cause

    def _refuse(self, cause: str) -> None:
        if self.requested == "auto":
            raise Harmful(f"{self.state.name} is not branched, because {cause}; no branch could take that back.")

    def choose(self) -> tuple[Backend, Verdict]:
        """The journal must have been open since before the episode began.

        :raises StartOver: to be called again, after a reset
        """
        with checking(self.state.name, self.requested):
            self.journal.close()
            self.state.look_outside()
            return self._choose()

    def _choose(self) -> tuple[Backend, Verdict]:
        try:
            self.state.core.np_random  # noqa: B018  # Made on first use, and must not be made anew in each branch.
            self.journal.present()
            backend = self._snapshots() if self.requested != "replay" and not self.against_snapshots else None
        finally:
            self.journal.settle()  # What a trial leaves behind is no part of the episode.
            self.journal.hook()
        if backend is None:
            return self._replay(), Verdict(Replayer.method, True, self._why_replay(), "", replays=True)
        self.journal.close()
        backend.wary = not self.doubt
        backend.exact = None if self.doubt else backend.exact
        return backend, Verdict(backend.method, backend.exact, self._why_snapshots(backend), backend.obstacle, replays=False)

    def _lasting_iterators(self, hidden: list[object]) -> list[object]:
        """Those that outlive a reset, which may take its level from one."""
        before = set(map(id, self.journal.origin.carry.iterators())) if self.journal.origin else ()
        return [item for item in hidden if id(item) in before]

    def _snapshots(self) -> Restorer | None:
        backend = Restorer(self.state)
        try:
            hidden = (present := backend.present()).hidden()
            backend.doubt = self.doubt = self.doubt or backend.doubt_about(hidden + self.state.changing_sets(present))
            if iterators := self._lasting_iterators(hidden):
                backend.obstacle = f"a reset might use up {self.state.describe(iterators[0])}"
                self._refuse(f"it could use up {self.state.describe(iterators[0])}")
            if not self._will_do():
                return None
            trial = SnapshotTrial(backend)
            with backend.away(), backend.noting_ambient(0):
                trial.run(resets=not iterators)
        except Harmful:
            raise
        except (Failed, BranchingError) as error:
            self.doubt = self.doubt or backend.doubt
            self.rule_out_snapshots(error)
            return None
        self.doubt, self.history = backend.doubt, trial.history
        return backend if self._will_do() else None

    def rule_out_snapshots(self, error: Exception) -> None:
        """:raises BranchingError: if replay cannot take their place"""
        self.against_snapshots = str(error.args[0]).rstrip(".")
        if self.requested == "snapshot" or self.against_replay:
            raise self._refusal() from error

    def _will_do(self) -> bool:
        """Slow snapshots are better than none, and only the user can vouch for doubtful ones."""
        return self.requested == "snapshot" or not (self.doubt or (self.history and not self.against_replay))

    def _replay(self) -> Replayer:
        backend = Replayer(self.journal)
        try:
            self._try_replay(backend)
        except Failed as error:
            self.against_replay = str(error)
            if self.requested == "replay" or self.against_snapshots or self.doubt:
                raise self._refusal() from error
            raise StartOver from error
        return backend

    def _try_replay(self, backend: Replayer) -> None:
        failure = None
        try:
            with backend.away():
                try:
                    ReplayTrial(backend).run()
                except Failed as error:
                    failure = error
        except Diverged as error:
            if failure is None and not self._retried:
                # The real episode had no seed, or was the env's first and unlike the others.
                self._retried = True
                raise StartOver from error
            failure = failure or Failed(str(error))
        if failure is not None:
            raise failure
        if self.journal.needs_seeds and backend.present().origin.arguments.get("seed") is None:
            raise StartOver

    def _why_replay(self) -> str:
        if self.requested == "replay":
            return "you asked for it"
        if self.doubt or self.against_snapshots:
            return f"snapshots might be wrong: {self.doubt or self.against_snapshots}"
        return f"snapshots would be slow: {self.history} grows at each step"

    def _why_snapshots(self, backend: Restorer) -> str:
        if self.doubt:
            return f"{self.doubt}, though that made no difference in a short check"
        if backend.exact is False:
            return 'Box2D cannot save its solver\'s memory (simulator="replay" is exact, if the env repeats)'
        return "all of its state can be saved"

    def _refusal(self) -> BranchingError:
        name = self.state.name
        if self.against_replay:
            hidden = self.state.walk(skim=True).hidden()
            suspect = f", or keep something in {self.state.describe(hidden[0])} from one episode to the next" if hidden else ""
            return BranchingError(
                f"{name} cannot be branched, because it does not repeat: {self.against_replay}. It may use the clock, a file, "
                f"another process or a generator that it seeds anew from the system{suspect}."
                + (f" Snapshots fail too: {self.doubt or self.against_snapshots}." if self.against_snapshots else "")
            )
        cause = f" The likely cause: {self.doubt}." if self.doubt else ""
        return BranchingError(
            f'{name} cannot be branched through snapshots: {self.against_snapshots}.{cause} Try simulator="replay".'
        )
