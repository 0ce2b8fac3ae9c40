"""Cloning from logged observations and actions."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.guidance.cloning import Clone, Examples, Outcome
from sb3_hybrid_grpo.vec.elements import as_element
from sb3_hybrid_grpo.vec.masks import Layout, split
from sb3_hybrid_grpo.vec.observations import Observations, map_arrays, stack
from sb3_hybrid_grpo.vec.view import Frames, VecView

# The share of the rows on which the match is measured, before they are learned too. And the fewest rows.
HELD_OUT, LEAST_ROWS = 0.1, 10
NAMES = ("observations", "actions", "action masks")


def clone_logs(clone: Clone, logs: tuple[Any, ...], venv: VecEnv) -> Outcome:
    view = VecView(venv, whole=False)
    observations, actions, masks = _checked(logs, view.inner, venv.action_space)
    frames = _frames_of(observations, masks, view.depth, len(actions), clone.rng)
    if (normalizer := unwrap_vec_normalize(venv)) is not None and normalizer.norm_obs and normalizer.training:
        seen = VecView(normalizer.venv, whole=False).show(frames._replace(masks=None))
        map_arrays(lambda moments, rows: moments.update(rows), normalizer.obs_rms, seen)
    examples, order = Examples(view.show(frames), actions), clone.rng.permutation(len(actions))
    if clone.policy.scaler:
        clone.policy.scaler.observe(split(examples.inputs)[0])
    held_out, others = np.split(order, [round(HELD_OUT * len(order))])
    clone.fit(examples.select(others))
    match = clone.match(examples.select(held_out))
    clone.fit(examples)
    return Outcome(match)


def _rows(name: str, column: Any) -> list[Any]:
    """A dict of columns gives dicts, and a DataFrame its rows, where iterating would give their names."""
    if isinstance(column, Mapping):
        parts = {key: _rows(f"{name} under {key!r}", part) for key, part in column.items()}
        _require_equal_lengths({f"{name} under {key!r}": part for key, part in parts.items()})
        return [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]
    try:
        return list(np.asarray(column) if hasattr(column, "__array__") else column)
    except TypeError:
        raise OptionError(f"The {name} must have a row for each step, but they are {column!r}.") from None


def _require_equal_lengths(columns: Mapping[str, list[Any]]) -> None:
    lengths = {name: len(rows) for name, rows in columns.items()}
    if len(set(lengths.values())) > 1:
        counts = " and ".join(f"{length} {name}" for name, length in lengths.items())
        raise OptionError(f"The logs have {counts}, so row {min(lengths.values())} is not whole.")


def _checked(logs: tuple[Any, ...], inner: VecEnv | VecEnvWrapper, space: Any) -> tuple[Observations, np.ndarray, Any]:
    if len(logs) not in (2, 3):
        raise OptionError(f"Logs are (observations, actions), and perhaps action masks, but these have {len(logs)} parts.")
    if isinstance(inner.observation_space, spaces.Dict) and hasattr(logs[0], "columns"):  # a DataFrame
        logs = dict(logs[0].items()), *logs[1:]
    columns = {name: _rows(name, column) for name, column in zip(NAMES, logs, strict=False)}
    _require_equal_lengths(columns)
    if len(columns["actions"]) < LEAST_ROWS:
        raise OptionError(f"The logs have {len(columns['actions'])} rows, and cloning needs at least {LEAST_ROWS}.")
    observations, actions, masks = [], [], []
    layout = Layout(space) if "action masks" in columns else None
    for row, (observation, action, *mask) in enumerate(zip(*columns.values(), strict=True)):
        observations.append(as_element(inner.observation_space, observation, f"Row {row} of the observations is", False))
        actions.append(as_element(space, action, f"Row {row} of the actions is"))
        if layout is not None:
            masks.append(layout.checked(mask[0], 1, partial("Row {} of the logs".format, row))[0])
            if not layout.allows(masks[-1], actions[-1]):
                raise OptionError(f"Row {row} of the actions is {action}, which its action mask forbids.")
    return stack(observations), np.array(actions), np.array(masks) if masks else None


def _frames_of(observations: Observations, masks: Any, depth: int, rows: int, rng: np.random.Generator) -> Frames:
    """A frame stack holds the rows before. Logs do not say where episodes begin, so any row may stand for a start."""
    earlier = (np.arange(rows)[:, None] + np.arange(1 - depth, 1)).clip(0)
    ages = np.minimum(rng.integers(1, 4 * depth, size=rows), np.arange(1, rows + 1))
    return Frames(map_arrays(lambda array: array[earlier], observations), ages, masks)
