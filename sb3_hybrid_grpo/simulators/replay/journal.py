"""The record of an episode from which it can be played again."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.simulators.replay.carry import Carry, Edit
from sb3_hybrid_grpo.simulators.snapshots.env_state import EnvState
from sb3_hybrid_grpo.simulators.snapshots.graph import Snapshot
from sb3_hybrid_grpo.vec.observations import arrays, as_batch, as_number


class Origin(NamedTuple):
    """A reset: all that went into it, and the digest of its observation."""

    carry: Carry
    ambient: Snapshot
    arguments: dict[str, Any]
    seen: bytes


class Move(NamedTuple):
    """A step, after ``before`` has been called. With no action it is that call alone."""

    before: Callable[[], Any] | None
    action: Any = None
    reward: float = 0.0
    seen: bytes | None = None  # the digest of the observation, where one was taken


class Past(NamedTuple):
    """A state: the first ``length`` moves from an origin. The list may grow later."""

    origin: Origin
    moves: list[Move]
    length: int

    @property
    def nbytes(self) -> int:
        return 1000


def own_copy(action: Any) -> Any:
    """An env may write to the array that it is given."""
    return action.copy() if type(action) is np.ndarray else action


class Journal:
    """Notes the real episode, from hooks in the env's ``reset`` and ``step``."""

    def __init__(self, state: EnvState) -> None:
        self.state, self.layer, self.hooks = state, state.layers[0], ExitStack()
        state.skip.add(id(self))
        self.origin: Origin | None = None
        self.moves: list[Move] = []
        #: The env just after its first reset, until the second.
        self.warm: Snapshot | None = None
        #: Whether a reset with no seed cannot be repeated, so that each is given one.
        self.needs_seeds = False
        self._seeds = np.random.default_rng()
        self._latest: Snapshot | None = None
        self._is_hooked = False

    def open(self) -> None:
        """If the env was used or changed while it was closed, the episode under way is unknown."""
        self.close()
        if self._latest is not None and self._latest.changes():
            self.origin = None
        self.hook()

    def hook(self) -> None:
        self.hooks.enter_context(overridden(self.layer, reset=self._reset, step=self._step))
        self._is_hooked = True

    def close(self) -> None:
        self.hooks.close()
        self._is_hooked = False

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        was_hooked = self._is_hooked
        self.close()
        try:
            yield
        finally:
            if was_hooked:
                self.hook()

    def digest(self, observation: Any) -> bytes:
        parts = arrays(as_batch([observation], self.layer.observation_space))
        return hashlib.blake2s(b"".join(part.tobytes() for part in parts), digest_size=8).digest()

    def reset(self, past: Past | None, arguments: dict[str, Any]) -> tuple[Past, Any]:
        """Reset the env, which is at ``past``. :return: the new state, and what ``reset`` returned"""
        core, reached = self.state.core, []
        core.np_random  # noqa: B018  # Made on first use, from the system's entropy.
        carry, ambient, inner = Carry(self.state.walk(skim=True)), self.state.save_ambient(), core.reset

        def noting(**kwargs: Any) -> Any:
            reached.append(True)
            return inner(**kwargs)

        with overridden(core, reset=noting):
            result = self.layer.reset(**arguments)
        if reached or past is None:
            return Past(Origin(carry, ambient, arguments, self.digest(result[0])), [], 0), result
        # A wrapper has only played on, as Atari's does when a life is lost.
        moves = [*past.moves[: past.length], Move(ambient.restore), Move(partial(self._reset_again, arguments))]
        return Past(past.origin, moves, len(moves)), result

    def _reset_again(self, arguments: dict[str, Any]) -> Any:
        return self.layer.reset(**arguments)

    def present(self) -> Past | None:
        """Call it while closed. None if the episode began before the journal did."""
        if self.origin is not None and self._latest is not None:
            if (edit := Edit(self._latest, self.state.skip | set(map(id, self.state.layers)))).writes:
                self.moves.append(Move(partial(self._apply, edit)))
                self.settle()
        return None if self.origin is None else Past(self.origin, self.moves, len(self.moves))

    def _apply(self, edit: Edit) -> None:
        edit.apply(self.state.walk(skim=True))
        self.state.hide()

    def settle(self) -> None:
        """Take the env as it is now for what the record leads to."""
        self._latest = self.state.walk(skim=True)

    def _reset(self, **kwargs: Any) -> Any:
        if kwargs.get("seed") is not None:
            self._seeds = np.random.default_rng(kwargs["seed"])
        elif self.needs_seeds:
            kwargs["seed"] = int(self._seeds.integers(2**31))
        # Unhooked, since some resets take a step.
        with self.unhooked():
            past, self.origin, first = self.present(), None, self._latest is None
            (self.origin, self.moves, _), result = self.reset(past, kwargs)
            self.settle()
            self.warm = self._latest if first else None
        return result

    def _step(self, action: Any) -> Any:
        with self.unhooked():
            self.present()
            # Other envs, callbacks and the policy draw from these between steps.
            ambient, taken, origin, self.origin = self.state.save_ambient(), own_copy(action), self.origin, None
            result = self.layer.step(action)
            ambient.parts = [part for part in ambient.parts if not part[0].matches(*part[1:])]
            self.moves.append(
                Move(ambient.restore if ambient.parts else None, taken, as_number(result[1]), self.digest(result[0]))
            )
            self.origin = origin  # A step that was cut short leaves the episode unknown.
            self.settle()
        return result
