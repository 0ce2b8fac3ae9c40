"""From what the user asks for to single runs, each with all that decides its result. Names and values are checked here."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from rl_zoo3.utils import ALGOS
from sb3_contrib import MaskablePPO
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_hybrid_grpo import zoo
from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.common.keys import keyed_digest
from sb3_hybrid_grpo.common.plain_text import for_file_name
from sb3_hybrid_grpo.common.tokens import without_tokens
from sb3_hybrid_grpo.compare.fingerprint import fingerprint
from sb3_hybrid_grpo.control.loop import Control
from sb3_hybrid_grpo.errors import OptionError, import_module
from sb3_hybrid_grpo.zoo import entries
from sb3_hybrid_grpo.zoo.budgets import overlaid
from sb3_hybrid_grpo.zoo.yaml_files import read_yaml

Metrics = Callable[[BaseAlgorithm], Mapping[str, float]]
# Far above any training seed, so that no evaluation start is trained on.
EVALUATION_SEED = 1_000_000
# In place of an algorithm, for the job that only scores the controller.
CONTROLLER = "controller"
SEED, SEEDS = config.integer(0, EVALUATION_SEED // 2), config.integer(1, 10_000)


@dataclasses.dataclass(frozen=True)
class Variant:
    """An algorithm with settings of your choice, under a name of your choice.

    :param name: any text
    :param algo: rl-zoo's name for the algorithm
    :param params: hyperparameters that replace those of ``conf``, as the zoo's ``-params`` do
    :param conf: a YAML file in the zoo's format, or its content as a dict. None takes the file that this package or the zoo
        ships, and ``{}`` takes the algorithm's own defaults.
    :param seeds: another number of runs than the comparison's, for a slow variant
    """

    name: str
    algo: str
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    conf: str | Path | Mapping[str, Any] | None = None
    seeds: int | None = None


class Protocol(NamedTuple):
    """How all runs of a comparison are evaluated."""

    eval_episodes: int
    curve_episodes: int
    metrics: Metrics | None
    stochastic: bool = False

    def checked(self) -> "Protocol":
        if not (self.metrics is None or callable(self.metrics)):
            raise OptionError(f"metrics={self.metrics!r} is not valid: it must be a function from a model to a dict.")
        return Protocol(
            config.parse("eval_episodes", self.eval_episodes, config.integer(1)),
            config.parse("curve_episodes", self.curve_episodes, config.integer(1)),
            self.metrics,
            config.parse("stochastic", self.stochastic, config.FLAG),
        )


class Label(NamedTuple):
    env: str
    variant: str
    seed: int


@dataclasses.dataclass(frozen=True)
class Job:
    spec: EnvSpec
    algo: str
    entry: dict[str, Any]
    protocol: Protocol
    settings: dict[str, Any]  # all of the above as JSON, with the versions of the code. It may hold secrets.
    sources: dict[str, bytes]  # the user's modules that the run needs
    seed: int = 0
    costs: tuple[str, ...] = ()  # the keys of ``info`` that are summed in the episodes of its final score
    keep_model: bool = False
    checkpoint: Path | None = None  # a folder of its own
    checkpoint_seconds: float = 60
    key: bytes = b""  # of its folder. Without it, the name confirms no guess of a secret.

    @property
    def name(self) -> str:
        """The same for two jobs only if they give the same result."""
        return f"{for_file_name(self.spec.id)}_{self.algo}_{self.seed}_{keyed_digest(self.key, self.settings)}"


def register_algorithms() -> None:
    """The zoo lacks MaskablePPO, since its own evaluations pass no masks. Those of a comparison do."""
    zoo.register()
    ALGOS["maskable_ppo"] = MaskablePPO


def limits_of(entry: Mapping[str, Any]) -> dict[str, float]:
    return entry.get("limits") or {}


def find_specs(envs: Sequence[str]) -> list[EnvSpec]:
    specs = {}
    for env in envs:
        if not isinstance(env, str):
            raise OptionError(f"envs must be ids, not {env!r}. Give your env one with gymnasium.register.")
        module, _, env_id = env.rpartition(":")
        if module:
            import_module(module)
        spec = gym.spec(env_id)
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
            # A worker has another __main__, so the class itself must travel.
            spec = dataclasses.replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
        specs[spec.id] = spec
    if not specs:
        raise OptionError("There is no env to compare on.")
    return list(specs.values())


def find_thresholds(specs: Sequence[EnvSpec], given: Mapping[str, float]) -> dict[str, float]:
    thresholds = {spec.id: spec.reward_threshold for spec in specs}
    for env, value in given.items():
        if (env_id := env.rpartition(":")[2]) not in thresholds:
            raise OptionError(f"There is a threshold for {env}, which is not compared on.{config.nearest(env, thresholds)}")
        thresholds[env_id] = config.parse(f"The threshold of {env}", value, config.real("a number"))
    return {env: float(value) for env, value in thresholds.items() if value is not None}


def plan(
    specs: Sequence[EnvSpec],
    algos: Sequence[str | Variant],
    seeds: int,
    first_seed: int,
    lengths: Mapping[str, Any],
    protocol: Protocol,
) -> dict[Label, Job]:
    """:param lengths: values or None, by the keys that they replace in each entry"""
    register_algorithms()
    variants = _checked_variants(algos)
    seeds, first_seed = config.parse("seeds", seeds, SEEDS), config.parse("first_seed", first_seed, SEED)
    lengths = {
        name: config.parse(name.removeprefix("n_"), value, entries.ZOO_NUMBERS[name].or_none())
        for name, value in lengths.items()
    }
    lengths = {name: value for name, value in lengths.items() if value is not None}
    planned = {}
    for spec in specs:
        jobs, counts = {}, {}
        for variant in variants:
            with entries.blamed_on(variant.name):
                jobs[variant.name] = _make_job(spec, variant, lengths, protocol)
                counts[variant.name] = seeds if variant.seeds is None else config.parse("seeds", variant.seeds, SEEDS)
        costs = tuple(dict.fromkeys(key for job in jobs.values() for key in limits_of(job.entry)))
        for name, job in jobs.items():
            for seed in range(first_seed, first_seed + counts[name]):
                planned[Label(spec.id, name, seed)] = dataclasses.replace(job, seed=seed, costs=costs)
    # Seed by seed, so that a comparison that is stopped early has something on every pair.
    return dict(sorted(planned.items(), key=lambda item: item[0].seed))


def plan_controllers(planned: Mapping[Label, Job], given: Any) -> dict[str, Job]:
    """By env. Each gets the ``env_kwargs`` of the first variant.

    :param given: one controller for all envs, or a dict of them by env, or None
    """
    firsts = {label.env: job for label, job in [*planned.items()][::-1]}
    by_env = given if isinstance(given, Mapping) else dict.fromkeys(() if given is None else firsts, given)
    jobs = {}
    for env, controller in by_env.items():
        if (first := firsts.get(env.rpartition(":")[2])) is None:
            raise OptionError(f"There is a controller for {env}, which is not compared on.{config.nearest(env, firsts)}")
        entry = {
            CONTROLLER: config.parse(CONTROLLER, controller, config.CONTROLLER),
            "env_kwargs": first.entry.get("env_kwargs"),
        }
        with entries.blamed_on("The controller"):
            job = _job_of(first.spec, CONTROLLER, entry, first.protocol._replace(metrics=None), Control)
        jobs[first.spec.id] = dataclasses.replace(job, costs=first.costs)
    return jobs


def _checked_variants(algos: Sequence[str | Variant]) -> list[Variant]:
    variants = [algo if isinstance(algo, Variant) else Variant(algo, algo) for algo in algos]
    if not variants:
        raise OptionError("There is no algorithm to compare.")
    names = [variant.name for variant in variants]
    for variant in variants:
        if variant.algo not in ALGOS:
            hint = config.nearest(variant.algo, ALGOS)
            raise OptionError(f"There is no algorithm {variant.algo!r}. The names are {', '.join(ALGOS)}.{hint}")
        if not isinstance(variant.name, str) or not variant.name.strip():
            raise OptionError(f"A variant's name must be some text, not {variant.name!r}.")
        if not isinstance(variant.params, Mapping):
            raise OptionError(f"{variant.name}: params must be a dict, not {variant.params!r}. A file goes in conf=.")
        if names.count(variant.name) > 1:
            raise OptionError(f"Two variants are called {variant.name!r}. Give each a name of its own.")
    return variants


def _make_job(spec: EnvSpec, variant: Variant, lengths: Mapping[str, Any], protocol: Protocol) -> Job:
    entry = overlaid(overlaid(_entry_of(variant, spec), lengths), entries.check_entry(variant.algo, variant.params))
    if variant.algo not in entries.ALGORITHMS:  # Our plan finds a length that suits the env.
        entry = entries.completed(variant.algo, entry)
    return _job_of(spec, variant.algo, entry, protocol, ALGOS[variant.algo])


def _job_of(spec: EnvSpec, algo: str, entry: dict[str, Any], protocol: Protocol, player: type) -> Job:
    inputs = {"env": vars(spec), "algo": algo, "entry": entry, **protocol._asdict()}
    try:
        cloudpickle.dumps(inputs)
    except Exception as error:
        raise OptionError(f"its settings, or those of {spec.id}, cannot be sent to another process: {error}") from error
    return Job(spec, algo, entry, protocol, *fingerprint(without_tokens(inputs), player))


def _entry_of(variant: Variant, spec: EnvSpec) -> dict[str, Any]:
    conf = entries.default_file(variant.algo) if variant.conf is None else variant.conf
    if isinstance(conf, Mapping):
        source, document = "conf", dict(conf) or {"default": {}}
    else:
        source, document = str(conf), read_yaml(str(conf))
    entry = entries.choose_entry(document, spec.id, source, is_atari="AtariEnv" in str(spec.entry_point))
    with entries.blamed_on(source):
        return entries.check_entry(variant.algo, entry)
