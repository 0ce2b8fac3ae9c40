"""From the user's options and the facts to a plan."""

from collections.abc import Iterator
from typing import Any

from gymnasium import spaces

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.options import NOT_PRINTED, as_given, defaults_of, parse_default
from sb3_hybrid_grpo.plan import control
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.plan import GIVEN, Plan, Setting, as_written
from sb3_hybrid_grpo.plan.recipe import Default, Given, Recipe
from sb3_hybrid_grpo.plan.sizes import insists_on_branches

LIMITED_STD_RATIO = 0.1


class UnusedOption(OptionError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def make_plan(algorithm: Any, options: Given, facts: Facts, policy_class: Any = None) -> Plan:
    """It looks at nothing else, and changes nothing.

    :param algorithm: the class
    :param options: as the user wrote them. Those that are missing have the constructor's defaults.
    :param policy_class: for one that brings recipes of its own
    :raises OptionError: for options that do not go together, or that would have no effect
    """
    usual, given = as_given(defaults_of(algorithm)), as_given(defaults_of(algorithm) | dict(options))
    if given["controller"] is not None:
        facts = control.adapted(facts)
    recipe, choice = algorithm._choose_recipe(given, facts)
    recipe = _form_for(policy_class, recipe)
    defaults = {"learn_from": Default(recipe.name, choice)} if "learn_from" in given else {}
    defaults |= recipe.defaults(given, facts)
    defaults |= control.defaults(given, facts, defaults)
    if given["limits"] and not given["ent_coef"] and defaults["final_std_ratio"].value == "learned":
        reason = "the multipliers follow the costs of noisy actions, which must come near those of the result"
        defaults["final_std_ratio"] = Default(LIMITED_STD_RATIO, reason)
    defaults = {name: each for name, each in defaults.items() if given[name] is None}
    resolved = algorithm._options_class(**given | {name: parse_default(name, each.value) for name, each in defaults.items()})

    chosen = {name: value for name, value in given.items() if value != usual[name]}
    unused = dict(_unused_anywhere(resolved, facts)) | recipe.unused(resolved, facts) | dict(control.unused(resolved))
    for name, value in chosen.items():
        if name in unused:
            written = f"{name}=..." if name.endswith("_kwargs") else f"{name}={as_written(value)}"  # These may hold a token.
            raise UnusedOption(f"{written} would have no effect, since {unused[name]}. Leave it out.", name)

    branching = _branching(resolved, facts, defaults.get("group_size", Default(None, "group_size=1 was given")).reason)
    settings = [Setting("learn_from", as_written(recipe.name), choice), Setting("branching", *map(str, branching))]
    if resolved.controller is not None:
        settings = [Setting("budget", *control.use_of_budget(resolved)), *(settings if resolved.correction else ())]
    reasons = {name: default.reason for name, default in defaults.items()} | dict.fromkeys(chosen, GIVEN)
    for name, reason in reasons.items():
        if name not in {*unused, *NOT_PRINTED}:
            settings.append(Setting(name, as_written(getattr(resolved, name)), reason))
    length = facts.length if facts.length.has_limit else recipe.length(resolved, facts)
    return Plan(
        algorithm=algorithm._name,
        learn_from=recipe.name,
        branching=branching.value,
        settings=tuple(settings),
        length=length,
        recipe=recipe,
        options=resolved,
        facts=facts,
        defaults=frozenset(defaults),
        unused=frozenset(unused),
        insists_on_branches=insists_on_branches(given),
    )


def _form_for(policy_class: Any, recipe: Recipe) -> Recipe:
    forms = getattr(policy_class, "recipes", {recipe.name: recipe})
    if recipe.name not in forms:
        raise OptionError(f'{policy_class.__name__} cannot learn from "{recipe.name}".')
    return forms[recipe.name]


def _unused_anywhere(options: Any, facts: Facts) -> Iterator[tuple[str, str]]:
    if not options.use_sde:
        yield "sde_sample_freq", "use_sde is False"
    if not isinstance(facts.action_space, spaces.Box):
        yield "final_std_ratio", "only a Box of actions has a σ"
    elif options.final_std_ratio != "learned" and options.ent_coef != 0:
        yield "ent_coef", 'the entropy depends on σ alone, which follows final_std_ratio unless that is "learned"'


def _branching(options: Any, facts: Facts, why_no_groups: str) -> Default:
    if not hasattr(options, "simulator"):
        return Default("none", "it learns from whole episodes of the env itself")
    if options.group_size == 1:
        return Default("none", facts.env.finding if facts.env.cannot_branch else why_no_groups)
    if facts.env.method:
        return Default(facts.env.method, facts.env.finding)
    return Default("unchecked", "learn checks the env before the first rollout")
