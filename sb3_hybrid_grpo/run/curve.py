"""The return of the present policy as a run goes on, and what follows from it: stopping at a target, and keeping the best."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat

from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.run.normalizers import read_statistics, write_statistics
from sb3_hybrid_grpo.run.trainee import Evaluate, Trainee
from sb3_hybrid_grpo.vec.workers import time_limit_of

REWARD, LENGTH = "eval/policy_mean_reward", "eval/policy_mean_ep_length"
# Evaluations take this many steps for each of training, which keeps them under a tenth of the time.
SHARE = 0.06
# The episodes of a point, and the fresh ones that confirm a target or a new best.
EPISODES, CONFIRMING_EPISODES = 5, 20
FIRST_COST = 1000
# Where an env has no TimeLimit, an episode is given up after this many steps, or ten times as many if a goal depends on it.
LONGEST_EPISODE = 10_000

#: From a number of episodes to their scores.
Play = Callable[[int], Scores | None]


class Curve:
    """Its attributes are plain data, which a checkpoint holds."""

    def __init__(self, target_return: float | None = None, keep_best: bool = False) -> None:
        self.target_return, self.keep_best = target_return, keep_best
        self.reached = self.has_warned = self.has_point = False
        self.spent, self.next_cost, self.calls = 0, FIRST_COST, 0
        self.best_score = -np.inf
        self.best: dict[str, Any] | None = None
        self.evaluated_at = -1
        self.round_cost = 0.0  # the simulator steps that an episode in each env has last taken

    @property
    def has_goal(self) -> bool:
        return self.target_return is not None or self.keep_best

    def update(self, model: Trainee, evaluate: Evaluate, steps_trained: int, last: bool, room: Callable[[], float]) -> None:
        """Add a point if training has paid for one, and at the end of a run that has had any or has a goal.

        :param room: gives the simulator steps that one scoring may take
        """
        due = SHARE * steps_trained - self.spent >= self.next_cost or (last and (self.spent > 0 or self.has_goal))
        if not due or self.reached or self.evaluated_at == model.n_updates:
            return
        self.evaluated_at = model.n_updates
        play = partial(self._play, model, evaluate, room)
        if last and self.keep_best:  # It is a candidate whatever a first look would show.
            scores = self._confirm(model, play, hopeful=self.target_return is not None)
        else:
            scores = self._look(model, play)
        if scores is not None and len(scores.returns):
            self.has_point = True
            record(model.logger, scores.returns, scores.lengths)
        elif scores is not None and last and (self.keep_best or not self.has_point):
            self._warn(
                "The run's simulator_steps cannot pay for whole episodes to score a policy, so neither keep_best nor "
                "target_return can go by it. Under keep_best the run ends on the best policy that has a score, or else on "
                "the clone or pretrained model that it began with, if any. Give it more simulator_steps."
            )

    def _look(self, model: Trainee, play: Play) -> Scores | None:
        scores = play(EPISODES)
        if scores is None or not len(scores.returns):
            return scores
        self.next_cost, mean = scores.steps, scores.returns.mean()
        hopeful = self.target_return is not None and mean >= self.target_return
        if hopeful or (self.keep_best and mean > self.best_score):
            # On fresh episodes, since those that raised the hope were more likely lucky than not.
            fresh = self._confirm(model, play, hopeful)
            if fresh is not None and len(fresh.returns):
                return fresh
        return scores

    def _confirm(self, model: Trainee, play: Play, hopeful: bool) -> Scores | None:
        scores = play(CONFIRMING_EPISODES if hopeful else 2 * EPISODES)
        if scores is not None and len(scores.returns):
            mean = float(scores.returns.mean())
            is_above = hopeful and self.target_return is not None and mean >= self.target_return
            self.reached = is_above and len(scores.returns) >= CONFIRMING_EPISODES
            if is_above and not self.reached:
                self._warn(
                    f"The run's simulator_steps cannot pay for the {CONFIRMING_EPISODES} whole episodes that would confirm "
                    "target_return, so it does not stop the run."
                )
            if self.keep_best and (mean >= self.best_score or self.reached):
                self.best_score, self.best = mean, keep(model)
        return scores

    def _play(self, model: Trainee, evaluate: Evaluate, room: Callable[[], float], episodes: int) -> Scores | None:
        """As many whole episodes as there is room for, which may be none. None if the evaluation came to nothing."""
        longest = max(LONGEST_EPISODE * (10 if self.has_goal else 1), model.num_simulator_steps // 10)
        n_envs, end = model.env.num_envs, model.num_simulator_steps + room()
        at_once, played = episodes if end == math.inf else n_envs, [Scores(np.zeros(0), np.zeros(0), 0)]
        for done in range(0, episodes, at_once):
            before = model.num_simulator_steps
            if before + max(self._round_costs(model)[1], n_envs) > end:
                break
            self.calls += 1
            affordable = int(min(longest, (end - before) / n_envs))
            scores = evaluate(min(at_once, episodes - done), affordable, self.calls)
            self.spent += self.next_cost if scores is None else scores.steps
            if scores is None:
                return None
            if not len(scores.returns) and affordable == longest:
                self._warn(
                    f"An episode of an evaluation had not ended after {longest:,} steps. Such a policy gets no point on the "
                    "curve, and neither target_return nor keep_best can go by it. Wrap the env in a TimeLimit."
                )
                return None
            played.append(scores)
            if end < math.inf:
                self.round_cost = model.num_simulator_steps - before
            if not len(scores.returns) or model.num_simulator_steps == before:  # Array code plays many, and for nothing.
                break
        returns, lengths, steps = zip(*played, strict=True)
        return Scores(np.concatenate(returns), np.concatenate(lengths), sum(steps))

    def cost_of_last_score(self, model: Trainee, most: float) -> int:
        """The simulator steps to keep for the end of the run. None are kept if they would pay for no whole episodes."""
        usual, worst = self._round_costs(model)
        rounds = math.ceil(2 * EPISODES / model.env.num_envs)
        return 0 if worst > most else int(min((rounds - 1) * usual + worst, most) or most)

    def _round_costs(self, model: Trainee) -> tuple[float, float]:
        """Of an episode in each env: the usual steps, or 0 if none has ended yet, and those that must be there to begin."""
        lengths = [each["l"] for each in model.ep_info_buffer or () if "l" in each]
        usual = max(self.round_cost, model.env.num_envs * float(np.mean(lengths)) if lengths else 0)
        worst = max(usual, model.env.num_envs * time_limit_of(model.env))
        return usual or worst, worst

    def _warn(self, message: str) -> None:
        if not self.has_warned:
            warnings.warn(message, stacklevel=2)
        self.has_warned = True

    def restore_best(self, model: Trainee) -> None:
        if self.best is not None:
            put_back(model, self.best)
        if self.best_score > -np.inf:
            model.logger.record("eval/best_policy_mean_reward", self.best_score)


def keep(model: Trainee) -> dict[str, Any]:
    """The policy's weights, and the statistics by which the env normalises its observations."""
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in model.policy.state_dict().items()}
    return {"weights": weights, **read_statistics(model.env)}


def put_back(model: Trainee, kept: dict[str, Any]) -> None:
    model.policy.load_state_dict(kept["weights"])
    write_statistics(model.env, kept)


def record(logger: Logger, returns: np.ndarray, lengths: np.ndarray) -> None:
    logger.record(REWARD, float(np.mean(returns)))
    logger.record(LENGTH, float(np.mean(lengths)))


def plot_by_simulator_steps(logger: Logger, simulator_steps: int) -> None:
    """SB3's logger has one x axis for all keys, so this goes straight to TensorBoard. Call it before a dump."""
    for output in logger.output_formats:
        if isinstance(output, TensorBoardOutputFormat) and REWARD in logger.name_to_value:
            output.writer.add_scalar("by_simulator_steps/policy_mean_reward", logger.name_to_value[REWARD], simulator_steps)
