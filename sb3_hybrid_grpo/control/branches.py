"""Any simulator, with the controller in the loop. Its memory is saved and restored with the env's state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.control.calling import way_out_of
from sb3_hybrid_grpo.control.copies import Frozen
from sb3_hybrid_grpo.control.env import ControlledEnv
from sb3_hybrid_grpo.control.experts import Expert
from sb3_hybrid_grpo.control.loop import Loop
from sb3_hybrid_grpo.errors import Harmful
from sb3_hybrid_grpo.simulators.base import Simulator, Transitions
from sb3_hybrid_grpo.simulators.chooser import SimulatorName
from sb3_hybrid_grpo.simulators.factory import make_simulator
from sb3_hybrid_grpo.vec.infos import Signals
from sb3_hybrid_grpo.vec.masks import join, split
from sb3_hybrid_grpo.vec.observations import Observations, concatenate, require_finite, take
from sb3_hybrid_grpo.vec.view import VecView


class Saved(NamedTuple):
    state: Any  # the simulator's
    memory: Frozen | None
    proposed: np.ndarray
    nbytes: int


def _saved(state: Any, loop: Loop, row: int) -> Saved:
    memory = loop.memories[row]
    frozen = None if memory is None else memory.freeze()
    return Saved(state, frozen, loop.proposed[row].copy(), getattr(state, "nbytes", 0) + (len(frozen.data) if frozen else 0))


class ControlledSimulator:
    """It has a ``Simulator``'s members. Those that have nothing to do with the controller are the inner one's."""

    def __init__(self, env: ControlledEnv, choice: SimulatorName | Simulator, signal_keys: tuple[str, ...]) -> None:
        VecView(env.venv)  # It refuses wrappers that branches cannot pass through.
        controller = env.control.original.copy()
        cause = way_out_of(controller) if choice == "auto" and not isinstance(controller, Expert) else ""
        if cause:
            raise Harmful(f"The controller is not called in branches, because {cause}.")
        self.env, self.inner = env, make_simulator(env.venv, choice, env.masked, signal_keys)
        self._looks_at_env = bool(env.control.original.envs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["inner"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "has_callback":
            self.inner.has_callback = value
        else:
            vars(self)[name] = value

    def attach(self, venv: VecEnv) -> None:
        self.inner.attach(self.env.venv)

    def unroll(self, *arguments: Any) -> None:
        """The controller runs in this process, so workers cannot play a branch by themselves."""

    def steps_to(self, state: Saved) -> int:
        return self.inner.steps_to(state.state)

    def snapshot(self, observations: Observations) -> list[Saved]:
        return [_saved(state, self.env.loop, row) for row, state in enumerate(self.inner.snapshot(self.env.raw))]

    def tips(self, branches: np.ndarray) -> list[Saved]:
        return [_saved(state, self.loop, row) for row, state in zip(branches, self.inner.tips(branches), strict=True)]

    def start(self, states: Sequence[Saved], group_size: int, rng: np.random.Generator) -> None:
        roots = [state for state in states for _ in range(group_size)]
        self.loop = self.env.new_loop(len(roots))
        self.loop.memories = [None if root.memory is None else root.memory.copy() for root in roots]
        self.loop.proposed[:] = [root.proposed for root in roots]
        self.inner.start([state.state for state in states], group_size, rng)

    def _turns(self, branches: np.ndarray) -> list[np.ndarray]:
        """A controller that holds the env must be asked while that is in its branch's state."""
        return np.split(np.arange(len(branches)), len(branches) if self._looks_at_env else 1)

    def step(self, branches: np.ndarray, actions: np.ndarray) -> Transitions:
        applied, parts = self.env.control.correction.applied(self.loop.proposed[branches], actions), []
        for rows in self._turns(branches):
            raw, rewards, terminated, truncated = self.inner.step(branches[rows], applied[rows])
            shown = self._shown(branches[rows], raw, np.logical_or(terminated, truncated))
            parts.append((shown, rewards, terminated, truncated, self.inner.last_signals()))
        *transitions, self._signals = map(concatenate, zip(*parts, strict=True))
        return Transitions(*transitions)  # type: ignore[arg-type]

    def last_signals(self) -> Signals:
        return self._signals  # type: ignore[return-value]

    def restart(self, branches: np.ndarray) -> Observations:
        self.loop.forget(branches)
        turns = [branches[rows] for rows in self._turns(branches)]
        return concatenate([self._shown(each, self.inner.restart(each), np.zeros(len(each), bool)) for each in turns])

    def _shown(self, branches: np.ndarray, raw: Observations, ended: np.ndarray) -> Observations:
        raw, masks = split(raw)
        require_finite(raw, "an observation", lambda: "A branch")
        if self.env.masked and masks is None:
            layout, going_on = self.env.control.correction.layout, branches[~ended]
            masks = np.ones((len(branches), layout.size), bool)
            if len(going_on):
                masks[~ended] = layout.checked(self.inner.action_masks(going_on), len(going_on), lambda: "The simulator")
        for place, branch in enumerate(branches.tolist()):
            if ended[place]:
                self.loop.show(branch, take(raw, [place]))
            else:
                self.loop.ask(branch, take(raw, [place]), None if masks is None else masks[[place]])
        return join(self.loop.inputs[branches], masks)
