"""The clone as a fallback: a run ends on its trained policy only if that wins a contest on the same whole episodes."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.run.budget import Budget
from sb3_hybrid_grpo.run.curve import LONGEST_EPISODE, keep, put_back
from sb3_hybrid_grpo.run.normalizers import layout_of, read_statistics
from sb3_hybrid_grpo.run.trainee import Trainee

#: From a seed, and the steps after which to give up, to a whole episode of the present policy in each env.
Play = Callable[[int, int], Scores]

# The contest takes the first share of a run's steps, or up to the second for a few rounds, or up to the third for one.
SHARE, SHARE_FOR_FEW, SHARE_FOR_ONE = 0.1, 0.35, 0.6
FEW_ROUNDS, MOST_EPISODES = 4, 30
# Where the env has no limit, an episode is given at least this many times the usual length.
PATIENCE = 3


def contest_steps(steps: float, episode: float, n_envs: int) -> int:
    """0 if the run cannot afford a round, in which each of the two policies plays an episode in each env.

    :param steps: of the run
    :param episode: the usual length of one, or infinity if none has been seen to end
    """
    if episode == math.inf:
        return int(min(SHARE_FOR_FEW * steps, 2 * n_envs * LONGEST_EPISODE))
    cost = 2 * n_envs * episode
    if cost > SHARE_FOR_ONE * steps:
        return 0
    rounds = max(SHARE * steps / cost, min(SHARE_FOR_FEW * steps / cost, FEW_ROUNDS))
    return math.ceil(cost * max(int(min(rounds, MOST_EPISODES / n_envs)), 1))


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
        steps = budget.limits.simulator_steps
        budget.reserve(self._steps(steps) if steps < math.inf else 0, SHARE)

    def _steps(self, of_run: float) -> int:
        return contest_steps(of_run, self.state["episode"], self.model.env.num_envs)

    def settle(self, budget: Budget, play: Play, rng: np.random.Generator, is_early: bool) -> None:
        """:param is_early: whether training has had too few steps to be trusted. It must then lead by a standard error."""
        trained, steps = keep(self.model), self._steps(budget.release(self.model))
        try:
            results = self._results(steps, trained, play, rng, budget) if steps else []
        finally:
            put_back(self.model, trained)
        if not results:
            return self._fall_back(
                trained, "The run was too short to test the trained policy on whole episodes, or the env never ends one."
            )
        (of_clone, of_trained), gains = np.mean(results, axis=0), np.diff(results)
        if of_trained == -math.inf:
            return self._fall_back(trained, "The trained policy did not end an episode that the clone ended.")
        self.model.logger.record("eval/gain_over_clone", gains.mean())
        if gains.mean() < (gains.std(ddof=1) / math.sqrt(len(gains)) if is_early and len(gains) > 1 else 0):
            scores = f"{of_trained:.4g} against {of_clone:.4g}, over {len(results) * self.model.env.num_envs} episodes"
            self._fall_back(trained, f"The trained policy did not prove better than the clone of the controller: {scores}.")

    def _results(self, steps: int, trained: dict[str, Any], play: Play, rng: Any, budget: Budget) -> list[list[float]]:
        """The mean returns of the clone and of the trained policy, in each round whose episodes the clone has ended."""
        model, n_envs, episode = self.model, self.model.env.num_envs, self.state["episode"]
        longest = math.ceil(max(steps / (2 * n_envs), PATIENCE * episode if episode < math.inf else 0))
        first, results = model.num_simulator_steps, []
        for seed in rng.integers(2**30, size=max(MOST_EPISODES // n_envs, 1)).tolist():
            of_clone = self._score(self.state["clone"], play, seed, longest)
            if of_clone == -math.inf:
                break
            of_trained = self._score(trained, play, seed, longest)
            results.append([of_clone, of_trained])
            spent = model.num_simulator_steps - first
            if of_trained == -math.inf or spent + spent / len(results) / 2 > steps or budget.out_of_time():
                break
        return results

    def _score(self, kept: dict[str, Any], play: Play, seed: int, longest: int) -> float:
        """Minus infinity if an episode does not end."""
        put_back(self.model, kept)
        scores = play(seed, longest)
        self.model.num_simulator_steps += scores.steps
        return float(scores.returns.mean()) if len(scores.returns) else -math.inf

    def _fall_back(self, trained: dict[str, Any], reason: str) -> None:
        self.state["set_aside"] = trained
        put_back(self.model, self.state["clone"])
        warnings.warn(
            f"{reason} So the model acts as the clone, and a further learn() goes on from the trained policy.", stacklevel=2
        )
