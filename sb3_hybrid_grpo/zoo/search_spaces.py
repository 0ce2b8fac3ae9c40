"""What ``train -optimize`` searches, for each algorithm. The signatures are the zoo's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optuna


def to_options(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """From a trial's parameters to the algorithm's options."""
    options = {}
    for name, value in sampled_params.items():
        if name.startswith("log2_"):
            options[name.removeprefix("log2_")] = 2**value
        elif name.startswith("one_minus_"):
            options[name.removeprefix("one_minus_")] = 1 - value
        elif name.startswith("initial_"):
            options[name.removeprefix("initial_")] = f"lin_{value}"
        else:
            options[name] = value
    return options


def _suggest_update(trial: optuna.Trial) -> None:
    trial.suggest_float("initial_learning_rate", 1e-4, 1e-2, log=True)
    trial.suggest_float("initial_ent_coef", 1e-4, 0.3, log=True)
    trial.suggest_categorical("clip_range", [0.1, 0.2, 0.3, 0.4])
    trial.suggest_categorical("n_epochs", [2, 4, 8])


def _options_of(trial: optuna.Trial) -> dict[str, Any]:
    options = to_options(trial.params)
    for name, value in options.items():
        trial.set_user_attr(name, value)  # The zoo prints these, ready for a YAML file.
    return options


def sample_hybrid_grpo(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    _suggest_update(trial)
    trial.suggest_categorical("learn_from", ["every_step", "first_action"])
    trial.suggest_int("log2_n_steps", 4, 8)
    trial.suggest_int("log2_batch_size", 5, 8)
    trial.suggest_int("log2_branch_steps", 2, 6)
    trial.suggest_categorical("group_size", [2, 4, 8])
    trial.suggest_categorical("revisits", [0, 1, 3, 7])
    trial.suggest_float("one_minus_gamma", 1e-3, 0.1, log=True)
    return _options_of(trial)


def sample_episode_groups(
    trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any], largest_group: int
) -> dict[str, Any]:
    _suggest_update(trial)
    trial.suggest_int("log2_n_steps", 7, 12)
    trial.suggest_int("log2_batch_size", 6, 10)
    trial.suggest_int("log2_group_size", 2, largest_group.bit_length() - 1)
    trial.suggest_categorical("loss_type", ["dr_grpo", "dapo", "grpo"])
    trial.suggest_categorical("dynamic_sampling", [False, True])
    return _options_of(trial)


def sample_critic(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    _suggest_update(trial)
    trial.suggest_int("log2_n_steps", 5, 11)
    trial.suggest_int("log2_batch_size", 6, 10)
    trial.suggest_categorical("group_size", [1, 2, 4])
    trial.suggest_float("one_minus_gamma", 1e-3, 0.1, log=True)
    trial.suggest_float("one_minus_gae_lambda", 0.02, 0.4, log=True)
    return _options_of(trial)


SAMPLERS: dict[str, Callable[..., dict[str, Any]]] = {
    "hybrid_grpo": sample_hybrid_grpo,
    "grpo": partial(sample_episode_groups, largest_group=32),
    # A larger group brings MaxRL's objective closer to the log-likelihood.
    "maxrl": partial(sample_episode_groups, largest_group=128),
}


def for_entry(algo: str, entry: dict[str, Any]) -> Callable[..., dict[str, Any]]:
    return sample_critic if entry.get("critic") else SAMPLERS[algo]
