"""The groups of GRPO and MaxRL in a vector env, whose slots can only be given their starts all at once, in *waves*."""

import math
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_hybrid_grpo.collect.base import Step
from sb3_hybrid_grpo.collect.episodes.groups import EpisodeCollector, Progress
from sb3_hybrid_grpo.collect.recorder import EpisodeRecorder
from sb3_hybrid_grpo.collect.starts import DEFAULT_MAX_EPISODE_STEPS, no_equal_starts
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.data import Played
from sb3_hybrid_grpo.policies import random_actions
from sb3_hybrid_grpo.vec.arrays import as_numpy
from sb3_hybrid_grpo.vec.batched import BatchedVecEnv
from sb3_hybrid_grpo.vec.masks import VecMasks
from sb3_hybrid_grpo.vec.observations import Observations, arrays, as_batch, concatenate, take
from sb3_hybrid_grpo.vec.workers import PerEnv
from sb3_hybrid_grpo.vec.wrappers import layers


class _RawStarts:
    """Running statistics show one start differently each time, so this looks below them."""

    def __init__(self, env: gym.Env) -> None:
        below = [layer.env for layer in layers(env) if isinstance(layer, gym.wrappers.NormalizeObservation)]
        self.env = below[-1] if below else env

    def show(self, seed: int) -> Observations:
        return as_batch([self.env.reset(seed=seed)[0]], self.env.observation_space)


class WaveCollector(EpisodeCollector):
    """A group lies side by side, as far as the env allows that. The rest of it is played in later waves."""

    batched: BatchedVecEnv

    def _take_over_starts(self, will_reset: bool) -> int:
        batched, size = self.batched, self.options.group_size
        self.copies = batched.owner is not None and self._copies_are_exact()
        self.width = math.gcd(batched.num_envs, size) if batched.has_own_envs or self.copies else 1
        self.sources = np.arange(batched.num_envs) // self.width * self.width
        self.waves = self.cuts = 0
        if not (self.copies or self._seeds_repeat()):
            lack = "its get_state() leaves something out" if batched.owner else "it has no get_state() and set_state(state)"
            raise no_equal_starts(
                f"{batched.name} starts differently after the same reset(seed=...), and {lack}. Mend one of the two"
            )
        limit = self.options.max_episode_steps or batched.time_limit()
        self.cuts_by_default, longest = not limit, limit or DEFAULT_MAX_EPISODE_STEPS
        self.hooks.enter_context(overridden(batched, waves=(longest, self._start)))
        return longest

    def _copies_are_exact(self) -> bool:
        batched, first = self.batched, np.zeros(self.venv.num_envs, int)
        batched.reset_all(None)
        batched.copy_slots(first)
        (action,) = random_actions(batched.action_space, 1, np.random.default_rng(0))
        if self.options.use_masking:
            action = (masks := VecMasks(batched)).layout.nearest_legal(masks("After a reset")[0], action)
        _, rewards, dones, _ = batched.step(np.repeat(action[None], batched.num_envs, axis=0))
        return batched.fared_alike(rewards, dones, first)

    def _seeds_repeat(self) -> bool:
        one, other = take(self._raw_starts(), self.sources), self._raw_starts()
        return all(map(np.array_equal, arrays(one), arrays(other)))

    def _raw_starts(self) -> Observations:
        """Below the vector env's wrappers, whose statistics may move."""
        if self.batched.has_own_envs:
            seeds = {slot: (seed,) for slot, seed in enumerate(self._seeds(0))}
            return concatenate(PerEnv(self.venv, _RawStarts).call_each("show", seeds))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds")
            return as_numpy(self.batched.given.unwrapped.reset(seed=self._seeds(0))[0])

    def _seeds(self, seed: int) -> Any:
        return (seed + self.sources).tolist() if self.batched.has_own_envs else seed

    def _start(self) -> Observations:
        batched, is_first = self.batched, self.waves % (self.options.group_size // self.width) == 0
        self.waves += 1
        if is_first:
            self.seed = int(self.host.rng().integers(2**31 - batched.num_envs))
        observations = batched.reset_all(self._seeds(self.seed))
        if not self.copies:
            return observations
        if is_first:
            self.state, self.shown = batched.get_state(), observations
        batched.set_state(self.state, self.sources)
        return take(self.shown, self.sources)

    def _start_counts(self) -> tuple[int, int, int]:
        return 0, 0, self.cuts

    @property
    def quota(self) -> int:
        return self.options.n_steps * self.venv.num_envs

    def begin(self, observations: Observations) -> None:
        self.full, self.n_steps, self.groups = False, 0, []
        self.progress = [Progress(stale=False)]
        self.open_groups: dict[int, list[Played]] = {}

    def present(self, observations: Observations) -> Observations:
        if self.n_steps:
            return observations
        self.waves = 0
        starts: Any = self.venv.reset()
        self.recorder = EpisodeRecorder(self.venv)
        return starts

    def add(self, step: Step) -> None:
        self._count_step()
        (progress,) = self.progress
        for slot, episode, observations in self.recorder.add(step):
            self.cuts += self.cuts_by_default and not episode.terminated and len(episode.rewards) == self.max_length
            self.open_groups.setdefault(slot // self.width, []).append(self._judged(episode, observations))
            if len(self.open_groups[slot // self.width]) == self.options.group_size:
                progress.group = self.open_groups.pop(slot // self.width)
                self._end_group(progress)
        # Only once all have ended, or the groups with short episodes would be favoured.
        self.full = (
            bool(step.dones.any()) and not self.open_groups and not self.batched.idle.any() and self._has_enough(progress)
        )
