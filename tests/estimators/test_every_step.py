"""The estimator that learns from every step, and when it is chosen."""

import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_hybrid_grpo import FunctionSimulator, HybridGRPO
from sb3_hybrid_grpo.maths.advantages import sibling_baseline
from tests import TESTS
from tests.helpers import (
    Hook,
    LaplacePolicy,
    assert_learns_to_act_large,
    every_step,
    saved_under_numpy_2,
    weights,
    with_constant_critic,
)
from tests.toy_envs import IMAGE, UNIT, AnySpaces, Scripted


def first_batch(script, **options):
    model = every_step(Scripted(script), **{"gamma": 0.9, "normalize_advantage": False, **options})
    return with_constant_critic(model, 10).learn(1).rollout_buffer


def test_every_simulator_step_enters_the_batch():
    model = HybridGRPO("MlpPolicy", "LostSales-v0", learn_from="every_step").learn(1)
    assert model.rollout_buffer.size() == model.num_simulator_steps == 33 * model.num_timesteps


@pytest.mark.parametrize("learner", ["fused", "autograd"])
@pytest.mark.parametrize("flags, target", [((False, True), 10), ((True, False), 1), ((True, True), 1)])
def test_the_critic_continues_a_cut_episode_and_not_an_ended_one(learner, flags, target):
    assert_allclose(first_batch(lambda env, action: (1.0, *flags), learner=learner).returns, target, rtol=1e-6)


def test_a_branch_is_traced_up_to_each_end():
    returns = first_batch(lambda env, action: (3.0, env.time == 2, False), gae_lambda=0.5).returns
    assert_allclose(returns.reshape(-1, 2), [[3 + 0.9 * (10 + 3) / 2, 3]] * (len(returns) // 2), rtol=1e-6)


@pytest.mark.parametrize(
    "transform, expected", [("tanh", 0.46212), ("adaptive_tanh", 0.76159), (lambda rewards: 3 * rewards, 1.5)]
)
def test_reward_transforms_reach_the_targets(transform, expected):
    assert_allclose(
        first_batch(lambda env, action: (0.5, True, False), reward_transform=transform).returns, expected, atol=1e-5
    )


def test_siblings_take_out_random_numbers_that_they_share():
    def branch_advantages(advantage):
        return first_batch(lambda env, action: (10 + env.np_random.normal(), True, False), advantage=advantage).advantages[8:]

    assert branch_advantages("value").std() > 0.5
    assert_allclose(branch_advantages("group"), 0, atol=1e-9)


def test_the_weight_of_siblings_comes_from_the_other_groups():
    advantages = np.array([[[4.0, 1.0], [2.0, -1.0]], [[3.0, 1.0], [3.0, -2.0]]])
    baseline, slopes = sibling_baseline(advantages, np.ones((2, 2, 2), bool))
    assert_allclose(slopes, [[1, 0], [0.8, 0]])
    assert_allclose(baseline, [[[2, 0], [4, 0]], [[2.4, 0], [2.4, 0]]])
    # A sibling that has stopped says nothing.
    taken = np.ones((2, 2, 2), bool)
    taken[0, 1] = False
    assert_allclose(sibling_baseline(advantages, taken)[0][0], 0)


@pytest.mark.parametrize(
    "space",
    [
        *(spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[4, -1]), spaces.MultiBinary(3)),
        *(spaces.Box(-1, 1, (2,), np.float64), spaces.Box(-1, 1, (2, 1))),
    ],
    ids=str,
)
@pytest.mark.parametrize("group_size", [1, 3])
def test_every_action_space(space, group_size):
    model = every_step(make_vec_env(lambda: AnySpaces(UNIT, space, length=1), 2), group_size=group_size, learning_rate=3e-3)
    assert_learns_to_act_large(model, 600 if group_size == 1 else 200)


DICT = spaces.Dict({"image": IMAGE, "vector": spaces.Box(-1, 9, (2,)), "choice": spaces.Discrete(3)})


@pytest.mark.parametrize(
    "policy, space, options",
    [
        ("CnnPolicy", IMAGE, {}),
        ("MultiInputPolicy", DICT, {}),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3]), {"squash_advantage": True}),
        ("MlpPolicy", UNIT, {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": -2}}),
        (LaplacePolicy, UNIT, {}),
    ],
)
def test_every_policy(policy, space, options):
    venv = VecNormalize(make_vec_env(lambda: AnySpaces(space, spaces.Box(-1, 1, (2,)), length=2)), norm_obs=False)
    model = every_step(VecFrameStack(venv, 2) if space is UNIT else venv, policy, batch_size=66, learning_rate=2e-3, **options)
    assert_learns_to_act_large(model, 48)


def test_the_rate_adapts_unless_desired_kl_is_0():
    def rates(**options):
        model, seen = every_step("Pendulum-v1", n_epochs=30, clip_range=10, **options), []
        model.learn(
            10**6,
            Hook(
                rollout_end=lambda _: seen.append(model.policy.optimizer.param_groups[0]["lr"]), step=lambda _: len(seen) < 6
            ),
        )
        return seen

    assert rates()[-1] < 0.001 and rates(learning_rate=0.001, desired_kl=0) == [0.001] * 6
    assert rates(learning_rate=0.001, desired_kl=None)[1] == pytest.approx(0.001 / 3)


@pytest.mark.parametrize(
    "env, options, chosen",
    [
        ("LostSales-v0", {}, "every_step"),
        (
            "LostSales-v0",
            {"learning_rate": 0.01, "group_size": 4, "advantage": "value", "reward_transform": "tanh"},
            "every_step",
        ),
        ("LostSales-v0", {"branch_steps": 64, "revisits": 0}, "every_step"),
        ("CartPole-v1", {}, "first_action"),
        ("CartPole-v1", {"simulator": "snapshot"}, "every_step"),
        ("CartPole-v1", {"group_size": 1}, "every_step"),
        ("CartPole-v1", {"learn_from": "every_step", "branch_steps": 8}, "every_step"),
        *[
            ("LostSales-v0", options, "first_action")
            for options in (
                *({"advantage": "paper"}, {"scale_rewards": "tail"}),
                *(
                    {"sampling_temperature": 2},
                    {"group_size": 1, "normalize_value": False},
                    {"simulator": FunctionSimulator(max)},
                ),
            )
        ],
    ],
)
def test_what_auto_chooses_and_that_it_survives_saving(env, options, chosen):
    model, file = HybridGRPO("MlpPolicy", env, **options), io.BytesIO()
    model.save(file)
    assert model.learn_from == HybridGRPO.load(file).learn_from == chosen


def test_the_choice_follows_the_env_and_not_its_id():
    model = HybridGRPO("MlpPolicy", "Pendulum-v1")
    model.set_env(gym.wrappers.TransformReward(gym.make("Pendulum-v1"), abs))
    assert (model.learn_from, model.learn(1).num_simulator_steps) == ("every_step", 33)


def test_a_model_that_has_trained_keeps_its_estimator():
    model, file = HybridGRPO("MlpPolicy", "Pendulum-v1").learn(1), io.BytesIO()
    model.save(file)
    loaded = HybridGRPO.load(file, gym.wrappers.TransformReward(gym.make("Pendulum-v1"), abs))
    assert (loaded.learn_from, loaded.gamma) == ("first_action", 0.99)

    model = HybridGRPO("MlpPolicy", "LostSales-v0", learn_from="every_step").learn(1)
    model.learn_from = "auto"
    model.branch_steps = 16
    assert (model.learn(1).learn_from, model.gamma) == ("every_step", 0.995)
    model.advantage, model.branch_steps = "paper", None
    assert model.learn(1).learn_from == "first_action"


@saved_under_numpy_2
def test_a_model_of_format_1_goes_on_with_its_estimator_unless_told_otherwise():
    path, env = (
        TESTS / "models" / "v1" / "HybridGRPO",
        gym.wrappers.TransformReward(gym.make("Pendulum-v1"), abs),
    )
    model = HybridGRPO.load(path, env, n_steps=64, branch_steps=None, revisits=None)
    model.save(file := io.BytesIO())
    for each in (model, HybridGRPO.load(file, env)):
        assert each.learn(1).rollout_buffer.actions.shape == (256, 2, 1) and each.gamma == 0.99
    assert HybridGRPO.load(path, env, learn_from="every_step").learn(1).rollout_buffer.actions.shape[1] == 1


def test_ppo_opens_a_model_and_trains_on():
    model, file = every_step("Pendulum-v1").learn(16), io.BytesIO()
    model.save(file)
    ppo = PPO.load(file, gym.make("Pendulum-v1"), n_steps=64, batch_size=64, ent_coef=0)
    assert_allclose(weights(ppo.policy), weights(model.policy))
    assert 0 < np.abs(weights(ppo.learn(64).policy) - weights(model.policy)).max() < 0.1


def test_groups_of_one_have_a_longer_default_run_and_longer_rollouts():
    model, lengths = HybridGRPO("MlpPolicy", make_vec_env("CartPole-v1", 4), group_size=1), []
    model.learn(callback=Hook(step=lambda hook: lengths.append(hook.locals["total_timesteps"]) or False))
    assert (lengths, model.n_steps) == ([640_000], 256)
