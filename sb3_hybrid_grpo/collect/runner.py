"""A simulator as collectors use it: always stopped afterwards, with its steps checked and counted."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar, cast

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_hybrid_grpo.common.threads import TURN
from sb3_hybrid_grpo.control.branches import ControlledSimulator
from sb3_hybrid_grpo.control.env import ControlledEnv
from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.simulators.base import Disturbed, Simulator, StartOver, Transitions
from sb3_hybrid_grpo.simulators.chooser import SimulatorName
from sb3_hybrid_grpo.simulators.factory import make_simulator
from sb3_hybrid_grpo.simulators.replay.replaying import Diverged
from sb3_hybrid_grpo.vec.masks import VecMasks, join, split
from sb3_hybrid_grpo.vec.observations import Observations, require_finite
from sb3_hybrid_grpo.vec.view import VecView
from sb3_hybrid_grpo.vec.workers import vec_env_name

Result = TypeVar("Result")

# One replay may go astray because a callback wrote to hidden state. An env that does it so often does not repeat.
MAX_DIVERGENCES = 3


def _outranked_by(error: BaseException) -> tuple[type[Exception], ...]:
    """Those troubles of a simulator's ``stop`` that matter less than the error that came before."""
    if type(error) is Diverged:  # A write to shared data may have caused it.
        return (StartOver,)
    return StartOver, Disturbed


class Runner:
    def __init__(
        self, venv: VecEnv, choice: SimulatorName | Simulator, masked: bool = False, signal_keys: tuple[str, ...] = ()
    ) -> None:
        self.real_masks = VecMasks(venv) if masked else None
        self.venv, self.view, self.signal_keys = venv, VecView(venv), signal_keys
        if isinstance(venv, ControlledEnv):
            self.simulator = cast(Simulator, ControlledSimulator(venv, choice, signal_keys))
        else:
            self.simulator = make_simulator(venv, choice, masked, signal_keys)
        local = self.simulator.uses_the_envs and isinstance(venv.unwrapped, DummyVecEnv)
        #: Held whenever the envs are used, so that no branch of a run in another thread gets in between.
        self.turn: AbstractContextManager[Any] = TURN if local else nullcontext()
        self._branch_steps = self._divergences = self.uncounted = 0

    @property
    def steps_taken(self) -> int:
        return self._branch_steps + self.simulator.replayed_steps - self.uncounted

    def explain(self, cause: StartOver, patient: bool) -> None:
        """Tell the user of a replay that went astray, or give up. :param patient: False gives up on the first divergence"""
        if isinstance(cause, Diverged):
            self._divergences += 1
            problem = (
                f"{vec_env_name(self.venv)} did not repeat: {cause}. It may use the clock or an unseeded generator, "
                "or a callback may write to state that cannot be seen."
            )
            if self._divergences >= MAX_DIVERGENCES or not patient:
                raise BranchingError(problem) from None
            warnings.warn(f"{problem} That rollout is dropped, and a new episode begins.", stacklevel=2)

    def run(self, work: Callable[[], Result]) -> Result:
        """:param work: starts the simulator and steps it"""
        self._depth = 0
        with self.turn:
            try:
                result = work()
            except BaseException as error:
                with suppress(*_outranked_by(error)):
                    self.simulator.stop()
                raise
            self.simulator.stop()
        return result

    def step(self, branches: np.ndarray, actions: np.ndarray) -> Transitions:
        raw, rewards, terminated, truncated = self.simulator.step(branches, actions)
        self.count(rewards, raw)
        self._depth += 1
        if self.real_masks is not None:
            raw = self._with_masks(raw, branches, ~np.logical_or(terminated, truncated))
        return Transitions(raw, rewards, terminated, truncated)

    def restart(self, branches: np.ndarray) -> Observations:
        return self._with_masks(self.require_finite(self.simulator.restart(branches)), branches, np.ones(len(branches), bool))

    def _with_masks(self, raw: Observations, branches: np.ndarray, going_on: np.ndarray) -> Observations:
        """A simulator may have sent them along."""
        if self.real_masks is None or split(raw)[1] is not None:
            return raw
        layout = self.real_masks.layout
        masks = np.ones((len(branches), layout.size), bool)
        if rows := int(going_on.sum()):
            given = self.simulator.action_masks(branches[going_on])
            masks[going_on] = layout.checked(
                given, rows, lambda: f"At step {self._depth} of a branch, {self._simulator_name()}"
            )
        return join(raw, masks)

    def _simulator_name(self) -> str:
        return f"the {type(self.simulator).__name__} of {vec_env_name(self.venv)}"

    def count(self, rewards: np.ndarray, observations: Observations) -> None:
        self._branch_steps += np.size(rewards)
        require_finite(rewards, "a reward", self._source)
        self.require_finite(observations)

    def require_finite(self, observations: Observations) -> Observations:
        require_finite(observations, "an observation", self._source)
        return observations

    def _source(self) -> str:
        return f"A branch of {vec_env_name(self.venv)}"
