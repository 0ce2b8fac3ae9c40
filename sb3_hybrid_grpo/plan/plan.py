"""The plan itself: each setting with its reason, and the values of its schedules at some point of the run."""

from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

from sb3_hybrid_grpo.options import AnyOptions
from sb3_hybrid_grpo.plan.facts import Facts, Length
from sb3_hybrid_grpo.plan.recipe import Recipe

GIVEN = "as given"


class Setting(NamedTuple):
    name: str
    value: str  # as a user would write it
    reason: str


class Progress(NamedTuple):
    """What is left of the run, from 1 to 0."""

    of_all_calls: float  # SB3's, which the user's schedules follow
    of_this_call: float  # which the default ones follow, so that a run in pieces learns as a whole one does


class Now(NamedTuple):
    """The options that may be schedules, at one point of the run."""

    spent: float  # from 0 to 1, of this call
    learning_rate: float
    value_learning_rate: float
    desired_kl: float
    clip_range: float
    clip_range_high: float
    clip_range_vf: float | None
    ent_coef: float
    beta: float


@dataclass(frozen=True)
class Plan(Generic[AnyOptions]):
    """How a run learns, and why. It prints as a few lines, and has each option as an attribute: ``plan.n_steps``.

    :ivar learn_from: the estimator
    :ivar branching: how the env is branched, "none", or "unchecked" before ``learn`` has looked at the env
    :ivar reasons: why each option, and the branching, is what it is
    """

    algorithm: str
    learn_from: str
    branching: str
    settings: tuple[Setting, ...]
    length: Length  # the default one, if the user named none
    recipe: Recipe = field(compare=False, repr=False)
    options: AnyOptions = field(compare=False, repr=False)
    facts: Facts = field(compare=False, repr=False)
    defaults: frozenset[str] = field(repr=False)  # the options that the user left to the plan
    unused: frozenset[str] = field(repr=False)  # those that have no part in it
    insists_on_branches: bool = field(repr=False)  # If not, an env that cannot be branched trains on its real steps.

    def __getattr__(self, name: str) -> Any:
        if name == "options" or not hasattr(self.options, name):
            raise AttributeError(f"A plan has no {name!r}.")
        return getattr(self.options, name)

    @property
    def reasons(self) -> dict[str, str]:
        return {setting.name: setting.reason for setting in self.settings}

    def __str__(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for name, value, reason in self.settings:
            by_reason.setdefault(reason, []).append(f"{name}={value}")
        lines = [f"- {', '.join(settings)}: {reason}" for reason, settings in by_reason.items()]
        return "\n".join([f"{self.algorithm}'s plan for {self.length}:", *lines])

    def remaining(self, name: str, progress: Progress) -> float:
        return progress.of_this_call if name in self.defaults else progress.of_all_calls

    def now(self, progress: Progress, learning_rate: float) -> Now:
        """:param learning_rate: from SB3's ``lr_schedule``, which a callback may have replaced"""

        def value(name: str, otherwise: Any = None) -> Any:
            schedule = getattr(self.options, name, None)
            return otherwise if schedule is None else FloatSchedule(schedule)(self.remaining(name, progress))

        return Now(
            spent=1 - progress.of_this_call,
            learning_rate=learning_rate,
            value_learning_rate=value("value_learning_rate", learning_rate),
            desired_kl=value("desired_kl"),
            clip_range=value("clip_range"),
            clip_range_high=value("clip_range_high", value("clip_range")),
            clip_range_vf=value("clip_range_vf"),
            ent_coef=value("ent_coef"),
            beta=value("beta", 0.0),
        )


def as_written(value: Any) -> str:
    """With no address in it, and nothing from inside the user's objects."""
    if isinstance(value, LinearSchedule) and value.end_fraction == 1:
        return f'"lin_{value.start:g}_{value.end:g}"' if value.end else f'"lin_{value.start:g}"'
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_written, value))}]"
    if isinstance(value, dict) and all(each is None for each in value.values()):
        return as_written(list(value))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_written(key)}: {as_written(each)}" for key, each in value.items()) + "}"
    if value is None or isinstance(value, bool | int | float):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)
