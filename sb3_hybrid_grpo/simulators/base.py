"""The interface between HybridGRPO and a way of branching."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.vec.infos import Signals
from sb3_hybrid_grpo.vec.observations import Observations


class Transitions(NamedTuple):
    """One step of several branches, a row each, before any VecEnv wrapper."""

    observations: Observations
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Verdict(NamedTuple):
    """How an env is branched. It is known after the first ``snapshot``, which comes before any real step."""

    method: str
    exact: bool | None
    reason: str  # to follow "because"
    obstacle: str  # to resets in branches, if there is one
    replays: bool


class Simulator(ABC):
    """Continues an env from saved states, many branches at a time, and leaves the real env as it was.

    The calls come in the order ``snapshot`` at each real step, then ``start``, ``step`` ... ``step``, ``stop``. Only the
    first three must be written. With ``restart`` and ``tips`` too, branches play whole episodes.
    """

    #: Whether a branch does just what the env would; None if that is unknown.
    #: Under False the real trajectory teaches the critic too.
    exact: bool | None = None
    #: Why it branches as it does, to follow "because".
    reason = ""
    #: Whether its branches take turns on the real envs, and do not step as one array.
    uses_the_envs = False
    #: Whether turning from one branch to another is dear, so that each should run to its end first.
    one_at_a_time = False
    #: The steps that it has taken only to reach states.
    replayed_steps = 0
    #: Set by the model: whether the user's code runs between real steps, and may change the env.
    has_callback = True

    @property
    def method(self) -> str:
        """A few words on how it branches, for messages."""
        return type(self).__name__

    @property
    def verdict(self) -> Verdict:
        """:meta private:"""
        obstacle = "" if self.can_restart else "its simulator offers no resets"
        return Verdict(self.method, self.exact, self.reason, obstacle, self.one_at_a_time)

    @abstractmethod
    def snapshot(self, observations: Observations) -> Sequence[Any]:
        """The present state of each env, in any form. A state with an ``nbytes`` attribute counts toward the pool's size.

        :param observations: what the envs show now, before any VecEnv wrapper
        """

    @abstractmethod
    def start(self, states: Sequence[Any], group_size: int, rng: np.random.Generator) -> None:
        """Open ``group_size`` branches from each state. Branch ``b`` continues ``states[b // group_size]``.

        :param rng: the source of all random numbers. The branches of one state should get the same ones.
        """

    @abstractmethod
    def step(self, branches: np.ndarray, actions: np.ndarray) -> Transitions:
        """Step the branches that are still running.

        :param branches: their numbers, ascending
        :param actions: one for each, as the env takes them
        """

    def action_masks(self, branches: np.ndarray) -> np.ndarray:
        """Under ``use_masking``: the masks of the states that the last ``step`` took these branches to, a row each."""
        raise OptionError(f"use_masking=True needs a method action_masks(branches), which {type(self).__name__} lacks.")

    @property
    def can_restart(self) -> bool:
        """Whether ``restart`` and ``tips`` may be called. By default, whether both are written."""
        return type(self).restart is not Simulator.restart and type(self).tips is not Simulator.tips

    def restart(self, branches: np.ndarray) -> Observations:
        """Begin new episodes in these branches, and return their first observations. Siblings should get the same start."""
        raise NotImplementedError

    def tips(self, branches: np.ndarray) -> Sequence[Any]:
        """The states that these branches are in, for a later ``start``."""
        raise NotImplementedError

    def unroll(self, actor: Any, starts: Any, masks: np.ndarray, noise: np.ndarray, end_states: np.ndarray) -> Any:
        """All calls of ``step``, ``restart`` and ``tips`` in one, or None if that would be no faster.

        :meta private:
        """

    def steps_to(self, state: Any) -> int:
        """What it costs to reach a state.

        :meta private:
        """
        return 0

    def last_signals(self) -> Signals:
        """Those of the last ``step``. Only branches of the env itself have infos to read them from.

        :meta private:
        """
        return {}

    def monitor_infos(self, branches: np.ndarray) -> Sequence[dict[str, Any] | None]:
        """Where a Monitor sees other rewards than ``step`` gives: what it adds to the last step's info. Elsewhere None.

        :meta private:
        """
        return [None] * len(branches)

    def stop(self) -> None:
        """Close the branches. It is called after an error too."""

    def changed(self, thorough: bool) -> bool:
        """Whether the env was changed from outside since the last ``snapshot``, so that earlier states are out of date.

        :param thorough: True at both ends of a rollout, for what is too slow to check at every step.
            A change that is first found at the end discards that rollout.
        """
        return False

    def attach(self, venv: VecEnv) -> None:
        """Called before the real steps that it is to follow."""

    def after_real_step(self) -> None:
        """Called before callbacks have had a chance to change the env."""

    def detach(self) -> None:
        """Undo what ``attach`` did to the envs."""


class Disturbed(Exception):
    """Raised by ``stop`` when branches wrote to shared data. It is copied from now on, but earlier states lack it."""


class StartOver(Exception):
    """The states so far are of no use, and the real envs must be reset."""
