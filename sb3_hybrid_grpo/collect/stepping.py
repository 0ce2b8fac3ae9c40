"""The real envs outside training: in evaluations, in ``imitate``, and where they are timed or probed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_hybrid_grpo.collect.base import Step, require_finite_step
from sb3_hybrid_grpo.vec.masks import VecMasks, join
from sb3_hybrid_grpo.vec.observations import Observations, map_arrays, require_finite
from sb3_hybrid_grpo.vec.workers import vec_env_name


class RealEnvs:
    """Resets a VecEnv, and then holds what it shows: its ``observations``, its ``masks``, and the episodes' ``starts``.

    :param purpose: for errors, such as "an evaluation"
    :param is_checked: False lets NaN and infinity pass
    :param on_step: sees each step
    """

    def __init__(
        self, venv: VecEnv, masked: bool, purpose: str, is_checked: bool = True, on_step: Callable[[Step], None] | None = None
    ) -> None:
        self.venv, self.purpose, self.steps, self.is_checked, self.on_step = venv, purpose, 0, is_checked, on_step
        self._read_masks = VecMasks(venv) if masked else None
        self._name, self._normalizer = partial(vec_env_name, venv), unwrap_vec_normalize(venv)
        observations: Any = venv.reset()
        require_finite(observations, "an observation", self._name)
        self._show(observations, np.ones(venv.num_envs, bool))

    def _show(self, observations: Any, starts: np.ndarray) -> None:
        self.observations = map_arrays(np.array, observations)  # A VecEnv may reuse its arrays.
        self.masks = self._read_masks(f"At step {self.steps} of {self.purpose}") if self._read_masks else None
        self.starts = starts.copy()

    @property
    def inputs(self) -> Observations:
        """All that a policy is given."""
        return join(self.observations, self.masks)

    def step(self, actions: np.ndarray) -> Step:
        """:param actions: as the envs take them"""
        before, masks = self.observations, self.masks
        observations, rewards, dones, infos = self.venv.step(actions)
        rewards = np.array(rewards).reshape(self.venv.num_envs)
        if self.is_checked:
            require_finite_step(observations, rewards, infos, self._normalizer, self._name)
        self.steps += 1
        self._show(observations, dones)
        step = Step(before, actions, rewards, self.starts, infos, self.observations, masks)
        if self.on_step is not None:
            self.on_step(step)
        return step
