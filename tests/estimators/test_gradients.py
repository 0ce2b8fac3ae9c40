"""One plain gradient step of the whole algorithm, against gradients that are known exactly."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3.common.env_util import make_vec_env

from sb3_hybrid_grpo import FunctionSimulator, HybridGRPO, MaxRL

GAMMA = 0.8
RNG = np.random.default_rng(1)
MOVES, REWARDS, LOGITS = RNG.dirichlet(np.ones(3), (3, 3)), RNG.normal(size=(3, 3)), RNG.normal(size=(3, 3))


def one_sgd_step(algorithm, env, **options):
    return algorithm(
        "MlpPolicy",
        env,
        **{"learning_rate": 1.0, "n_epochs": 1, "batch_size": 10**6, "ent_coef": 0, "max_grad_norm": np.inf, "seed": 0},
        desired_kl=0,
        policy_kwargs={"net_arch": [], "optimizer_class": th.optim.SGD, "log_std_init": -0.5},
        **options,
    )


def tabular_model(states, actions, rng):
    following = (rng.random((len(states), 1)) > MOVES[states, actions].cumsum(axis=1)[:, :-1]).sum(axis=1)
    return following, REWARDS[states, actions], np.zeros(len(states), bool)


def solution():
    """The values of the policy with these logits, and the gradient by each state's logits."""
    policy = th.tensor(LOGITS).softmax(1).numpy()
    values = np.linalg.solve(np.eye(3) - GAMMA * np.einsum("sa,sat->st", policy, MOVES), (policy * REWARDS).sum(axis=1))
    return values, policy * (REWARDS + GAMMA * MOVES @ values - values[:, None])


class Tabular(gym.Env):
    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward, self.state = REWARDS[self.state, action], self.np_random.choice(3, p=MOVES[self.state, action])
        return self.state, reward, False, False, {}


@pytest.mark.parametrize("advantage", ["group", "value"])
@pytest.mark.parametrize(
    "options",
    [{"group_size": 3}, {"group_size": 2}, {"group_size": 2, "sampling_temperature": 2.0}],
    ids=["enumerated", "independent", "tempered"],
)
def test_the_mean_policy_gradient_is_the_exact_one(advantage, options):
    values, exact = solution()
    model = one_sgd_step(
        HybridGRPO,
        Tabular(),
        **{"gamma": GAMMA, "n_steps": 200, "revisits": 500, "branch_steps": 3, "normalize_advantage": False},
        simulator=FunctionSimulator(tabular_model),
        advantage=advantage,
        **options,
    )
    table = model.policy.action_net.weight.detach().copy_(th.tensor(LOGITS.T))
    model.policy.value_net.weight.detach().copy_(th.tensor(values[None]))
    batch = model.learn(1).rollout_buffer
    shares = np.bincount(batch.observations) / batch.size()
    assert np.abs(exact).max() > 0.2
    assert_allclose((table.numpy().T - LOGITS) / shares[:, None], exact, atol=0.012)
    assert_allclose(np.bincount(batch.observations, batch.returns) / np.bincount(batch.observations), values, atol=0.04)


class NoisyTabular(Tabular):
    """Noise that no action changes is added to each reward. Episodes are cut short, so that branches restart."""

    def step(self, action):
        noise = 3 * self.np_random.normal()
        self.time += 1
        state, reward, *_ = super().step(action)
        return state, reward + noise, False, self.time >= 25, {}

    def reset(self, **kwargs):
        self.time = 0
        return super().reset(**kwargs)


def gradient_estimates(advantage, rollouts=40):
    """What one plain step of the whole algorithm does to each state's logits, for each of several rollouts."""
    options = {"gamma": GAMMA, "normalize_advantage": False, "value_learning_rate": 0, "normalize_value": False, "n_steps": 32}
    model = one_sgd_step(HybridGRPO, NoisyTabular(), advantage=advantage, learn_from="every_step", branch_steps=16, **options)
    model.policy.value_net.weight.detach().copy_(th.tensor(solution()[0][None]))
    estimates = []
    for _ in range(rollouts):
        table = model.policy.action_net.weight.detach().copy_(th.tensor(LOGITS.T))
        model.policy.action_net.bias.detach().zero_()
        batch = model.learn(1, reset_num_timesteps=False).rollout_buffer
        estimates.append((table.numpy().T - LOGITS) * batch.size() / np.bincount(batch.observations)[:, None])
    return np.array(estimates)


@pytest.mark.slow
def test_the_sibling_baseline_keeps_the_exact_gradient_and_lowers_its_variance():
    with_siblings, without = gradient_estimates("group"), gradient_estimates("value")
    assert_allclose(with_siblings.mean(axis=0), solution()[1], atol=0.025)
    assert_allclose(without.mean(axis=0), solution()[1], atol=0.05)
    assert with_siblings.var(axis=0).sum() < 0.5 * without.var(axis=0).sum()


class Bandit(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, action_space, reward):
        self.action_space, self.reward = action_space, reward

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.reward(action)), True, False, {}


@pytest.mark.parametrize("advantage", ["group", "value"])
@pytest.mark.parametrize(
    "options", [{}, {"group_size": 4}, {"group_size": 3}, {"sampling_temperature": 1.5}], ids=lambda options: str(options)
)
def test_the_gradients_of_a_gaussian_on_a_quadratic_bandit(advantage, options):
    # E[-(a - target)²] = -(μ - target)² - σ², so the slopes are 2 (target - μ) and -2σ².
    target = np.array([0.5, -0.25])
    env = Bandit(spaces.Box(-1e9, 1e9, (2,)), lambda action: 0)
    simulator = FunctionSimulator(lambda observations, actions, rng: -((actions - target) ** 2).sum(axis=1))
    options = {"n_steps": 100, "revisits": 1500, "normalize_advantage": False, "advantage": advantage, **options}
    policy = one_sgd_step(HybridGRPO, env, simulator=simulator, **options).learn(1).policy
    assert_allclose(policy.action_net.bias.detach(), 2 * target, atol=0.03)
    assert_allclose(policy.log_std.detach() + 0.5, [-2 * np.exp(-1)] * 2, atol=0.04)


def test_maxrl_itself_steps_along_the_harmonic_sum():
    # One of four even arms pays: p = 1/4 and ∂p/∂logit = 3/16, and the objective's slope is 1 + (1 - p) + (1 - p)² times that.
    env = make_vec_env(lambda: Bandit(spaces.Discrete(4), lambda action: action == 0), n_envs=8)
    model = one_sgd_step(MaxRL, env, group_size=4, n_steps=1600, max_episode_steps=1).learn(1)
    assert model.policy.action_net.bias[0].item() == pytest.approx(3 / 16 * (1 + 0.75 + 0.75**2), abs=0.015)
