"""A FunctionSimulator or a Simulator that the user passes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_hybrid_grpo import BranchingError, FunctionSimulator, HybridGRPO, Simulator, check_branching
from sb3_hybrid_grpo.envs.lost_sales import LostSalesEnv
from tests.helpers import branches, first_batch
from tests.toy_envs import Scripted, pay_for_the_action


def test_a_function_shares_random_numbers_and_passes_through_vec_wrappers():
    def model_of_env(observations, actions, rng):
        assert observations.max() < 0.95 and observations.min() >= 0  # Not normalised.
        return observations, actions + rng.normal(size=len(actions)), rng.random(len(actions)) < 0.3

    venv = VecNormalize(make_vec_env(lambda: Scripted(pay_for_the_action), 2), norm_reward=False)
    model = branches(venv, simulator=FunctionSimulator(model_of_env), normalize_advantage=False)
    batch = model.learn(1).rollout_buffer
    assert_allclose(np.diff(batch.advantages), 1, atol=1e-5)
    assert batch.returns.std() > 0.5


def test_a_function_of_rewards_alone_is_a_branch_of_one_step():
    batch = first_batch(pay_for_the_action, simulator=FunctionSimulator(lambda observations, actions, rng: 6.0 * actions))
    assert_allclose(batch.advantages, [[-3, 3]] * 16, atol=1e-5)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda observations, actions, rng: (observations, actions), "not 2 values"),
        (lambda observations, actions, rng: (observations[:, :1], actions, False), "next_observations of shape"),
        (lambda observations, actions, rng: 1.0, "rewards of shape"),
    ],
)
def test_a_function_of_the_wrong_form_is_refused(function, message):
    with pytest.raises(BranchingError, match=message):
        check_branching(LostSalesEnv(), FunctionSimulator(function))


class BlindSimulator(Simulator):
    """Never sees a reward."""

    exact = False

    def snapshot(self, observations):
        return list(observations)

    def start(self, states, group_size, rng):
        pass

    def step(self, branches, actions):
        size = len(branches)
        return np.zeros((size, 1), np.float32), np.zeros(size), np.ones(size, bool), np.zeros(size, bool)


def test_the_real_trajectory_teaches_the_critic_where_a_simulator_is_approximate():
    assert_allclose(first_batch(lambda env, action: (8.0, True, False), simulator=BlindSimulator()).returns, 4, rtol=1e-6)


def test_a_simulator_that_cannot_be_saved_is_asked_for_again(tmp_path):
    env = Scripted(pay_for_the_action)
    branches(env, simulator=BlindSimulator()).save(tmp_path / "model")
    with pytest.raises(BranchingError, match="BlindSimulator"):
        HybridGRPO.load(tmp_path / "model", env).learn(16)
    assert HybridGRPO.load(tmp_path / "model", env, simulator="auto").learn(16).num_simulator_steps > 16

    inventory = LostSalesEnv()
    branches(inventory, simulator=FunctionSimulator(inventory.model)).save(tmp_path / "model")
    assert isinstance(HybridGRPO.load(tmp_path / "model", inventory).learn(16).simulator, FunctionSimulator)
