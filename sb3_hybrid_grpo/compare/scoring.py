"""The returns and costs of a model or a controller, on envs of its own. Training goes on as if nothing had happened."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_hybrid_grpo.compare.jobs import EVALUATION_SEED, Job
from sb3_hybrid_grpo.control.calling import resolved
from sb3_hybrid_grpo.control.correction import Correction
from sb3_hybrid_grpo.control.experts import Expert, is_expert
from sb3_hybrid_grpo.control.loop import Control, Loop
from sb3_hybrid_grpo.evaluation import ModelPlayer, own_random_numbers
from sb3_hybrid_grpo.run.curve import LONGEST_EPISODE
from sb3_hybrid_grpo.run.normalizers import read_statistics, write_statistics
from sb3_hybrid_grpo.vec.infos import signal_of
from sb3_hybrid_grpo.vec.masks import VecMasks, offers_masks

MOST_ENVS = 20


class Episodes(NamedTuple):
    returns: list[float]
    costs: dict[str, list[float] | None]  # None for a key that the env never reported


class Scorer:
    def __init__(self, job: Job, model: Any, manager: ExperimentManager) -> None:
        self.model: BaseAlgorithm = model
        self.name, self.has_lives = job.spec.id, manager.is_atari(job.spec.id)
        self.deterministic = manager.deterministic_eval and not job.protocol.stochastic
        manager.eval_env_kwargs = _env_kwargs(job, manager.env_kwargs)
        with own_random_numbers(model, EVALUATION_SEED):
            self.venv = manager.create_envs(min(job.protocol.curve_episodes, MOST_ENVS), eval_env=True)

    def score(self, episodes: int, costs: Sequence[str] = ()) -> Episodes:
        if (normalizer := self.model.get_vec_normalize_env()) is not None and normalizer.norm_obs:
            sync_envs_normalization(self.model.env, self.venv)  # type: ignore[arg-type]
        # Gymnasium's normalising wrappers keep their statistics in each env.
        of_first_env = read_statistics(self.model.env)["wrappers"][:1]  # type: ignore[arg-type]
        write_statistics(self.venv, {"normalizer": {}, "wrappers": of_first_env * self.venv.num_envs})
        with own_random_numbers(self.model, EVALUATION_SEED):
            player = ModelPlayer(self.model, self.venv)
            return _play(player, self.venv, episodes, costs, self.name, self.deterministic, self.has_lives)

    def close(self) -> None:
        self.venv.close()


class _Controlled:
    """A controller as ``evaluate_policy`` calls it. It acts as in a model's loop: clipped, and new in each episode."""

    def __init__(self, given: Any, venv: VecEnv) -> None:
        controller = resolved(given)
        controller = Expert(controller, venv) if is_expert(controller) else controller
        control = Control(controller, {}, Correction(spaces.Discrete(1), venv.action_space, 0))
        self.loop, self.masks = Loop(control, [{}], is_corrected=False), VecMasks(venv) if offers_masks(venv) else None

    def predict(self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False) -> Any:
        self.loop.forget(np.flatnonzero(episode_start))
        self.loop.ask(0, observation, self.masks("In an evaluation") if self.masks else None)
        return self.loop.actions(None, None), None


def score_controller(job: Job) -> Episodes:
    set_random_seed(EVALUATION_SEED)
    with closing(make_vec_env(partial(gym.make, job.spec, **_env_kwargs(job, job.entry.get("env_kwargs"))))) as venv:
        return _play(_Controlled(job.entry["controller"], venv), venv, job.protocol.eval_episodes, job.costs, job.spec.id)


def _env_kwargs(job: Job, given: dict[str, Any] | None) -> dict[str, Any]:
    """An entry may train on longer or shorter episodes, but all are judged on the env's own."""
    return (given or {}) | {"max_episode_steps": job.spec.max_episode_steps or LONGEST_EPISODE}


def _play(
    player: Any, venv: VecEnv, episodes: int, keys: Sequence[str], name: str, deterministic: bool = True, lives: bool = False
) -> Episodes:
    """Each episode has a seed of its own, so it is the same one for all players."""
    returns: dict[int, float] = {}
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(episodes))

    def note(step: dict[str, Any], _: object) -> None:
        episode = first + step["i"]
        for key in keys:
            if key in step["info"] and episode < episodes:
                sums[key][episode] += signal_of(step["info"], key)
        if step["done"] and "episode" in step["info"]:
            returns[episode] = float(step["info"]["episode"]["r"])
        elif step["done"] and not lives:
            # The Monitor that scores an episode lies inside the wrappers. One that it never sees end would never count.
            raise ValueError(
                f"An env_wrapper ended an episode that {name} had not ended, so it has no score. Register the wrapped "
                "env under an id of its own, or for shorter training episodes write env_kwargs: {max_episode_steps: N}."
            )

    for first in range(0, episodes, venv.num_envs):
        venv.seed(EVALUATION_SEED + first)
        evaluate_policy(player, venv, venv.num_envs, deterministic, callback=note)
    in_order = [returns[episode] for episode in range(episodes)]
    if not math.isfinite(mean := np.mean(in_order)):
        raise ValueError(f"{name} gave a return of {mean} in an evaluation.")
    return Episodes(in_order, {key: sums[key].tolist() if key in sums else None for key in keys})
