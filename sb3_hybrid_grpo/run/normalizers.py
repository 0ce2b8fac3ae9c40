"""The running statistics of VecNormalize and of Gymnasium's normalising wrappers, without which weights mean nothing."""

import copy
from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.workers import PerEnv
from sb3_hybrid_grpo.vec.wrappers import layers

NAMES = ("obs_rms", "ret_rms", "return_rms")


def read_statistics(venv: VecEnv, with_wrappers: bool = True) -> dict[str, Any]:
    """Copies, under the keys that checkpoints have for them.

    "wrappers" has those of each env, or of a vector env as a whole. "slots" has those of the envs inside a vector env.

    :param with_wrappers: False asks none of the envs, which may be in workers
    """
    statistics: dict[str, Any] = {"normalizer": _copies(unwrap_vec_normalize(venv))}
    batched = batched_of(venv)
    if with_wrappers:
        each = PerEnv(venv, _Wrappers).call("read")
        statistics |= {"slots": each} if batched else {"wrappers": each, "slots": []}
    if batched:
        statistics["wrappers"] = [_Wrappers(batched.given).read()]
    return statistics


def layout_of(statistics: Mapping[str, Any]) -> Any:
    """Equal for statistics that fit the same envs."""
    envs = [*statistics.get("wrappers", ()), *filter(None, statistics.get("slots", ()))]
    return set(statistics["normalizer"]), [[set(each) for each in env] for env in envs]


def write_statistics(venv: VecEnv, saved: Mapping[str, Any]) -> None:
    """:param saved: has the keys from ``read_statistics``"""
    _write(unwrap_vec_normalize(venv), saved["normalizer"])
    batched = batched_of(venv)
    if batched:
        _Wrappers(batched.given).write(*saved["wrappers"])
    each = saved.get("slots" if batched else "wrappers", ())
    if any(each):
        PerEnv(venv, _Wrappers).call_each("write", {index: (own,) for index, own in enumerate(each[: venv.num_envs])})


class _Wrappers:
    def __init__(self, env: Any) -> None:
        self.holders = [layer for layer in layers(env) if vars(layer).keys() & NAMES]

    def read(self) -> list[dict[str, Any]]:
        return list(map(_copies, self.holders))

    def write(self, saved: list[dict[str, Any]]) -> None:
        for holder, statistics in zip(self.holders, saved, strict=True):
            _write(holder, statistics)


def _copies(holder: Any) -> dict[str, Any]:
    return {name: copy.deepcopy(value) for name, value in getattr(holder, "__dict__", {}).items() if name in NAMES}


def _write(holder: Any, saved: Mapping[str, Any]) -> None:
    """Into the objects that are there, which an env for evaluation may share."""
    for name, statistics in saved.items():
        if statistics is not None:
            own = holder[name] if isinstance(holder, dict) else getattr(holder, name)
            if isinstance(own, dict):
                _write(own, statistics)
            else:
                own.__dict__.update(copy.deepcopy(vars(statistics)))
