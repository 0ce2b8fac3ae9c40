"""A few recorded steps from a seed, which tell one env from another by how it behaves."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from sb3_hybrid_grpo.collect.stepping import RealEnvs
from sb3_hybrid_grpo.common import randomness, signals
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.run.normalizers import NAMES
from sb3_hybrid_grpo.run.trainee import Trainee
from sb3_hybrid_grpo.vec.batched import vector_layers
from sb3_hybrid_grpo.vec.masks import split
from sb3_hybrid_grpo.vec.observations import Observations, arrays, count
from sb3_hybrid_grpo.vec.workers import PerEnv, ask_each, is_reachable
from sb3_hybrid_grpo.vec.wrappers import VECTOR_OBSERVERS, is_envpool, layers, observers_bypassed, vec_wrappers

# A probe takes this share of a run's timesteps, within these limits on its steps and on the steps of all envs together.
SHARE, LEAST_STEPS, MOST_STEPS, MOST_ROWS = 0.01, 32, 100, 512
LEAST_VECTOR_STEPS = 4
# An env is another one if it departs from the record in the same way so many times. Chance would vary.
TRIES = 12

#: Plain data: the "seed" of the reset, the "noise_seed" of all other generators, the normalisers' "statistics",
#: the "actions", what was "seen", and whether that "repeats".
Trace = dict[str, Any]


def can_probe(venv: VecEnv) -> bool:
    """Whether it takes a seed at each reset, and can then be given its own random numbers back."""
    chain = vector_layers(venv)
    return is_reachable(venv) or (bool(chain) and not is_envpool(chain[-1]))


def record(model: Trainee, timesteps: int) -> Trace:
    """The policy plays as it would in training, and the same actions are then played again.

    :param timesteps: of the run
    """
    venv = model.env
    least = LEAST_VECTOR_STEPS if vector_layers(venv) else LEAST_STEPS
    steps = min(max(int(SHARE * timesteps / venv.num_envs), least), MOST_STEPS, max(MOST_ROWS // venv.num_envs, 2))
    seed = int(np.random.default_rng(model.seed).integers(2**30))
    first_env = ask_each(venv, _statistics_of_env)[:1]
    statistics = [_statistics(_outer_layers(venv)), *first_env]
    trace: Trace = {"seed": seed, "noise_seed": seed, "statistics": statistics, "actions": []}

    def draw(step: int, inputs: Observations) -> np.ndarray:
        with randomness.preserved(randomness.torch_generators()):
            randomness.reseed(randomness.torch_generators(), seed + step + 1)
            trace["actions"].append(act(model, inputs, deterministic=False))
        return trace["actions"][-1].copy()

    trace["seen"] = _play(model, trace, steps, draw)
    # Rare noise may strike two plays alike, and would then pass for the env. A vector env's steps are too dear for a third.
    trace["repeats"] = all(_same(_replay(model, trace), trace["seen"]) for _ in range(1 if vector_layers(venv) else 2))
    return trace


def departure(model: Trainee, trace: Trace) -> int | None:
    """The step at which the env always departs from a trace that repeats. None if it follows it, or varies by chance."""
    first = _replay(model, trace)
    if _same(first, trace["seen"]) or not all(_same(_replay(model, trace), first) for _ in range(TRIES - 1)):
        return None
    return len(first) - 1


def follows_its_seed_alone(model: Trainee, trace: Trace) -> bool:
    """Whether it repeats also where its other generators differ, as they may from one process to the next."""
    return trace["repeats"] and _same(_replay(model, trace | {"noise_seed": trace["seed"] + 1}), trace["seen"])


def act(model: Trainee, inputs: Observations, deterministic: bool) -> np.ndarray:
    observations, masks = split(inputs)
    starts = np.ones(count(observations), bool)  # A controller has no memory here.
    return model.predict(observations, episode_start=starts, deterministic=deterministic, action_masks=masks)[0]


def _replay(model: Trainee, trace: Trace) -> list[Any]:
    """Up to the first difference, after which the recorded actions may be illegal."""
    return _play(model, trace, len(trace["actions"]), lambda step, _: trace["actions"][step].copy(), trace["seen"])


def _play(
    model: Trainee, trace: Trace, steps: int, choose: Callable[[int, Observations], np.ndarray], expected: Any = None
) -> list[Any]:
    """:return: the policy's inputs, the rewards and the episodes' starts, after the reset and after each step"""
    model._last_obs = None  # SB3's way to ask for a reset.
    with _undisturbed(model.env, trace["seed"], trace["noise_seed"], trace["statistics"]):
        with signals.deferred():  # A worker that still owed a reply could not be put back.
            envs = RealEnvs(model.env, bool(model.use_masking), "the episode by which a checkpoint knows its env")
        seen = [(envs.inputs, np.zeros(1), envs.starts)]
        for step in range(steps):
            if expected is not None and not _same(seen[-1:], expected[step : step + 1]):
                break
            with signals.deferred():
                rewards = envs.step(choose(step, envs.inputs)).rewards
            seen.append((envs.inputs, rewards, envs.starts))
    return seen


def _same(one: list[Any], other: list[Any]) -> bool:
    """But for the last digits, which differ between processors."""
    first, second = ([array for step in seen for part in step for array in arrays(part)] for seen in (one, other))
    return len(first) == len(second) and all(map(partial(np.allclose, rtol=1e-4, atol=1e-7, equal_nan=True), first, second))


# Leaving no mark


@contextmanager
def _undisturbed(venv: VecEnv, seed: int, noise_seed: int, statistics: list[dict[Any, Any]]) -> Iterator[None]:
    """In here the envs start from the seed and record nothing. Afterwards they draw what they would have drawn."""
    seeds = [seed + index for index in range(venv.num_envs)]
    with ExitStack() as stack:
        stack.enter_context(overridden(venv.unwrapped, _seeds=seeds, _options=copy.copy(venv.unwrapped._options)))
        _set_aside(stack, _outer_layers(venv), noise_seed, statistics[0])
        helpers = PerEnv(venv, _Aside)
        stack.callback(helpers.clean_up, "close")
        helpers.call("open", noise_seed, statistics[-1])
        yield


class _Aside(ExitStack):
    """Puts one env back."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__()
        self.env = env

    def open(self, seed: int, statistics: dict[Any, Any]) -> None:
        self.enter_context(observers_bypassed(self.env))
        _set_aside(self, layers(self.env), seed, statistics)


def _outer_layers(venv: VecEnv) -> list[Any]:
    return [*vec_wrappers(venv), *vector_layers(venv)]


def _statistics_of_env(env: gym.Env) -> dict[Any, Any]:
    return _statistics(layers(env))


def _statistics(chain: list[Any]) -> dict[Any, Any]:
    """By the name of the layer and of the attribute, and the shape."""
    found = [(layer, name) for layer in chain for name in NAMES if name in vars(layer)]
    return {_place(layer, name): copy.deepcopy(vars(layer)[name]) for layer, name in found}


def _place(layer: Any, name: str) -> tuple[Any, ...]:
    return type(layer).__name__, name, np.shape(getattr(vars(layer)[name], "mean", 0))


def _set_aside(stack: ExitStack, chain: list[Any], seed: int, statistics: dict[Any, Any]) -> None:
    """Give the layers the probe's random numbers and statistics, until the stack is closed."""
    generators = []
    for layer in chain:
        own: dict[str, Any] = {name: each for name, each in vars(layer).items() if isinstance(each, randomness.GENERATORS)}
        generators += [value for name, value in sorted(own.items()) if name != "_np_random"]  # That one gets the seed.
        if isinstance(layer, gym.Wrapper):
            stack.callback(_put_numbers_back, layer, dict(vars(layer)))
        elif hasattr(layer, "_np_random") and layer is layer.unwrapped:  # A seeded reset replaces these.
            own |= {"_np_random": layer._np_random, "_np_random_seed": getattr(layer, "_np_random_seed", None)}
        stack.enter_context(overridden(layer, **own | _stand_ins(layer, statistics)))
    generators += randomness.global_generators()
    stack.enter_context(randomness.preserved(generators))
    randomness.reseed(generators, seed)


def _stand_ins(layer: Any, statistics: dict[Any, Any]) -> dict[str, Any]:
    """The attributes under which a layer learns and records nothing."""
    if isinstance(layer, VecMonitor):
        return {"results_writer": None, "episode_count": layer.episode_count}
    if isinstance(layer, VECTOR_OBSERVERS):
        return {"step": layer.env.step, "reset": layer.env.reset}
    own = vars(layer)
    stand_ins = {name: copy.deepcopy(statistics.get(_place(layer, name), own[name])) for name in NAMES if name in own}
    if isinstance(layer, VecNormalize):
        return stand_ins | {"training": False, "clip_obs": np.inf, "clip_reward": np.inf}
    if "_update_running_mean" in own:
        sums = {name: copy.copy(own[name]) for name in ("discounted_reward", "accumulated_reward") if name in own}
        return stand_ins | sums | {"_update_running_mean": False}
    return stand_ins


def _put_numbers_back(wrapper: gym.Wrapper, before: dict[str, Any]) -> None:
    """A wrapper may go by a flag in whether it resets at all, as those for Atari's lives do."""
    for name, value in list(vars(wrapper).items()):
        if isinstance(value, int | float | np.number | np.bool_):
            if name in before:
                vars(wrapper)[name] = before[name]
            elif hasattr(type(wrapper), name):
                del vars(wrapper)[name]
