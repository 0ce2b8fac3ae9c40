"""Giving a VecEnv's automatic resets a seed, and cutting endless episodes.

Both happen beside each env, so every wrapper sees ordinary episodes, with one reset each.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.common import randomness
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.vec.observations import arrays, as_batch
from sb3_hybrid_grpo.vec.workers import is_reachable, vec_env_name
from sb3_hybrid_grpo.vec.wrappers import layers, time_limit

DEFAULT_MAX_EPISODE_STEPS = 1000


def no_equal_starts(cause: str) -> OptionError:
    return OptionError(
        f"The episodes of a group need the same start, but {cause}. HybridGRPO needs no such thing, and nor does "
        "MaxRL(critic=True)."
    )


def require_reachable(venv: VecEnv) -> None:
    if not is_reachable(venv):
        raise no_equal_starts(f"{vec_env_name(venv)} has no way to seed each reset. Use a DummyVecEnv or a SubprocVecEnv")


class Starter:
    def __init__(self, env: gym.Env) -> None:
        self.env, self.hooks = env, ExitStack()
        self.seed: int | None = None
        self.first_start: bytes | None = None
        self.elapsed = self.repeats = self.mismatches = self.cuts = 0

    def install(self, max_steps: int | None) -> int:
        """:return: the length at which episodes are cut"""
        chain, limit = layers(self.env), time_limit(self.env)
        # Running statistics show one start differently each time, so starts are compared below them.
        raw = next((layer.env for layer in reversed(chain) if isinstance(layer, gym.wrappers.NormalizeObservation)), self.env)
        self.hooks.enter_context(overridden(raw, reset=partial(self._compare, raw.reset, raw.observation_space)))
        self._reset = self.env.reset
        self.hooks.enter_context(overridden(self.env, reset=self.reset))
        if limit and max_steps is None:
            return limit
        self.max_steps = max_steps or DEFAULT_MAX_EPISODE_STEPS
        # The cut is made below Monitor, so that it records the episode, but counted outside, past any frame skip.
        inner = next((layer.env for layer in reversed(chain) if isinstance(layer, Monitor)), self.env)
        self.hooks.enter_context(overridden(inner, step=partial(self._cut, inner.step)))
        self.hooks.enter_context(overridden(self.env, step=partial(self._count, self.env.step)))
        return min(self.max_steps, limit or self.max_steps)

    def remove(self) -> None:
        self.hooks.close()

    def set_seed(self, seed: int) -> None:
        """Every reset from now on takes this seed."""
        self.seed, self.first_start = seed, None

    def reset(self, *, seed: int | None = None, **kwargs: Any) -> Any:
        self.elapsed = 0
        if self.seed is None:
            return self._reset(seed=seed, **kwargs)
        # An env that seeds torch would make the policy draw the same actions in every episode of a group.
        with randomness.preserved(randomness.torch_generators()):
            return self._reset(seed=self.seed, **kwargs)

    def _compare(self, reset: Callable[..., Any], space: gym.Space, **kwargs: Any) -> Any:
        result = reset(**kwargs)
        start = b"".join(array.tobytes() for array in arrays(as_batch([result[0]], space)))
        if self.first_start is None:
            self.first_start = start
        elif self.seed is not None:
            self.repeats += 1
            self.mismatches += start != self.first_start
        return result

    def _count(self, step: Callable[[Any], Any], action: Any) -> Any:
        self.elapsed += 1
        return step(action)

    def _cut(self, step: Callable[[Any], Any], action: Any) -> Any:
        observation, reward, terminated, truncated, info = step(action)
        if self.elapsed >= self.max_steps and not (terminated or truncated):
            truncated, self.cuts = True, self.cuts + 1
        return observation, reward, terminated, truncated, info

    def counts(self) -> tuple[int, int, int]:
        """How often a seed was used again, how often that gave another first observation, and how many episodes were cut."""
        return self.repeats, self.mismatches, self.cuts
