"""The interface between HybridGRPO and a way of branching."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_hybrid_grpo.observations import Observations


class Transitions(NamedTuple):
    """One step of several branches, a row each, before any VecEnv wrapper."""

    observations: Observations
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Simulator(ABC):
    """Continues an env from saved states, many branches at a time, and leaves the real env as it was.

    The calls come in the order ``snapshot`` at each real step, then ``start``, ``step`` ... ``step``, ``stop``.
    """

    #: Whether a branch does just what the env would; None if that is unknown.
    #: Under False the real trajectory teaches the critic too.
    exact: bool | None = None

    @property
    def method(self) -> str:
        """A few words on how it branches, for messages."""
        return type(self).__name__

    @abstractmethod
    def snapshot(self, observations: Observations) -> Sequence[Any]:
        """The present state of each env, in any form. A state with an ``nbytes`` attribute counts toward the pool's size.

        :param observations: what the envs show now, before any VecEnv wrapper
        """

    @abstractmethod
    def start(self, states: Sequence[Any], group_size: int, rng: np.random.Generator) -> None:
        """Open ``group_size`` branches from each state. Branch ``b`` continues ``states[b // group_size]``.

        :param rng: the source of all luck. The branches of one state should get the same luck.
        """

    @abstractmethod
    def step(self, branches: np.ndarray, actions: np.ndarray) -> Transitions:
        """Step the branches that are still running.

        :param branches: their numbers, ascending
        :param actions: one for each, as the env takes them
        """

    def stop(self) -> None:  # noqa: B027
        """Close the branches. It is called after an error too."""

    def changed(self, thorough: bool) -> bool:
        """Whether the env was changed from outside since the last ``snapshot``, so that earlier states are out of date.

        :param thorough: True at both ends of a rollout, for what is too slow to check at every step.
            A change that is first found at the end discards that rollout.
        """
        return False


class EpisodeSimulator(Simulator):
    """One whose branches can play whole episodes, over several rollouts."""

    def obstacle_to_restarts(self, may_reset: bool) -> str | None:
        """Why a branch must not reset this env, if it must not."""
        return None

    @abstractmethod
    def restart(self, branches: np.ndarray) -> Observations:
        """Begin new episodes in branches that the last ``step`` ended. Siblings that end together get the same start."""

    @abstractmethod
    def tips(self, branches: np.ndarray) -> Sequence[Any]:
        """The states that these branches are in, for a later ``start``."""

    def watch(self) -> None:
        """Take the env as it is now for what ``changed`` compares with, where no ``snapshot`` is needed."""


class BranchAgain(Exception):
    """Raised by ``stop`` when the branches disturbed one another. The simulator has mended the cause."""
