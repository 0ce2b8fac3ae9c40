"""Spending a decision's steps: which actions to try, how far, and when the policy's own choice is left."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_hybrid_grpo.learners.distributions import Categorical, Gaussian, Sampler

# Where the env is random: the steps of a branch, the actions that are tried, and the standard errors that are evidence.
HORIZON, NOISY_ACTIONS, EVIDENCE = 5, 4, 2.5
# Where it is not: the actions that are tried at a time, and the most of all.
WAVE, MOST_ACTIONS = 5, 32
# In σ, for each pair of continuous actions.
REACHES = (1.0, 3.0, 0.3)
LEAST_STEPS = 8 * HORIZON


class Tried(NamedTuple):
    worths: np.ndarray  # (trials, actions): the discounted rewards, and the critic's value after them
    steps: int  # of all branches
    longest: int


#: From some first actions, a number of trials and the most steps of a branch. The branches of a trial share their luck.
Try = Callable[[np.ndarray, int, int], Tried]


def candidates(sampler: Sampler, rng: np.random.Generator) -> np.ndarray:
    """For one state: the likeliest action, and then others, the most promising first. Shape (actions, action_dim)."""
    if isinstance(sampler, Categorical):
        return np.argsort(-sampler.logits[0], kind="stable")[: min(sampler.legal.sum(), MOST_ACTIONS), None]
    draws = [sampler.noise(rng, 1) for _ in range(MOST_ACTIONS // 2)]
    if isinstance(sampler, Gaussian):
        draws = [
            sign * REACHES[pair % 3] * each / np.sqrt(np.mean(each**2)) for pair, each in enumerate(draws) for sign in (1, -1)
        ]
    return sampler.squash(np.concatenate([sampler.mode(), *map(sampler.sample, draws)]))


class Search:
    """Its answers are places among the candidates, so 0 is the policy's own choice."""

    def __init__(self, steps: int) -> None:
        self.steps, self.is_random = steps, False

    def choose(self, actions: np.ndarray, try_out: Try) -> int:
        if len(actions) == 1:
            return 0
        left = self.steps
        if not self.is_random:
            # Once seen, luck is always reckoned with, for it may strike seldom.
            probe = try_out(actions[:1], 2, HORIZON)
            self.is_random, left = bool(np.ptp(probe.worths) > 0), left - probe.steps
        return _by_trials(actions[:NOISY_ACTIONS], try_out, left) if self.is_random else _by_depth(actions, try_out, left)


def _by_depth(actions: np.ndarray, try_out: Try, left: int) -> int:
    """With no luck, one branch tells all, and a long one leans least on the critic. Short episodes leave steps for more."""
    first = try_out(actions[:WAVE], 1, left // len(actions[:WAVE]))
    worths, left = list(first.worths[0]), left - first.steps
    while len(worths) < len(actions) and (size := min(left // (2 * first.longest), WAVE)):
        more = try_out(actions[len(worths) :][:size], 1, 2 * first.longest)
        worths, left = [*worths, *more.worths[0]], left - more.steps
    return int(np.argmax(worths))


def _by_trials(actions: np.ndarray, try_out: Try, left: int) -> int:
    """Sequential halving: the best of the others then meets the policy's choice alone, for the rest of the steps."""
    first = try_out(actions, max(left // (2 * HORIZON * len(actions)), 1), HORIZON)
    rival = 1 + int(first.worths[:, 1:].mean(axis=0).argmax())
    second = try_out(actions[[0, rival]], (left - first.steps) // (2 * HORIZON), HORIZON)
    gains = np.diff(np.vstack([first.worths[:, [0, rival]], second.worths]))
    return rival if len(gains) > 1 and gains.mean() > EVIDENCE * gains.std(ddof=1) / np.sqrt(len(gains)) else 0
