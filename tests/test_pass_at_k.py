import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_hybrid_grpo import GRPO, MaxRL, OptionError, PassAtKCallback, evaluate_pass_at_k
from tests.helpers import scalars, small, weights
from tests.toy_envs import TwoSteps


def test_pass_at_k_of_an_even_policy():
    model = small(GRPO, TwoSteps(), success=20)
    model.policy.action_net.weight.detach().zero_()
    result = evaluate_pass_at_k(model, make_vec_env(TwoSteps, 7), k=[1, 4], n_starts=40, n_samples=30)
    assert result == pytest.approx({1: 0.25, 4: 1 - 0.75**4}, abs=0.04)


def test_pass_at_k_keeps_each_start_for_all_its_samples():
    # Success depends on the start alone, so more tries do not help.
    result = evaluate_pass_at_k(
        small(GRPO), "CartPole-v1", [1, 5], success=lambda episode: episode.observations[0, 0] > 0, max_episode_steps=2
    )
    share = np.mean([gym.make("CartPole-v1").reset(seed=seed)[0][0] > 0 for seed in range(20)])
    assert result == pytest.approx({1: share, 5: share})


@pytest.mark.parametrize("name", ["max_episode_steps", "seed", "n_starts", "k"])
def test_an_evaluation_refuses_negative_numbers(name):
    with pytest.raises(ValueError, match=f"{name}=.* is not valid"):
        evaluate_pass_at_k(small(GRPO), "CartPole-v1", success=5, **{name: -1})


SHARED_NOISE = np.random.default_rng(0)


class Windy(gym.ActionWrapper):
    def action(self, action):
        return action + SHARED_NOISE.normal()


@pytest.mark.parametrize("wrapper, options", [(gym.Wrapper, {"use_sde": True}), (Windy, {})])
def test_evaluating_uses_up_none_of_the_random_numbers_of_training(wrapper, options):
    def make():
        return wrapper(gym.make("Pendulum-v1", max_episode_steps=10))

    def train(callback):
        SHARED_NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state
        return weights(small(GRPO, make(), **options).learn(60, callback).policy)

    assert_array_equal(train(PassAtKCallback(make(), k=2, eval_freq=7, n_starts=2, success=-50)), train(None))


def test_the_callback_draws_curves_and_does_not_disturb_training(tmp_path):
    callback = PassAtKCallback("Maze-v0", k=[1, 4], eval_freq=50, n_starts=30)
    watched = small(MaxRL, "Maze-v0", tensorboard_log=tmp_path).learn(160, callback)
    curves = scalars(tmp_path / "MaxRL_1")
    assert [step for step, _ in curves["eval/pass@4"]] == [50, 100, 150]
    assert curves["eval/pass@4"][-1][1] == pytest.approx(callback.last_pass_at_k[4]) != curves["eval/pass@1"][-1][1]
    assert_array_equal(weights(watched.policy), weights(small(MaxRL, "Maze-v0").learn(160).policy))


def test_a_model_of_normalised_observations_is_given_no_raw_ones(tmp_path):
    model = small(GRPO, VecNormalize(make_vec_env("CartPole-v1")), success=20)
    model.save(tmp_path / "model")
    for each in (model, GRPO.load(tmp_path / "model"), MaxRL.load(tmp_path / "model")):
        with pytest.raises(OptionError, match="must be in that wrapper too"):
            evaluate_pass_at_k(each, "CartPole-v1")
    with pytest.raises(OptionError, match="must be in that wrapper too"):
        model.learn(1, callback=PassAtKCallback("CartPole-v1"))


def test_normalised_rewards_ask_nothing_of_the_env():
    callback = PassAtKCallback("CartPole-v1", k=1, eval_freq=10, n_starts=2)
    small(GRPO, VecNormalize(make_vec_env("CartPole-v1"), norm_obs=False), success=1).learn(20, callback)
    assert callback.last_pass_at_k == {1: 1}
