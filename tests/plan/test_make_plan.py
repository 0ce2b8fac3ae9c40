"""The plan as a function of options and facts. Nothing here builds a model or steps an env."""

import dataclasses

import pytest
from gymnasium import spaces

from sb3_hybrid_grpo import GRPO, FunctionSimulator, HybridGRPO, MaxRL, OptionError
from sb3_hybrid_grpo.plan.facts import EnvFacts, Facts, Length, PolicyFacts
from sb3_hybrid_grpo.plan.plan import Progress
from sb3_hybrid_grpo.plan.resolve import make_plan

BOX, CHOICE = spaces.Box(-1, 1, (1,)), spaces.Discrete(3)
SHORT, LONG = Length(simulator_steps=20_000), Length(simulator_steps=2_000_000)
ARRAY_CODE, UNBRANCHABLE = EnvFacts(has_array_code=True), EnvFacts(cannot_branch=True, finding="It writes a file.")
SLOTS = EnvFacts(16, is_vector_env=True, has_get_state=True)
NO_RESETS = FunctionSimulator(lambda states, actions, rng: None)


def plan_for(options=(), algorithm=HybridGRPO, space=BOX, **facts):
    return make_plan(algorithm, dict(options), Facts(space, **facts))


# The options, the facts, the estimator and the group size, and a word of the reason for the estimator.
CHOICES = [
    ({}, {}, "every_step", 2, "no budget"),
    ({}, {"length": LONG}, "q_critic", 2, "out of the budget"),
    ({}, {"length": SHORT}, "q_critic", 1, "out of the budget"),
    ({}, {"length": Length(simulator_steps=249_999)}, "q_critic", 1, "out of the budget"),
    ({}, {"length": Length(simulator_steps=250_000)}, "q_critic", 2, "out of the budget"),
    ({}, {"length": Length(simulator_steps=20_000, steps_before=240_000)}, "q_critic", 2, "out of the budget"),
    ({}, {"length": Length(timesteps=1000)}, "every_step", 2, "branches free"),
    ({"group_size": 1}, {"length": Length(timesteps=1000)}, "q_critic", 1, "out of the budget"),
    ({}, {"length": Length(timesteps=1000), "env": UNBRANCHABLE}, "q_critic", 1, "out of the budget"),
    ({}, {"length": Length(seconds=60, affordable_steps=9000)}, "q_critic", 1, "out of the budget"),
    ({}, {"length": Length(seconds=6, affordable_steps=9000, short_of_time=True)}, "every_step", 2, "quick"),
    ({}, {"length": LONG, "env": EnvFacts(16, is_vector_env=True)}, "every_step", 1, "vector env"),
    ({"use_masking": True}, {"length": SHORT, "space": CHOICE}, "q_critic", 1, "out of the budget"),
    ({"use_masking": True, "controller": abs}, {"length": SHORT, "space": CHOICE}, "every_step", 2, "masks"),
    # Options that ask for branches get them.
    ({"branch_steps": 8}, {"length": SHORT}, "q_critic", 2, "out of the budget"),
    ({"revisits": 3}, {"length": SHORT}, "q_critic", 2, "out of the budget"),
    ({"revisits": 0}, {"length": SHORT}, "q_critic", 1, "out of the budget"),
    ({"simulator": "replay"}, {"length": SHORT}, "q_critic", 2, "out of the budget"),
    ({"learn_from": "every_step"}, {"length": Length(simulator_steps=9000)}, "every_step", 1, "as given"),
    ({"learn_from": "every_step"}, {"length": SHORT}, "every_step", 2, "as given"),
    ({"learn_from": "every_step"}, {"length": SHORT, "env": EnvFacts(needs_replay=True)}, "every_step", 1, "as given"),
    # What a Q critic cannot do
    ({"use_sde": True}, {"length": SHORT}, "every_step", 2, "gSDE"),
    ({"advantage": "value"}, {"length": SHORT}, "every_step", 2, "advantage"),
    ({}, {"length": SHORT, "policy": PolicyFacts(takes_vectors=False)}, "every_step", 2, "pictures"),
    ({}, {"length": SHORT, "policy": PolicyFacts(suits_a_q_critic=False)}, "every_step", 2, "trained without"),
    ({}, {"length": SHORT, "env": SLOTS}, "every_step", 2, "slots"),
    ({}, {"length": SHORT, "env": EnvFacts(16, is_vector_env=True)}, "q_critic", 1, "out of the budget"),
    # First actions
    ({}, {"env": ARRAY_CODE}, "first_action", 2, "array code"),
    ({}, {"env": ARRAY_CODE, "space": CHOICE}, "first_action", 3, "array code"),
    ({}, {"env": ARRAY_CODE, "length": SHORT}, "q_critic", 1, "out of the budget"),
    ({"gae_lambda": 0.9}, {"env": ARRAY_CODE}, "every_step", 2, "no budget"),
    ({"advantage": "paper"}, {"length": SHORT}, "first_action", 2, "it alone"),
    ({"simulator": NO_RESETS}, {}, "first_action", 2, "no resets"),
    ({"group_size": 1, "normalize_value": False}, {}, "first_action", 1, "PPO itself"),
    # What the model has trained with
    ({}, {"length": SHORT, "policy": PolicyFacts("first_action")}, "first_action", 2, "has trained"),
    ({}, {"length": Length(timesteps=1000), "policy": PolicyFacts("q_critic")}, "q_critic", 2, "out of the budget"),
    ({}, {"env": ARRAY_CODE, "policy": PolicyFacts("q_critic")}, "every_step", 2, "no budget"),
]


@pytest.mark.parametrize("options, facts, learn_from, group_size, reason", CHOICES)
def test_the_estimator_and_the_groups(options, facts, learn_from, group_size, reason):
    plan = plan_for(options, **facts)
    assert (plan.learn_from, plan.group_size) == (learn_from, group_size)
    assert reason in plan.reasons["learn_from"] and f'learn_from="{learn_from}"' in str(plan)


@pytest.mark.parametrize(
    "algorithm, options, facts, sizes",
    [
        (HybridGRPO, {}, {}, (32, 264, 4)),
        (HybridGRPO, {"group_size": 1}, {}, (1024, 256, 4)),
        (HybridGRPO, {}, {"length": Length(simulator_steps=62_500)}, (100, 64, 2)),
        (HybridGRPO, {"group_size": 1}, {"length": Length(simulator_steps=1_000_000)}, (400, 64, 2)),
        (HybridGRPO, {}, {"length": Length(simulator_steps=500)}, (8, 64, 2)),
        (HybridGRPO, {}, {"length": Length(simulator_steps=1000)}, (67, 64, 2)),
        (HybridGRPO, {}, {"env": dataclasses.replace(ARRAY_CODE, n_envs=8)}, (8, 64, 4)),
        (HybridGRPO, {"n_steps": 7, "batch_size": 9, "n_epochs": 3}, {"length": SHORT}, (7, 9, 3)),
        (GRPO, {}, {"env": EnvFacts(4)}, (256, 1024, 4)),
        (MaxRL, {"critic": True}, {}, (1024, 256, 4)),
    ],
)
def test_the_sizes(algorithm, options, facts, sizes):
    plan = plan_for(options, algorithm, **facts)
    assert (plan.n_steps, plan.batch_size, plan.n_epochs) == sizes


@pytest.mark.parametrize(
    "algorithm, options, facts, length",
    [
        (HybridGRPO, {}, {}, "20,000 timesteps"),
        (HybridGRPO, {}, {"env": UNBRANCHABLE}, "640,000 simulator steps"),
        (HybridGRPO, {}, {"length": Length(5, 70, 1.5)}, "5 timesteps or 70 simulator steps or 1.5 seconds"),
        (GRPO, {}, {}, "150,000 timesteps"),
    ],
)
def test_the_length(algorithm, options, facts, length):
    assert str(plan_for(options, algorithm, **facts)).splitlines()[0] == f"{algorithm.__name__}'s plan for {length}:"


@pytest.mark.parametrize(
    "algorithm, options, facts, cause",
    [
        (HybridGRPO, {"group_size": 1, "branch_steps": 8}, {}, "branch_steps=8 would have no effect, since group_size is 1"),
        (HybridGRPO, {"group_size": 1, "revisits": 2}, {}, "nothing is branched"),
        (HybridGRPO, {"group_size": 1, "simulator": "replay"}, {}, "nothing is branched"),
        (HybridGRPO, {"group_size": 1, "sampling_temperature": 2}, {}, "nothing is branched"),
        (HybridGRPO, {"branch_steps": 8}, {"env": SLOTS}, "copied slots"),
        (HybridGRPO, {"learn_from": "first_action", "gae_lambda": 0.9}, {}, "not by GAE"),
        (HybridGRPO, {"sde_sample_freq": 4}, {}, "use_sde is False"),
        (HybridGRPO, {"final_std_ratio": 0.5}, {"space": CHOICE}, "only a Box"),
        (HybridGRPO, {"final_std_ratio": 0.5, "ent_coef": 0.1}, {}, "follows final_std_ratio"),
        (GRPO, {"gamma": 0.9}, {}, "not discounted"),
        (GRPO, {"vf_coef": 1}, {}, "no critic"),
        (GRPO, {"normalize_advantage": False}, {}, "scale_rewards"),
        (MaxRL, {"max_resamples": 5}, {}, "dynamic_sampling"),
    ],
)
def test_what_would_have_no_effect_is_refused(algorithm, options, facts, cause):
    with pytest.raises(OptionError, match=cause):
        plan_for(options, algorithm, **facts)


@pytest.mark.parametrize("length", [SHORT, LONG])
@pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
def test_a_learning_rate_changes_only_that(algorithm, length):
    usual, given = (plan_for(options, algorithm, length=length) for options in ({}, {"learning_rate": 1e-4}))
    assert {setting.name for setting in set(usual.settings) ^ set(given.settings)} == {"learning_rate"}
    assert 'desired_kl="lin_0.05_0.005"' in str(given)


def test_an_entropy_bonus_gets_a_sigma_that_is_learned():
    ratios = [plan_for(options, length=SHORT).final_std_ratio for options in ({}, {"ent_coef": 0}, {"ent_coef": 0.1})]
    assert ratios == [0.2, 0.2, "learned"]
    assert "ent_coef" in plan_for({"ent_coef": 0.1}, length=SHORT).reasons["final_std_ratio"]


@pytest.mark.parametrize(
    "env, branching, reason",
    [
        (EnvFacts(), "unchecked", "before the first rollout"),
        (EnvFacts(method="replay", finding="It has a generator."), "replay", "It has a generator."),
        (UNBRANCHABLE, "none", "It writes a file."),
    ],
)
def test_the_way_of_branching(env, branching, reason):
    plan = plan_for(env=env)
    assert plan.branching == branching and reason in plan.reasons["branching"]


def test_default_schedules_follow_this_call_and_the_users_all_calls():
    now = plan_for({"clip_range": "lin_0.4"}).now(Progress(of_all_calls=0.25, of_this_call=0.5), learning_rate=1e-3)
    assert (now.clip_range, now.ent_coef, now.desired_kl) == pytest.approx((0.1, 0.0075, 0.0275))


def test_it_is_one_immutable_value():
    plan, options = plan_for(length=SHORT), {"learning_rate": "lin_0.01"}
    assert plan == plan_for(length=SHORT) != plan_for(length=LONG) and len(str(plan).splitlines()) <= 10
    assert plan_for(options) == plan_for(options) and options == {"learning_rate": "lin_0.01"}
    for name in ("learn_from", "n_steps"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(plan, name, None)
