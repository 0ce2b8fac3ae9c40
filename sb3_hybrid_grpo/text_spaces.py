"""The spaces of an env whose observations are prompts and whose actions are completions. They need no language model."""

from typing import Any

import numpy as np
from gymnasium import spaces

Prompt = str | list[dict[str, Any]]
POLICY = "CausalLMPolicy"
# The default length of a run.
DEFAULT_COMPLETIONS = 10_000


def is_prompt(value: Any) -> bool:
    """Plain text, or the messages of a chat."""
    is_chat = isinstance(value, list) and all(isinstance(each, dict) and {"role", "content"} <= each.keys() for each in value)
    return (isinstance(value, str) or is_chat) and len(value) > 0


def as_prompt(value: Any) -> Any:
    """Parquet and pandas give a chat as an array of messages."""
    return list(value) if isinstance(value, np.ndarray | tuple) else value


class Prompts(spaces.Space):
    """Gymnasium's ``Text`` has no shape, without which a VecEnv cannot hold it."""

    def __init__(self) -> None:
        super().__init__((), object)

    def contains(self, x: Any) -> bool:
        return is_prompt(x)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return str(self.np_random.integers(100))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __repr__(self) -> str:
        return "Prompts()"


class Completions(Prompts):
    """Any two are equal, so that a model can go on with longer or shorter completions."""

    def __init__(self, max_new_tokens: int) -> None:
        super().__init__()
        self.max_new_tokens = max_new_tokens

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def __repr__(self) -> str:
        return f"Completions({self.max_new_tokens})"


def is_text(space: Any) -> bool:
    return isinstance(space, Prompts)
