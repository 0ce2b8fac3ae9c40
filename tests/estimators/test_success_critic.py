"""MaxRL with a critic that predicts the chance of success."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_hybrid_grpo import MaxRL, OptionError
from sb3_hybrid_grpo.maths import losses, success_critic
from tests.helpers import Hook, scalars, small, weights
from tests.toy_envs import AnySpaces, Scripted


def critic(env, **options):
    return small(MaxRL, env, **{"critic": True, "group_size": 1} | options)


def test_lambda_returns_by_hand():
    returns = success_critic.lambda_returns(np.array([0.1, 0.2, 0.4, 0.5]), np.array([3, 1]), np.array([1, 0.3]), 1, 0.5)
    assert_allclose(returns, [0.45, 0.7, 1, 0.3])
    assert_allclose(success_critic.lambda_returns(np.array([0.1, 0.2]), np.array([2]), np.array([1.0]), 0.9, 1), [0.9, 1])


def test_calibration_error_by_hand():
    assert success_critic.calibration_error(np.array([0.5, 0.5, 0.95, 0.95]), np.array([0, 1, 0, 1])) == pytest.approx(0.225)


def test_cross_entropy_is_torchs():
    logits, targets = th.tensor([-40.0, 0.3, 2.0], requires_grad=True), th.tensor([1.0, 0.25, 0.0])
    (expected := th.nn.functional.binary_cross_entropy_with_logits(logits, targets)).backward()
    value, gradient = losses.cross_entropy(logits.numpy(force=True), targets.numpy())
    assert_allclose([value, *gradient], [expected.item(), *logits.grad], rtol=1e-5)


@pytest.mark.parametrize("decay", [0, 0.8, 1])
def test_the_expected_update_is_the_gradient_of_the_stated_objective(decay):
    """Three steps with two states at each, summed over every trajectory."""
    rng = np.random.default_rng(0)
    logits = th.tensor(rng.normal(size=(3, 2, 2)), requires_grad=True)  # [step, state, action]
    moves = rng.dirichlet([1, 1], (3, 2, 2))  # [step, state, action, next]. After the last step, 1 is success.
    policy = logits.softmax(dim=2)
    fixed, values, action_values, visits = policy.numpy(force=True), [np.array([0.0, 1.0])], [], [np.array([1.0, 0.0])]
    for step in (2, 1, 0):
        action_values.insert(0, moves[step] @ values[0])
        values.insert(0, (fixed[step] * action_values[0]).sum(axis=1))
    for step in (0, 1):
        visits.append(np.einsum("s,sa,san->n", visits[-1], fixed[step], moves[step]))
    objective = (th.tensor(np.array(visits)) * (policy * th.tensor(np.array(action_values))).sum(dim=2).log()).sum()

    update, steps = 0, np.arange(3)
    for path in itertools.product((0, 1), repeat=6):
        actions, states = np.array(path[:3]), np.array([0, *path[3:]])
        chance = (fixed[steps, states[:3], actions] * moves[steps, states[:3], actions, states[1:]]).prod()
        exact = np.array(values)[steps, states[:3]]
        returns = success_critic.lambda_returns(exact, np.array([3]), states[3:], 1, decay)
        gains = th.tensor(success_critic.relative_gains(returns, exact, 0))
        update += chance * (gains * policy[steps, states[:3], actions].log()).sum()
    gradients = [th.autograd.grad(each, logits, retain_graph=True)[0] for each in (update, objective)]
    assert gradients[1].abs().max() > 0.01
    th.testing.assert_close(*gradients)


class Coins(gym.Env):
    """Shows the chance that it will end in success, three steps on."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.chance = 0, self.np_random.choice(np.float32([0.1, 0.8]), 1)
        return self.chance, {}

    def step(self, action):
        self.time += 1
        won = self.time == 3 and self.np_random.random() < self.chance[0]
        return self.chance, 7.0 * won, won, self.time == 3, {"is_success": won}


@pytest.mark.parametrize("success", ["is_success", "terminated", 3.0, lambda episode: episode.rewards[-1] > 0])
def test_the_critic_learns_the_chances_and_logs_its_calibration(success, tmp_path):
    model = MaxRL(
        "MlpPolicy",
        make_vec_env(Coins, 4, 0),
        critic=True,
        gamma=1,
        n_steps=256,
        success=success,
        seed=0,
        tensorboard_log=tmp_path,
    )
    model.learn(15_000)
    assert_allclose(model.policy.predict_values(th.tensor([[0.1], [0.8]])).sigmoid().detach().ravel(), [0.1, 0.8], atol=0.06)
    errors = [error for _, error in scalars(tmp_path / "MaxRL_1")["critic/calibration_error"]]
    assert np.mean(errors[-3:]) < 0.06


def test_episodes_may_span_rollouts_and_are_judged_whole():
    lengths, rows = [], []
    model = critic(
        Scripted(lambda env, action: (0.0, env.time == 40, False)), success=lambda each: lengths.append(len(each.rewards))
    )
    model.learn(96, Hook(rollout_end=lambda hook: rows.append(hook.model.rollout_buffer.size())))
    assert lengths == [40, 40] and rows == [16] * 6


def test_an_episode_that_a_stop_has_broken_is_not_judged():
    lengths = []
    model = critic(
        Scripted(lambda env, action: (0.0, env.time == 10, False)), success=lambda each: lengths.append(len(each.rewards))
    )
    model.learn(100, Hook(step=lambda hook: hook.num_timesteps < 15)).learn(32, reset_num_timesteps=False)
    assert lengths == [10] * 3


@pytest.mark.parametrize("group_size", [1, 3])
@pytest.mark.parametrize(
    "actions", [spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]
)
def test_both_learners_agree_in_every_space(actions, group_size):
    options = {
        "success": lambda episode: episode.rewards[0] > episode.rewards[1],
        "group_size": group_size,
        "learning_rate": 3e-4,
    }
    options["policy_kwargs"] = {"optimizer_kwargs": {"eps": 1e-5}}  # A smaller one magnifies the rounding of a gradient of 0.
    fused, autograd = (critic(AnySpaces(None, actions), learner=name, **options).learn(48) for name in ("fused", "autograd"))
    assert_allclose(weights(fused.policy), weights(autograd.policy), atol=1e-5)
    assert weights(fused.policy.value_net).any()


def test_dict_observations_train():
    env = AnySpaces(spaces.Dict(a=spaces.Box(-2, 2, (2,)), b=spaces.Discrete(3)))
    assert weights(critic(env, policy="MultiInputPolicy", success=6.0).learn(32).policy.value_net).any()


def test_a_saved_critic_goes_on(tmp_path):
    trained = critic(Coins(), success="is_success").learn(64)
    trained.save(tmp_path / "ours")
    loaded = MaxRL.load(tmp_path / "ours", Coins(), learning_rate=0.0).learn(16)
    assert_array_equal(weights(loaded.policy), weights(trained.policy))
    (fresh := critic(Coins(), success="is_success", learning_rate=0.0)).set_parameters(str(tmp_path / "ours"))
    assert_array_equal(weights(fresh.learn(16).policy), weights(trained.policy))


@pytest.mark.parametrize("algorithm", [PPO, MaxRL])
def test_a_value_head_that_knows_no_chances_starts_anew(tmp_path, algorithm):
    algorithm("MlpPolicy", Coins()).save(tmp_path / "theirs")
    model = MaxRL.load(tmp_path / "theirs", Coins(), critic=True, success="is_success", learning_rate=0.0).learn(16)
    assert (model.group_size, set(model.rollout_buffer.values)) == (1, {0.5})
    assert "groups/no_signal_share" not in model.logger.name_to_value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "outcome was 7.*success="),
        ({"dynamic_sampling": True}, "dynamic_sampling=False"),
        ({"critic": False}, "critic=True"),
    ],
)
def test_what_does_not_go_with_it_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        critic(Coins(), **options).learn(64)


def test_a_hopeless_task_is_reported_once():
    with pytest.warns(UserWarning, match="nothing to learn from") as caught:
        critic(Scripted(lambda env, action: (0.0, True, False)), n_steps=256).learn(1024)
    assert len(caught) == 1


def test_rewards_that_sum_to_one_are_an_outcome():
    model = critic(Scripted(lambda env, action: (0.1, env.time == 10, False)), group_size=2).learn(1)
    assert np.isfinite(model.rollout_buffer.advantages).all()
