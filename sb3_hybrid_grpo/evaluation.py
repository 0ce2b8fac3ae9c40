"""Measuring pass@k of a policy, once or as curves during training."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, sync_envs_normalization, unwrap_vec_normalize

from sb3_hybrid_grpo.collect.episodes.judge import succeeded
from sb3_hybrid_grpo.collect.evaluate import Scoring, whole_episodes
from sb3_hybrid_grpo.collect.starts import Starter, require_reachable
from sb3_hybrid_grpo.collect.stepping import RealEnvs
from sb3_hybrid_grpo.common import config, randomness
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.maths.pass_at_k import pass_at_k
from sb3_hybrid_grpo.options import Success, parse_option
from sb3_hybrid_grpo.policies import renew_noise
from sb3_hybrid_grpo.simulators.snapshots.outside import Outside
from sb3_hybrid_grpo.text_spaces import is_text
from sb3_hybrid_grpo.vec.batched import as_vec_env
from sb3_hybrid_grpo.vec.masked_play import mask_arguments
from sb3_hybrid_grpo.vec.workers import PerEnv
from sb3_hybrid_grpo.vec.wrappers import layers

# Completions that are generated at once.
TEXT_BATCH = 128


def _checked_sizes(k: int | Sequence[int], n_starts: int, n_samples: int | None) -> tuple[list[int], int, int]:
    sizes = [config.parse("k", each, config.integer(1)) for each in np.ravel(k)]
    if not sizes:
        raise OptionError("k must hold at least one number.")
    n_samples = config.parse("n_samples", max(sizes) if n_samples is None else n_samples, config.integer(max(sizes)))
    return sizes, config.parse("n_starts", n_starts, config.integer(1)), n_samples


@contextmanager
def own_random_numbers(model: BaseAlgorithm, seed: int) -> Iterator[None]:
    """Seed all that an evaluation shares with training, and put it back afterwards."""
    generators = randomness.global_generators()
    # Envs in this process share the generators of their modules and classes.
    if model.env is not None and isinstance(local := model.env.unwrapped, DummyVecEnv):
        generators += Outside(layers(local.envs[0]), ()).generators()
    # gSDE keeps its noise in the distribution.
    noises = [vars(each.action_dist) for each in model.policy.modules() if getattr(each, "action_dist", None)]
    noises_before = [dict(each) for each in noises]
    try:
        with randomness.preserved(generators):
            randomness.reseed(generators, seed)
            yield
    finally:
        for noise, saved in zip(noises, noises_before, strict=True):
            noise.update(saved)


class ModelPlayer:
    """Any SB3 model in one VecEnv: with the env's action masks if it takes any, and new gSDE noise for each episode."""

    def __init__(self, model: BaseAlgorithm, venv: VecEnv) -> None:
        self.model, self.venv = model, venv
        self.state: Any = None

    def predict(self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False) -> Any:
        """What ``evaluate_policy`` calls at each step."""
        if self.model.use_sde and not deterministic:
            renew_noise(self.model.policy, episode_start)
        return self.model.predict(observation, state, episode_start, deterministic, **mask_arguments(self.model, self.venv))

    def sample(self, envs: RealEnvs) -> np.ndarray:
        actions, self.state = self.predict(envs.observations, self.state, envs.starts)
        return actions


def evaluate_pass_at_k(
    model: BaseAlgorithm,
    env: GymEnv | str,
    k: int | Sequence[int] = (1, 8),
    n_starts: int = 20,
    n_samples: int | None = None,
    success: Success | None = None,
    seed: int = 0,
    max_episode_steps: int | None = None,
) -> dict[int, float]:
    """The chance that at least one of k sampled episodes from a start succeeds, averaged over starts.

    Evaluating does not change a training run.

    :param model: any SB3 model
    :param env: an env, an id or a VecEnv, whose envs take the starts in turns. Not the one that is being trained on.
    :param k: one number or several
    :param n_starts: the starts are ``reset(seed=seed + i)`` for i below this
    :param n_samples: episodes from each start; by default the largest k
    :param success: as for ``GRPO``; by default the model's own, or else "is_success"
    :param seed: for the starts and for the policy's draws
    :param max_episode_steps: as for ``GRPO``
    :return: pass@k for each k
    """
    sizes, n_starts, n_samples = _checked_sizes(k, n_starts, n_samples)
    max_episode_steps = parse_option("max_episode_steps", max_episode_steps)
    seed = config.parse("seed", seed, config.SEED)
    choices = (parse_option("success", success), getattr(model, "success", None), "is_success")
    criterion, venv = next(choice for choice in choices if choice is not None), as_vec_env(env)
    _require_normalizer(model, venv)
    seeds = range(seed, seed + n_starts, venv.num_envs)  # of the first env
    with closing(venv) if isinstance(env, str) else nullcontext(), own_random_numbers(model, seed):
        if is_text(venv.action_space):
            wins = _count_right_completions(model, venv, seeds, n_samples, criterion)
        else:
            limit = max_episode_steps or getattr(model, "max_episode_steps", None)
            wins = _count_from_starts(model, venv, seeds, n_samples, criterion, limit)
    return {size: float(pass_at_k(n_samples, wins[:n_starts], size).mean()) for size in sizes}


def _require_normalizer(model: BaseAlgorithm, venv: VecEnv) -> None:
    normalizer, saved = model.get_vec_normalize_env(), getattr(getattr(model, "_state", None), "wrapping", None)
    was_normalized = normalizer.norm_obs if normalizer else any(step["kind"] == "normalize" for step in saved or ())
    if was_normalized and unwrap_vec_normalize(venv) is None:
        raise OptionError(
            "This model learned from the observations of VecNormalize, so the env for pass@k must be in that wrapper too."
        )


def _count_from_starts(
    model: BaseAlgorithm, venv: VecEnv, seeds: range, n_samples: int, success: Success, limit: int | None
) -> list[int]:
    require_reachable(venv)
    starters, wins = PerEnv(venv, Starter), []
    judge = partial(succeeded, success=success)
    try:
        longest = max(starters.call("install", limit))
        for first in seeds:
            starters.call_each("set_seed", {index: (first + index,) for index in range(venv.num_envs)})
            envs, player = RealEnvs(venv, False, "an evaluation"), ModelPlayer(model, venv)
            scores = whole_episodes(envs, player.sample, n_samples * venv.num_envs, sys.maxsize, Scoring(judge=judge))
            wins += np.count_nonzero(scores.returns.reshape(venv.num_envs, n_samples), axis=1).tolist()
        if limit is None and any(cuts for *_, cuts in starters.call("counts")):
            warnings.warn(
                f"The env has no TimeLimit, so episodes were cut after {longest} steps. Pass max_episode_steps.", stacklevel=3
            )
    finally:
        starters.clean_up("remove")
    return wins


def _count_right_completions(model: BaseAlgorithm, venv: VecEnv, seeds: range, n_samples: int, success: Success) -> list[int]:
    from sb3_hybrid_grpo.text.collectors import play

    size = max(TEXT_BATCH // (n_samples * venv.num_envs), 1)
    batches = [
        play(model.policy, venv, seeds[at : at + size], n_samples, greedy=False)[0] for at in range(0, len(seeds), size)
    ]
    return [sum(succeeded(episode, success) for episode in group) for groups in batches for group in groups]


class PassAtKCallback(BaseCallback):
    """Logs ``eval/pass@k`` curves. The arguments that are not listed are those of ``evaluate_pass_at_k``.

    :param eval_env: an env of its own, with the same wrappers as the training env
    :param eval_freq: calls between evaluations, as for SB3's ``EvalCallback``: one call is a step of all training envs
    """

    def __init__(
        self,
        eval_env: GymEnv | str,
        k: int | Sequence[int] = (1, 8),
        eval_freq: int = 10_000,
        n_starts: int = 20,
        n_samples: int | None = None,
        success: Success | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.eval_env, self.success = as_vec_env(eval_env), parse_option("success", success)
        self.seed = config.parse("seed", seed, config.SEED)
        self.eval_freq = config.parse("eval_freq", eval_freq, config.integer(1))
        self.sizes = _checked_sizes(k, n_starts, n_samples)
        #: The latest result.
        self.last_pass_at_k: dict[int, float] = {}

    def _init_callback(self) -> None:
        _require_normalizer(self.model, self.eval_env)

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq == 0:
            if self.model.get_vec_normalize_env() and unwrap_vec_normalize(self.eval_env):
                sync_envs_normalization(self.training_env, self.eval_env)
            self.last_pass_at_k = evaluate_pass_at_k(self.model, self.eval_env, *self.sizes, self.success, self.seed)
            for size, value in self.last_pass_at_k.items():
                self.logger.record(f"eval/pass@{size}", value)
            self.logger.dump(self.num_timesteps)
        return True
