"""The clone as a fallback: a run ends on its trained policy only if that wins a contest on the same episodes."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.run.budget import Budget
from sb3_hybrid_grpo.run.curve import keep, put_back
from sb3_hybrid_grpo.run.normalizers import layout_of, read_statistics
from sb3_hybrid_grpo.run.trainee import Trainee
from sb3_hybrid_grpo.vec.workers import time_limit_of

#: From a seed, and any length at which to cut them, to an episode of the present policy in each env.
Play = Callable[[int, int | None], Scores]

# The contest takes the first share of a run's steps, or up to the second for a few rounds, or up to the third for one.
SHARE, SHARE_FOR_FEW, SHARE_FOR_ONE = 0.1, 0.35, 0.6
FEW_ROUNDS, MOST_EPISODES = 4, 30
# Episodes that the run cannot afford are cut, to a length within these.
LEAST_CUT, MOST_CUT = 20, 1000
# Where the env has no limit, an episode is cut at this many times the usual length.
PATIENCE = 3


class Plan(NamedTuple):
    """In a round, each of the two policies plays an episode in each env."""

    rounds: int
    steps: float  # of a round
    cut: int | None = None


def plan(steps: float, episode: float, n_envs: int) -> Plan | None:
    """None if the run is too short for a contest.

    :param steps: of the run
    :param episode: the usual length of one
    """
    cost, most_rounds = 2 * n_envs * episode, max(MOST_EPISODES // n_envs, 1)
    if cost <= SHARE_FOR_ONE * steps:
        rounds = max(SHARE * steps / cost, min(SHARE_FOR_FEW * steps / cost, FEW_ROUNDS), 1)
        return Plan(int(min(rounds, most_rounds)), cost)
    each_env = SHARE_FOR_FEW * steps / (2 * n_envs)
    if not (rounds := int(min(FEW_ROUNDS, most_rounds, each_env / LEAST_CUT))):
        return None
    cut = int(min(each_env / rounds, MOST_CUT))
    return Plan(rounds, 2 * n_envs * cut, cut)


class Fallback:
    """:param state: plain data: the "clone", the steps of an "episode", and perhaps the trained policy, "set_aside" """

    def __init__(self, model: Trainee, state: dict[str, Any]) -> None:
        self.model, self.state = model, state

    def resume(self) -> None:
        """Training goes on from what it had learned, unless the user has put other weights in."""
        present = read_statistics(self.model.env)
        for kept in filter(None, (self.state["clone"], self.state.get("set_aside"))):
            if layout_of(kept) != layout_of(present):  # The model has been given an env with other wrappers.
                kept.update(present)
        if (trained := self.state.pop("set_aside", None)) is not None:
            now, clone = self.model.policy.state_dict(), self.state["clone"]["weights"]
            if now.keys() == clone.keys() and all(th.equal(now[name].cpu(), clone[name]) for name in now):
                put_back(self.model, trained)

    def reserve(self, budget: Budget) -> None:
        contest = self._plan(steps) if (steps := budget.limits.simulator_steps) < math.inf else None
        budget.reserve(math.ceil(contest.rounds * contest.steps) if contest else 0, SHARE)

    def _plan(self, steps: float) -> Plan | None:
        return plan(steps, self.state["episode"], self.model.env.num_envs)

    def settle(self, budget: Budget, play: Play, rng: np.random.Generator, is_early: bool) -> None:
        """:param is_early: whether training has had too few steps to be trusted. It must then lead by a standard error."""
        trained, steps = keep(self.model), budget.release(self.model)
        if (contest := self._plan(steps)) is None:
            if is_early:
                return self._fall_back(trained, "The run was too short to test the trained policy.")
            return warnings.warn("The run was too short to test the trained policy against the clone.", stacklevel=2)
        try:
            results = self._results(contest, trained, play, rng, budget)
        finally:
            put_back(self.model, trained)
        (of_clone, of_trained), gains = np.mean(results, axis=0), np.diff(results)
        self.model.logger.record("eval/gain_over_clone", gains.mean())
        if gains.mean() < (gains.std(ddof=1) / math.sqrt(len(gains)) if is_early and len(gains) > 1 else 0):
            scores = f"{of_trained:.4g} against {of_clone:.4g}, over {len(results) * self.model.env.num_envs} episodes"
            self._fall_back(trained, f"The trained policy did not prove better than the clone of the controller: {scores}.")

    def _results(self, contest: Plan, trained: dict[str, Any], play: Play, rng: Any, budget: Budget) -> list[list[float]]:
        """The mean returns of the clone and of the trained policy, in each round."""
        model, results = self.model, []
        cut = contest.cut or (None if time_limit_of(model.env) else math.ceil(PATIENCE * self.state["episode"]))
        end = model.num_simulator_steps + contest.rounds * contest.steps
        # Episodes that end before their cut leave steps for more.
        for seed in rng.integers(2**30, size=MOST_EPISODES if contest.cut else contest.rounds).tolist():
            results.append([self._score(each, partial(play, seed, cut)) for each in (self.state["clone"], trained)])
            if model.num_simulator_steps + contest.steps / 2 > end or budget.out_of_time():
                break
        return results

    def _score(self, kept: dict[str, Any], play: Callable[[], Scores]) -> float:
        put_back(self.model, kept)
        self.model.num_simulator_steps += (scores := play()).steps
        return float(scores.returns.mean()) if len(scores.returns) else -math.inf  # for an episode that never ends

    def _fall_back(self, trained: dict[str, Any], reason: str) -> None:
        self.state["set_aside"] = trained
        put_back(self.model, self.state["clone"])
        warnings.warn(
            f"{reason} So the model acts as the clone, and a further learn() goes on from the trained policy.", stacklevel=2
        )
