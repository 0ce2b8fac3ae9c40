"""What a controller changes in a plan."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gymnasium import spaces

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.recipe import Defaults, Given, because

DEFAULT_STEPS = 30_000
# In a Box, as a share of half its range. For discrete actions, the share in which a new policy tries another.
CORRECTION, DISCRETE_CORRECTION = 0.6, 0.15
# A plant that is held at its set point feels even a little noise.
FINAL_STD_RATIO = 0.07
# An owner cuts an episode after several of the plant's settling times. A longer horizon than those only adds noise.
HORIZON_SHARE, LEAST_HORIZON = 0.2, 20
# Those that count where no network is learned.
WITHOUT_NETWORK = {
    *("controller", "tune", "correction", "limits", "seed", "verbose", "tensorboard_log", "stats_window_size"),
    *("use_masking", "success", "reward_funcs", "reward_weights", "max_episode_steps"),
}


def adapted(facts: Facts) -> Facts:
    """A controller is called for each state, so array code is no quicker than the env."""
    length = facts.length if facts.length.has_limit else replace(facts.length, simulator_steps=DEFAULT_STEPS)
    return replace(facts, env=replace(facts.env, has_array_code=False), length=length)


def defaults(given: Given, facts: Facts, usual: Defaults) -> Defaults:
    """:param usual: the recipe's"""
    if given["controller"] is None:
        return {}
    is_box = isinstance(facts.action_space, spaces.Box)
    if not is_box and (given["correction"] or 0) >= 0.5:
        raise OptionError(
            f"correction={given['correction']:g} is not valid for discrete actions: it is the share of steps in which a new "
            "policy tries another action than the controller's, and must be under 0.5."
        )
    own: Defaults = {}
    if facts.env.episode_steps and "learn_from" in given:  # Outcomes need the whole episode.
        gamma = min(1 - 1 / max(HORIZON_SHARE * facts.env.episode_steps, LEAST_HORIZON), usual["gamma"].value)
        own |= because("the horizon is at most a fifth of the controller's episodes", gamma=round(gamma, 4))
    if not is_box:
        reason = "the share of other actions than the controller's that are tried"
        return own | because(reason, correction=DISCRETE_CORRECTION)
    own |= because("the largest addition to the controller's action, as a share of half the range", correction=CORRECTION)
    if usual["final_std_ratio"].value != "learned":
        own |= because("a controller's last errors hide in any more noise", final_std_ratio=FINAL_STD_RATIO)
    return own


def unused(options: Any) -> Iterator[tuple[str, str]]:
    if options.controller is None:
        yield from dict.fromkeys(("tune", "correction"), "there is no controller").items()
    elif options.correction == 0:
        yield from dict.fromkeys(vars(options).keys() - WITHOUT_NETWORK, "correction=0 learns no network").items()


def use_of_budget(options: Any) -> tuple[str, str]:
    """:return: what the steps go into, and how"""
    verdict = "a verdict on fresh episodes then keeps the controller as it is, unless the result is better"
    tuning = "CMA-ES learns the constants from groups of episodes on one seed"
    if not options.correction:
        return "tuning", f"{tuning}; {verdict}"
    correcting = "the correction sees the env's own observation, its change, its errors and the controller's action"
    if not options.tune:
        return "correcting", f"{correcting}; {verdict}"
    return "tuning and correcting", f"{tuning}, and {correcting}; tuning keeps the steps while it gains; {verdict}"
