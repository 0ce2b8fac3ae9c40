"""The interface between HybridGRPO and a way of branching."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.vec.observations import Observations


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

    #: Why it branches as it does, to follow "because".
    reason = ""
    #: Why a branch must not reset this env, if it must not.
    obstacle_to_restarts = ""
    #: Whether turning from one branch to another is dear, so that each should run to its end first.
    one_at_a_time = False
    #: The steps that it has taken only to reach states.
    replayed_steps = 0
    #: Whether it must see some real steps before it can tell that branches are harmless.
    watches = False

    def open(self) -> None:
        """Called before the real steps that it is to follow."""

    def close(self) -> None:
        """Undo what ``open`` did to the env."""

    def require_harmless(self) -> None:
        """Raise ``Harmful`` if the real steps so far have shown that they are not."""

    def start_over(self) -> None:
        """The envs have been reset, as it asked by ``StartOver``."""

    @abstractmethod
    def restart(self, branches: np.ndarray) -> Observations:
        """Begin new episodes in branches that the last ``step`` ended. Siblings that end together get the same start."""

    @abstractmethod
    def tips(self, branches: np.ndarray) -> Sequence[Any]:
        """The states that these branches are in, for a later ``start``."""

    def infos(self, branches: np.ndarray) -> Sequence[dict[str, Any] | None]:
        """Where a Monitor sees other rewards than ``step`` gives: what it adds to the last step's info. Elsewhere None."""
        return [None] * len(branches)

    def mark_unchanged(self) -> None:
        """Take the env as it is now for what ``changed`` compares with."""


class Disturbed(Exception):
    """Raised by ``stop`` when branches wrote to shared data. It is copied from now on, but earlier states lack it."""


class StartOver(Exception):
    """The states so far are of no use, and the real envs must be reset. A message is a cause that the user should hear."""
