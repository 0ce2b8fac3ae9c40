"""The proof that restoring an env works: run some actions, restore, run others, restore, run the first again, compare."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.observations import arrays, as_batch
from sb3_hybrid_grpo.simulators.env_state import EnvState
from sb3_hybrid_grpo.simulators.graph import Snapshot
from sb3_hybrid_grpo.simulators.kinds import File, Opaque, module_of
from sb3_hybrid_grpo.simulators.luck import GENERATORS, reseed
from sb3_hybrid_grpo.simulators.outside import outside_values
from sb3_hybrid_grpo.wrappers import name_of

STEPS = 20
# One step from the start of an episode proves little, so the runs follow one another through it.
POINTS = 6
# For an env that is seen to leave something behind, which may only tell late in an episode.
LONG_RUN = 2000
# An approximate copy may drift, but its first step must be nearly right at most of the points.
APPROXIMATE_TOLERANCE = 0.05
# One new episode may happen to be like the last.
RESETS = 3


class ReplayCheck:
    """Use it within ``state.protected()``.

    :param may_reset: False keeps it to the episode that is under way
    """

    def __init__(self, state: EnvState, may_reset: bool) -> None:
        self.state, self.env, self.may_reset = state, state.env, may_reset
        self.action_space = copy.deepcopy(self.env.action_space)
        self.action_space.seed(0)

    def _actions(self, steps: int = STEPS) -> list[Any]:
        return [self.action_space.sample() for _ in range(steps)]

    def _play(self, actions: list[Any]) -> np.ndarray:
        """A row for each step: the observation, the reward and the two flags."""
        rows = []
        for action in actions:
            observation, *outcome, _ = self.env.step(copy.copy(action))
            parts = [*arrays(as_batch([observation], self.env.observation_space)), *outcome]
            rows.append(np.concatenate([np.asarray(part, dtype=np.float64).ravel() for part in parts]))
            if outcome[1] or outcome[2]:
                break
        return np.array(rows)

    def _goes_on(self, rows: np.ndarray) -> bool:
        ended = rows[-1, -2:].any()
        if ended and self.may_reset:
            self.env.reset()
        return self.may_reset or not ended

    def run_in_full(self) -> None:
        if self.may_reset:
            self.env.reset(seed=0)
        self._share_constants()
        start = self.state.save()
        try:
            self.run()
        except BranchingError:
            if not self.state.undo_writes():
                raise
            self.state.restore(start)
            self.run()
        if leftovers := self._leftovers(start):
            self.run(points=1, steps=LONG_RUN)
            warnings.warn(
                f"Restoring {name_of(self.env)} does not put back {leftovers}, so branch steps will change it too. "
                "That made no difference to a whole episode; if it can, the branches are wrong.",
                stacklevel=2,
            )

    def _share_constants(self) -> None:
        """Watch a few steps and a reset, and share the heavy data that they leave alone."""
        start = self.state.pause()
        changed = set(map(id, self.state.layers))
        if not start.heavy_constants(changed):
            return
        rows = self._play(self._actions())
        changed.update(map(id, start.changes()))
        if self.may_reset:
            self.env.reset()
            changed.update(map(id, start.changes()))
            rows = self._play(self._actions())
            changed.update(map(id, start.changes()))
        # What a reset has replaced is no longer the env's.
        held = {id(item) for _, item, _ in self.state.pause().parts}
        self.state.share([item for item in start.heavy_constants(changed) if id(item) in held])
        if not self._goes_on(rows):
            start.restore()

    def run(self, points: int = POINTS, steps: int = STEPS) -> None:
        first_errors = []
        for _ in range(points):
            actions, root, ambient = self._actions(steps), self.state.save(), self.state.save_ambient()
            real = self._play(actions)
            self.state.refuse_files(root)
            onward = self.state.pause()
            replays = []
            for replayed in (actions, self._actions(), actions):
                self.state.restore(root)
                ambient.restore()
                replays.append(self._play(replayed))
            # Copies must agree with each other to the bit, even where they only approximate the env.
            expected = real if self.state.exact else replays[0]
            for replay in replays[::2]:
                if not np.array_equal(replay, expected, equal_nan=True):
                    raise BranchingError(self._explain(root, expected, replay))
            first_errors.append(np.nan_to_num(np.abs(replays[0][0, :-3] - real[0, :-3])).max())
            self.state.resume(onward)
            if not self._goes_on(real):
                break
        if (error := np.median(first_errors)) > APPROXIMATE_TOLERANCE:
            raise BranchingError(f"{name_of(self.env)} cannot be branched: a copy is off by {error:.2g} after one step.")

    def obstacle_to_restarts(self) -> str | None:
        """What a restore does not undo of a reset, if anything."""
        if self.may_reset:
            self.env.reset(seed=0)
        actions, root, ambient = self._actions(), self.state.save(), self.state.save_ambient()

        def reset(seed: int) -> None:
            reseed(self.state.generators(root) + self.state.ambient_generators(), seed)
            self.env.reset()

        def replay() -> np.ndarray:
            self.state.restore(root)
            ambient.restore()
            return self._play(actions)

        expected = replay()
        for seed in range(RESETS):
            if leftovers := self._leftovers(root, partial(reset, seed)):
                return f"its reset changes {leftovers}, which a restore does not put back"
            if not np.array_equal(replay(), expected, equal_nan=True):
                return "its reset changes something that a restore does not put back"
        self.state.restore(root)
        return None

    def draws_in_steps(self) -> bool:
        """Whether the next few steps use any generator."""
        generators = Snapshot(self.state.generators(self.state.pause()) + self.state.ambient_generators())
        self._play(self._actions())
        return bool(generators.changes())

    def _explain(self, root: Snapshot, expected: np.ndarray, replay: np.ndarray) -> str:
        step = next(
            i for i, pair in enumerate(zip(expected, replay, strict=False)) if not np.array_equal(*pair, equal_nan=True)
        )
        wrong = expected[step] != replay[step]
        what = "observation" if wrong[:-3].any() else "reward" if wrong[-3] else "end of episode"
        return (
            f"{name_of(self.env)} cannot be branched through {self.state.method}: restored and given the same actions, "
            f"it gave another {what} at step {step + 1}. {self._suspects(root)}"
        )

    def _suspects(self, root: Snapshot) -> str:
        leftovers = self._leftovers(root)
        if self.state.owners:
            return f"get_state() seems to leave out some of its state{': ' * bool(leftovers)}{leftovers}."
        if leftovers:
            return f"Its step changes state outside the env, in the module global or class attribute {leftovers}."
        opaque = {
            "an open file" if isinstance(kind, File) else f"a {module_of(type(item))}.{type(item).__name__}"
            for kind, item, _ in root.parts
            if isinstance(kind, Opaque)
        }
        if opaque:
            return f"It holds {', '.join(sorted(opaque))}, whose state cannot be saved."
        return (
            "It may use a module global, a file, the clock, another process, or a generator that it seeds anew at each step."
        )

    def _unsaved(self) -> dict[str, Any]:
        """What snapshots do not cover: values outside the env, and the numbers in an env that saves itself."""
        values = outside_values(self.state.layers)
        for owner in self.state.owners:
            numbers = {name: value for name, value in vars(owner.unwrapped).items() if isinstance(value, Number)}
            values |= {f"self.{name}": value for name, value in numbers.items() if name != "_np_random_seed"}
        return {name: value for name, value in values.items() if not isinstance(value, GENERATORS)}

    def _leftovers(self, root: Snapshot, disturb: Callable[[], None] | None = None) -> str:
        """What a few steps, or ``disturb``, change and a restore does not put back. It leaves the env at ``root``."""
        self.state.restore(root)
        before, skip = self._unsaved(), self.state.skip | {id(item) for _, item, _ in root.parts}
        contents = {name: Snapshot([value], skip) for name, value in before.items()}
        disturb() if disturb else self._play(self._actions())
        self.state.restore(root)
        return ", ".join(
            name
            for name, value in self._unsaved().items()
            if name in before
            and (
                contents[name].changes() or (value != before[name] if isinstance(value, Number) else value is not before[name])
            )
        )
