"""The clone as a fallback: a run ends on its trained policy only if that does no worse, on the same episodes."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.run.curve import keep, put_back
from sb3_hybrid_grpo.run.trainee import Trainee

# The match takes this share of a run's steps, for at least one episode of each policy and at most this many.
SHARE, MOST_EPISODES = 0.1, 30
# It is left out if one would take more than this share.
MOST_SHARE = 0.6


class Fallback:
    """:param state: plain data: the "clone", the steps of an "episode", and perhaps the trained policy, "set_aside" """

    def __init__(self, model: Trainee, state: dict[str, Any]) -> None:
        self.model, self.state = model, state

    def cost(self, steps: float) -> int:
        """Of the match in a run of so many steps."""
        return math.ceil(rounds * self._round_steps) if (rounds := self._rounds(steps)) else 0

    @property
    def _round_steps(self) -> float:
        return 2 * self.model.env.num_envs * (self.state["episode"] or self._usual_episode)

    @property
    def _usual_episode(self) -> float:
        """Where cloning saw none end, and the env has no limit."""
        lengths = [info["l"] for info in self.model.ep_info_buffer or ()]
        return float(np.mean(lengths)) if lengths else math.inf

    def _rounds(self, steps: float) -> int:
        if not self._round_steps < MOST_SHARE * steps:
            return 0
        return max(int(min(SHARE * steps / self._round_steps, MOST_EPISODES / self.model.env.num_envs)), 1)

    def resume(self) -> None:
        """Training goes on from what it had learned, unless the user has put other weights in."""
        if (trained := self.state.pop("set_aside", None)) is not None:
            now, clone = self.model.policy.state_dict(), self.state["clone"]["weights"]
            if now.keys() == clone.keys() and all(th.equal(now[name].cpu(), clone[name]) for name in now):
                put_back(self.model, trained)

    def settle(self, steps: float, play: Callable[[int], Scores], rng: np.random.Generator) -> None:
        """:param play: from a seed to an episode of the present policy in each env"""
        model, trained, results = self.model, keep(self.model), list[list[float]]()
        end = model.num_simulator_steps + self.cost(steps)
        try:
            for seed in rng.integers(2**30, size=self._rounds(steps)).tolist():
                results.append([self._score(each, seed, play) for each in (self.state["clone"], trained)])
                if model.num_simulator_steps + self._round_steps / 2 > end:
                    break
        finally:
            put_back(model, trained)
        if not results:
            return
        of_clone, of_trained = np.mean(results, axis=0)
        model.logger.record("eval/gain_over_clone", of_trained - of_clone)
        if of_trained < of_clone:
            self.state["set_aside"] = trained
            put_back(model, self.state["clone"])
            warnings.warn(
                f"The trained policy scored {of_trained:.4g} where the clone of the controller scored {of_clone:.4g}, over "
                f"{len(results) * model.env.num_envs} episodes, so the model acts as the clone. A further learn() goes on "
                "from the trained policy.",
                stacklevel=2,
            )

    def _score(self, kept: dict[str, Any], seed: int, play: Callable[[int], Scores]) -> float:
        """An episode that does not end has none, which passes for no loss."""
        put_back(self.model, kept)
        self.model.num_simulator_steps += (scores := play(seed)).steps
        return float(scores.returns.mean()) if len(scores.returns) else math.nan
