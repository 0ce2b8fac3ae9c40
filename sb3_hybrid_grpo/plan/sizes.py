"""The groups, rollouts and minibatches of the estimators that learn from every step.

Each follows from the budget and the envs, and from those before it that the user has set.
"""

import math
from typing import Any, NamedTuple

from sb3_hybrid_grpo.maths import sizes
from sb3_hybrid_grpo.maths.sizes import BRANCH_STEPS_PER_TIMESTEP, ROLLOUT_STEPS
from sb3_hybrid_grpo.plan.facts import EnvFacts, Facts
from sb3_hybrid_grpo.plan.recipe import FITTED, Default, Defaults, Given, because

BRANCH_LENGTH, MIN_BATCH = 64, 32
FEW_ROLLOUTS = 10


class Sizing(NamedTuple):
    """Where one estimator's sizes differ from another's."""

    longest_rollout: int
    least_n_steps: int
    min_groups: int
    least_steps_to_branch: int  # where they come out of the budget
    shortest_rollout: int = 0  # in a run that has steps for a few of them


def timestep_cost(group_size: int | None, env: EnvFacts) -> int:
    """In simulator steps."""
    return 1 if group_size == 1 or env.is_vector_env else 1 + BRANCH_STEPS_PER_TIMESTEP


def insists_on_branches(given: Given) -> bool:
    return given["group_size"] is not None or given.get("simulator") != "auto" or given["scale_rewards"] is not None


def forced_group_size(given: Given, facts: Facts) -> Default:
    """1 where the env leaves no choice, and otherwise None."""
    if facts.env.cannot_branch and not insists_on_branches(given):
        return Default(1, "the env cannot be branched")
    if facts.env.is_vector_env and not facts.env.has_get_state and given["simulator"] == "auto":
        return Default(1, "the vector env has no get_state() and set_state(state)")
    return Default(None, "")


def step_sizes(given: Given, facts: Facts, sizing: Sizing) -> Defaults:
    group = _group_size(given, facts, sizing)
    size = given["group_size"] or group.value
    if timestep_cost(size, facts.env) == 1:
        fitted = _real_sizes(given, facts, sizing, size)
    else:
        fitted = _branch_sizes(given, facts, sizing, size)
    return {"group_size": group} | because(FITTED, **fitted)


def _group_size(given: Given, facts: Facts, sizing: Sizing) -> Default:
    env, forced = facts.env, forced_group_size(given, facts)
    if forced.value is not None:
        return forced
    if given["simulator"] != "auto":
        return Default(2, "a simulator was named")
    if env.is_vector_env:
        if env.n_envs % 2 or env.n_envs < 2 * sizing.min_groups or given["n_steps"] == 1:
            return Default(1, f"pairs of slots need an even number of envs from {2 * sizing.min_groups}, and two steps")
        return Default(2, "the vector env can copy its slots")
    if given["branch_steps"] is not None or given["revisits"]:
        return Default(2, "branch_steps or revisits asks for branches")
    least = sizes.FEW_STEPS if env.needs_replay else sizing.least_steps_to_branch
    cost = timestep_cost(2, env)
    if facts.length.is_short(least, cost) and facts.length.pays_for_branches(cost):
        which = "branches that need replay" if env.needs_replay else "branches"
        return Default(1, f"under {least:,} simulator steps, {which} cost more than they give")
    return Default(2, "a sibling shows how much of a return was luck")


def _real_sizes(given: Given, facts: Facts, sizing: Sizing, group_size: int) -> dict[str, Any]:
    n_envs = facts.env.n_envs
    longest = max(sizing.longest_rollout, sizing.least_n_steps * n_envs)
    steps, budget = facts.length.rollout_steps(longest), facts.length.steps(1)
    if steps < sizing.shortest_rollout <= budget / FEW_ROLLOUTS:
        steps = math.ceil(budget / (budget // sizing.shortest_rollout))
    if steps < longest:
        steps = min((given["n_steps"] or math.ceil(max(steps // 1, 1) / n_envs)) * n_envs, longest)
    # A slot that is a copy repeats its source's first step.
    n_steps = max(math.ceil(steps / n_envs), 1 if group_size == 1 else 2)
    return {"branch_steps": min(steps, BRANCH_LENGTH), "n_steps": n_steps} | _update_sizes(steps, sizing.longest_rollout)


def _branch_sizes(given: Given, facts: Facts, sizing: Sizing, group_size: int) -> dict[str, Any]:
    n_envs, replays, cost = facts.env.n_envs, facts.env.needs_replay, 1 + BRANCH_STEPS_PER_TIMESTEP
    # Each env has a group of its own. With many, branches get shorter before the rollout gets longer.
    branches = max(sizing.min_groups, n_envs) * group_size
    horizon = min(max(ROLLOUT_STEPS // (2 * n_envs), BRANCH_LENGTH // 2), BRANCH_LENGTH)
    # Replay has to reach the start of each branch, which only long ones are worth.
    usual = ROLLOUT_STEPS if replays else sizing.longest_rollout
    longest = max(usual, 2 * n_envs * horizon)
    steps = facts.length.rollout_steps(longest, cost, shrinks=not replays)
    if steps < longest:
        n_steps = given["n_steps"] or math.ceil(max(steps // cost, 1) / n_envs)
        steps = min(n_steps * n_envs * BRANCH_STEPS_PER_TIMESTEP, longest)
        horizon = min(max(steps // branches, 1), horizon)
    n_steps = math.ceil(max(steps, branches * (given["branch_steps"] or horizon)) / BRANCH_STEPS_PER_TIMESTEP / n_envs)
    return {"branch_steps": horizon, "n_steps": n_steps} | _update_sizes(steps, usual, 1 + 1 / BRANCH_STEPS_PER_TIMESTEP)


def _update_sizes(steps: float, usual: int, with_real_steps: float = 1) -> dict[str, Any]:
    return {
        "batch_size": max(math.ceil(sizes.minibatch(steps, usual) * with_real_steps), MIN_BATCH),
        "n_epochs": sizes.epochs(steps, usual, 4),
        "learning_rate": f"lin_{0.003 * sizes.rate_factor(steps, ROLLOUT_STEPS):.2g}_0.0003",
    }
