"""The return of the present policy as a run goes on, and what follows from it: stopping at a target, and keeping the best."""

import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat

from sb3_hybrid_grpo.control.verdict import CHALLENGER, INCUMBENT, Verdict, new_verdict
from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.maths.evidence import excess, likely_excess
from sb3_hybrid_grpo.run.ending import keep, log_verdict, put_back
from sb3_hybrid_grpo.run.trainee import Evaluate, Trainee
from sb3_hybrid_grpo.vec.workers import time_limit_of

REWARD, LENGTH = "eval/policy_mean_reward", "eval/policy_mean_ep_length"
# Evaluations take this many steps for each of training, which keeps them under a tenth of the time.
SHARE = 0.06
# The episodes of a point, the fresh ones that confirm a target, and the most of each side in a verdict before the last.
EPISODES, CONFIRMING_EPISODES, VERDICT_EPISODES = 5, 20, 8
FIRST_COST = 1000
# Where an env has no TimeLimit, an episode is given up after this many steps, or ten times as many if a goal depends on it.
LONGEST_EPISODE = 10_000
# One that the budget cuts short has failed to end if it has had this many times the usual steps.
PATIENCE = 3


class OutOfRoom(Exception):
    """An episode cannot be paid for, or the evaluation came to nothing."""


class Curve:
    """Its attributes are plain data, which a checkpoint holds."""

    def __init__(self, target_return: float | None = None, keep_best: bool = False) -> None:
        self.target_return, self.keep_best = target_return, keep_best
        self.reached = self.has_warned = self.has_point = False
        self.spent, self.next_cost, self.calls = 0, FIRST_COST, 0
        #: The incumbent, and its mean return and costs as they were last measured.
        self.best: dict[str, Any] | None = None
        self.best_score, self.best_costs = -np.inf, dict[str, float]()
        self.evaluated_at = -1
        self.round_cost = 0.0  # the simulator steps that an episode in each env has last taken

    @property
    def has_goal(self) -> bool:
        return self.target_return is not None or self.keep_best

    def update(self, model: Trainee, evaluate: Evaluate, steps_trained: int, last: bool, room: Callable[[], float]) -> None:
        """Add a point if training has paid for one, and at the end of a run that has had any or has a goal.

        :param room: gives the simulator steps that one scoring may take
        """
        if model.plan.limits and not self.calls:  # The last policy may break a limit, so even a short run needs others.
            self.next_cost = min(EPISODES * self.episode_steps(model) or FIRST_COST, FIRST_COST)  # type: ignore[assignment]
        due = SHARE * steps_trained - self.spent >= self.next_cost or (last and (self.spent > 0 or self.has_goal))
        if not due or self.reached or self.evaluated_at == model.n_updates:
            return
        self.evaluated_at = model.n_updates
        scores = self._play(model, evaluate, room(), 2 * EPISODES if last and self.keep_best else EPISODES)
        if scores is not None and len(scores.returns):
            self.next_cost, self.has_point = scores.steps, True
            record(model.logger, self._follow(model, evaluate, room, scores, last), model.plan.limits)
        elif scores is not None and last and (self.keep_best or not self.has_point):
            self._warn(
                "The run's simulator_steps cannot pay for whole episodes to score a policy, so neither keep_best nor "
                "target_return can go by it. Give it more simulator_steps."
            )

    def _follow(self, model: Trainee, evaluate: Evaluate, room: Callable[[], float], scores: Scores, last: bool) -> Scores:
        """Fresh episodes decide, since those that raised a hope were more likely lucky than not. :return: the scores to log"""
        limits = model.plan.limits or {}
        bounds, costs = np.array([*limits.values()]), _costs_of(scores)
        standing = -excess(costs.mean(axis=0), bounds), scores.returns.mean()
        if self.target_return is not None and standing >= (0, self.target_return):
            fresh = self._play(model, evaluate, room(), CONFIRMING_EPISODES)
            if fresh is not None and len(fresh.returns):
                scores = fresh
                self._confirm(fresh, bounds)
        best_costs = np.array([self.best_costs.get(name, math.inf) for name in limits])
        if self.keep_best and (self.reached or self.best is None):
            self.best, self.best_score = keep(model), float(scores.returns.mean())
            self.best_costs = dict(zip(limits, _costs_of(scores).mean(axis=0).tolist(), strict=True))
        elif self.keep_best and not last and standing > (-excess(best_costs, bounds), self.best_score):
            self.challenge(model, evaluate, room(), VERDICT_EPISODES)
        return scores

    def _confirm(self, scores: Scores, bounds: np.ndarray) -> None:
        is_above = scores.returns.mean() >= self.target_return and not likely_excess(_costs_of(scores), bounds)
        self.reached = bool(is_above) and len(scores.returns) >= CONFIRMING_EPISODES
        if is_above and not self.reached:
            self._warn(
                f"The run's simulator_steps cannot pay for the {CONFIRMING_EPISODES} whole episodes that would confirm "
                "target_return, so it does not stop the run."
            )

    def challenge(
        self, model: Trainee, evaluate: Evaluate, room: float, episodes: float, is_late: Callable[[], bool] = bool
    ) -> Verdict:
        """The verdict on the present policy, which stays in the model whoever wins. :param episodes: the most of each side"""
        assert self.best is not None
        sides, end = (self.best, keep(model)), model.num_simulator_steps + room
        verdict = Verdict(new_verdict(1000 * (self.calls + 1)), model.plan.limits or {})

        def play(side: int, seed: int) -> np.ndarray:
            left, usual = end - model.num_simulator_steps, self.episode_steps(model) * model.env.num_envs
            put_back(model, sides[side])
            scores, has_given_up = self._round(
                model, evaluate, left / 2 if verdict.is_even else left, model.env.num_envs, seed
            )
            if has_given_up or (not len(scores.returns) and scores.steps >= PATIENCE * usual > 0):
                return np.array([[-math.inf, *[0] * len(verdict.names)]])
            if not len(scores.returns):
                raise OutOfRoom
            return np.column_stack([scores.returns, _costs_of(scores)])

        try:
            while not verdict.is_settled and verdict.episodes < episodes and not (verdict.can_tell and is_late()):
                verdict.play_next(play)
        except OutOfRoom:
            pass
        finally:
            put_back(model, sides[CHALLENGER])
        self.best = sides[verdict.winner]
        if verdict.can_tell or not self.best_costs:
            self.best_costs = verdict.winners_costs()
        if verdict.episodes and not verdict.has_failed(INCUMBENT):
            self.best_score = float(verdict.results(verdict.winner)[:, 0].mean())
        log_verdict(model.logger, verdict)
        return verdict

    def _play(self, model: Trainee, evaluate: Evaluate, room: float, episodes: int) -> Scores | None:
        """As many whole episodes as there is room for, which may be none. None if the evaluation came to nothing."""
        end, played = model.num_simulator_steps + room, list[Scores]()
        at_once = episodes if room == math.inf else model.env.num_envs
        for done in range(0, episodes, at_once):
            before = model.num_simulator_steps
            try:
                scores, has_given_up = self._round(
                    model, evaluate, end - before, min(at_once, episodes - done), self.calls + 1
                )
            except OutOfRoom:
                return None
            if has_given_up:
                return None
            if not len(scores.returns):
                break
            played.append(scores)
            if model.num_simulator_steps == before:  # Array code plays many, and for nothing.
                break
        if not played:
            return Scores(np.zeros(0), np.zeros(0), 0)
        returns, lengths, steps, _ = zip(*played, strict=True)
        return Scores(np.concatenate(returns), np.concatenate(lengths), sum(steps), np.vstack([*map(_costs_of, played)]))

    def _round(self, model: Trainee, evaluate: Evaluate, room: float, episodes: int, seed: int) -> tuple[Scores, bool]:
        """:return: the scores, which are none if there was no room, and whether an episode went on for too long"""
        n_envs, before = model.env.num_envs, model.num_simulator_steps
        if room < n_envs * max(self.episode_steps(model), 1):
            return Scores(np.zeros(0), np.zeros(0), 0), False
        longest = max(LONGEST_EPISODE * (10 if self.has_goal else 1), before // 10)
        self.calls += 1
        scores = evaluate(episodes, int(min(longest, room / n_envs)), seed)
        self.spent += self.next_cost if scores is None else scores.steps
        if scores is None:
            raise OutOfRoom
        if room < math.inf and len(scores.returns):
            self.round_cost = model.num_simulator_steps - before
        has_given_up = not len(scores.returns) and room / n_envs >= longest
        if has_given_up:
            self._warn(
                f"An episode of an evaluation had not ended after {longest:,} steps. Such a policy gets no point on the "
                "curve, and neither target_return nor keep_best can go by it. Wrap the env in a TimeLimit."
            )
        return scores, has_given_up

    def episode_steps(self, model: Trainee) -> float:
        """The usual steps of one, or 0 if nothing tells."""
        lengths = [each["l"] for each in model.ep_info_buffer or () if "l" in each]
        usual = max(self.round_cost / model.env.num_envs, float(np.mean(lengths)) if lengths else 0)
        return usual or time_limit_of(model.env)

    def _warn(self, message: str) -> None:
        if not self.has_warned:
            warnings.warn(message, stacklevel=2)
        self.has_warned = True


def _costs_of(scores: Scores) -> np.ndarray:
    return scores.costs if len(scores.costs) else np.zeros((len(scores.returns), 0))


def record(logger: Logger, scores: Scores, limits: dict[str, float] | None = None) -> None:
    logger.record(REWARD, float(np.mean(scores.returns)))
    logger.record(LENGTH, float(np.mean(scores.lengths)))
    for name, costs in zip(limits or (), scores.costs.T, strict=False):
        logger.record(f"limits/{name}/policy_cost", float(costs.mean()))


def plot_by_simulator_steps(logger: Logger, simulator_steps: int) -> None:
    """SB3's logger has one x axis for all keys, so this goes straight to TensorBoard. Call it before a dump."""
    for output in logger.output_formats:
        if isinstance(output, TensorBoardOutputFormat) and REWARD in logger.name_to_value:
            output.writer.add_scalar("by_simulator_steps/policy_mean_reward", logger.name_to_value[REWARD], simulator_steps)


def plot_costs_beside_limits(logger: Logger, limits: dict[str, float]) -> None:
    """In TensorBoard's tab of custom scalars, each in one chart."""
    charts = {name: ["Multiline", [f"^limits/{re.escape(name)}/(cost|policy_cost|limit)$"]] for name in limits}
    for output in logger.output_formats if charts else ():
        if isinstance(output, TensorBoardOutputFormat):
            output.writer.add_custom_scalars({"limits": charts})
