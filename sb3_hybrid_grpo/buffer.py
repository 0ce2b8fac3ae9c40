"""Where a batch waits for ``train()``, and callbacks can read it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import psutil
from gymnasium import spaces

from sb3_hybrid_grpo.data import Batch
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.vec.observations import map_arrays, nbytes


class GroupRolloutBuffer:
    """Holds the latest rollout, with several actions for each state. The fields of its batch are attributes,
    and the update uses what a callback writes to them. ``rewards`` and ``episode_starts`` are those of the real steps.

    It takes the arguments of SB3's ``RolloutBuffer`` and needs none of them, since a rollout arrives whole.
    """

    rewards = episode_starts = np.zeros((0, 0), np.float32)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.batch: Batch | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in Batch._fields:
            held = ", ".join([*Batch._fields, "rewards", "episode_starts"])
            raise AttributeError(f"{type(self).__name__} has no {name!r}. It holds {held}.")
        return getattr(self.batch, name, None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Batch._fields or (batch := vars(self).get("batch")) is None:
            super().__setattr__(name, value)
        else:
            self.batch = batch._replace(**{name: map_arrays(partial(_shaped_like, name), getattr(batch, name), value)})

    def reset(self) -> None:
        self.batch = None

    def size(self) -> int:
        return 0 if self.batch is None else len(self.batch.actions)

    def get(self, batch_size: int, whole_episodes: bool = False) -> Iterator[Batch]:
        """One epoch of shuffled minibatches. The shuffle uses NumPy's global generator, as PPO's does.

        :param batch_size: in states
        :param whole_episodes: round each minibatch up to whole episodes
        """
        assert self.batch is not None, "No rollout has been collected"
        if whole_episodes:
            assert self.batch.episodes is not None
            yield from map(self.batch.select, _episode_minibatches(self.batch.episodes, batch_size))
            return
        order = np.random.permutation(self.size())
        for start in range(0, len(order), batch_size):
            yield self.batch.select(order[start : start + batch_size])


def _shaped_like(name: str, old: np.ndarray | None, new: Any) -> np.ndarray:
    if old is None:
        raise OptionError(f"This algorithm uses no rollout_buffer.{name}.")
    new = np.asarray(new, old.dtype)
    if new.squeeze().shape != old.squeeze().shape:
        raise OptionError(
            f"rollout_buffer.{name} has the shape {old.shape}, not {new.shape}. It has a row for each state that is "
            "learned from, those of branches included, and is not laid out by step and env as PPO's is."
        )
    return new.reshape(old.shape)


def _episode_minibatches(episodes: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    rows = np.split(np.arange(len(episodes)), np.flatnonzero(np.diff(episodes)) + 1)
    chosen, steps = [], 0
    for episode in np.random.permutation(len(rows)):
        chosen.append(rows[episode])
        steps += len(rows[episode])
        if steps >= batch_size:
            yield np.concatenate(chosen)
            chosen, steps = [], 0
    if chosen:
        yield np.concatenate(chosen)


def require_memory(states: int, group_size: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Refuse a rollout that could not fit in this machine's memory, before any of it is collected."""
    # A state is held as a step, in the batch and as a tensor, with some Python objects around it.
    needed = states * (3 * nbytes(observation_space) + 500 + group_size * (2 * nbytes(action_space) + 40))
    if needed > (available := psutil.virtual_memory().total):
        raise OptionError(
            f"A rollout of {states:,} states would take about {needed / 2**30:,.0f} GB, and this machine has "
            f"{available / 2**30:,.0f} GB. Lower n_steps, the number of envs, group_size, revisits or max_episode_steps."
        )
