"""What ``train -optimize`` searches, for each algorithm."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import optuna

from sb3_hybrid_grpo.errors import OptionError

#: A list has choices, a range whole numbers, and a pair the ends of a logarithmic scale.
Space: TypeAlias = dict[str, list[Any] | range | tuple[float, float]]

UPDATE: Space = {
    "initial_learning_rate": (1e-4, 1e-2),
    "initial_ent_coef": (1e-4, 0.3),
    "clip_range": [0.1, 0.2, 0.3, 0.4],
    "n_epochs": [2, 4, 8],
}
BRANCHES: Space = UPDATE | {
    "group_size": [2, 4, 8],
    "learn_from": ["every_step", "first_action"],
    "log2_n_steps": range(4, 9),
    "log2_batch_size": range(5, 9),
    "log2_branch_steps": range(2, 7),
    "revisits": [0, 1, 3, 7],
    "one_minus_gamma": (1e-3, 0.1),
}
EPISODES: Space = UPDATE | {
    "log2_n_steps": range(7, 13),
    "log2_batch_size": range(6, 11),
    "log2_group_size": range(2, 6),
    "loss_type": ["dr_grpo", "dapo", "grpo"],
    "dynamic_sampling": [False, True],
}
CRITIC: Space = UPDATE | {
    "log2_n_steps": range(5, 12),
    "log2_batch_size": range(6, 11),
    "group_size": [1, 2, 4],
    "one_minus_gamma": (1e-3, 0.1),
    "one_minus_gae_lambda": (0.02, 0.4),
}
SPACES = {
    "hybrid_grpo": BRANCHES,
    "grpo": EPISODES,
    # A larger group brings MaxRL's objective closer to the log-likelihood.
    "maxrl": EPISODES | {"log2_group_size": range(2, 8)},
}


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


def sampler(algo: str, entry: dict[str, Any], make_plan: Callable[[dict[str, Any]], Any]) -> Callable[..., dict[str, Any]]:
    """:param make_plan: from the options that replace the entry's"""
    return partial(_sample, CRITIC if entry.get("critic") else SPACES[algo], make_plan)


def _sample(space: Space, make_plan: Callable[[dict[str, Any]], Any], trial: optuna.Trial, *_: Any) -> dict[str, Any]:
    """An option is searched if all its values go with the entry, and with those that were drawn before it."""
    for name, values in space.items():
        try:
            for value in values:
                make_plan(to_options(trial.params | {name: value}))
        except OptionError:
            continue
        if isinstance(values, list):
            trial.suggest_categorical(name, values)
        elif isinstance(values, range):
            trial.suggest_int(name, values[0], values[-1])
        else:
            trial.suggest_float(name, *values, log=True)
    options = to_options(trial.params)
    for name, value in options.items():
        trial.set_user_attr(name, value)  # The zoo prints these, ready for a YAML file.
    return options
