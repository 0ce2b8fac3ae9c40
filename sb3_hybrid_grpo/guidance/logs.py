"""Cloning from logged observations and actions."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.guidance.cloning import Clone, Examples, Outcome
from sb3_hybrid_grpo.guidance.log_formats import Logs, read_logs
from sb3_hybrid_grpo.maths.imitation import are_too_small, in_other_units, is_standardized
from sb3_hybrid_grpo.vec.elements import outside
from sb3_hybrid_grpo.vec.masks import split
from sb3_hybrid_grpo.vec.observations import arrays, concatenate, map_arrays
from sb3_hybrid_grpo.vec.view import Frames, VecView

# The share of the rows on which the match is measured, before they are learned too.
HELD_OUT = 0.1
# Logs are in other units if more than this share of a column is outside its bounds, or if it is far from so many resets.
MOST_OUTSIDE, RESETS = 0.25, 5


def clone_logs(clone: Clone, given: Any, venv: VecEnv, masked: bool) -> Outcome:
    view = VecView(venv, whole=False)
    logs = read_logs(given, view.inner.observation_space, venv.action_space, masked)
    _require_the_envs_units(logs, view)
    frames = _frames_of(logs, view.depth, clone.rng)
    if (normalizer := unwrap_vec_normalize(venv)) is not None and normalizer.norm_obs and normalizer.training:
        seen = VecView(normalizer.venv, whole=False).show(frames._replace(masks=None))
        map_arrays(lambda moments, rows: moments.update(rows), normalizer.obs_rms, seen)
    examples, order = Examples(view.show(frames), logs.actions), clone.rng.permutation(len(logs.actions))
    if clone.policy.scaler:
        clone.policy.scaler.observe(split(examples.inputs)[0])
    held_out, others = np.split(order, [round(HELD_OUT * len(order))])
    clone.fit(examples.select(others))
    match = clone.match(examples.select(held_out))
    clone.fit(examples)
    return Outcome(match)


def _require_the_envs_units(logs: Logs, view: VecView) -> None:
    """The match is measured on the logs, so it would be as high in any units."""
    env = view.inner
    if isinstance(env.action_space, spaces.Box) and are_too_small(logs.actions, env.action_space.low, env.action_space.high):
        raise OptionError(
            f"The logged actions run from {logs.actions.min():.4g} to {logs.actions.max():.4g}, but the env takes "
            f"{env.action_space}. They seem to be in other units. Convert them, or narrow the env's bounds."
        )
    if view.hides_statistics and not all(map(is_standardized, arrays(logs.observations))):
        raise OptionError(
            "The env normalises its observations, as Gymnasium's NormalizeObservation does, but the logs are not normalised. "
            "Leave that wrapper out, since the policy scales its inputs, or use VecNormalize."
        )
    starts = []
    for _ in range(RESETS):
        starts.append(map_arrays(np.array, env.reset()))
        misfits = arrays(map_arrays(_misfit, logs.observations, concatenate(starts), env.observation_space))
        if not any(misfits):
            return
    key, misfit = next(each for each in zip(_names(logs), misfits, strict=True) if each[1])
    raise OptionError(
        f"In the logs, observation{key}{misfit}. They seem to be in other units or in another order than the env's, "
        "and the clone would not know what the env shows."
    )


def _names(logs: Logs) -> list[str]:
    return [f"[{key!r}]" for key in logs.observations] if isinstance(logs.observations, dict) else [""]


def _misfit(rows: np.ndarray, starts: np.ndarray, space: Any) -> str:
    """What is wrong with the first column that does not fit, if there is one. Bounds that the env breaks do not count."""
    if not isinstance(space, spaces.Box) or space.dtype == np.uint8:
        return ""
    beyond = (outside(space, rows).mean(axis=0) > MOST_OUTSIDE) & ~outside(space, starts).any(axis=0)
    wrong = np.argwhere(beyond | in_other_units(rows, starts))
    if not len(wrong):
        return ""
    index = tuple(wrong[0].tolist())
    return (
        f"{list(index)} runs from {rows.min(axis=0)[index]:.4g} to {rows.max(axis=0)[index]:.4g}, but the env's bounds are "
        f"{space.low[index]:.4g} and {space.high[index]:.4g}, and it starts at {starts[0][index]:.4g}"
    )


def _frames_of(logs: Logs, depth: int, rng: np.random.Generator) -> Frames:
    """A frame stack holds the rows before. Where logs do not say where episodes begin, any row may stand for a start."""
    rows = len(logs.actions)
    earlier = (np.arange(rows)[:, None] + np.arange(1 - depth, 1)).clip(0)
    ages = logs.ages
    if ages is None:
        ages = np.minimum(rng.integers(1, 4 * depth, size=rows), np.arange(1, rows + 1))
    return Frames(map_arrays(lambda array: array[earlier], logs.observations), ages, logs.masks)
