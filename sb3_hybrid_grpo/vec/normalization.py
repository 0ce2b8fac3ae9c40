"""What VecNormalize and Gymnasium's normalising wrappers do to a step just now, so that it can be undone and redone later."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces, wrappers
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.observations import Observations, empty, map_arrays
from sb3_hybrid_grpo.vec.workers import PerEnv
from sb3_hybrid_grpo.vec.wrappers import layers

OF_OBSERVATIONS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
OF_REWARDS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)


class Normalization(NamedTuple):
    """The policy sees (observation − mean) / std, and reward / reward_std. Each field has a row for each env."""

    mean: Observations
    std: Observations
    reward_std: np.ndarray

    def raw(self, observations: Observations) -> Observations:
        return map_arrays(lambda shown, mean, std: shown * std + mean, observations, self.mean, self.std)

    def shown(self, observations: Observations) -> Observations:
        return map_arrays(lambda raw, mean, std: (raw - mean) / std, observations, self.mean, self.std)

    def averaged(self) -> "Normalization":
        """One row for all envs."""
        return Normalization(*[map_arrays(lambda rows: rows.mean(axis=0, keepdims=True), field) for field in self])


class _Statistics(NamedTuple):
    """Those of one wrapper."""

    epsilon: float
    observations: Any = None  # a RunningMeanStd, or a dict of them
    returns: Any = None


class _Wrappers:
    def __init__(self, env: Any) -> None:
        self.layers = [layer for layer in reversed(layers(env)) if isinstance(layer, OF_OBSERVATIONS + OF_REWARDS)]

    def read(self) -> list[_Statistics]:
        """From the inside out."""
        return [
            _Statistics(layer.epsilon, observations=layer.obs_rms)
            if isinstance(layer, OF_OBSERVATIONS)
            else _Statistics(layer.epsilon, returns=layer.return_rms)
            for layer in self.layers
        ]


class Normalizers:
    """The normalising wrappers of a VecEnv and of its envs."""

    def __init__(self, venv: VecEnv) -> None:
        self.venv, self.outer = venv, unwrap_vec_normalize(venv)
        self._each: PerEnv | None = PerEnv(venv, _Wrappers)
        if not any(self._each.call("read")):
            self._each = None  # It saves asking the workers at each step.

    def read(self) -> Normalization | None:
        """None if nothing is normalised."""
        batched, outer = batched_of(self.venv), self.outer
        shared = _Wrappers(batched.given).read() if batched else []
        if outer is not None:
            observations = outer.obs_rms if outer.norm_obs else None
            shared.append(_Statistics(outer.epsilon, observations, outer.ret_rms if outer.norm_reward else None))
        if self._each is None and not shared:
            return None
        space, envs = self.venv.observation_space, self.venv.num_envs
        result = Normalization(_filled(space, envs, 0), _filled(space, envs, 1), np.ones(envs))
        for env, own in enumerate(self._each.call("read") if self._each else ()):
            for statistics in own:
                _apply(statistics, result, env)
        for statistics in shared:
            _apply(statistics, result, slice(None))
        if outer is not None and outer.norm_reward and len(outer.old_reward):  # What it has just clipped was divided by more.
            unclipped = outer.old_reward / np.sqrt(outer.ret_rms.var + outer.epsilon)
            result.reward_std[:] *= np.maximum(abs(unclipped) / outer.clip_reward, 1)
        return result


def _filled(space: spaces.Space, envs: int, value: float) -> Observations:
    return map_arrays(lambda rows: np.full(rows.shape, value, np.float32), empty(space, envs))


def _apply(statistics: _Statistics, result: Normalization, envs: int | slice) -> None:
    """Put one more wrapper around those in ``result``."""
    if statistics.returns is not None:
        result.reward_std[envs] *= math.sqrt(statistics.returns.var + statistics.epsilon)
    if statistics.observations is None:
        return
    by_key = statistics.observations if isinstance(statistics.observations, dict) else {"": statistics.observations}
    means, stds = (each if isinstance(each, dict) else {"": each} for each in (result.mean, result.std))
    for key in by_key.keys() & means.keys():
        shape = means[key].shape[1:]
        means[key][envs] += stds[key][envs] * _spread_over(shape, by_key[key].mean, 0)
        stds[key][envs] *= _spread_over(shape, np.sqrt(by_key[key].var + statistics.epsilon), 1)


def _spread_over(shape: tuple[int, ...], values: np.ndarray, neutral: float) -> np.ndarray:
    """A frame stack repeats the normalised numbers, and a wrapper that adds the time puts it after them."""
    size = math.prod(shape)
    repeated = np.tile(values.ravel(), size // values.size)
    return np.pad(repeated, (0, size - repeated.size), constant_values=neutral).reshape(shape)
