"""Each algorithm's options as one frozen object: their types, and what a user may write. A plan has the defaults.

The constructors, ``load``, YAML files and ``-params`` all go through here.
"""

import inspect
import os
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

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

Advantage = Literal["group", "value", "paper"]
Success: TypeAlias = str | float | Callable[[Episode], bool]
Scheduled: TypeAlias = float | Schedule

#: A plan does not print these. They say nothing of how it learns, or have a line of their own.
NOT_PRINTED = {
    "learn_from",
    "verbose",
    "tensorboard_log",
    "stats_window_size",
    "seed",
    "policy_kwargs",
    "rollout_buffer_kwargs",
}
#: The recipes that ``learn_from`` can name. Each adds itself.
ESTIMATORS: dict[str, Any] = {}

BUFFER_CLASS = Option(type[GroupRolloutBuffer], "a subclass of GroupRolloutBuffer")
FOLDER = Option(Annotated[str | InstanceOf[os.PathLike], AfterValidator(os.fspath)], "a folder")
TRANSFORM = one_of(Literal["tanh", "adaptive_tanh"], Callable[..., Any], ", a function")
SCALE_NAME = one_of(Scale).or_none()
# As in TRL, True and False stand for two of the names.
FLAG_AS_SCALE = BeforeValidator(lambda value: {True: "group", False: "none"}[value] if type(value) is bool else value)
SCALE = Option(Annotated[SCALE_NAME.annotation, FLAG_AS_SCALE], SCALE_NAME.expected, SCALE_NAME.choices)
STD_RATIO = Option(Literal["learned"] | POSITIVE.annotation, 'a number above 0, "learned"', ["learned"])
SIMULATOR = one_of(SimulatorName, InstanceOf[Simulator], ", or a Simulator")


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
    desired_kl: Annotated[Scheduled, SCHEDULE.or_none()]
    final_std_ratio: Annotated[float | Literal["learned"], STD_RATIO.or_none()]
    scale_observations: Annotated[bool, FLAG]
    learner: Annotated[LearnerName, one_of(LearnerName)]
    use_masking: Annotated[bool | None, FLAG.or_none()]
    controller: Annotated[Any, config.CONTROLLER.or_none()]
    tune: Annotated[dict[str, tuple[float, float] | None] | None, config.RANGES.or_none()]
    correction: Annotated[float, real("a share of half the actions' range, from 0 to 2", ge=0, le=2).or_none()]
    limits: Annotated[dict[str, float] | None, config.LIMITS.or_none()]


@dataclass(frozen=True)
class HybridOptions(Options):
    learn_from: Annotated[str, config.key_of(ChainMap(ESTIMATORS, {"auto": None})).or_none()]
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

    @property
    def is_judged(self) -> bool:
        """Whether an episode's outcome is something other than its return."""
        return self.success is not None or self.reward_funcs is not None


@dataclass(frozen=True)
class MaxRLOptions(EpisodeOptions):
    critic: Annotated[bool, FLAG]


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


@cache
def parse_default(name: str, value: Any) -> Any:
    """A default schedule is always the same object, so a new plan does not count as a change of it."""
    return parse_option(name, value)


def as_given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Parsed, and with None for all that is left to a default."""
    given = {name: parse_option(name, value) for name, value in values.items()}
    given |= {name: given[name] or {} for name in ("policy_kwargs", "rollout_buffer_kwargs")}
    if given.get("learn_from") == "auto":
        given["learn_from"] = None
    return given


def attribute_of(option: str) -> str:
    """Where a model keeps an option."""
    return f"_{option}" if option in ("stats_window_size", "controller") else option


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
