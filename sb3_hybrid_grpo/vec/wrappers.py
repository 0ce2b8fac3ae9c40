"""Looking through Gymnasium's and SB3's wrappers."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.vector import VectorEnv, VectorWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.vec.observations import as_number

# They watch or record, and hand on observations, rewards and flags as they are.
OBSERVERS = (
    Monitor,
    wrappers.RecordVideo,
    wrappers.RecordEpisodeStatistics,
    wrappers.RenderCollection,
    wrappers.HumanRendering,
    wrappers.PassiveEnvChecker,
    wrappers.OrderEnforcing,
)
VECTOR_OBSERVERS = (wrappers.vector.RecordEpisodeStatistics, wrappers.vector.RecordVideo, wrappers.vector.HumanRendering)


def steps_like(venv: VecEnv, kinds: Iterable[type]) -> bool:
    """Whether a VecEnv is one of these, or a subclass that leaves the stepping alone."""
    methods = ("step", "step_async", "step_wait")
    return any(all(getattr(type(venv), name) is getattr(kind, name) for name in methods) for kind in kinds)


def layers(env: gym.Env | VectorEnv) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper | VectorWrapper) else [env]


def vec_wrappers(venv: VecEnv) -> list[VecEnvWrapper]:
    """From the outside in."""
    return [venv, *vec_wrappers(venv.venv)] if isinstance(venv, VecEnvWrapper) else []


def is_envpool(env: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "envpool" for kind in type(env).__mro__)


def name_of(env: gym.Env) -> str:
    spec = env.unwrapped.spec
    return spec.id if spec else type(env.unwrapped).__name__


def is_observer(layer: gym.Env) -> bool:
    return "step" not in vars(layer) and any(type(layer).step is kind.step for kind in OBSERVERS)


def is_time_limit(layer: gym.Env) -> bool:
    """By name, since importing rl-zoo replaces Gymnasium's class with its own."""
    kind = type(layer)
    return f"{kind.__module__}.{kind.__name__}" in (
        "gymnasium.wrappers.common.TimeLimit",
        "rl_zoo3.gym_patches.PatchedTimeLimit",
    )


def time_limit(env: gym.Env) -> int:
    """0 if it has none."""
    return min([vars(layer)["_max_episode_steps"] for layer in layers(env) if is_time_limit(layer)], default=0)


def _step(env: gym.Env, action: Any) -> Any:
    """Looked up at each call, since an evaluation may hook it after the bypass has begun."""
    return env.step(action)


def _reset(env: gym.Env, **kwargs: Any) -> Any:
    return env.reset(**kwargs)


class Tally:
    """Stands in for a Monitor: it reports each episode that it has seen whole, and records nothing."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.episode: dict[str, float] | None = None

    def reset(self, **kwargs: Any) -> Any:
        self.episode = {"r": 0.0, "l": 0}
        return self.monitor.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.monitor.env.step(action)
        if (episode := self.episode) is not None:
            episode["r"] += as_number(reward)
            episode["l"] += 1
            if terminated or truncated:
                info, self.episode = {**info, "episode": episode}, None
        return observation, reward, terminated, truncated, info


def monitor_of(env: gym.Env) -> Any:
    """The one that ``evaluate_policy`` goes by, if any."""
    return next((layer for layer in layers(env) if isinstance(layer, Monitor)), None)


@contextmanager
def observers_bypassed(env: gym.Env, tally: Tally | None = None) -> Iterator[None]:
    """Let ``step`` and ``reset`` pass straight through the wrappers that only watch, so that they record nothing."""
    with ExitStack() as stack:
        for layer in reversed(layers(env)):
            if tally is not None and layer is tally.monitor and is_observer(layer):
                stack.enter_context(overridden(layer, step=tally.step, reset=tally.reset))
            elif isinstance(layer, gym.Wrapper) and is_observer(layer):
                stack.enter_context(overridden(layer, step=partial(_step, layer.env), reset=partial(_reset, layer.env)))
        yield
