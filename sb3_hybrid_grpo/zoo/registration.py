"""The hooks into rl-zoo's experiment manager."""

import importlib
import os
import sys
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from rl_zoo3 import hyperparams_opt, utils
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.callbacks import ProgressBarCallback

from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.common.tokens import without_tokens
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.model.training import GroupPPO
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.resolve import make_plan
from sb3_hybrid_grpo.policies import policy_for
from sb3_hybrid_grpo.run.budget import Budget, BudgetBar
from sb3_hybrid_grpo.run.run import RunOptions
from sb3_hybrid_grpo.vec.masked_play import PLAYED_ENV
from sb3_hybrid_grpo.zoo import entries, search_spaces
from sb3_hybrid_grpo.zoo.budgets import LENGTHS, RUN_KEYS, budget_of, learn_within, overlaid, run_options_of
from sb3_hybrid_grpo.zoo.yaml_files import read_yaml

_read_hyperparameters = ExperimentManager.read_hyperparameters
_learn, _save_config = ExperimentManager.learn, ExperimentManager._save_config
#: What the train command's own flags ask of ``learn``. The zoo's parser has no room for them.
checkpointing: dict[str, Any] = {}
#: And of the experiment manager.
workers: dict[str, Any] = {}


def install() -> None:
    for name, algorithm in entries.ALGORITHMS.items():
        ALGOS[name] = algorithm
        hyperparams_opt.HYPERPARAMS_CONVERTER[name] = search_spaces.to_options
    ExperimentManager.read_hyperparameters = read_hyperparameters  # type: ignore[method-assign, assignment]
    ExperimentManager.learn = learn  # type: ignore[method-assign, assignment]
    ExperimentManager._save_config = save_config  # type: ignore[method-assign, assignment]


@contextmanager
def as_config(label: str, hyperparams: dict[str, Any]) -> Iterator[str]:
    """Offer entries that are already in memory as a module, which is one of the forms that the zoo's ``-conf`` takes."""
    name = f"{label} (checked)"
    module = sys.modules[name] = ModuleType(name)
    module.hyperparams = hyperparams  # type: ignore[attr-defined]
    try:
        yield name
    finally:
        del sys.modules[name]


@contextmanager
def noting_the_test_env() -> Iterator[None]:
    """``enjoy`` and ``record_video`` pass no action masks, so ``predict`` takes them from the env that those make."""
    enjoy, make, token = importlib.import_module("rl_zoo3.enjoy"), utils.create_test_env, PLAYED_ENV.set(None)

    def create_test_env(*args: Any, **kwargs: Any) -> Any:
        PLAYED_ENV.set(env := make(*args, **kwargs))
        return env

    try:
        with overridden(utils, create_test_env=create_test_env), overridden(enjoy, create_test_env=create_test_env):
            yield
    finally:
        PLAYED_ENV.reset(token)


def read_hyperparameters(manager: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The zoo's method, with the budgets taken out, and with the options checked where the algorithm is one of ours."""
    ours = manager.algo in entries.ALGORITHMS
    vars(manager).update(workers)
    hyperparams = _read_checked(manager) if ours else _read_with_trial(manager)
    flags = [*(manager.custom_hyperparams or ()), *(["n_timesteps"] if manager.n_timesteps > 0 else [])]
    if manager.n_timesteps > 0:
        hyperparams["n_timesteps"] = manager.n_timesteps
    hyperparams = overlaid(hyperparams, {name: hyperparams[name] for name in LENGTHS if name in flags})
    manager.has_default_length = all(hyperparams.get(name) is None for name in LENGTHS)
    if ours:
        hyperparams = entries.completed(manager.algo, hyperparams)
    saved = OrderedDict(sorted(hyperparams.items()))
    # The first of the zoo's methods that sees both the entry and the env.
    manager._preprocess_action_noise = partial(_fit_to_env, manager, manager._preprocess_action_noise)
    manager.run_options = run_options_of({name: hyperparams.pop(name) for name in RUN_KEYS if ours and name in hyperparams})

    with entries.blamed_on(manager.config):
        limits = {name: config.parse(name, hyperparams.pop(name, None), entries.ZOO_NUMBERS[name]) for name in LENGTHS[1:]}
    manager.budget = None
    if any(limits.values()) or manager.run_options != RunOptions():
        if manager.optimize_hyperparameters:
            raise OptionError(
                "-optimize spaces its evaluations by timesteps, so it takes no seconds or simulator_steps, "
                "and no target_return, keep_best or imitate. Pass -n."
            )
        manager.budget = budget_of(hyperparams | limits)
        hyperparams["n_timesteps"] = manager.budget.timesteps
    return hyperparams, saved


def _fit_to_env(
    manager: Any, inner: Callable[..., dict[str, Any]], hyperparams: dict[str, Any], saved: dict[str, Any], env: Any
) -> dict[str, Any]:
    """The policy, if the entry names none, and the search space."""
    if "policy" not in hyperparams:
        hyperparams["policy"] = saved["policy"] = policy_for(env.observation_space)
    if manager.optimize_hyperparameters and manager.algo in entries.ALGORITHMS:
        algorithm: Any = ALGOS[manager.algo]
        model = algorithm(env=env, _init_setup_model=False, **hyperparams)
        given, facts = model._given(), Facts(model.action_space, model._env_facts())
        hyperparams_opt.HYPERPARAMS_SAMPLER[manager.algo] = search_spaces.sampler(
            manager.algo, hyperparams, lambda options: make_plan(algorithm, given | options, facts, model.policy_class)
        )
    return inner(hyperparams, saved, env)


def save_config(manager: Any, saved: dict[str, Any]) -> None:
    """The zoo's method, with no Hugging Face token in the files that it writes."""
    argv = {name: without_tokens(getattr(sys, name)) for name in ("argv", "orig_argv")}
    with overridden(sys, **argv), overridden(manager, args=Namespace(**without_tokens(vars(manager.args)))):
        _save_config(manager, OrderedDict(without_tokens(saved)))


def learn(manager: Any, model: Any) -> None:
    """The zoo's method, within the entry's budget, and with the checkpoints that the command was given."""
    ours, budget = isinstance(model, GroupPPO), getattr(manager, "budget", None)
    if checkpointing and not ours:
        raise OptionError(f"--checkpoint works with {', '.join(entries.ALGORITHMS)}, not with {manager.algo}.")
    if budget is None and not ours:
        return _learn(manager, model)
    budget = budget or Budget(manager.n_timesteps)
    run_options = getattr(manager, "run_options", RunOptions())._replace(**checkpointing)
    budget.is_default = getattr(manager, "has_default_length", False)
    callbacks = [BudgetBar(budget) if type(each) is ProgressBarCallback else each for each in manager.callbacks]
    # The zoo ends its first callback whatever happens, and one that never began would hide the error behind its own.
    manager.callbacks, all_callbacks = [each for each in callbacks if isinstance(each, BudgetBar)], manager.callbacks

    def learn_within_budget(_: int, callback: Any = None, **arguments: Any) -> None:
        learn_within(model, budget, callbacks, run_options, **arguments)

    try:
        _learn(manager, SimpleNamespace(env=model.env, learn=learn_within_budget))  # type: ignore[arg-type]
    finally:
        manager.callbacks = all_callbacks


def _read_with_trial(manager: Any) -> dict[str, Any]:
    """The entry, under the values of ``--trial-id``, under ``-params``. The zoo would take trial 0 for no trial."""
    if manager.trial_id is None:
        return _read_hyperparameters(manager)[0]
    if not (manager.storage and manager.study_name):
        raise OptionError("--trial-id needs the --storage and the --study-name of its study.")
    try:
        trial = manager.load_trial(manager.storage, manager.study_name, manager.trial_id)
    except LookupError as error:
        raise OptionError(
            f"--storage has no study {manager.study_name!r} with a trial {manager.trial_id} of {manager.algo}."
        ) from error
    with overridden(manager, trial_id=None, custom_hyperparams=trial | (manager.custom_hyperparams or {})):
        return _read_hyperparameters(manager)[0]


def _read_checked(manager: Any) -> dict[str, Any]:
    if manager.config == str(entries.zoo_file(manager.algo)):  # No -conf was given.
        manager.config = str(entries.default_file(manager.algo))
    source, env_id = manager.config, manager.env_name.gym_id
    with entries.blamed_on("-params"):
        entries.check_entry(manager.algo, manager.custom_hyperparams or {})

    if source.lower().endswith((".yml", ".yaml")):
        entry = entries.choose_entry(read_yaml(source), env_id, source, manager._is_atari)
        with as_config(os.path.abspath(source), {env_id: entry}) as manager.config:
            hyperparams = _read_with_trial(manager)
        manager.config = source
    else:
        hyperparams = _read_with_trial(manager)

    with entries.blamed_on(source):
        hyperparams = entries.check_entry(manager.algo, hyperparams)
    # The algorithm reads its schedules itself. The zoo knows lin_ for four keys only, and takes any other prefix for it.
    manager._preprocess_schedules = dict
    return hyperparams
