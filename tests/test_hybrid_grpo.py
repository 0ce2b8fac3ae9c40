import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_hybrid_grpo import BranchingError, FunctionSimulator, HybridGRPO, Simulator, check_branching
from sb3_hybrid_grpo.envs.lost_sales import LostSalesEnv
from tests.helpers import AnySpaces, Hook, Scripted, small, weights, with_constant_critic


def first_batch(script, critic=10.0, **options):
    """The first rollout on a scripted env, with a critic that says the same of every state."""
    model = small(HybridGRPO, Scripted(script), **{"gamma": 0.9, "revisits": 0, "normalize_advantage": False, **options})
    return with_constant_critic(model, critic).learn(1).rollout_buffer


@pytest.mark.parametrize("options", [{}, {"group_size": 1}, {"advantage": "paper", "branch_steps": 1}], ids=str)
@pytest.mark.parametrize("flags, target", [((False, True), 10), ((True, False), 1), ((True, True), 1)])
def test_the_critic_continues_a_cut_episode_and_not_an_ended_one(options, flags, target):
    assert_allclose(first_batch(lambda env, action: (1.0, *flags), **options).returns, target, rtol=1e-6)


def test_a_branch_discounts_its_rewards_and_stops_at_the_end():
    batch = first_batch(lambda env, action: (2.0, env.time == 4, False), branch_steps=3)
    assert_allclose(batch.returns[:4], [2 + 1.8 + 1.62 + 7.29, 2 + 1.8 + 1.62, 2 + 1.8, 2], rtol=1e-6)


def pay_for_the_action(env, action):
    return 4.0 * action, True, False


@pytest.mark.parametrize("advantage, expected", [("group", [-2, 2]), ("value", [-10, -6])])
def test_group_and_value_advantages(advantage, expected):
    batch = first_batch(pay_for_the_action, advantage=advantage)
    assert_array_equal(batch.actions[..., 0], [[0, 1]] * 16)
    assert_allclose(batch.advantages, [expected] * 16, atol=1e-5)
    assert_allclose(batch.returns, 2, atol=1e-5)


def test_the_paper_traces_the_group_mean_for_the_executed_action():
    executed = []
    model = small(HybridGRPO, Scripted(lambda env, action: (3.0, env.time == 2, False)), advantage="paper", branch_steps=1)
    model.gamma, model.gae_lambda = 0.9, 0.5
    with_constant_critic(model, 10).learn(1, Hook(step=lambda hook: executed.append(hook.locals["actions"][0])))
    assert_array_equal(model.rollout_buffer.actions.ravel(), executed)
    assert_allclose(model.rollout_buffer.advantages.ravel(), [2 + 0.45 * -7, -7] * 8, rtol=1e-6)
    assert model.num_simulator_steps == 16 + 16 * 2


def test_scale_rewards_draws_independently_and_is_not_scaled_again():
    batch = first_batch(pay_for_the_action, scale_rewards="tail", group_size=2, normalize_advantage=True)
    by_pair = {(0, 0): [0, 0], (1, 1): [0, 0], (0, 1): [-4, 4], (1, 0): [4, -4]}
    pairs = list(map(tuple, batch.actions[..., 0]))
    assert len(set(pairs)) > 2
    assert_allclose(batch.advantages, [by_pair[pair] for pair in pairs], atol=1e-5)


@pytest.mark.parametrize("group_size", [1, 2])
@pytest.mark.parametrize(
    "transform, expected", [("tanh", 0.46212), ("adaptive_tanh", 0.76159), (lambda rewards: 3 * rewards, 1.5)]
)
def test_reward_transforms_reach_the_targets(transform, expected, group_size):
    batch = first_batch(lambda env, action: (0.5, True, False), reward_transform=transform, group_size=group_size)
    assert_allclose(batch.returns, expected, atol=1e-5)


def test_saturated_tanh_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        small(HybridGRPO, Scripted(lambda env, action: (10.0 + 10 * action, True, False)), reward_transform="tanh").learn(64)
    assert ["cannot be told apart" in str(each.message) for each in caught] == [True]


def test_a_squashed_advantage_bounds_the_step():
    def step(squash):
        options = {"learning_rate": 1, "n_epochs": 1, "ent_coef": 0, "max_grad_norm": np.inf, "normalize_advantage": False}
        model = small(
            HybridGRPO,
            Scripted(pay_for_the_action),
            squash_advantage=squash,
            value_learning_rate=0,
            policy_kwargs={"optimizer_class": th.optim.SGD},
            **options,
        )
        return model.learn(1).policy.action_net.bias[1].item()

    # Two even actions with advantages of ±2 move each logit by half of that.
    assert (step(False), step(True)) == pytest.approx((1, 0.96403 / 2), abs=1e-4)


@pytest.mark.parametrize("use_sde", [False, True])
def test_each_branch_has_its_own_action_and_pairs_are_mirrored(use_sde):
    model = small(HybridGRPO, "Pendulum-v1", use_sde=use_sde, group_size=4, learning_rate=0)
    batch = model.learn(32).rollout_buffer  # The first rollout is drawn before the scaling is fitted.
    means = model.policy.get_distribution(th.as_tensor(batch.observations)).mode().detach().numpy()
    assert len(np.unique(batch.actions)) == 64 * 4
    assert_allclose(batch.actions[:, :2].mean(axis=1), means, atol=1e-5)


def test_branches_of_a_state_share_the_policys_luck():
    # The first action is worth nothing, so only luck could tell the branches apart.
    model = small(HybridGRPO, Scripted(lambda env, action: (action * (env.time > 1), env.time == 9, False)), branch_steps=9)
    batch = model.learn(1).rollout_buffer
    starts = batch.observations[:, 0] == 0
    assert_allclose(batch.advantages[starts], 0, atol=1e-6)
    assert len(set(batch.returns[starts].round(3))) > 2


@pytest.mark.parametrize("learner", ["fused", "autograd"])
@pytest.mark.parametrize(
    "rates, moved", [((1e-3, None), (True, True)), ((0, 1e-3), (False, True)), ((1e-3, 0), (True, False))]
)
def test_actor_and_critic_have_their_own_rates(learner, rates, moved):
    model = small(HybridGRPO, learning_rate=rates[0], value_learning_rate=rates[1], learner=learner)
    networks = model.policy.mlp_extractor.policy_net, model.policy.mlp_extractor.value_net
    before = list(map(weights, networks))
    model.learn(32)
    assert tuple((weights(network) != start).any() for network, start in zip(networks, before, strict=True)) == moved
    assert len(model.policy.optimizer.param_groups) == 1


def test_frozen_parameters_do_not_move():
    model = small(HybridGRPO, "Pendulum-v1", policy_kwargs={"log_std_init": 2.0})
    model.policy.value_net.requires_grad_(False)
    model.policy.mlp_extractor.policy_net[0].requires_grad_(False)
    model.policy.log_std.requires_grad_(False)
    before = {name: parameter.clone() for name, parameter in model.policy.named_parameters()}
    for name, parameter in model.learn(48).policy.named_parameters():
        assert th.equal(parameter, before[name]) != parameter.requires_grad, name


def test_sigma_stays_within_the_action_range():
    model = small(HybridGRPO, "Pendulum-v1", ent_coef=10, learning_rate=0.2).learn(160)
    assert model.policy.log_std.exp().item() == pytest.approx(2)


def test_sigma_starts_within_a_narrow_range_but_is_not_forced_into_it():
    env = AnySpaces(action_space=spaces.Box(-0.25, 0.25, (1,)))
    assert small(HybridGRPO, env).policy.log_std.exp().item() == pytest.approx(0.25)
    assert small(HybridGRPO, env, policy_kwargs={"log_std_init": 0}, learning_rate=0).learn(16).policy.log_std.item() == 0


def test_a_group_size_that_is_set_between_runs_takes_effect():
    model = small(HybridGRPO, group_size=1).learn(16)
    model.group_size = 2
    assert model.learn(16, reset_num_timesteps=False).rollout_buffer.actions.shape[1] == 2


def test_verbose_says_once_what_a_timestep_costs(capsys):
    model = small(HybridGRPO, "Pendulum-v1", verbose=1).learn(32).learn(32, reset_num_timesteps=False)
    assert (
        capsys.readouterr().out.count(
            "array code for classic control (exact), because its equations are built in. A timestep costs up to 33 simulator"
        )
        == 1
    )
    assert 64 * 32 < model.num_simulator_steps <= 64 * 33


def test_set_env_empties_the_pool():
    model = small(HybridGRPO, Scripted(lambda env, action: (1.0, True, False))).learn(64)
    model.set_env(Scripted(lambda env, action: (7.0, True, False)))
    assert_allclose(model.learn(16, reset_num_timesteps=False).rollout_buffer.returns, 7, rtol=1e-5)


def test_a_function_shares_luck_and_passes_through_vec_wrappers():
    def model_of_env(observations, actions, rng):
        assert observations.max() < 0.95 and observations.min() >= 0  # Not normalised.
        return observations, actions + rng.normal(size=len(actions)), rng.random(len(actions)) < 0.3

    venv = VecNormalize(make_vec_env(lambda: Scripted(pay_for_the_action), 2), norm_reward=False)
    model = small(HybridGRPO, venv, simulator=FunctionSimulator(model_of_env), normalize_advantage=False)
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
    small(HybridGRPO, env, simulator=BlindSimulator()).save(tmp_path / "model")
    with pytest.raises(BranchingError, match="BlindSimulator"):
        HybridGRPO.load(tmp_path / "model", env).learn(16)
    assert HybridGRPO.load(tmp_path / "model", env, simulator="auto").learn(16).num_simulator_steps > 16

    inventory = LostSalesEnv()
    small(HybridGRPO, inventory, simulator=FunctionSimulator(inventory.model)).save(tmp_path / "model")
    assert isinstance(HybridGRPO.load(tmp_path / "model", inventory).learn(16).simulator, FunctionSimulator)


def test_the_report_names_the_method_the_exactness_and_the_cost():
    report = check_branching(gym.make("FrozenLake-v1"))
    assert (report.env, report.method, report.exact) == ("FrozenLake-v1", "snapshots", True)
    assert 0 < report.step_seconds < 0.1 and "snapshots (exact)" in str(report)
