"""A simulator as collectors use it: always stopped afterwards, with its steps checked and counted."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.observations import Observations, require_finite
from sb3_hybrid_grpo.simulators.base import BranchAgain, Simulator, Transitions
from sb3_hybrid_grpo.simulators.choice import SimulatorName, make_simulator
from sb3_hybrid_grpo.simulators.vec_view import VecView
from sb3_hybrid_grpo.workers import vec_env_name

Result = TypeVar("Result")


class Runner:
    def __init__(self, venv: VecEnv, choice: SimulatorName | Simulator, may_reset: bool) -> None:
        self.venv, self.view, self.simulator = venv, VecView(venv), make_simulator(venv, choice, may_reset)
        self.steps_taken = 0

    def run(self, work: Callable[[], Result]) -> Result:
        """:param work: starts the simulator and steps it. It is repeated if the branches disturbed one another."""
        while True:
            try:
                result = work()
            finally:
                sound = self._stop()
            if sound:
                return result

    def _stop(self) -> bool:
        try:
            self.simulator.stop()
        except BranchAgain:
            return False
        return True

    def step(self, branches: np.ndarray, actions: np.ndarray) -> Transitions:
        raw, rewards, terminated, truncated = self.simulator.step(branches, actions)
        self.count(rewards, raw)
        return Transitions(raw, rewards, terminated, truncated)

    def count(self, rewards: np.ndarray, observations: Observations) -> None:
        self.steps_taken += np.size(rewards)
        require_finite(rewards, "a reward", self._source)
        self.require_finite(observations)

    def require_finite(self, observations: Observations) -> Observations:
        require_finite(observations, "an observation", self._source)
        return observations

    def _source(self) -> str:
        return f"A branch of {vec_env_name(self.venv)}"
