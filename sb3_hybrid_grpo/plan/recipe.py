"""A way of learning has three parts, which know nothing of one another or of the model: defaults, an estimator and a loss."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.options import ESTIMATORS
from sb3_hybrid_grpo.plan.facts import Facts, Length

#: The user's options by name, with None for those that are left to the plan.
Given: TypeAlias = Mapping[str, Any]


class Default(NamedTuple):
    value: Any
    reason: str


Defaults: TypeAlias = dict[str, Default]

USUAL, FITTED = "the estimator's defaults", "fitted to the budget and the number of envs"


def because(reason: str, **values: Any) -> Defaults:
    return {name: Default(value, reason) for name, value in values.items()}


class Recipe(NamedTuple):
    name: str
    #: Gives each option that may be left at None. It raises an ``OptionError`` for options that do not go together.
    defaults: Callable[[Given, Facts], Defaults]
    #: Gives the options that would have no effect beside the others, each with the reason. A plan refuses them.
    unused: Callable[[Any, Facts], dict[str, str]]
    #: Gives the budget of a run that was given none.
    length: Callable[[Any, Facts], Length]
    #: A subclass of ``Estimator``.
    estimator: type
    #: From the options and the present values of the schedules to a ``Loss``.
    loss: Callable[..., Any]


def register(recipe: Recipe) -> Recipe:
    """Make it a choice for HybridGRPO's ``learn_from``."""
    ESTIMATORS[recipe.name] = recipe
    return recipe


def require(given: Given, who: str, reason: str, **values: Any) -> None:
    """Refuse any other values for these options."""
    for name, value in values.items():
        if given.get(name) is not None and given[name] != value:
            raise OptionError(f"{who} needs {name}={value!r}, not {given[name]!r}: {reason}.")
