"""Each algorithm's options as one frozen object: their types, the values of those left at None, and what goes together.

The constructors, ``load``, YAML files and ``-params`` all go through here.
"""

import inspect
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar

from gymnasium import spaces
from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf
from stable_baselines3.common.type_aliases import Schedule

from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.common.config import FLAG, FRACTION, KEYWORDS, POSITIVE, SCHEDULE, Option, integer, one_of, real
from sb3_hybrid_grpo.data import Episode
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.choice import LearnerName
from sb3_hybrid_grpo.maths.groups import Scale
from sb3_hybrid_grpo.maths.losses import LossType, RatioLevel
from sb3_hybrid_grpo.maths.rewards import RewardTransform
from sb3_hybrid_grpo.simulators.base import Simulator
from sb3_hybrid_grpo.simulators.chooser import SimulatorName
from sb3_hybrid_grpo.text_spaces import is_text

Advantage = Literal["group", "value", "paper"]
Estimator = Literal["every_step", "first_action"]
LearnFrom = Literal["auto", Estimator]
Success: TypeAlias = str | float | Callable[[Episode], bool]
Scheduled: TypeAlias = float | Schedule

# The lane steps that go with each timestep, and the steps of a rollout in all.
LANE_STEPS, ROLLOUT_STEPS = 32, 1024
# The weight of a group's siblings is fitted on the other groups.
MIN_GROUPS = 4
# A language model's critic is one layer, which starts from nothing and gets few steps.
TEXT_CRITIC_RATE = 0.03

BUFFER_CLASS = Option(type[GroupRolloutBuffer], "a subclass of GroupRolloutBuffer")
FOLDER = Option(Annotated[str | InstanceOf[os.PathLike], AfterValidator(os.fspath)], "a folder")
TRANSFORM = one_of(Literal["tanh", "adaptive_tanh"], Callable[..., Any], ", a function")
SCALE_NAME = one_of(Scale).or_none()
# As in TRL, True and False stand for two of the names.
FLAG_AS_SCALE = BeforeValidator(lambda value: {True: "group", False: "none"}[value] if type(value) is bool else value)
SCALE = Option(Annotated[SCALE_NAME.annotation, FLAG_AS_SCALE], SCALE_NAME.expected, SCALE_NAME.choices)
SIMULATOR = one_of(SimulatorName, InstanceOf[Simulator], ", or a Simulator")


class Facts(NamedTuple):
    """All that defaults may depend on."""

    action_space: spaces.Space
    n_envs: int
    array_code: bool = False  # whether the package has its dynamics built in
    trained_with: Estimator | None = None
    branchable: bool = True  # False once it has turned out that the env is not


@dataclass(frozen=True)
class Options:
    """What all three algorithms take. A field has the type that the code sees, and then what a user may write."""

    learning_rate: Annotated[Scheduled, SCHEDULE.or_none()]
    n_steps: Annotated[int, integer(1).or_none()]
    batch_size: Annotated[int, integer(1).or_none()]
    n_epochs: Annotated[int, integer(1).or_none()]
    gamma: Annotated[float, FRACTION.or_none()]
    gae_lambda: Annotated[float, FRACTION.or_none()]
    clip_range: Annotated[Scheduled, SCHEDULE.or_none()]
    clip_range_vf: Annotated[Scheduled | None, config.POSITIVE_SCHEDULE.or_none()]
    normalize_advantage: Annotated[bool, FLAG]
    ent_coef: Annotated[Scheduled, SCHEDULE.or_none()]
    vf_coef: Annotated[float, config.NOT_NEGATIVE]
    max_grad_norm: Annotated[float, real("a number above 0", allow_inf_nan=True, gt=0)]
    use_sde: Annotated[bool, FLAG]
    sde_sample_freq: Annotated[int, integer(-1)]
    rollout_buffer_class: Annotated[type[GroupRolloutBuffer] | None, BUFFER_CLASS.or_none()]
    rollout_buffer_kwargs: Annotated[dict[str, Any], KEYWORDS]
    target_kl: Annotated[float | None, POSITIVE.or_none()]
    stats_window_size: Annotated[int, integer(1)]
    tensorboard_log: Annotated[str | None, FOLDER.or_none()]
    policy_kwargs: Annotated[dict[str, Any], KEYWORDS]
    verbose: Annotated[int, Option(Annotated[int, Field(ge=0)], "0, 1 or 2")]
    seed: Annotated[int | None, config.SEED.or_none()]
    group_size: Annotated[int, integer(1).or_none()]
    scale_observations: Annotated[bool, FLAG]
    learner: Annotated[LearnerName, one_of(LearnerName)]
    use_masking: Annotated[bool | None, FLAG.or_none()]

    @classmethod
    def automatic(cls, given: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
        """The values of the options that may be left at None."""
        raise NotImplementedError

    def states_per_rollout(self, n_envs: int) -> int:
        raise NotImplementedError

    def _require(self, who: str, reason: str, **values: Any) -> None:
        for name, value in values.items():
            if getattr(self, name) != value:
                raise OptionError(f"{who} needs {name}={value!r}, not {getattr(self, name)!r}: {reason}.")


@dataclass(frozen=True)
class HybridOptions(Options):
    learn_from: Annotated[Estimator, one_of(LearnFrom).or_none()]
    branch_steps: Annotated[int, integer(1).or_none()]
    revisits: Annotated[int, integer(0).or_none()]
    advantage: Annotated[Advantage, one_of(Advantage)]
    reward_transform: Annotated[RewardTransform, TRANSFORM.or_none()]
    squash_advantage: Annotated[bool, FLAG]
    sampling_temperature: Annotated[float, POSITIVE]
    simulator: Annotated[SimulatorName | Simulator, SIMULATOR]
    value_learning_rate: Annotated[Scheduled | None, SCHEDULE.or_none()]
    normalize_value: Annotated[bool, FLAG]
    scale_rewards: Annotated[Scale | None, SCALE]

    @classmethod
    def automatic(cls, given: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
        if is_text(facts.action_space):
            lanes = {
                "learn_from": "every_step",
                "group_size": 8,
                "branch_steps": 1,
                "revisits": 1,
                "value_learning_rate": TEXT_CRITIC_RATE,
            }
            values: dict[str, Any] = _for_text(facts) | lanes
            # Each env needs room for a group from a prompt, and for one from a prefix.
            return values | {"n_steps": max(values["n_steps"], 2 * (given["group_size"] or values["group_size"]))}
        if not facts.branchable and given["group_size"] is None and given["simulator"] == "auto":
            return cls.automatic({**given, "group_size": 1}, facts) | {"group_size": 1}
        learn_from = given["learn_from"] or _estimator_for(given, facts)
        values = cls._for_lanes(given, facts) if learn_from == "every_step" else cls._for_branches(given, facts)
        return values | {"learn_from": learn_from, "n_epochs": 4, "gae_lambda": 0.95}

    @staticmethod
    def _for_lanes(given: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
        size, horizon = given["group_size"] or 2, given["branch_steps"] or 64
        timesteps = ROLLOUT_STEPS if size == 1 else math.ceil(max(ROLLOUT_STEPS, MIN_GROUPS * size * horizon) / LANE_STEPS)
        return {
            "learning_rate": "lin_0.003_0.0003",  # the critic's, and the ceiling under which the actor's is steered
            "n_steps": math.ceil(timesteps / facts.n_envs),
            # With the real steps, a rollout of lanes is then four whole minibatches.
            "batch_size": 256 if size == 1 else 264,
            "gamma": 0.995,
            "clip_range": 0.35,
            "ent_coef": "lin_0.015",
            "group_size": size,
            "branch_steps": horizon,
            "revisits": 0,
        }

    @staticmethod
    def _for_branches(given: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
        action_space = facts.action_space
        size = 2 if isinstance(action_space, spaces.Box) else 4
        if isinstance(action_space, spaces.Discrete):
            size = min(max(int(action_space.n), 2), 4)
        paper = given["advantage"] == "paper"
        return {
            "learning_rate": "lin_0.0025_0.0001",
            "batch_size": 64,
            "gamma": 0.99,
            "clip_range": 0.2,
            "n_steps": math.ceil(64 / facts.n_envs),
            "ent_coef": "lin_0.05",
            "group_size": size,
            "branch_steps": 1 if paper else 16,
            "revisits": 0 if paper or given["group_size"] == 1 else 3,
        }

    def __post_init__(self) -> None:
        if self.learn_from == "every_step":
            reason = 'that belongs to learn_from="first_action"'
            self._require('learn_from="every_step"', reason, scale_rewards=None, sampling_temperature=1)
            if self.advantage == "paper":
                raise OptionError(f'learn_from="every_step" needs advantage="group" or "value", not "paper": {reason}.')
        if self.scale_rewards is not None:
            if self.group_size == 1:
                raise OptionError("scale_rewards needs a group_size of at least 2: with 1 there is nothing to compare.")
            self._require("scale_rewards", "it compares plain draws within a group", advantage="group", sampling_temperature=1)
        if self.advantage == "paper" and self.group_size > 1:
            reason = "it traces one-step returns along the real trajectory"
            self._require('advantage="paper"', reason, branch_steps=1, sampling_temperature=1, revisits=0)

    @property
    def independent(self) -> bool:
        """Whether the estimator needs plain draws, and not all actions or mirrored pairs."""
        return self.advantage == "paper" or self.scale_rewards is not None

    def lane_groups(self, n_envs: int) -> int:
        """In each rollout."""
        return max(round(LANE_STEPS * self.n_steps * n_envs / (self.group_size * self.branch_steps)), 1)

    def states_per_rollout(self, n_envs: int) -> int:
        if self.learn_from == "every_step" and self.group_size > 1:
            return self.n_steps * n_envs + self.lane_groups(n_envs) * self.group_size * self.branch_steps
        return self.n_steps * n_envs * (1 + self.revisits * (self.group_size > 1))

    def most_steps(self, action_space: spaces.Space, n_envs: int) -> int:
        """The simulator steps that one timestep can cost."""
        if self.learn_from == "every_step":
            return math.ceil(self.states_per_rollout(n_envs) / (self.n_steps * n_envs))
        size = self.group_size
        if isinstance(action_space, spaces.Discrete) and not self.independent:
            size = min(size, int(action_space.n))
        return 1 + (1 + self.revisits) * size * self.branch_steps


def _for_text(facts: Facts) -> dict[str, Any]:
    """One gradient step on each batch of completions, unless they are long."""
    update = {"learning_rate": "lin_0.0003_0.00003", "batch_size": 1024, "n_epochs": 1, "clip_range": 0.2, "ent_coef": 0.0}
    return update | {"n_steps": math.ceil(32 / facts.n_envs), "gamma": 1.0, "gae_lambda": 1.0}


def _estimator_for(given: Mapping[str, Any], facts: Facts) -> Estimator:
    """What "auto" stands for."""
    if given["advantage"] == "paper" or given["scale_rewards"] is not None or given["sampling_temperature"] != 1:
        return "first_action"
    if facts.trained_with is not None:
        return facts.trained_with
    # Settings that were made for the first actions of branches keep that meaning.
    shaped = given["branch_steps"] is not None or given["revisits"] is not None
    as_ppo = given["group_size"] == 1 and not given["normalize_value"]
    built_in = facts.array_code and not given["use_masking"]
    # Where thousands of branches step as one array, their steps cost far less than learning from them would.
    batched = isinstance(given["simulator"], Simulator) or (given["simulator"] == "auto" and built_in)
    return "first_action" if shaped or as_ppo or (batched and given["group_size"] != 1) else "every_step"


@dataclass(frozen=True)
class EpisodeOptions(Options):
    """GRPO's and MaxRL's."""

    scale_rewards: Annotated[Scale, SCALE]
    success: Annotated[Success | None, config.SUCCESS.or_none()]
    reward_funcs: Annotated[list[Callable[[Episode], float] | str] | None, config.FUNCTIONS.or_none()]
    reward_weights: Annotated[list[float] | None, config.NUMBERS.or_none()]
    leave_one_out: Annotated[bool, FLAG]
    loss_type: Annotated[LossType, one_of(LossType)]
    importance_sampling_level: Annotated[RatioLevel, one_of(RatioLevel)]
    clip_range_high: Annotated[Scheduled | None, SCHEDULE.or_none()]
    dynamic_sampling: Annotated[bool, FLAG]
    max_resamples: Annotated[int, integer(1)]
    beta: Annotated[Scheduled, SCHEDULE]
    max_episode_steps: Annotated[int | None, integer(1).or_none()]

    @classmethod
    def automatic(cls, given: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
        return {
            "learning_rate": "lin_0.003_0.0003",  # the ceiling under which the actor's is steered
            "n_steps": math.ceil(ROLLOUT_STEPS / facts.n_envs),
            "batch_size": 1024,
            "n_epochs": 4,
            "gamma": 0.99,
            "gae_lambda": 0.95,
            "clip_range": 0.2,
            "ent_coef": 0.0,
            "group_size": 8,
        } | (_for_text(facts) if is_text(facts.action_space) else {})

    @property
    def is_judged(self) -> bool:
        """Whether an episode's outcome is something other than its return."""
        return self.success is not None or self.reward_funcs is not None

    def _check_groups(self, way_out: str = "") -> None:
        if self.group_size < 2:
            raise OptionError(f"group_size=1 is not valid: it must be at least 2, or there is nothing to compare.{way_out}")

    def __post_init__(self) -> None:
        self._check_groups()
        if self.scale_rewards is None:
            raise OptionError('scale_rewards=None is not valid here. For no scaling, use "none".')
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs or ()):
            raise OptionError(
                f"There are {len(self.reward_weights)} reward_weights for {len(self.reward_funcs or ())} reward_funcs."
            )

    def states_per_rollout(self, n_envs: int) -> int:
        # Episodes may be far shorter than their limit, but each has a step.
        return n_envs * max(self.n_steps, self.group_size) * (1 + self.dynamic_sampling * self.max_resamples)


@dataclass(frozen=True)
class MaxRLOptions(EpisodeOptions):
    critic: Annotated[bool, FLAG]

    @classmethod
    def automatic(cls, given: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
        values = super().automatic(given, facts) | {"group_size": 16}
        if given["critic"] and not is_text(facts.action_space):
            values |= {"batch_size": 256, "gae_lambda": 0.9, "ent_coef": "lin_0.05", "group_size": 1}
        return values

    def _check_groups(self, way_out: str = "") -> None:
        if not self.critic:
            return super()._check_groups(" With critic=True, one is enough.")
        self._require(
            "critic=True",
            "the critic judges each step, and all steps weigh the same",
            scale_rewards="tail",
            leave_one_out=False,
            dynamic_sampling=False,
            clip_range_vf=None,
            loss_type="dr_grpo",
            importance_sampling_level="step",
        )


AnyOptions = TypeVar("AnyOptions", bound=Options)
OPTIONS: dict[str, Option] = {
    field.name: field.type.__metadata__[0]  # type: ignore[union-attr]
    for kind in (HybridOptions, MaxRLOptions)
    for field in fields(kind)
}


def parse_option(name: str, value: Any) -> Any:
    return config.parse(name, value, OPTIONS[name])


def parse_options(algorithm: str, options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Check the names against ``known``, and parse the values."""
    for name in options:
        if name not in known:
            elsewhere = " It belongs to another algorithm of this package." if name in OPTIONS else ""
            raise OptionError(f"{algorithm} has no option {name!r}.{elsewhere or config.nearest(name, known)}")
    return {name: parse_option(name, value) if name in OPTIONS else value for name, value in options.items()}


# A default schedule is always the same object, so deriving it again does not count as a change.
_parse_default = cache(parse_option)


def resolve(kind: type[AnyOptions], values: Mapping[str, Any], facts: Facts) -> tuple[AnyOptions, dict[str, Any]]:
    """:return: the checked options, and those among them that were derived"""
    given = {name: parse_option(name, value) for name, value in values.items()}
    given |= {name: given[name] or {} for name in ("policy_kwargs", "rollout_buffer_kwargs")}
    given |= {name: None for name in ["learn_from"] if given.get(name) == "auto"}
    automatic = kind.automatic(given, facts)
    derived = {name: _parse_default(name, value) for name, value in automatic.items() if given[name] is None}
    options = kind(**given | derived)
    if is_text(facts.action_space):
        settings = {"use_sde": False, "learn_from": "every_step", "simulator": "auto"}
        reason = "its tokens are sampled one by one, and it is its own simulator"
        options._require("A language model", reason, **{name: settings[name] for name in settings.keys() & given.keys()})
    return options, derived


def attribute_of(option: str) -> str:
    """Where a model keeps an option."""
    return "_stats_window_size" if option == "stats_window_size" else option


@cache
def defaults_of(algorithm: type) -> dict[str, Any]:
    """The options of an algorithm, with their defaults, as the constructors of its class and its bases give them."""
    constructors = [vars(cls)["__init__"] for cls in reversed(algorithm.__mro__) if "__init__" in vars(cls)]
    names = {field.name for field in fields(algorithm._options_class)}  # type: ignore[attr-defined]
    return {
        name: parameter.default
        for constructor in constructors
        for name, parameter in inspect.signature(constructor).parameters.items()
        if name in names and parameter.default is not parameter.empty
    }
