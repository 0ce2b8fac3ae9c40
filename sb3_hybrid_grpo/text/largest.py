"""Naming the largest of three numbers: a task with a checkable answer, and prompts that training never sees."""

import re
from typing import Literal

import numpy as np

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.text.env import TextEnv

ROWS, HELD_OUT = 5000, 500


def first_number(completion: str) -> int | None:
    match = re.search(r"\d+", completion)
    return None if match is None else int(match[0])


def correct(completion: str, numbers: list[int]) -> float:
    return float(first_number(completion) == max(numbers))


def one_of_them(completion: str, numbers: list[int]) -> float:
    """The format. A policy that knew only this would be right one time in three."""
    return float(first_number(completion) in numbers)


class LargestEnv(TextEnv):
    """Prompts such as "Largest of 23, 71, 45:". The first number of a completion is its answer, and earns 1 if it is right.

    :param split: "train", or "test" for sets of numbers that training has in no order
    :param max_new_tokens: as for ``TextEnv``
    """

    def __init__(self, split: Literal["train", "test"] = "train", max_new_tokens: int = 4) -> None:
        if split not in ("train", "test"):
            raise OptionError(f'split={split!r} is not valid: it must be "train" or "test".')
        rng = np.random.default_rng(0)
        drawn = [rng.choice(np.arange(10, 100), 3, replace=False).tolist() for _ in range(ROWS)]
        sets = list({frozenset(numbers): numbers for numbers in drawn}.values())
        chosen = sets[:HELD_OUT] if split == "test" else sets[HELD_OUT:]
        rows = [{"prompt": "Largest of {}, {}, {}:".format(*numbers), "numbers": numbers} for numbers in chosen]
        # The second earns nothing, and is there to be logged.
        super().__init__(rows, [correct, one_of_them], max_new_tokens, reward_weights=[1, 0])
