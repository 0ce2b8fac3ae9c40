"""Options and envs that are set after the model was made."""

import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_hybrid_grpo import GRPO, FunctionSimulator, HybridGRPO
from tests.helpers import ALGORITHMS, Hook, branches, small, weights
from tests.toy_envs import Scripted


def paying(reward):
    return Scripted(lambda env, action: (reward, True, False))


def at_first(moment, change):
    """A callback that makes the change once."""
    waiting = [change]
    return Hook(**{moment: lambda hook: waiting and waiting.pop()(hook.model)})


class Unsaveable(FunctionSimulator):
    def __init__(self, reward):
        super().__init__(lambda observations, actions, rng: np.full(len(actions), reward))


@pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
@pytest.mark.parametrize("moment", ["rollout_start", "step", "rollout_end"])
def test_a_callback_may_set_another_env(algorithm, moment):
    model = small(algorithm, first := paying(1.0), stats_window_size=4)
    old = model.env
    model.learn(64, at_first(moment, lambda model: model.set_env(paying(7.0))))
    assert [episode["r"] for episode in model.ep_info_buffer] == [7] * 4
    if algorithm is HybridGRPO:
        assert_allclose(model.rollout_buffer.returns, 7, rtol=1e-5)
    # The old env is not left with the seed of its last group.
    assert len({(old.reset(), first.np_random.random())[1] for _ in range(3)}) == 3


@pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
def test_an_env_from_the_last_rollout_is_reset_when_training_goes_on(algorithm):
    other = VecNormalize(make_vec_env("CartPole-v1"))
    model = small(algorithm).learn(1, at_first("step", lambda model: model.set_env(other)))
    model.learn(1, reset_num_timesteps=False)
    assert other.obs_rms.count > 16


@pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
def test_a_new_rate_and_rollout_length_count_at_once(algorithm):
    change = at_first("rollout_start", lambda model: vars(model).update(learning_rate="1e-6", n_steps="9"))
    model = small(algorithm, paying(1.0), desired_kl=0).learn(1, change)
    assert (model.num_timesteps, model.policy.optimizer.param_groups[0]["lr"]) == (9, 1e-6)


def test_groups_still_share_a_start_after_a_callback_has_trained_too():
    batch = (
        small(GRPO)
        .learn(200, at_first("rollout_start", lambda model: model.learn(1, reset_num_timesteps=False)))
        .rollout_buffer
    )
    starts = batch.observations[np.flatnonzero(np.diff(batch.episodes, prepend=-1))]
    assert len(np.unique(starts, axis=0)) == len(starts) // 3


def test_a_callback_may_pickle_the_model():
    copies = []
    model = branches().learn(1, at_first("rollout_end", lambda model: copies.append(pickle.dumps(model))))
    assert pickle.loads(copies[0]).num_simulator_steps == model.num_simulator_steps


@pytest.mark.parametrize("size", [1, 4])
def test_hybrid_grpo_follows_a_new_group_size(size):
    change = at_first("step", lambda model: setattr(model, "group_size", size))
    model = branches("Pendulum-v1", branch_steps=None).learn(32, change)
    assert model.rollout_buffer.actions.shape[1] == size


def test_grpo_follows_a_new_group_size():
    model = small(GRPO, paying(1.0), n_steps=1).learn(4, at_first("step", lambda model: setattr(model, "group_size", 5)))
    assert model.num_timesteps == 3 + 5


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_what_a_callback_sets_is_checked(algorithm):
    with pytest.raises(ValueError, match="group_size=0 is not valid"):
        small(algorithm).learn(500, at_first("step", lambda model: setattr(model, "group_size", 0)))


@pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
def test_taking_up_an_option_disturbs_nothing_else(algorithm):
    def train(callback):
        return weights(small(algorithm, gym.make("CartPole-v1", max_episode_steps=8), ent_coef=0.1).learn(96, callback).policy)

    assert_array_equal(train(Hook(step=lambda hook: setattr(hook.model, "ent_coef", "0.1"))), train(Hook()))


def test_another_simulator_takes_over_after_a_save():
    model = branches(paying(1.0), simulator=Unsaveable(5.0)).learn(16)
    model.save(file := io.BytesIO())
    model.simulator = "auto"
    assert_allclose(model.learn(16, reset_num_timesteps=False).rollout_buffer.returns, 1, rtol=1e-5)
    loaded = HybridGRPO.load(file, paying(1.0), custom_objects={"simulator": Unsaveable(3.0)})
    assert_allclose(loaded.learn(16).rollout_buffer.returns, 3, rtol=1e-5)


def test_a_group_size_that_is_set_between_runs_takes_effect():
    model = branches(group_size=1).learn(16)
    model.group_size = 2
    assert model.learn(16, reset_num_timesteps=False).rollout_buffer.actions.shape[1] == 2


def test_set_env_empties_the_pool():
    model = branches(Scripted(lambda env, action: (1.0, True, False))).learn(64)
    model.set_env(Scripted(lambda env, action: (7.0, True, False)))
    assert_allclose(model.learn(16, reset_num_timesteps=False).rollout_buffer.returns, 7, rtol=1e-5)
