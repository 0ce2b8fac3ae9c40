"""Prompts and their reward functions as a Gymnasium env."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_hybrid_grpo.collect.episodes.judge import by_name
from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.text.rewards import Answer, Reward
from sb3_hybrid_grpo.text_spaces import Completions, Prompt, Prompts, as_prompt, is_prompt


class TextEnv(gym.Env):
    """An episode is one step: the observation is a prompt, and the action its completion.

    ``reset(seed=i)`` takes row i, counting around, and a reset with no seed a random row.
    ``info["is_success"]`` says whether the first reward function gave at least 1.

    :param rows: dicts, or a ``datasets.Dataset``. Each has a "prompt": text, or messages with a "role" and a "content".
    :param reward: a function ``reward(completion, **row)`` that returns a number, or a list of them. It need name only the
        columns that it uses. One that is written for TRL gets lists for a whole rollout. Either kind may be async.
    :param max_new_tokens: a completion is cut here
    :param reward_weights: one for each function; by default all 1
    """

    def __init__(
        self,
        rows: Sequence[Mapping[str, Any]],
        reward: Callable[..., float] | Sequence[Callable[..., float]],
        max_new_tokens: int = 16,
        reward_weights: Sequence[float] | None = None,
    ) -> None:
        functions = [reward] if callable(reward) else reward
        if not (isinstance(functions, list | tuple) and functions and all(map(callable, functions))):
            raise OptionError(f"reward={reward!r} is not valid: it must be a function, or a list of them.")
        if isinstance(rows, Mapping | str) or not hasattr(rows, "__len__") or not len(rows):
            raise OptionError(
                "rows must be a list of dicts or a Dataset, with at least one row. Of a DatasetDict, take one split."
            )
        self.rows, self.functions = rows, by_name(functions)
        self.weights = config.parse("reward_weights", reward_weights, config.NUMBERS.or_none()) or [1.0] * len(functions)
        if len(self.weights) != len(functions):
            raise OptionError(f"There are {len(self.weights)} reward_weights for {len(functions)} reward functions.")
        self.observation_space = Prompts()
        self.action_space = Completions(config.parse("max_new_tokens", max_new_tokens, config.integer(1)))
        self._rewards = [Reward(*pair) for pair in self.functions.items()]
        self._ahead: dict[tuple[int, str], list[dict[str, float]]] = {}
        #: The row with the most text in its prompt, which is tried against the model's context before training.
        self.longest_prompt = max(map(self._checked_prompt, range(len(rows)), rows), key=lambda prompt: len(str(prompt)))

    @property
    def task(self) -> dict[str, Any]:
        """What a checkpoint tells one task from another by."""
        digest = functools.reduce(lambda value, row: zlib.crc32(repr(row["prompt"]).encode(), value), self.rows, 0)
        return {"prompts": digest, "rewards": dict(zip(self.functions, self.weights, strict=True))}

    def _checked_prompt(self, index: int, row: Any) -> Prompt:
        if not isinstance(row, Mapping):
            raise OptionError(f'Row {index} is {row!r:.80}. It must be a dict with a "prompt".')
        needs = {"prompt": "TextEnv"} | {
            column: f"the reward function {reward.name}" for reward in self._rewards for column in reward.needs
        }
        for column, user in needs.items():
            if column not in row:
                raise OptionError(
                    f"Row {index} has no column {column!r}, which {user} needs. It has {', '.join(map(str, row))}."
                )
        if not is_prompt(prompt := as_prompt(row["prompt"])):
            raise OptionError(
                f"The prompt of row {index} is {row['prompt']!r:.80}. "
                'It must be some text, or messages with "role" and "content".'
            )
        return prompt

    def _row(self, index: int) -> dict[str, Any]:
        return {**(row := self.rows[index]), "prompt": as_prompt(row["prompt"])}

    def score_ahead(self, completions: Sequence[tuple[int, str]]) -> None:
        """Call the functions that take lists, once for all the steps to come.

        :param completions: for each, the seed of its reset and its text
        :meta private:
        """
        self._ahead = {}
        rewards = [each for each in self._rewards if each.takes_lists]
        if not rewards:
            return
        answers = [Answer(seed % len(self.rows), self._row(seed % len(self.rows)), text) for seed, text in completions]
        scores = np.array([reward(answers) for reward in rewards], float).T
        if len(rewards) == len(self._rewards):
            scores = _with_unscored_as_average(scores, np.array([answer.index for answer in answers]))
        for answer, row in zip(answers, np.nan_to_num(scores).tolist(), strict=True):
            by_function = {reward.name: score for reward, score in zip(rewards, row, strict=True)}
            self._ahead.setdefault((answer.index, answer.text), []).append(by_function)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Prompt, dict[str, Any]]:
        super().reset(seed=seed)
        self.index = int(self.np_random.integers(len(self.rows))) if seed is None else seed % len(self.rows)
        self.row = self._row(self.index)
        return self.row["prompt"], {}

    def step(self, action: str) -> tuple[Prompt, float, bool, bool, dict[str, Any]]:
        waiting, answer = self._ahead.get((self.index, action)), Answer(self.index, self.row, action)
        known = waiting.pop(0) if waiting else {}
        scores = {each.name: known[each.name] if each.name in known else each([answer])[0] or 0.0 for each in self._rewards}
        values = list(scores.values())
        reward = sum(weight * value for weight, value in zip(self.weights, values, strict=True))
        return self.row["prompt"], reward, True, False, {"is_success": values[0] >= 1, "rewards": scores}


def _with_unscored_as_average(scores: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """A completion that no function has scored gets the mean of its prompt's others, and so no advantage, as in TRL.

    :param scores: shape (completions, functions), with NaN where a function gave None
    :param prompts: the row of each completion
    """
    scored, filled = ~np.isnan(scores).all(axis=1), np.nan_to_num(scores)
    for place in np.flatnonzero(~scored):
        others = filled[scored & (prompts == prompts[place])]
        filled[place] = others.mean(axis=0) if len(others) else 0
    return filled
