"""The user's envs with the controller in the loop, as the correction's policy sees them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_hybrid_grpo.control.loop import Control, Loop, Values
from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.masks import VecMasks
from sb3_hybrid_grpo.vec.observations import Observations, as_batch, require_finite
from sb3_hybrid_grpo.vec.view import VecView
from sb3_hybrid_grpo.vec.workers import vec_env_name
from sb3_hybrid_grpo.vec.wrapping import unwrapped, wrapping_of


class ControlledEnv(VecEnv):
    """It steps the user's wrappers, but shows raw observations and rewards. It is no VecEnvWrapper, so it hides those."""

    def __init__(self, venv: VecEnv, control: Control, values: Values, masked: bool) -> None:
        self.venv, self.control, self.values, self.masked = venv, control, values, masked
        self.view, self.normalizer, self.batched = VecView(venv, whole=False), unwrap_vec_normalize(venv), batched_of(venv)
        self.read_masks = VecMasks(venv) if masked else None
        self.loop = self.new_loop(venv.num_envs)
        #: The last step in the user's own terms, under the names that callbacks know.
        self.as_played: dict[str, Any] = {}
        super().__init__(venv.num_envs, *control.correction.policy_spaces())

    def new_loop(self, rows: int) -> Loop:
        return Loop(self.control, [self.values] * rows, is_corrected=True)

    @property
    def unwrapped(self) -> VecEnv:
        return self.venv.unwrapped

    def reset(self) -> np.ndarray:
        self.loop.forget(range(self.num_envs))
        return self._shown(self.venv.reset())

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = self.control.correction.applied(self.loop.proposed, actions)
        self.venv.step_async(self._actions)

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        self.as_played = {"new_obs": observations, "actions": self._actions, "clipped_actions": self._actions}
        for row in np.flatnonzero(dones).tolist():
            if "terminal_observation" in infos[row]:
                last = as_batch([infos[row]["terminal_observation"]], self.venv.observation_space)
                self.loop.show(row, unwrapped(wrapping_of(self.view.wrappers), last)[0])
                infos[row]["terminal_observation"] = self.loop.inputs[row].copy()
            self.loop.forget([row])
        return self._shown(observations), rewards if self.normalizer is None else self.normalizer.old_reward, dones, infos

    def _shown(self, observations: Any) -> np.ndarray:
        self.raw: Observations = self.view.raw(observations)
        require_finite(self.raw, "an observation", lambda: vec_env_name(self.venv))
        masks = self.read_masks("With the controller in the loop") if self.read_masks else None
        # An idle slot still shows the end of its last episode, and ignores its action.
        rows = np.flatnonzero(~self.batched.idle).tolist() if self.batched else range(self.num_envs)
        self.loop.ask_each(rows, self.raw, masks)
        return self.loop.inputs.copy()

    def copy_rows(self, sources: np.ndarray) -> None:
        """Follow a vector env whose slots have been copied."""
        loop = self.loop
        loop.memories = [memory and memory.freeze().copy() for memory in map(loop.memories.__getitem__, sources)]
        loop.proposed, loop.inputs = loop.proposed[sources], loop.inputs[sources]

    # The rest of a VecEnv

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        return self.venv.seed(seed)

    def has_attr(self, attr_name: str) -> bool:
        return self.venv.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs if attr_name == "render_mode" else self.venv.get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self.venv.set_attr(attr_name, value, indices)

    def env_method(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        return self.venv.env_method(method_name, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return self.venv.env_is_wrapped(wrapper_class, indices)

    def close(self) -> None:
        """The envs are the user's."""
