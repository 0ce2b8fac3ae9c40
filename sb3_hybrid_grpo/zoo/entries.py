"""One env's entry in a hyperparameter file: finding it, and checking its keys and values."""

import contextlib
import difflib
import importlib.util
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from sb3_hybrid_grpo import text_spaces
from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.estimators import hybrid, outcomes
from sb3_hybrid_grpo.grpo import GRPO
from sb3_hybrid_grpo.hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.maths.sizes import BRANCH_STEPS_PER_TIMESTEP
from sb3_hybrid_grpo.maxrl import MaxRL
from sb3_hybrid_grpo.model.training import GroupPPO
from sb3_hybrid_grpo.options import OPTIONS, defaults_of, parse_options
from sb3_hybrid_grpo.plan import control
from sb3_hybrid_grpo.run.budget import UNLIMITED
from sb3_hybrid_grpo.run.run import RUN_OPTIONS
from sb3_hybrid_grpo.zoo.budgets import LENGTHS, RUN_KEYS

ALGORITHMS: dict[str, type[GroupPPO]] = {"hybrid_grpo": HybridGRPO, "grpo": GRPO, "maxrl": MaxRL}

# The zoo's own keys, and the two budgets. The zoo evaluates or imports those without a type here.
ZOO_NUMBERS = {
    "n_timesteps": config.integer(1, UNLIMITED),
    "seconds": config.POSITIVE.or_none(),
    "simulator_steps": config.integer(1, UNLIMITED).or_none(),
    "n_envs": config.integer(1),
    "frame_stack": config.integer(1).or_none(),
}
ZOO_OTHERS = {"policy", "normalize", "env_wrapper", "vec_env_wrapper", "callback", "env_kwargs", "monitor_kwargs"}
ZOO_SCHEDULES = {"learning_rate", "clip_range", "clip_range_vf", "delta_std"}
FLAGS = {"seed": "--seed", "verbose": "--verbose", "tensorboard_log": "-tb", "device": "--device"}


def zoo_file(algo: str) -> Path:
    spec = importlib.util.find_spec("rl_zoo3")
    assert spec is not None and spec.origin is not None
    package = Path(spec.origin).parent
    return (package if (package / "hyperparams").is_dir() else package.parent) / "hyperparams" / f"{algo}.yml"


def default_file(algo: str) -> Path:
    if algo in ALGORITHMS:
        return Path(__file__).parent / "hyperparams" / f"{algo}.yml"
    return zoo_file(algo.removeprefix("maskable_"))


@contextlib.contextmanager
def blamed_on(source: str) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise OptionError(f"{source}: {error}") from None


def choose_entry(document: Any, env_id: str, source: str, is_atari: bool = False) -> dict[str, Any]:
    """The env's own entry, or else "atari" or "default", as the zoo chooses."""
    if not isinstance(document, dict):
        raise OptionError(
            f"{source}: it must map env ids to their hyperparameters, as in '{env_id}:' with indented keys below."
        )
    names = [str(name) for name in document]
    chosen = next((name for name in (env_id, *["atari"] * is_atari, "default") if name in document), None)
    # A default must not hide an entry that was meant for this env.
    misspelt = [name for name in names if name != env_id and _is_meant_for(name, env_id)]
    if misspelt and chosen != env_id:
        raise OptionError(
            f"{source}: there is no entry for {env_id}, but one for {misspelt[0]!r}. Env ids must match exactly."
        )
    if chosen is None:
        raise OptionError(f"{source}: there is no entry for {env_id}, and no 'default'. It has {', '.join(names[:10])}.")
    entry = document[chosen]
    if not isinstance(entry, dict):
        raise OptionError(f"{source}: the entry {chosen} must hold 'key: value' lines, indented below it, not {entry!r}.")
    if stray := [name for name in names if name in OPTIONS or name in ZOO_NUMBERS or name in ZOO_OTHERS]:
        raise OptionError(f"{source}: the key {stray[0]} belongs to no entry. Indent it below the env's id.")
    return {str(key): value for key, value in entry.items()}


def _is_meant_for(name: str, env_id: str) -> bool:
    """Another version or size of an env has other digits, and is no misspelling."""
    ours, theirs = _letters(env_id), _letters(name)
    if theirs in (ours, re.sub(r"v\d+$", "", ours)):
        return True
    same_digits = re.findall(r"\d", ours) == re.findall(r"\d", theirs)
    return (
        name not in gym.registry
        and same_digits
        and abs(len(ours) - len(theirs)) < 2
        and bool(difflib.get_close_matches(theirs, [ours], cutoff=0.85))
    )


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def check_entry(algo: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    """The entry with its values in their proper types. Schedules keep their spelling, for the zoo saves them as YAML."""
    if name := next((name for name in FLAGS if name in entry), None):
        raise OptionError(f"{name} cannot be set here. The train command has the flag {FLAGS[name]} for it.")
    # The zoo would take any string, "False" too, for the arguments of a VecNormalize.
    if isinstance(normalize := entry.get("normalize"), str) and normalize.isalpha():
        entry = {**entry, "normalize": config.parse("normalize", normalize, config.FLAG.or_none())}
    if algo not in ALGORITHMS:
        return _check_zoos_entry(algo, entry)
    algorithm, checked = ALGORITHMS[algo], dict(entry)
    # The zoo evaluates policy_kwargs when it is a string.
    typed = {name: value for name, value in entry.items() if not (name == "policy_kwargs" and isinstance(value, str))}
    known = defaults_of(algorithm).keys() | ZOO_NUMBERS.keys() | ZOO_OTHERS | {*RUN_KEYS}
    for name, value in parse_options(algo, typed, known).items():
        if name in ZOO_NUMBERS:
            checked[name] = config.parse(name, value, ZOO_NUMBERS[name])
        elif name in RUN_KEYS:
            checked[name] = config.parse(name, value, RUN_OPTIONS[name])
        elif not callable(value):
            checked[name] = value
    policy, aliases = entry.get("policy", "MlpPolicy"), [*algorithm.policy_aliases, text_spaces.POLICY]
    if not isinstance(policy, str) or not (policy in aliases or re.fullmatch(r"\w+(\.\w+)+", policy)):
        raise OptionError(
            f"policy={policy!r} is not valid: it must be {', '.join(aliases)} or the dotted name of a class."
            + config.nearest(policy, aliases)
        )
    return checked


def _check_zoos_entry(algo: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Of the zoo's own algorithms we know only the names of the options, and their defaults."""
    from rl_zoo3.utils import ALGOS

    defaults = {name: each.default for name, each in inspect.signature(ALGOS[algo]).parameters.items()}
    known = defaults.keys() | ZOO_NUMBERS.keys() | ZOO_OTHERS | {"noise_type", "noise_std"}
    checked = dict(entry)
    for name, value in entry.items():
        if name not in known:
            raise OptionError(f"{algo} has no option {name!r}.{config.nearest(name, known)}")
        if name in ZOO_NUMBERS:
            checked[name] = config.parse(name, value, ZOO_NUMBERS[name])
        elif isinstance(value, str):
            checked[name] = _read_word(name, value, defaults.get(name))
        elif isinstance(value, float) and value.is_integer() and not isinstance(defaults.get(name), float):
            checked[name] = int(value)
    return checked


def _read_word(name: str, word: str, default: Any) -> Any:
    if word == "None":
        return None
    if isinstance(default, bool):
        return config.parse(name, word, config.FLAG)
    if isinstance(default, int) and config.is_ambiguous(word):
        return config.parse(name, word, config.integer(0))
    with contextlib.suppress(ValueError):
        return int(number) if (number := float(word)).is_integer() else number
    if name in ZOO_SCHEDULES:
        if not re.fullmatch(r"lin_\d*\.?\d+([eE]-?\d+)?", word):
            raise OptionError(f'{name}={word!r} is not valid: for its own algorithms the zoo takes a number or "lin_START".')
    elif isinstance(default, int | float):
        raise OptionError(f"{name}={word!r} is not valid: it must be a number.")
    return word


def completed(algo: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    """With a length. For the zoo's own algorithms that of its default entries."""
    entry = dict(entry)
    if all(entry.get(name) is None for name in LENGTHS):
        length = outcomes.DEFAULT_TIMESTEPS if algo in ALGORITHMS else 1_000_000
        if algo == "hybrid_grpo":
            length = hybrid.DEFAULT_TIMESTEPS * (BRANCH_STEPS_PER_TIMESTEP if entry.get("group_size") == 1 else 1)
        if entry.get("controller") is not None:
            length = control.DEFAULT_STEPS
        entry["n_timesteps"] = text_spaces.DEFAULT_COMPLETIONS if entry.get("policy") == text_spaces.POLICY else length
    return entry
