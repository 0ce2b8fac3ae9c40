"""Each algorithm's options as one frozen object: their types, the values of those left at None, and what goes together.

The constructors, ``load``, YAML files and ``-params`` all go through here.
"""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from gymnasium import spaces
from pydantic import AfterValidator, Field, InstanceOf
from stable_baselines3.common.type_aliases import Schedule

from sb3_hybrid_grpo import config
from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.config import FLAG, FRACTION, KEYWORDS, POSITIVE, SCHEDULE, Option, integer, one_of, real
from sb3_hybrid_grpo.data import Episode
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.estimators.groups import Scale
from sb3_hybrid_grpo.estimators.losses import LossType, RatioLevel
from sb3_hybrid_grpo.estimators.rewards import RewardTransform
from sb3_hybrid_grpo.learners.choice import LearnerName
from sb3_hybrid_grpo.simulators.base import Simulator
from sb3_hybrid_grpo.simulators.choice import SimulatorName

Advantage = Literal["group", "value", "paper"]
Success: TypeAlias = str | float | Callable[[Episode], bool]
Scheduled: TypeAlias = float | Schedule

BUFFER_CLASS = Option(type[GroupRolloutBuffer], "a subclass of GroupRolloutBuffer")
FOLDER = Option(Annotated[str | InstanceOf[os.PathLike], AfterValidator(os.fspath)], "a folder")
TRANSFORM = one_of(Literal["tanh", "adaptive_tanh"], Callable[..., Any], ", a function")
SIMULATOR = one_of(SimulatorName, InstanceOf[Simulator], ", or a Simulator")


@dataclass(frozen=True)
class Options:
    """What all three algorithms take. A field has the type that the code sees, and then what a user may write."""

    learning_rate: Annotated[Scheduled, SCHEDULE]
    n_steps: Annotated[int, integer(1).or_none()]
    batch_size: Annotated[int, integer(1)]
    n_epochs: Annotated[int, integer(1)]
    gamma: Annotated[float, FRACTION]
    gae_lambda: Annotated[float, FRACTION]
    clip_range: Annotated[Scheduled, SCHEDULE]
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

    @classmethod
    def automatic(cls, given: Mapping[str, Any], action_space: spaces.Space, n_envs: int) -> dict[str, Any]:
        """The values of the options that may be left at None."""
        raise NotImplementedError

    def states_per_rollout(self, n_envs: int) -> int:
        raise NotImplementedError


@dataclass(frozen=True)
class HybridOptions(Options):
    branch_steps: Annotated[int, integer(1).or_none()]
    revisits: Annotated[int, integer(0).or_none()]
    advantage: Annotated[Advantage, one_of(Advantage)]
    reward_transform: Annotated[RewardTransform, TRANSFORM.or_none()]
    squash_advantage: Annotated[bool, FLAG]
    sampling_temperature: Annotated[float, POSITIVE]
    simulator: Annotated[SimulatorName | Simulator, SIMULATOR]
    value_learning_rate: Annotated[Scheduled | None, SCHEDULE.or_none()]
    normalize_value: Annotated[bool, FLAG]
    scale_rewards: Annotated[Scale | None, one_of(Scale).or_none()]

    @classmethod
    def automatic(cls, given: Mapping[str, Any], action_space: spaces.Space, n_envs: int) -> dict[str, Any]:
        size = 2 if isinstance(action_space, spaces.Box) else 4
        if isinstance(action_space, spaces.Discrete):
            size = min(max(int(action_space.n), 2), 4)
        paper = given["advantage"] == "paper"
        return {
            "n_steps": -(-64 // n_envs),
            "ent_coef": "lin_0.05",
            "group_size": size,
            "branch_steps": 1 if paper else 32,
            "revisits": 0 if paper or given["group_size"] == 1 else 3,
        }

    def __post_init__(self) -> None:
        if self.scale_rewards is not None:
            if self.group_size == 1:
                raise OptionError("scale_rewards needs a group_size of at least 2: with 1 there is nothing to compare.")
            self._require("scale_rewards", "it compares plain draws within a group", advantage="group", sampling_temperature=1)
        if self.advantage == "paper" and self.group_size > 1:
            reason = "it traces one-step returns along the real trajectory"
            self._require('advantage="paper"', reason, branch_steps=1, sampling_temperature=1, revisits=0)

    def _require(self, who: str, reason: str, **values: Any) -> None:
        for name, value in values.items():
            if getattr(self, name) != value:
                raise OptionError(f"{who} needs {name}={value!r}, not {getattr(self, name)!r}: {reason}.")

    @property
    def independent(self) -> bool:
        """Whether the estimator needs plain draws, and not all actions or mirrored pairs."""
        return self.advantage == "paper" or self.scale_rewards is not None

    def states_per_rollout(self, n_envs: int) -> int:
        return self.n_steps * n_envs * (1 + self.revisits * (self.group_size > 1))

    def most_steps(self, action_space: spaces.Space) -> int:
        """The simulator steps that one timestep can cost."""
        size = self.group_size
        if isinstance(action_space, spaces.Discrete) and not self.independent:
            size = min(size, int(action_space.n))
        return 1 + (1 + self.revisits) * size * self.branch_steps


@dataclass(frozen=True)
class EpisodeOptions(Options):
    """GRPO's and MaxRL's."""

    scale_rewards: Annotated[Scale, one_of(Scale).or_none()]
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
    def automatic(cls, given: Mapping[str, Any], action_space: spaces.Space, n_envs: int) -> dict[str, Any]:
        return {"n_steps": -(-1024 // n_envs), "ent_coef": 0.0}

    def __post_init__(self) -> None:
        if self.group_size is None or self.group_size < 2:
            raise OptionError(
                f"group_size={self.group_size} is not valid: it must be at least 2, or there is nothing to compare."
            )
        if self.scale_rewards is None:
            raise OptionError('scale_rewards=None is not valid here. For no scaling, use "none".')
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs or ()):
            raise OptionError(
                f"There are {len(self.reward_weights)} reward_weights for {len(self.reward_funcs or ())} reward_funcs."
            )

    def states_per_rollout(self, n_envs: int) -> int:
        # Episodes may be far shorter than their limit, but each has a step.
        return n_envs * max(self.n_steps, self.group_size) * (1 + self.dynamic_sampling * self.max_resamples)


AnyOptions = TypeVar("AnyOptions", bound=Options)
OPTIONS: dict[str, Option] = {
    field.name: field.type.__metadata__[0]  # type: ignore[union-attr]
    for kind in (HybridOptions, EpisodeOptions)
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


def resolve(
    kind: type[AnyOptions], values: Mapping[str, Any], action_space: spaces.Space, n_envs: int
) -> tuple[AnyOptions, dict[str, Any]]:
    """:return: the checked options, and those among them that were derived"""
    given = {name: parse_option(name, value) for name, value in values.items()}
    given |= {name: given[name] or {} for name in ("policy_kwargs", "rollout_buffer_kwargs")}
    automatic = kind.automatic(given, action_space, n_envs)
    derived = {name: parse_option(name, value) for name, value in automatic.items() if given[name] is None}
    return kind(**given | derived), derived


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
