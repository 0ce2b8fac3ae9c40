"""How a finished episode is scored."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_hybrid_grpo.common.config import import_object
from sb3_hybrid_grpo.data import Episode
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.options import EpisodeOptions, Success


def _unpacked(result: Any) -> Any:
    """The element of a tensor, an array or a list that has just one."""
    if isinstance(result, list | tuple) and len(result) == 1:
        return _unpacked(result[0])
    return result.item() if isinstance(result, np.ndarray | th.Tensor) and math.prod(result.shape) == 1 else result


def succeeded(episode: Episode, success: Success) -> bool:
    """:param success: "terminated", a key of the last step's info, a threshold on the return, or a function"""
    if callable(success):
        return bool(_unpacked(success(episode)))
    if success == "terminated":
        return episode.terminated
    if isinstance(success, str):
        if success not in episode.infos[-1]:
            raise OptionError(
                f"success={success!r} is not a key of the last step's info, which has {sorted(episode.infos[-1])}. "
                f"If the env sets it only on success, pass success=lambda episode: {success!r} in episode.infos[-1]."
            )
        return bool(episode.infos[-1][success])
    return bool(episode.rewards.sum() >= success)


def by_name(functions: Sequence[Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """Under the names that the logs show."""
    names = [getattr(getattr(each, "func", each), "__name__", type(each).__name__).strip("<>") for each in functions]
    names = [name if names.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(names)]
    return dict(zip(names, functions, strict=True))


def finite_score(score: Any, name: str, where: str = "") -> float:
    score = _unpacked(score)
    if not isinstance(score, int | float | np.number | np.bool_) or not math.isfinite(score):
        raise ValueError(f"The reward function {name} returned {score!r}{where}; it must return one finite number.")
    return float(score)


class Judge:
    """The outcome is the weighted sum of ``reward_funcs`` if there are any, else success as 0 or 1, else the return."""

    def __init__(self, options: EpisodeOptions) -> None:
        self.success = options.success
        reward_funcs = [import_object(each) if isinstance(each, str) else each for each in options.reward_funcs or ()]
        self.functions = by_name(reward_funcs)
        self.weights = options.reward_weights or [1.0] * len(reward_funcs)

    def __call__(self, episode: Episode) -> tuple[float, bool | None, dict[str, float]]:
        """:return: the outcome, whether it was a success if that is known, and the score of each reward function"""
        won = None if self.success is None else succeeded(episode, self.success)
        scores = {name: finite_score(function(episode), name) for name, function in self.functions.items()}
        if scores:
            outcome = float(np.dot(list(scores.values()), self.weights))
        else:
            outcome = float(episode.rewards.sum() if won is None else won)
        if won is None and "is_success" in episode.infos[-1]:
            won = bool(episode.infos[-1]["is_success"])
        return outcome, won, scores
