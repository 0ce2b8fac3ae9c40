"""The verdict: a challenger replaces the incumbent only on evidence, from whole episodes on fresh seeds that both play."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sb3_hybrid_grpo.maths.evidence import chance_of_gain, excess, likely_excess

# A gain is evidence if equal policies would show it this seldom. The second chance ends the verdict before its steps do.
LEVEL, EARLY_LEVEL = 0.1, 0.01
# For each side: the fewest episodes that can give evidence, those that a run tries to afford, and the most.
LEAST_EPISODES, ENOUGH_EPISODES, MOST_EPISODES = 4, 6, 30
# A verdict takes the first share of the steps that it judges, or up to the second for enough episodes, or the third for any.
SHARE, SHARE_FOR_ENOUGH, SHARE_FOR_ANY = 0.12, 0.25, 0.5

INCUMBENT, CHALLENGER = 0, 1
#: From a side and a seed to a row for each env, with its episode's return and costs. The return of one that failed is −inf.
Play = Callable[[int, int], np.ndarray]


def verdict_steps(steps: float, episode: float, n_envs: int) -> int:
    """What a run keeps for its verdict. 0 if it cannot afford one.

    :param episode: the usual length of one
    """
    cost = 2 * n_envs * episode
    least, enough, most = (math.ceil(each / n_envs) for each in (LEAST_EPISODES, ENOUGH_EPISODES, MOST_EPISODES))
    if least * cost > SHARE_FOR_ANY * steps:
        return 0
    rounds = max(SHARE * steps / cost, min(SHARE_FOR_ENOUGH * steps / cost, enough), least)
    return math.ceil(cost * int(min(rounds, most)))


def new_verdict(seed: int) -> dict[str, Any]:
    return {"seed": seed, "results": [[], []], "turns": 0}


class Verdict:
    """:param state: from ``new_verdict``. It is plain data, so that a verdict can be stopped between any two episodes."""

    def __init__(self, state: dict[str, Any], limits: Mapping[str, float]) -> None:
        self.state, self.names, self.limits = state, list(limits), np.array([*limits.values()])

    def play_next(self, play: Play) -> None:
        """The sides take turns at going first, so that an env that drifts or ignores its seed favours neither."""
        results, side = self.state["results"], (INCUMBENT, CHALLENGER, CHALLENGER, INCUMBENT)[self.state["turns"] % 4]
        results[side] += play(side, self.state["seed"] + len(results[side])).tolist()
        self.state["turns"] += 1

    @property
    def episodes(self) -> int:
        """Those that both have played."""
        return min(map(len, self.state["results"]))

    @property
    def can_tell(self) -> bool:
        return self.episodes >= LEAST_EPISODES

    @property
    def is_even(self) -> bool:
        return self.episodes == max(map(len, self.state["results"]))

    def results(self, side: int) -> np.ndarray:
        return np.reshape(self.state["results"][side][: self.episodes], (self.episodes, 1 + len(self.limits)))

    def has_failed(self, side: int) -> bool:
        return any(row[0] == -math.inf for row in self.state["results"][side])

    @property
    def gains(self) -> np.ndarray:
        return self.results(CHALLENGER)[:, 0] - self.results(INCUMBENT)[:, 0]

    def _excess(self, side: int) -> float:
        """The challenger bears the doubt."""
        costs = self.results(side)[:, 1:]
        return likely_excess(costs, self.limits) if side == CHALLENGER else float(excess(costs.mean(axis=0), self.limits))

    @property
    def is_settled(self) -> bool:
        """Whether more episodes would be wasted. Under limits none is, since a cost may be rare."""
        if self.has_failed(INCUMBENT) or self.has_failed(CHALLENGER) or self.episodes >= MOST_EPISODES:
            return True
        if self.names or not self.is_even:
            return False
        return chance_of_gain(self.gains) <= EARLY_LEVEL or chance_of_gain(-self.gains) <= LEVEL / 2

    @property
    def winner(self) -> int:
        if self.has_failed(INCUMBENT) or self.has_failed(CHALLENGER) or not self.can_tell:
            return INCUMBENT
        if self._excess(INCUMBENT):
            of_incumbent, of_challenger = (excess(self.results(side)[:, 1:].mean(axis=0), self.limits) for side in (0, 1))
            return CHALLENGER if of_challenger < of_incumbent else INCUMBENT
        return CHALLENGER if not self._excess(CHALLENGER) and chance_of_gain(self.gains) <= LEVEL else INCUMBENT

    def finding(self, incumbent: str, challenger: str) -> str:
        """A sentence. :param incumbent: its name, and so for the challenger"""
        for side, name in ((CHALLENGER, challenger), (INCUMBENT, incumbent)):
            if self.has_failed(side):
                return f"In the verdict, {name} failed or did not end an episode."
        if not self.can_tell:
            return f"The run was too short to test {challenger} on {LEAST_EPISODES} whole episodes."
        theirs, ours = (self.results(side)[:, 0].mean() for side in (INCUMBENT, CHALLENGER))
        scores = f"Over {self.episodes} episodes, {challenger} had a mean return of {ours:.5g}, and {incumbent} {theirs:.5g}."
        if self.winner == CHALLENGER:
            return scores
        if self._excess(CHALLENGER):
            return f"{scores} The costs of {challenger} were not safely within the limits: {self._doubtful_costs()}."
        return f"{scores} That is no evidence of a gain."

    def _doubtful_costs(self) -> str:
        columns = zip(self.names, self.results(CHALLENGER)[:, 1:].T, self.limits, strict=True)
        return ", and ".join(
            f"{name} was {costs.mean():.4g} for a limit of {limit:g}"
            for name, costs, limit in columns
            if likely_excess(costs[:, None], np.array([limit]))
        )

    def winners_costs(self) -> dict[str, float]:
        """The means. Empty if it has played no episode."""
        rows = self.state["results"][self.winner]
        return dict(zip(self.names, np.mean(rows, axis=0)[1:].tolist(), strict=True)) if rows else {}
