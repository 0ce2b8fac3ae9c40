"""Branching the classic-control tasks as array code, where that is provably the same env."""

import copy
import inspect
import math
import sys
from collections.abc import Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.simulators.base import Simulator, Transitions
from sb3_hybrid_grpo.simulators.equations import TASKS
from sb3_hybrid_grpo.vec.observations import Observations
from sb3_hybrid_grpo.vec.workers import PerEnv
from sb3_hybrid_grpo.vec.wrappers import is_observer, is_time_limit, layers

# Asking a worker for each would be slow.
STARTS_AT_ONCE = 8


def _is_patched(layer: gym.Env) -> bool:
    """Whether a method of the object or of its class, or a function of its module, comes from elsewhere."""
    kind, module = type(layer), sys.modules[type(layer).__module__]
    if any(callable(getattr(kind, name, None)) for name in vars(layer)):
        return True
    helpers = [vars(module)[name] for name in ("angle_normalize", "rk4", "wrap", "bound") if name in vars(module)]
    methods = [value for value in vars(kind).values() if callable(value) and not inspect.isclass(value)]
    return any(type(each) is not FunctionType or each.__globals__ is not vars(module) for each in methods + helpers)


class ClassicEnv:
    """Reads one real env, and lives beside it."""

    def __init__(self, env: gym.Env) -> None:
        self.env: Any = env.unwrapped
        self.outer = env
        self.limits: list[Any] = [layer for layer in layers(env) if is_time_limit(layer)]

    def model(self) -> tuple[type, SimpleNamespace] | None:
        """The task and its parameters as they are now, or None if the array code might not be this env."""
        task, wrappers = TASKS.get(type(self.env)), layers(self.outer)[:-1]
        if task is None or not all(is_observer(layer) or layer in self.limits for layer in wrappers):
            return None
        if any(map(_is_patched, [self.env, *self.limits])) or not all(hasattr(self.env, name) for name in task.parameters):
            return None
        return type(self.env), SimpleNamespace(**{name: getattr(self.env, name) for name in task.parameters})

    def agrees(self) -> bool:
        """Compare a few steps with those of a copy of the env, in case a release of Gymnasium has changed the equations."""
        if (model := self.model()) is None:
            return False
        twin, actions = copy.copy(self.env), copy.deepcopy(self.env.action_space)
        twin.render_mode = None
        actions.seed(0)
        for seed in range(8):
            twin.reset(seed=seed)
            twin.state = state = np.array(twin.state, dtype=np.float64) * (1 + seed / 8)
            action, noise = actions.sample(), copy.deepcopy(twin.np_random).uniform(-1, 1, 1)
            _, observations, *ours = TASKS[model[0]].step(model[1], state[:, None].copy(), np.array([action]), noise)
            if not np.allclose(np.hstack([*observations, *ours]), np.hstack(twin.step(action)[:3]), atol=1e-5):
                return False
        return True

    def state(self) -> tuple[float, ...]:
        steps_left = min([limit._max_episode_steps - limit._elapsed_steps for limit in self.limits], default=math.inf)
        return steps_left, *self.env.state

    def starts(self, seed: int) -> list[tuple[np.ndarray, tuple[float, ...]]]:
        """Some first observations, each with its state."""
        twin = copy.copy(self.env)
        twin.render_mode, twin.np_random = None, np.random.default_rng(seed)
        steps = min([limit._max_episode_steps for limit in self.limits], default=math.inf)
        return [(twin.reset()[0], (steps, *twin.state)) for _ in range(STARTS_AT_ONCE)]


class ClassicSimulator(Simulator):
    """A state is (env index, steps left, *the env's state). Parameters are read at each ``start``, so changes reach it."""

    method = "array code for classic control"
    exact = True
    reason = "its equations are built in"

    def __init__(self, venv: VecEnv) -> None:
        self._envs = PerEnv(venv, ClassicEnv)

    def fits(self) -> bool:
        return all(self._envs.call("agrees")) and len({kind for kind, _ in self._envs.call("model")}) == 1

    def snapshot(self, observations: Observations) -> Sequence[Any]:
        return [(index, *state) for index, state in enumerate(self._envs.call("state"))]

    def start(self, states: Sequence[Any], group_size: int, rng: np.random.Generator) -> None:
        models = self._envs.call("model")
        if None in models:
            raise BranchingError(
                'The env was patched during training, so the array code no longer is that env. Pass simulator="snapshot".'
            )
        self._step, self._parameters = TASKS[models[0][0]].step, [parameters for _, parameters in models]
        columns = np.array(states).repeat(group_size, axis=0).T.copy()
        self._env_indices, self._steps_left, self._states = columns[0].astype(int), columns[1], columns[2:]
        self._starts: dict[int, list[Any]] = {}
        # Envs with equal parameters are stepped together.
        texts = list(map(repr, self._parameters))
        self._owners = np.array([texts.index(text) for text in texts])[self._env_indices]
        self._variants = np.unique(self._owners)
        self._noisy = any(getattr(parameters, "torque_noise_max", 0) > 0 for parameters in self._parameters)
        self._group_size, self._rng, self._elapsed = group_size, rng, 0

    def step(self, branches: np.ndarray, actions: np.ndarray) -> Transitions:
        noise = np.zeros(len(branches))
        if self._noisy:
            noise = self._rng.uniform(-1, 1, len(self._owners) // self._group_size)[branches // self._group_size]
        if len(self._variants) == 1:
            results = self._advance(self._variants[0], branches, actions, noise)
        else:
            rows = [np.flatnonzero(self._owners[branches] == owner) for owner in self._variants]
            pieces = [self._advance(o, branches[r], actions[r], noise[r]) for o, r in zip(self._variants, rows, strict=True)]
            order = np.concatenate(rows).argsort()
            results = tuple(np.concatenate(part)[order] for part in zip(*pieces, strict=True))
        self._elapsed += 1
        return Transitions(results[0], results[1], results[2], self._steps_left[branches] <= self._elapsed)

    def restart(self, branches: np.ndarray) -> Observations:
        observations, group = [], None
        for branch in branches.tolist():
            if group != (group := branch // self._group_size):
                observation, (steps, *state) = self._new_start(int(self._env_indices[branch]))
            self._steps_left[branch], self._states[:, branch] = self._elapsed + steps, state
            observations.append(observation)
        return np.array(observations)

    def _new_start(self, index: int) -> Any:
        if not self._starts.get(index):
            (self._starts[index],) = self._envs.call_each("starts", {index: (int(self._rng.integers(2**63)),)})
        return self._starts[index].pop()

    def tips(self, branches: np.ndarray) -> Sequence[Any]:
        return [(self._env_indices[each], self._steps_left[each] - self._elapsed, *self._states[:, each]) for each in branches]

    def _advance(self, owner: int, branches: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, ...]:
        states, observations, rewards, terminated = self._step(
            self._parameters[owner], self._states.take(branches, axis=1), actions, noise
        )
        for row, values in zip(self._states, states, strict=True):
            row[branches] = values
        return np.array(observations, dtype=np.float32).T, rewards, terminated
