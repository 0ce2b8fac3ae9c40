"""The return of the present policy as a run goes on, and what follows from it: stopping at a target, and keeping the best."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat

from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.run.normalizers import read_statistics, write_statistics
from sb3_hybrid_grpo.run.trainee import Evaluate, Trainee

REWARD, LENGTH = "eval/policy_mean_reward", "eval/policy_mean_ep_length"
# Evaluations take this many steps for each of training, which keeps them under a tenth of the time.
SHARE = 0.06
# The episodes of a point, and the fresh ones that confirm a target or a new best.
EPISODES, CONFIRMING_EPISODES = 5, 20
FIRST_COST = 1000
# Where an env has no TimeLimit, an episode is given up after this many steps, or ten times as many if a goal depends on it.
LONGEST_EPISODE = 10_000


class Curve:
    """Its attributes are plain data, which a checkpoint holds."""

    def __init__(self, target_return: float | None = None, keep_best: bool = False) -> None:
        self.target_return, self.keep_best = target_return, keep_best
        self.reached = self.has_warned = False
        self.spent, self.next_cost, self.calls = 0, FIRST_COST, 0
        self.best_score = -np.inf
        self.best: dict[str, Any] | None = None
        self.evaluated_at = -1

    @property
    def has_goal(self) -> bool:
        return self.target_return is not None or self.keep_best

    def update(self, model: Trainee, evaluate: Evaluate, steps_trained: int, last: bool) -> None:
        """Add a point if training has paid for one, and at the end of a run that has had any or has a goal."""
        due = SHARE * steps_trained - self.spent >= self.next_cost or (last and (self.spent > 0 or self.has_goal))
        if not due or self.reached or self.evaluated_at == model.n_updates:
            return
        self.evaluated_at = model.n_updates
        if (scores := self._play(model, evaluate, EPISODES)) is None:
            return
        self.next_cost, mean = scores.steps, scores.returns.mean()
        hopeful = self.target_return is not None and mean >= self.target_return
        if hopeful or (self.keep_best and (mean > self.best_score or last)):
            # On fresh episodes, since those that raised the hope were more likely lucky than not.
            scores = self._confirm(model, evaluate, hopeful) or scores
        record(model.logger, scores.returns, scores.lengths)

    def _play(self, model: Trainee, evaluate: Evaluate, episodes: int) -> Scores | None:
        self.calls += 1
        longest = max(LONGEST_EPISODE * (10 if self.has_goal else 1), model.num_simulator_steps // 10)
        scores = evaluate(episodes, longest, self.calls)
        self.spent += self.next_cost if scores is None else scores.steps
        if scores is not None and not len(scores.returns):
            if not self.has_warned:
                warnings.warn(
                    f"An episode of an evaluation had not ended after {longest:,} steps. Such a policy gets no point on the "
                    "curve, and neither target_return nor keep_best can go by it. Wrap the env in a TimeLimit.",
                    stacklevel=2,
                )
            self.has_warned = True
            return None
        return scores

    def _confirm(self, model: Trainee, evaluate: Evaluate, hopeful: bool) -> Scores | None:
        scores = self._play(model, evaluate, CONFIRMING_EPISODES if hopeful else 2 * EPISODES)
        if scores is not None:
            mean = float(scores.returns.mean())
            self.reached = hopeful and self.target_return is not None and mean >= self.target_return
            if self.keep_best and (mean >= self.best_score or self.reached):
                self.best_score, self.best = mean, keep(model)
        return scores

    def restore_best(self, model: Trainee) -> None:
        if self.best is not None:
            put_back(model, self.best)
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
