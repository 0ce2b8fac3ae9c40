"""Prompts and their reward functions as a Gymnasium env."""

import functools
import inspect
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym

from sb3_hybrid_grpo.collect.judge import by_name, finite_score
from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.text_spaces import Completions, Prompt, Prompts, is_prompt


class TextEnv(gym.Env):
    """An episode is one step: the observation is a prompt, and the action its completion.

    ``reset(seed=i)`` takes row i, counting around, and a reset with no seed a random row.
    ``info["is_success"]`` says whether the first reward function gave at least 1.

    :param rows: dicts, or a ``datasets.Dataset``. Each has a "prompt": text, or messages with a "role" and a "content".
    :param reward: a function ``reward(completion, **row)`` that returns a number, or a list of them.
        It need name only the columns that it uses.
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
        self._parameters = {name: list(inspect.signature(each).parameters.values()) for name, each in self.functions.items()}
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
            each.name: f"the reward function {name}"
            for name, parameters in self._parameters.items()
            for each in parameters[1:]
            if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        }
        for column, user in needs.items():
            if column not in row:
                raise OptionError(
                    f"Row {index} has no column {column!r}, which {user} needs. It has {', '.join(map(str, row))}."
                )
        if not is_prompt(row["prompt"]):
            raise OptionError(
                f"The prompt of row {index} is {row['prompt']!r:.80}. "
                'It must be some text, or messages with "role" and "content".'
            )
        return row["prompt"]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Prompt, dict[str, Any]]:
        super().reset(seed=seed)
        self.index = int(self.np_random.integers(len(self.rows))) if seed is None else seed % len(self.rows)
        self.row = self.rows[self.index]
        return self.row["prompt"], {}

    def step(self, action: str) -> tuple[Prompt, float, bool, bool, dict[str, Any]]:
        scores = {name: self._score(name, action) for name in self.functions}
        values = list(scores.values())
        reward = sum(weight * value for weight, value in zip(self.weights, values, strict=True))
        return self.row["prompt"], reward, True, False, {"is_success": values[0] >= 1, "rewards": scores}

    def _score(self, name: str, completion: str) -> float:
        first, *parameters = self._parameters[name]
        wanted = self.row if any(each.kind is each.VAR_KEYWORD for each in parameters) else [each.name for each in parameters]
        # The first argument is ours, and many datasets have a column of that name too.
        columns = {key: self.row[key] for key in wanted if key in self.row and key != first.name}
        return finite_score(self.functions[name](completion, **columns), name, f" for {completion!r} in row {self.index}")
