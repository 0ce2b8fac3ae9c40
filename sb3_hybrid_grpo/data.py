"""What passes from collectors to targets, and from targets to learners."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from sb3_hybrid_grpo.vec.infos import Signals
from sb3_hybrid_grpo.vec.normalization import Normalization
from sb3_hybrid_grpo.vec.observations import Observations, by_trajectory, concatenate, map_arrays, take


class Experience(NamedTuple):
    """H steps of L trajectories, each that of a real env or a branch. Actions have A numbers."""

    observations: Observations  # (H, L, ...), as the policy saw them
    actions: np.ndarray  # (H, L, A), as the policy drew them
    rewards: np.ndarray  # (H, L)
    dones: np.ndarray  # (H, L)
    truncated: np.ndarray  # (H, L): the episode was cut, and had not terminated
    final_observations: Observations  # a row for each truncated step, in their order
    last_observations: Observations  # (L, ...), after the last step
    taken: np.ndarray | None = None  # (H, L), where some are no steps: a branch has stopped, or a slot is being reset
    signals: Signals = {}  # (H, L) each  # noqa: RUF012

    def taken_rows(self, field: np.ndarray) -> np.ndarray:
        """From shape (H, L, ...) to a row for each step that was taken."""
        return field.reshape(-1, *field.shape[2:]) if self.taken is None else field[self.taken]


class Proposal(NamedTuple):
    """The first actions of the branches from N states, and the weights that make their mean an expectation."""

    kind: Literal["enumerated", "mirrored", "independent"]
    actions: np.ndarray  # (N, K, A)
    weights: np.ndarray  # (N, K)
    noise: np.ndarray | None = None  # (N, K, A), the ε of mirrored pairs
    enumerated: np.ndarray | None = None  # (N,): among independent draws, the states whose few legal actions are all taken


class FirstActionStep(NamedTuple):
    """One step of the branches that were still running."""

    running: np.ndarray
    rewards: np.ndarray
    signals: Signals
    cut: np.ndarray  # those that stop here though their episodes have not terminated
    final_observations: Observations | None  # theirs, if there are any


class FirstActions(NamedTuple):
    """K branches from each of N states. Of their later steps only the rewards and the signals are kept."""

    observations: Observations  # (N, ...)
    proposal: Proposal
    steps: list[FirstActionStep]  # of branches 0 to N * K - 1


class Rollout(NamedTuple):
    """HybridGRPO's real steps, and what was simulated from their states."""

    real: Experience | None  # None where the branches are all there is: for text, and in a vector env
    first_actions: list[FirstActions] | None = None  # the real states come first among theirs, env by env
    approximate: bool = False  # whether their simulator is
    branches: Experience | None = None  # siblings lie side by side
    normalizations: Sequence[Normalization] = ()  # before the real steps and after each, where they are to be remembered

    @property
    def played(self) -> Experience:
        """The steps that the real envs took."""
        return cast(Experience, self.real or self.branches)

    @property
    def steps(self) -> int:
        parts = [self.real, self.branches, *(step for chunk in self.first_actions or () for step in chunk.steps)]
        return sum(each.rewards.size for each in parts if each is not None)

    @property
    def rewards(self) -> np.ndarray:
        """Of all its steps, flat."""
        whole = [each.taken_rows(each.rewards) for each in (self.real, self.branches) if each is not None]
        return np.concatenate(whole + [step.rewards for chunk in self.first_actions or () for step in chunk.steps])

    @property
    def seen(self) -> Observations:
        return map_arrays(by_trajectory, (self.branches or self.played).observations)


@dataclass(frozen=True)
class Episode:
    """A finished episode of T steps, as ``success`` and ``reward_funcs`` get it.

    :param observations: T + 1 of them, the last being the final one; raw, if only monitors wrap VecNormalize
    :param actions: T, as the env got them
    :param rewards: T, never normalised
    :param infos: T
    :param terminated: whether it ended by itself, and was not cut
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    infos: Sequence[dict[str, Any]]
    terminated: bool


class Played(NamedTuple):
    """An episode as the policy saw it, and its verdict."""

    observations: Observations  # (T, ...)
    actions: np.ndarray  # (T, 1, A)
    outcome: float
    won: bool | None
    scores: dict[str, float]  # by reward function
    learned: int = 0  # how many of its first steps belong to earlier rollouts
    costs: dict[str, float] = {}  # its sum of each signal  # noqa: RUF012


class Unfinished(NamedTuple):
    """This rollout's steps of an episode that goes on."""

    observations: Observations  # (T, ...)
    actions: np.ndarray  # (T, 1, A)
    following: Observations  # (1, ...)


class EpisodeGroups(NamedTuple):
    groups: list[list[Played]]
    max_length: int
    unfinished: Sequence[Unfinished] = ()

    @property
    def seen(self) -> Observations:
        ended = [episode.observations for group in self.groups for episode in group]
        return concatenate(ended + [each.observations for each in self.unfinished])

    @property
    def outcomes(self) -> np.ndarray:
        return np.array([[episode.outcome for episode in group] for group in self.groups])

    @property
    def wins(self) -> np.ndarray | None:
        wins = [[episode.won for episode in group] for group in self.groups]
        return None if all(won is None for group in wins for won in group) else np.array(wins, dtype=bool)


class Batch(NamedTuple):
    """What an update learns from: N states, each with K actions of A numbers. Episodes have K = 1 and no padding."""

    observations: Observations  # (N, ...)
    actions: np.ndarray  # (N, K, A), as the policy drew them: not clipped, and counted from 0
    log_probs: np.ndarray  # (N, K)
    advantages: np.ndarray  # (N, K)
    weights: np.ndarray  # (N, K)
    values: np.ndarray | None = None  # (N,), where there is a critic
    returns: np.ndarray | None = None  # (N,), its targets
    log_std_gradients: np.ndarray | None = None  # (N, A), for mirrored pairs
    episodes: np.ndarray | None = None  # (N,), ascending from 0
    reference_log_probs: np.ndarray | None = None  # (N, K)
    action_masks: np.ndarray | None = None  # (N, choices)

    def only(self, taken: np.ndarray | None) -> "Batch":
        """:param taken: that of the ``Experience`` whose steps it holds"""
        return self if taken is None or taken.all() else self.select(np.flatnonzero(by_trajectory(taken)))

    def select(self, rows: np.ndarray | slice) -> "Batch":
        return Batch(*[None if field is None else take(field, rows) for field in self])  # type: ignore[arg-type]


class Scores(NamedTuple):
    """Whole episodes that were played to evaluate the policy. There are none if any did not end."""

    returns: np.ndarray
    lengths: np.ndarray
    steps: int  # what they took
    costs: np.ndarray = np.zeros((0, 0))  # a row for each, with a column for each limit


class Estimate(NamedTuple):
    batch: Batch
    stats: dict[str, float]  # by logger key
