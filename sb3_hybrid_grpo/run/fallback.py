"""The clone as a fallback: a run ends on its trained policy only if that does no worse, on the same episodes."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.run.curve import LONGEST_EPISODE, keep, put_back
from sb3_hybrid_grpo.run.trainee import Trainee

#: From a seed, and any length at which to cut them, to an episode of the present policy in each env.
Play = Callable[[int, int | None], Scores]

# The match takes the first share of a run's steps, or up to the second for a few rounds, or up to the third for one.
SHARE, SHARE_FOR_FEW, SHARE_FOR_ONE = 0.1, 0.35, 0.6
FEW_ROUNDS, MOST_EPISODES = 4, 30
# Episodes that the run cannot afford are cut, but to no fewer steps than this.
LEAST_CUT = 20


class Plan(NamedTuple):
    """In a round, each of the two policies plays an episode in each env."""

    rounds: int
    steps: float  # of a round
    cut: int | None = None


def plan(steps: float, episode: float, n_envs: int) -> Plan:
    """:param steps: of the run
    :param episode: the usual length of one
    """
    cost = 2 * n_envs * episode
    if cost > SHARE_FOR_ONE * steps or cost == math.inf:
        cut = int(min(SHARE_FOR_FEW * steps / FEW_ROUNDS / (2 * n_envs), SHARE * LONGEST_EPISODE))
        return Plan(FEW_ROUNDS * (cut >= LEAST_CUT), 2 * n_envs * cut, cut)
    rounds = max(SHARE * steps / cost, min(SHARE_FOR_FEW * steps / cost, FEW_ROUNDS))
    return Plan(max(int(min(rounds, MOST_EPISODES / n_envs)), 1), cost)


class Fallback:
    """:param state: plain data: the "clone", the steps of an "episode", and perhaps the trained policy, "set_aside" """

    def __init__(self, model: Trainee, state: dict[str, Any]) -> None:
        self.model, self.state = model, state

    def cost(self, steps: float) -> int:
        """Of the match in a run of so many steps."""
        rounds, each, _ = plan(steps, self.state["episode"], self.model.env.num_envs)
        return math.ceil(rounds * each)

    def resume(self) -> None:
        """Training goes on from what it had learned, unless the user has put other weights in."""
        if (trained := self.state.pop("set_aside", None)) is not None:
            now, clone = self.model.policy.state_dict(), self.state["clone"]["weights"]
            if now.keys() == clone.keys() and all(th.equal(now[name].cpu(), clone[name]) for name in now):
                put_back(self.model, trained)

    def settle(self, steps: float, play: Play, rng: np.random.Generator, is_early: bool) -> None:
        """:param is_early: whether training has had too few steps to be trusted. It must then lead by a standard error."""
        model, trained, results = self.model, keep(self.model), list[list[float]]()
        rounds, each_round, cut = plan(steps, self.state["episode"], model.env.num_envs)
        end = model.num_simulator_steps + rounds * each_round
        try:
            for seed in rng.integers(2**30, size=rounds).tolist():
                results.append([self._score(each, partial(play, seed, cut)) for each in (self.state["clone"], trained)])
                if model.num_simulator_steps + each_round / 2 > end:
                    break
        finally:
            put_back(model, trained)
        if not results:
            return
        (of_clone, of_trained), gains = np.mean(results, axis=0), np.diff(results)
        model.logger.record("eval/gain_over_clone", gains.mean())
        if gains.mean() < (gains.std(ddof=1) / math.sqrt(len(gains)) if is_early and len(gains) > 1 else 0):
            self.state["set_aside"] = trained
            put_back(model, self.state["clone"])
            warnings.warn(
                f"The trained policy did not prove better than the clone of the controller: {of_trained:.4g} against "
                f"{of_clone:.4g}, over {len(results) * model.env.num_envs} episodes. So the model acts as the clone, and a "
                "further learn() goes on from the trained policy.",
                stacklevel=2,
            )

    def _score(self, kept: dict[str, Any], play: Callable[[], Scores]) -> float:
        """An episode that does not end has none, which passes for no loss."""
        put_back(self.model, kept)
        self.model.num_simulator_steps += (scores := play()).steps
        return float(scores.returns.mean()) if len(scores.returns) else math.nan
