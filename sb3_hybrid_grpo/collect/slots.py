"""Sibling branches in a vector env: a rollout begins by copying one slot of each group into the others."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.base import Host, Step
from sb3_hybrid_grpo.collect.real import RealCollector
from sb3_hybrid_grpo.control.env import ControlledEnv
from sb3_hybrid_grpo.data import Rollout
from sb3_hybrid_grpo.errors import BranchingError, OptionError, WayOut
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.simulators.base import Verdict
from sb3_hybrid_grpo.vec.batched import BatchedVecEnv
from sb3_hybrid_grpo.vec.observations import Observations, take


def slot_verdict(simulator: Any) -> Verdict:
    """Unless a simulator was named, the copies are tried at the start of each rollout."""
    if simulator != "auto":
        return Verdict("copies of its slots", None, "", "", replays=False)
    return Verdict("copies of its slots", True, "copies that took the same action fared the same", "", replays=False)


class SlotCollector(RealCollector):
    """Every step is a real one. In the first, copies take the same action as their source, and must fare the same."""

    batched: BatchedVecEnv

    def __init__(self, venv: VecEnv, options: HybridOptions, host: Host) -> None:
        super().__init__(venv, options, host)
        if self.batched.owner is None:
            hidden = hasattr(self.batched.given.unwrapped, "get_state")
            lacking = f"its outermost wrapper, {type(self.batched.given).__name__}," if hidden else "it"
            raise self._refusal(f"{lacking} has no get_state() and set_state(state) over the batch")

    def _refusal(self, cause: str, *ways_out: str) -> BranchingError:
        error = BranchingError(f"{self.batched.name} cannot be branched, because {cause}.")
        return error.offering(WayOut.SLOT_STATE, *ways_out, WayOut.REAL_STEPS)

    def open(self, options: HybridOptions, will_reset: bool) -> None:
        if self.venv.num_envs % options.group_size or options.n_steps < 2:
            raise OptionError(
                f"A group lies side by side, so group_size={options.group_size} must divide the {self.venv.num_envs} envs, "
                f"and n_steps={options.n_steps} must be at least 2."
            )
        super().open(options, will_reset)

    def verdict(self, observations: Observations) -> Verdict:
        return slot_verdict(self.options.simulator)

    def present(self, observations: Observations) -> Observations:
        if self.steps:
            return observations
        slots, size = np.arange(self.venv.num_envs), self.options.group_size
        # A reset that is still to come may be no part of the state.
        self.sources = np.where(self.batched.idle.reshape(-1, size).any(axis=1).repeat(size), slots, slots - slots % size)
        self.batched.copy_slots(self.sources)
        self._costs = self._costs[self.sources]
        if isinstance(self.venv, ControlledEnv):
            self.venv.copy_rows(self.sources)
        return take(observations, self.sources)

    def act(self, learner: Learner, inputs: Observations, annotate: bool) -> tuple[np.ndarray, Any, Any]:
        drawn = super().act(learner, inputs, annotate)
        return drawn if self.steps else tuple(each if each is None else each[self.sources] for each in drawn)  # type: ignore[return-value]

    def add(self, step: Step) -> None:
        checked = not self.steps and self.options.simulator == "auto"
        if checked and not self.batched.fared_alike(step.rewards, step.dones, self.sources):
            cause = "two slots with the same state and action fared differently: get_state() leaves something out"
            raise self._refusal(cause, WayOut.SLOT_NOISE)
        super().add(step)

    def finish(self, learner: Learner, rng: np.random.Generator) -> Rollout:
        branches = self.real_experience()
        assert branches.taken is not None
        branches.taken[0] &= self.sources == np.arange(self.venv.num_envs)
        return Rollout(None, branches=branches, normalizations=self.normalizations)
