import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL
from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.options import OPTIONS, defaults_of, parse_option
from tests.helpers import ALGORITHMS, Hook, branches, small

quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    "algorithm, options, message",
    [
        (HybridGRPO, {"grup_size": 9}, "no option 'grup_size'. Did you mean 'group_size'"),
        (MaxRL, {"sucess": 1}, "MaxRL has no option 'sucess'. Did you mean 'success'"),
        (GRPO, {"branch_steps": 4}, "another algorithm"),
        (HybridGRPO, {"group_size": 0}, "at least 1"),
        (HybridGRPO, {"group_size": True}, "whole number"),
        (HybridGRPO, {"branch_steps": 2.5}, "whole number"),
        (HybridGRPO, {"gamma": 1.5}, "from 0 to 1"),
        (HybridGRPO, {"gamma": float("nan")}, "from 0 to 1"),
        (HybridGRPO, {"advantage": "grup"}, "Did you mean 'group'"),
        (HybridGRPO, {"learning_rate": "cos_0.1"}, "lin_START"),
        (HybridGRPO, {"learning_rate": -1}, "at least 0"),
        (HybridGRPO, {"ent_coef": "0,01"}, "with a point"),
        (HybridGRPO, {"clip_range_vf": 0}, "above 0"),
        (HybridGRPO, {"sampling_temperature": 0}, "above 0"),
        (HybridGRPO, {"simulator": print}, "a Simulator"),
        (HybridGRPO, {"rollout_buffer_class": RolloutBuffer}, "GroupRolloutBuffer"),
        (HybridGRPO, {"advantage": "paper", "branch_steps": 8}, "needs branch_steps=1"),
        (HybridGRPO, {"advantage": "paper", "revisits": 1}, "needs revisits=0"),
        (HybridGRPO, {"advantage": "paper", "sampling_temperature": 2}, "needs sampling_temperature=1"),
        (HybridGRPO, {"scale_rewards": "tail", "advantage": "value"}, "needs advantage='group'"),
        (HybridGRPO, {"scale_rewards": "tail", "sampling_temperature": 2}, "needs sampling_temperature=1"),
        (HybridGRPO, {"scale_rewards": "tail", "group_size": 1}, "nothing to compare"),
        (HybridGRPO, {"learn_from": "every step"}, "Did you mean 'every_step'"),
        (HybridGRPO, {"learn_from": "every_step", "advantage": "paper"}, 'belongs to learn_from="first_action"'),
        (HybridGRPO, {"learn_from": "every_step", "scale_rewards": "tail"}, "needs scale_rewards=None"),
        (HybridGRPO, {"learn_from": "every_step", "sampling_temperature": 2}, "needs sampling_temperature=1"),
        (HybridGRPO, {"n_steps": 10**9, "revisits": 10**4}, "GB"),
        (GRPO, {"n_steps": 2**31, "dynamic_sampling": True, "max_resamples": 1000}, "GB"),
        (GRPO, {"group_size": 1}, "nothing to compare"),
        (GRPO, {"scale_rewards": None}, '"none"'),
        (GRPO, {"reward_funcs": [len], "reward_weights": [1, 2]}, "2 reward_weights for 1 reward_funcs"),
        (GRPO, {"reward_funcs": "__import__('os').getcwd"}, "can be imported"),
    ],
)
def test_the_constructor_and_load_refuse_alike(tmp_path, algorithm, options, message):
    env = gym.make("CartPole-v1")
    algorithm("MlpPolicy", env).save(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        algorithm("MlpPolicy", env, **options)
    with pytest.raises(ValueError, match=message):
        algorithm.load(tmp_path / "model", env, **options)


def test_a_misspelt_policy_gets_the_nearest_name():
    with pytest.raises(ValueError, match="Did you mean 'MlpPolicy'"):
        HybridGRPO("MLPPolicy", "CartPole-v1")


def test_the_scaling_of_saved_weights_cannot_be_switched(tmp_path):
    branches().save(tmp_path / "model")
    with pytest.raises(ValueError, match="must stay True"):
        HybridGRPO.load(tmp_path / "model", scale_observations=False)


@pytest.mark.parametrize("env, size", [("CartPole-v1", 2), ("Acrobot-v1", 3), ("Pendulum-v1", 2), ("LostSales-v0", 4)])
def test_the_default_group_follows_the_action_space(env, size):
    assert HybridGRPO("MlpPolicy", env, learn_from="first_action").group_size == size


def test_defaults_are_derived_again_on_loading(tmp_path):
    HybridGRPO("MlpPolicy", "CartPole-v1").save(tmp_path / "model")
    model = HybridGRPO.load(tmp_path / "model", advantage="paper")
    assert (model.branch_steps, model.revisits) == (1, 0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_schedule_takes_lin_and_never_goes_below_its_end(algorithm):
    names = [name for name in defaults_of(algorithm) if OPTIONS[name].annotation in SCHEDULES]
    names = [name for name in names if name != "desired_kl" and (name != "clip_range_vf" or algorithm is HybridGRPO)]
    model, seen = small(algorithm, **dict.fromkeys(names, "lin_0.01")), []
    model.learn(150, Hook(rollout_start=lambda _: seen.append((model.num_timesteps, dict(model.logger.name_to_value)))))
    timesteps, logged = seen[1]
    assert len(names) >= 5 and model.num_timesteps > 150
    for key in ("learning_rate", "ent_coef", "clip_range"):
        assert logged[f"train/{key}"] == pytest.approx(0.01 * (1 - timesteps / 150))
    assert [getattr(model._now(), name) for name in names] == [0] * len(names)


SCHEDULES = (config.SCHEDULE.annotation, config.SCHEDULE.or_none().annotation, config.POSITIVE_SCHEDULE.or_none().annotation)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=6)
    | st.from_regex(r"lin_[\d._e-]{0,6}", fullmatch=True),
    lambda part: st.lists(part, max_size=2) | st.dictionaries(st.text(max_size=2), part, max_size=2),
    max_leaves=3,
)


@quick
@given(st.sampled_from(list(OPTIONS)), values)
def test_any_value_is_parsed_for_good_or_refused_by_name(name, value):
    try:
        parsed = parse_option(name, value)
    except OptionError as error:
        assert str(error).startswith(f"{name}=") and "it must be" in str(error)
    else:
        assert repr(parse_option(name, parsed)) == repr(parsed)


@quick
@given(st.integers(1, 10**6), st.sampled_from([str, float, np.int64, np.float32, "{:.1f}".format, "{:e}".format]))
def test_every_spelling_of_a_number_means_that_number(number, spell):
    parsed = parse_option("batch_size", spell(number))
    assert type(parsed) is int and parsed == number == parse_option("learning_rate", spell(number))


def test_options_left_at_none_follow_later_changes():
    model = HybridGRPO("MlpPolicy", "CartPole-v1", learn_from="first_action", group_size=1, n_steps=8).learn(8)
    model.group_size = 2
    assert (model.revisits, model.learn(8).revisits) == (0, 3)


def test_scale_rewards_takes_trls_flags():
    assert [small(GRPO, scale_rewards=flag).scale_rewards for flag in (True, False)] == ["group", "none"]
