"""What HybridGRPO's ``learn_from="auto"`` stands for. The first rule that applies decides."""

from sb3_hybrid_grpo.maths.sizes import FEW_STEPS
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.recipe import Default, Given
from sb3_hybrid_grpo.plan.sizes import forced_group_size, timestep_cost
from sb3_hybrid_grpo.simulators.base import Simulator

# A timestep of "first_action" costs over a hundred simulator steps, so fewer leave too few updates.
LEAST_FIRST_ACTION_STEPS = 1_000_000


def choose_estimator(given: Given, facts: Facts) -> Default:
    trained_with = facts.policy.trained_with
    group_size = given["group_size"] or forced_group_size(given, facts).value
    if given["advantage"] == "paper" or given["scale_rewards"] is not None or given["sampling_temperature"] != 1:
        return Default("first_action", 'it alone has advantage="paper", scale_rewards and sampling_temperature')
    if trained_with not in (None, "q_critic"):
        return Default(trained_with, "the model has trained with it")
    reason = _for_first_action(given, facts, group_size) if trained_with is None else None
    if reason is not None:
        return Default("first_action", reason)
    cost = timestep_cost(group_size, facts.env)
    if not facts.length.has_dear_steps:
        return Default("every_step", "the run has no budget of steps, or its steps are quick")
    if trained_with is None and not facts.length.pays_for_branches(cost):
        return Default("every_step", "a budget of timesteps leaves the steps of branches free")
    if facts.env.is_vector_env and not facts.length.is_short(FEW_STEPS, cost):
        return Default("every_step", "a vector env's steps are quick, and the run is long")
    if given["use_masking"] and given["controller"] is not None and trained_with is None:
        return Default("every_step", "it corrects a controller under masks better than a Q critic does")
    obstacle = _against_q_critic(given, facts, group_size)
    if obstacle is not None:
        return Default("every_step", f"steps are dear, but a Q critic cannot {obstacle}")
    return Default("q_critic", "each simulator step comes out of the budget, and a Q critic makes the most of it")


def _for_first_action(given: Given, facts: Facts, group_size: int | None) -> str | None:
    if group_size == 1:
        return None if given["normalize_value"] else "with group_size=1 and normalize_value=False it is PPO itself"
    if isinstance(given["simulator"], Simulator):
        return None if given["simulator"].can_restart else "the simulator offers no resets"
    has_array_code = (
        given["simulator"] == "auto" and facts.env.has_array_code and not (given["use_masking"] or given["limits"])
    )
    if has_array_code and given["gae_lambda"] is None and facts.length.simulator_steps >= LEAST_FIRST_ACTION_STEPS:
        return "the env has array code, whose steps cost far less than learning from them would"
    return None


def _against_q_critic(given: Given, facts: Facts, group_size: int | None) -> str | None:
    obstacles = {
        "take gSDE": given["use_sde"],
        'give advantage="value"': given["advantage"] != "group",
        "learn from a vector env's copied slots": facts.env.is_vector_env and group_size != 1,
        "take pictures": not facts.policy.takes_vectors,
        "take over a policy that has trained without one": not facts.policy.suits_a_q_critic,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)
