"""The mean return of a model on envs of its own, measured so that its training goes on as if nothing had happened."""

import math
from typing import Any

import numpy as np
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import sync_envs_normalization

from sb3_hybrid_grpo.compare.jobs import EVALUATION_SEED, Job
from sb3_hybrid_grpo.evaluation import own_random_numbers
from sb3_hybrid_grpo.policies import renew_noise
from sb3_hybrid_grpo.run.curve import LONGEST_EPISODE
from sb3_hybrid_grpo.vec.masked_play import mask_arguments

MOST_ENVS = 20


class Scorer:
    def __init__(self, job: Job, model: Any, manager: ExperimentManager) -> None:
        self.model: BaseAlgorithm = model
        self.name, self.has_lives = job.spec.id, manager.is_atari(job.spec.id)
        self.deterministic = manager.deterministic_eval and not job.protocol.stochastic
        # An entry may train on longer or shorter episodes, but all are judged on the env's own.
        limit = {"max_episode_steps": job.spec.max_episode_steps or LONGEST_EPISODE}
        manager.eval_env_kwargs = (manager.env_kwargs or {}) | limit
        with own_random_numbers(model, EVALUATION_SEED):
            self.venv = manager.create_envs(min(job.protocol.curve_episodes, MOST_ENVS), eval_env=True)

    def mean_return(self, episodes: int) -> float:
        if (normalizer := self.model.get_vec_normalize_env()) is not None and normalizer.norm_obs:
            sync_envs_normalization(self.model.env, self.venv)  # type: ignore[arg-type]
        self.venv.seed(EVALUATION_SEED)
        with own_random_numbers(self.model, EVALUATION_SEED):
            returns, _ = evaluate_policy(
                self, self.venv, episodes, self.deterministic, callback=self._check_ending, return_episode_rewards=True
            )
        if not math.isfinite(mean := float(np.mean(returns))):
            raise ValueError(f"{self.name} gave a return of {mean} in an evaluation.")
        return mean

    def predict(self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False) -> Any:
        """What ``evaluate_policy`` calls at each step."""
        if self.model.use_sde and not deterministic:
            renew_noise(self.model.policy, episode_start)
        return self.model.predict(observation, state, episode_start, deterministic, **mask_arguments(self.model, self.venv))

    def _check_ending(self, step: dict[str, Any], _: object) -> None:
        """The Monitor that scores an episode lies inside the wrappers. One that it never sees end would never count."""
        if step["done"] and "episode" not in step["info"] and not self.has_lives:
            raise ValueError(
                f"An env_wrapper ended an episode that {self.name} had not ended, so it has no score. Register the wrapped "
                "env under an id of its own, or for shorter training episodes write env_kwargs: {max_episode_steps: N}."
            )

    def close(self) -> None:
        self.venv.close()
