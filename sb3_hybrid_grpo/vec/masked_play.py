"""Bringing masks to ``predict`` in loops that know nothing of them, such as ``EvalCallback``'s and rl-zoo's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.vec.masks import VecMasks

#: The env that ``predict`` is being called for, where the caller passes no masks.
PLAYED_ENV: ContextVar[VecEnv | None] = ContextVar("played_env", default=None)


def mask_arguments(model: Any, venv: VecEnv) -> dict[str, Any]:
    """What ``predict`` needs besides the observation, for a model of any algorithm."""
    masked = getattr(model, "use_masking", None) or type(model.policy).__module__.startswith("sb3_contrib.common.maskable")
    return {"action_masks": VecMasks(venv)("In an evaluation")} if masked else {}


def _within(callback: BaseCallback) -> Iterator[BaseCallback]:
    yield callback
    for child in [*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)]:
        if isinstance(child, BaseCallback):
            yield from _within(child)


def _playing(venv: VecEnv, on_step: Callable[[], bool]) -> bool:
    token = PLAYED_ENV.set(venv)
    try:
        return on_step()
    finally:
        PLAYED_ENV.reset(token)


@contextmanager
def masked_evaluations(callback: BaseCallback) -> Iterator[None]:
    """sb3-contrib's ``MaskableEvalCallback`` decides for itself."""
    with ExitStack() as stack:
        for each in _within(callback):
            if isinstance(each, EvalCallback) and not hasattr(each, "use_masking"):
                stack.enter_context(overridden(each, _on_step=partial(_playing, each.eval_env, each._on_step)))  # type: ignore[arg-type]
        yield
