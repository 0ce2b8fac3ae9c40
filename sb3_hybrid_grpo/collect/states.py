"""Keeping the states of the real trajectory, and dropping them when the env is changed from outside."""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.base import Step
from sb3_hybrid_grpo.collect.pool import StatePool, Visit, visits_of
from sb3_hybrid_grpo.collect.real import RealCollector
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.observations import Observations, count, map_arrays
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.simulators.vec_view import Frames


class StateCollector(RealCollector):
    """The base of the collectors that simulate. ``visits`` has a list for each real step, with the state of each env."""

    def __init__(self, venv: VecEnv, runner: Runner) -> None:
        super().__init__(venv)
        self.runner, self.simulator, self.view = runner, runner.simulator, runner.view
        self.pool = StatePool()
        self.frames: Frames | None = None

    def can_take(self, options: HybridOptions) -> bool:
        return options.simulator == self.options.simulator

    def begin(self, observations: Observations) -> None:
        super().begin(observations)
        if self.frames is None:
            self.frames = self.view.first_frames(self.view.raw(observations), count(observations))
            self._snapshot()
        elif self.simulator.changed(thorough=True):
            self._forget()
        self.visits: list[list[Visit]] = []
        self.outdated_steps = 0

    def before_step(self) -> None:
        assert self.frames is not None
        self._notice_changes()
        self.visits.append(visits_of(self.states, self.frames))

    def after_step(self, observations: Observations, dones: np.ndarray) -> None:
        assert self.frames is not None
        self.frames = self.view.next_frames(self.frames, map_arrays(np.array, self.view.raw(observations)), dones)
        self._after_real_step()

    def _after_real_step(self) -> None:
        self._snapshot()

    def add(self, step: Step) -> None:
        super().add(step)
        if not self.full:
            return
        self._notice_changes()
        if self.simulator.changed(thorough=True):
            # There is no telling which of this rollout's states it has spoilt, so collect others.
            self._forget()
            self.begin(step.next_observations)

    def _notice_changes(self) -> None:
        if self.simulator.changed(thorough=False):
            self.outdated_steps = len(self.visits)
            self._forget()

    def _snapshot(self) -> None:
        assert self.frames is not None
        self.states = self.simulator.snapshot(self.frames.latest())

    def _forget(self) -> None:
        """The env was changed, by a curriculum perhaps. Earlier snapshots would bring the old one back."""
        self.pool.clear()
        self._snapshot()
