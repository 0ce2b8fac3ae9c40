"""Spending a decision's steps: which actions to try, how far, and when the policy's own choice is left."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_hybrid_grpo.learners.distributions import Categorical, Gaussian, Sampler

# Where the env is random: the steps of a branch, the actions that are tried, and the standard errors that are evidence.
HORIZON, NOISY_ACTIONS, EVIDENCE = 5, 4, 2.5
# Where it is not: the actions that are tried at a time, and the most of all.
WAVE, MOST_ACTIONS = 5, 32
# The share of the steps that is kept to repeat the best of them, and the most repeats.
REPEAT_SHARE, MOST_REPEATS = 0.3, 16
# In σ, for each pair of continuous actions.
REACHES = (1.0, 3.0, 0.3)
LEAST_STEPS = 8 * HORIZON


class Tried(NamedTuple):
    worths: np.ndarray  # (trials, actions): the discounted rewards, and the critic's value after them; or NaN
    steps: int  # of all branches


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
    """Its answers are places among the candidates, so 0 is the policy's own choice.

    :param has_critic: without one, only a branch that reaches the end of its episode has a worth
    """

    def __init__(self, steps: int, has_critic: bool) -> None:
        self.steps, self.horizon = steps, HORIZON if has_critic else max(steps // (4 * NOISY_ACTIONS), HORIZON)
        self.is_random = False  # Once seen, luck is always reckoned with, for it may strike seldom.

    def choose(self, actions: np.ndarray, try_out: Try) -> int:
        if len(actions) == 1:
            return 0
        return self._by_trials(actions[:NOISY_ACTIONS], try_out) if self.is_random else self._by_depth(actions, try_out)

    def _by_depth(self, actions: np.ndarray, try_out: Try) -> int:
        """With no luck, one branch tells all, and a long one leans least on the critic. Short episodes leave steps over."""
        spare = math.ceil(REPEAT_SHARE * self.steps)
        depth = min((self.steps - spare) // len(actions[:WAVE]), spare)
        first = try_out(actions[:WAVE], 1, depth)
        worths, left = list(first.worths[0]), self.steps - spare - first.steps
        while len(worths) < len(actions) and (size := min(left // depth, WAVE)):
            more = try_out(actions[len(worths) :][:size], 1, depth)
            worths, left = [*worths, *more.worths[0]], left - more.steps
        best = int(np.argmax(np.nan_to_num(worths, nan=-np.inf)))
        if not worths[best] > worths[0]:
            return 0
        again = _repeated(actions[[best]], try_out, depth, left + spare, MOST_REPEATS)
        self.is_random = not np.allclose(again, worths[best], rtol=1e-4, atol=1e-4 * (worths[best] - worths[0]))
        return 0 if self.is_random else best

    def _by_trials(self, actions: np.ndarray, try_out: Try) -> int:
        """Sequential halving: the best of the others then meets the policy's choice alone, for the rest of the steps."""
        first = try_out(actions, max(self.steps // (2 * self.horizon * len(actions)), 1), self.horizon)
        rival = 1 + int(np.argmax(np.nan_to_num(first.worths[:, 1:].mean(axis=0), nan=-np.inf)))
        second = _repeated(actions[[0, rival]], try_out, self.horizon, self.steps - first.steps)
        gains = np.diff(np.vstack([first.worths[:, [0, rival]], second]))
        return rival if gains.mean() > EVIDENCE * gains.std(ddof=1) / np.sqrt(len(gains)) else 0


def _repeated(actions: np.ndarray, try_out: Try, horizon: int, steps: int, most: float = math.inf) -> np.ndarray:
    """The worths of as many trials as fit. Those that end early leave steps for more."""
    worths = np.zeros((0, len(actions)))
    while trials := int(min(steps // (horizon * len(actions)), most - len(worths))):
        more = try_out(actions, trials, horizon)
        worths, steps = np.vstack([worths, more.worths]), steps - more.steps
    return worths
