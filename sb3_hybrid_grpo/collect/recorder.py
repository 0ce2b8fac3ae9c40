"""Cutting the steps of a VecEnv into episodes, in the env's own units."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_hybrid_grpo.collect.base import Step
from sb3_hybrid_grpo.data import Episode
from sb3_hybrid_grpo.vec.observations import Observations, as_batch, stack, take
from sb3_hybrid_grpo.vec.wrappers import overridden

RAW_ENDING = "raw_terminal_observation"


@contextmanager
def raw_endings(venv: VecEnv) -> Iterator[None]:
    """Keep each episode's last observation for the recorder before VecNormalize clips it."""
    if not isinstance(venv, VecNormalize):
        yield
        return
    inner = venv.venv.step_wait

    def step_wait() -> Any:
        for info in (result := inner())[3]:
            if "terminal_observation" in info:
                info[RAW_ENDING] = info["terminal_observation"]
        return result

    with overridden(venv.venv, step_wait=step_wait):
        yield


class EpisodeRecorder:
    """Within ``raw_endings``, make it after a reset or a step of the VecEnv, and then add each step."""

    def __init__(self, venv: VecEnv) -> None:
        self.space, self.normalizer = venv.observation_space, unwrap_vec_normalize(venv)
        # The statistics move at every step, so raw observations cannot be worked out afterwards.
        self.outermost: Any = self.normalizer if self.normalizer is venv else None
        self.raw = self.outermost and self.outermost.old_obs
        self.steps: list[list[tuple[Step, Any, np.ndarray]]] = [[] for _ in range(venv.num_envs)]

    def add(self, step: Step) -> Iterator[tuple[int, Episode, Observations]]:
        """:return: for each episode that this step ends, the env's index, the episode, and what the policy saw of it"""
        record = step, self.raw, step.rewards if self.normalizer is None else self.normalizer.old_reward
        self.raw = self.outermost and self.outermost.old_obs
        for steps in self.steps:
            steps.append(record)
        return map(self._cut, step.dones.nonzero()[0].tolist())

    def _cut(self, env: int) -> tuple[int, Episode, Observations]:
        steps, raw, rewards = zip(*self.steps[env], strict=True)
        self.steps[env] = []
        infos, shown = [step.infos[env] for step in steps], [take(step.observations, env) for step in steps]
        seen = [*shown, infos[-1]["terminal_observation"]]
        if self.outermost:
            seen = [*(take(each, env) for each in raw), infos[-1].pop(RAW_ENDING)]
        episode = Episode(
            as_batch(seen, self.space),
            np.array([step.actions[env] for step in steps]),
            np.array([each[env] for each in rewards], dtype=np.float64),
            infos,
            terminated=not infos[-1].get("TimeLimit.truncated", False),
        )
        return env, episode, stack(shown if steps[0].action_masks is None else [take(step.inputs, env) for step in steps])
