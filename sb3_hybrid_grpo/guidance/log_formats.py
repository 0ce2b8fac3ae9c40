"""The forms in which logs come, and their reading into checked arrays."""

import os
import zipfile
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.vec.elements import as_element, without_tensors
from sb3_hybrid_grpo.vec.masks import Layout
from sb3_hybrid_grpo.vec.observations import Observations, stack

LEAST_ROWS = 10
# The parts of logs, each with the keys that it may have in a dict or a file.
KEYS = {
    "observations": ("observations", "observation", "obs", "states"),
    "actions": ("actions", "action", "acts"),
    "action masks": ("action_masks",),
}
FORMS = (
    "Logs are (observations, actions) and perhaps action masks, a dict or an .npz file with those keys, or a Minari dataset"
)


class Logs(NamedTuple):
    observations: Observations
    actions: np.ndarray
    masks: np.ndarray | None
    ages: np.ndarray | None  # the number of each row in its episode, from 1, where that is known


def is_logs(given: Any) -> bool:
    """As opposed to a controller or its dotted name."""
    if isinstance(given, str):
        return given.endswith(".npz") or os.path.isfile(given)
    if callable(given) or hasattr(given, "predict"):
        return False
    return isinstance(given, os.PathLike | Mapping | tuple | list) or hasattr(given, "columns") or _is_minari(given)


def _is_minari(given: Any) -> bool:
    return hasattr(given, "iterate_episodes")


def read_logs(given: Any, observation_space: Any, action_space: Any, masked: bool) -> Logs:
    if isinstance(given, str | os.PathLike):
        given = _read_npz(given)
    if _is_minari(given):
        given = list(given.iterate_episodes())
    ages = None
    if not isinstance(given, tuple | list):
        given = _parts_by_key(given, observation_space)
    elif given and all(map(_is_episode, given)):
        *given, ages = _parts_of_episodes(given)
    if len(given) not in (2, 3):
        raise OptionError(f"{FORMS}, but these have {len(given)} parts.")
    if len(given) == 3 and not masked:
        raise OptionError("The logs have a third part, for action masks, but the model has no use_masking=True.")
    columns = {name: _rows(name, part) for name, part in zip(KEYS, given, strict=False)}
    _require_equal_lengths(columns)
    if len(columns["actions"]) < LEAST_ROWS:
        raise OptionError(f"The logs have {len(columns['actions'])} rows, and cloning needs at least {LEAST_ROWS}.")
    observations = stack(_elements("observations", columns["observations"], observation_space, bounded=False))
    actions = np.array(_elements("actions", columns["actions"], action_space, bounded=True))
    masks = _masks(columns["action masks"], actions, Layout(action_space)) if "action masks" in columns else None
    return Logs(observations, actions, masks, ages)


def _read_npz(path: Any) -> dict[str, np.ndarray]:
    """Only the arrays of numbers, since loading any other could run code."""
    if not os.path.isfile(path):
        raise OptionError(f"There is no file {path}.")
    if not zipfile.is_zipfile(path):
        raise OptionError(f"{path} is no .npz file. Read a table yourself, and pass (observations, actions).")
    found = {}
    with np.load(path) as file:
        if "policy.pth" in file:
            raise OptionError(f"{path} is a saved model. Load it with its algorithm's load(), and pass the model.")
        for key in file:
            try:
                found[key] = file[key]
            except ValueError as error:
                if any(key in keys for keys in KEYS.values()):
                    raise OptionError(
                        f"{path} has Python objects under {key!r}. If you trust it, pass np.load(path, allow_pickle=True)."
                    ) from error
    return found


def _parts_by_key(table: Any, observation_space: Any) -> list[Any]:
    """The observations of a Dict space may also stand beside the actions, under their own keys."""
    found = {name: next((table[key] for key in keys if key in table), None) for name, keys in KEYS.items()}
    if isinstance(observation_space, spaces.Dict) and all(key in table for key in observation_space):
        found["observations"] = {key: table[key] for key in observation_space}
    for name in ("observations", "actions"):
        if found[name] is None:
            raise OptionError(f"The logs have no {name!r}, but only {', '.join(map(repr, table.keys()))}. {FORMS}.")
    return [part for part in found.values() if part is not None]


def _is_episode(item: Any) -> bool:
    return hasattr(item, "observations") and hasattr(item, "actions") and not hasattr(item, "columns")


def _parts_of_episodes(episodes: Any) -> tuple[list[Any], list[Any], np.ndarray]:
    """Each has one observation more than actions, in which it ended."""
    observations, actions, ages = [], [], list[int]()
    for episode in episodes:
        taken = _rows("actions", episode.actions)
        observations += _rows("observations", episode.observations)[: len(taken)]
        actions += taken
        ages += range(1, len(taken) + 1)
    return observations, actions, np.array(ages)


def _rows(name: str, part: Any) -> list[Any]:
    """Named columns give a dict for each row."""
    if isinstance(part, np.ndarray) and part.dtype == object and part.ndim == 0:  # a dict, as np.savez stores it
        part = part.item()
    if isinstance(part, np.ndarray) and part.dtype.names:
        part = {key: part[key] for key in part.dtype.names}
    if hasattr(part, "columns") and hasattr(part, "items"):  # a DataFrame
        part = dict(part.items())
    if isinstance(part, Mapping):
        columns = {key: _rows(f"{name} under {key!r}", column) for key, column in part.items()}
        _require_equal_lengths({f"{name} under {key!r}": column for key, column in columns.items()})
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    try:
        return list(np.asarray(without_tensors(part)) if hasattr(part, "__array__") else part)
    except TypeError:
        raise OptionError(f"The {name} must have a row for each step, but they are {part!r}.") from None


def _require_equal_lengths(columns: Mapping[str, list[Any]]) -> None:
    lengths = {name: len(rows) for name, rows in columns.items()}
    if len(set(lengths.values())) > 1:
        counts = " and ".join(f"{length} {name}" for name, length in lengths.items())
        raise OptionError(f"The logs have {counts}, so row {min(lengths.values())} is not whole.")


def _elements(name: str, rows: list[Any], space: Any, bounded: bool) -> list[Any]:
    """For a space without keys, named columns stand side by side, in the order of the first row."""
    if isinstance(rows[0], Mapping) and not isinstance(space, spaces.Dict):
        rows = [np.hstack([row.get(key, np.nan) for key in rows[0]]) for row in rows]
    return [as_element(space, row, f"Row {number} of the {name} is", bounded) for number, row in enumerate(rows)]


def _masks(rows: list[Any], actions: np.ndarray, layout: Layout) -> np.ndarray:
    masks = []
    for number, (row, action) in enumerate(zip(rows, actions, strict=True)):
        flags = list(row.values()) if isinstance(row, Mapping) else row
        masks.append(layout.checked(flags, 1, partial("Row {} of the logs".format, number))[0])
        if not layout.allows(masks[-1], action):
            raise OptionError(f"Row {number} of the actions is {action}, which its action mask forbids.")
    return np.array(masks)
