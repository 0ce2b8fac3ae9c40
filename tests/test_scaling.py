"""Observations, values and the actor's outputs stay in a useful range, whatever the env does."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.scaling import BoxScaler, normalized_head
from tests.helpers import ALGORITHMS, Hook, branches, saved_under_numpy_2, small, with_constant_critic
from tests.toy_envs import AnySpaces, Scripted

ESTIMATORS = pytest.mark.parametrize("learn_from", ["every_step", "first_action"])
STATES = np.random.default_rng(0).uniform(-1, 1, (100, 3)).astype(np.float32)


def features(model, observations):
    return model.policy.extract_features(model.policy.obs_to_tensor(observations)[0]).numpy()


def test_what_is_scaled_and_what_is_left_alone():
    space = spaces.Dict(
        a_bounded=spaces.Box(np.float32([0, -8]), np.float32([10, 8])),
        b_choice=spaces.Discrete(2, start=5),
        c_one_hot=spaces.Box(0, 1, (2,)),
        d_normalized=spaces.Box(-5, 5, (1,)),
    )
    venv = VecNormalize(DummyVecEnv([lambda: AnySpaces(space)]), norm_obs_keys=["d_normalized"])
    observation = dict(zip(space, map(np.array, ([10.0, -4.0], 6, [1.0, 0.0], [0.5])), strict=True))
    scaled, plain = (
        branches(venv, "MultiInputPolicy", group_size=1, n_steps=2000, batch_size=2000, scale_observations=flag)
        for flag in (True, False)
    )
    # The edge of a uniform distribution is √3 standard deviations out.
    assert_allclose(features(scaled.learn(1), observation)[0, :2], [3.46, -1.73], atol=0.2)
    assert features(scaled, observation)[0, 2:].tolist() == [0, 1, 1, 0, 0.5]
    assert features(plain.learn(1), observation)[0, :2].tolist() == [10, -4]


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (-3.4e38, 3.4e38), (-1e9, 1e9), (-1e4, 1e4), (0, 0)])
def test_bounds_make_no_difference(bounds):
    def trained(bounds):
        env = Scripted(lambda env, action: (0.0, False, False))
        env.observation_space = spaces.Box(*bounds, (1,))
        return features(branches(env).learn(32), np.float32([[0], [0.9]]))

    assert_array_equal(trained(bounds), trained((0, 2)))


@pytest.mark.parametrize(("bound", "edge"), [(1, 6), (2, 3), (20, 3.46), (1e9, 3.46), (np.inf, 3.46)])
def test_under_gsde_episode_groups_scale_by_bounds_that_are_tight(bound, edge, tmp_path):
    unit = spaces.Box(-1, 1, (3,))
    env = gym.wrappers.TransformObservation(
        AnySpaces(unit, unit, length=50), lambda seen: seen, spaces.Box(-bound, bound, (3,))
    )
    small(GRPO, env, use_sde=True, n_steps=1000, batch_size=1000).learn(2000).save(tmp_path / "model")
    assert_allclose(features(GRPO.load(tmp_path / "model"), np.ones(3, np.float32)), edge, atol=0.4)


def test_stacked_frames_are_each_scaled_by_their_own_dimension():
    space = spaces.Box(np.float32([-1, 0]), np.float32([1, 1000]))
    venv = VecFrameStack(make_vec_env(lambda: AnySpaces(space, length=500)), 2)
    model = branches(venv, learn_from="every_step", n_steps=64, branch_steps=64).learn(1)
    assert_allclose(features(model, np.float32([1, 500, -1, 1000]))[0], [1.73, 0, -1.73, 1.73], atol=0.2)


def test_a_new_policy_with_a_frozen_part_is_scaled_once():
    model = branches(AnySpaces(spaces.Box(0, 1000, (1,))))
    model.policy.value_net.requires_grad_(False)
    first = features(model.learn(1), np.float32([900]))
    assert 1.5 < first < 5 and features(model.learn(48), np.float32([900])) == first


class Glitch(gym.ObservationWrapper):
    """Shows ``value`` once, when it is told to."""

    value = None

    def observation(self, observation):
        value, self.value = self.value, None
        return observation if value is None else np.full(3, value, np.float32)


@pytest.mark.parametrize("rate, value, drift", [(0, 1000, 0), (1e-12, -1e30, 0.2)])
@pytest.mark.parametrize(
    "algorithm, options",
    [(HybridGRPO, {"n_steps": 64}), (HybridGRPO, {"learn_from": "every_step"}), (GRPO, {"max_episode_steps": 100})],
)
@pytest.mark.slow
def test_one_wild_observation_does_not_move_a_trained_policy(algorithm, options, rate, drift, value):
    env = Glitch(gym.make("Pendulum-v1"))
    model = small(algorithm, env, learning_rate=0.003, **options).learn(900)
    model.learning_rate = rate

    def after_more_training(value):
        before = model.predict(STATES, deterministic=True)[0]
        model.learn(64, Hook(step=lambda hook: setattr(env, "value", value if hook.n_calls == 3 else None)))
        return np.abs(model.learn(1).predict(STATES, deterministic=True)[0] - before).mean()

    assert after_more_training(value) <= drift


def test_an_outlier_in_the_first_rollout_is_not_remembered():
    scaler, values = BoxScaler(spaces.Box(-np.inf, np.inf, (3,))), STATES.copy()
    values[7] = 1e6
    scaler.observe(values)
    assert_allclose(scaler(th.as_tensor(STATES)).std(dim=0), 2, rtol=0.15)


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
@pytest.mark.parametrize("chance", [0.01, 0.001])
def test_rare_events_keep_their_sizes(unit, chance):
    scaler, rng = BoxScaler(spaces.Box(-np.inf, np.inf, (1,))), np.random.default_rng(0)
    for _ in range(300):
        scaler.observe(unit * rng.integers(1, 11, (1000, 1)) * (rng.random((1000, 1)) < chance))
    seen = scaler(unit * th.arange(11.0)[:, None]).ravel()
    assert seen.diff().min() > 0.4 and seen.max() < 14


@pytest.mark.parametrize("learner", ["fused", "autograd"])
def test_outliers_keep_their_order_and_stay_small(learner):
    model = branches(AnySpaces(spaces.Box(-1, 1, (1,)), spaces.Box(-99, 99, (1,))), policy_kwargs={"net_arch": []})
    wild, model.learner = np.float32([[-3e38], [-1e6], [50], [100], [1e6], [2e6], [3e38]]), learner
    seen, networks = features(model.learn(1), wild).ravel(), model._learner()
    assert (np.diff(seen) > 0.5).all() and np.abs(seen).max() < 110
    means = model.predict(wild, deterministic=True)[0]
    assert_allclose(networks.distribution(wild[1:-1]).mode(), means[1:-1], rtol=1e-5)
    if actor := networks.row_actor():
        actor.start(np.zeros(1))
        assert_allclose([actor(row, 0, np.empty(1)) for row in wild[1:-1]], means[1:-1], rtol=1e-5)


@pytest.mark.slow
def test_the_size_of_a_rare_order_is_learned():
    class Orders(Scripted):
        observation_space, size = spaces.Box(-1000, 1000, (1,)), 0

        def step(self, action):
            reward, self.time = action * (self.size - 5.5) * (self.size > 0), self.time + 1
            self.size = self.np_random.integers(1, 11) if self.np_random.random() < 0.01 else 0
            return np.float32([self.size]), reward, self.time == 200, False, {}

    model = HybridGRPO("MlpPolicy", Orders(None), learn_from="every_step", seed=0).learn(5000)
    assert model.predict(np.float32([[1], [2], [3], [8], [9], [10]]), deterministic=True)[0].tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("moment", ["new", "trained", "saved"])
def test_weights_that_the_user_has_trained_keep_their_inputs(algorithm, moment, tmp_path):
    model = small(algorithm, AnySpaces(spaces.Box(-2, 5, (3,)), spaces.Box(-9, 9, (1,))), learning_rate=1e-12)
    if moment == "trained":
        model.learn(1)
    optimizer = th.optim.Adam(model.policy.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        (model.policy.get_distribution(th.as_tensor(STATES)).mode() - th.as_tensor(STATES[:, 2:])).square().mean().backward()
        optimizer.step()
    before = model.predict(STATES, deterministic=True)[0]
    if moment == "saved":
        model.save(tmp_path / "clone")
        model = algorithm.load(tmp_path / "clone", model.env)
    with pytest.warns(UserWarning, match="changed outside learn"):
        model.learn(64)
    assert_allclose(model.learn(64).predict(STATES, deterministic=True)[0], before, atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_a_new_model_that_was_saved_is_still_scaled(tmp_path):
    branches(env := AnySpaces(spaces.Box(0, 1000, (1,))), seed=None).save(tmp_path / "new")
    assert 1 < features(HybridGRPO.load(tmp_path / "new", env).learn(1).learn(1), np.float32([900])) < 5


@saved_under_numpy_2
def test_a_file_of_format_2_still_clips():
    model = HybridGRPO.load(Path(__file__).parent / "models" / "v2" / "HybridGRPO.zip")
    far = np.full(model.observation_space.shape, 1e6, np.float32)
    assert_array_equal(features(model, far), features(model, 2 * far))


def test_a_dimension_that_wakes_up_late_is_followed():
    scaler = BoxScaler(spaces.Box(-np.inf, np.inf, (3,)))
    for size in [1e-4] * 5 + [100] * 150:
        scaler.observe(STATES * np.float32([1, size, 0]))
    assert_allclose(scaler(th.as_tensor(STATES * np.float32([1, 100, 0]))).std(dim=0), [2, 2, 0], atol=0.35)


def test_the_critics_output_survives_new_statistics():
    head, inputs = th.nn.Linear(4, 1), th.randn(5, 4)
    before = head(inputs)
    with normalized_head(head, Moments(mean=-300, variance=400)) as (scale, shift):
        assert (scale, shift) == (20, -300)
        assert th.allclose(head(inputs) * 20 - 300, before, atol=1e-3)
    assert th.allclose(head(inputs), before, atol=1e-3)


@ESTIMATORS
@pytest.mark.parametrize("delay", [0, 40])
@pytest.mark.parametrize("size", [1e-9, 1e-4, 1e9])
def test_rewards_of_any_size_are_learned(learn_from, size, delay):
    env = Scripted(lambda env, action: (size * action * (env.time > delay), False, False))
    model = branches(env, learn_from=learn_from, gamma=0.5, ent_coef=0, learning_rate=0.01).learn(240)
    policy = model.policy.get_distribution(th.linspace(0, 0.9, 10)[:, None])
    assert policy.distribution.probs[:, 1].min() > 0.9


def test_a_critic_that_knows_something_keeps_it_where_rewards_are_small():
    model = with_constant_critic(branches(Scripted(lambda env, action: (0.0, False, True)), gamma=0.5), 8)
    assert_allclose(model.learn(1).rollout_buffer.returns, 4)


def test_huge_rewards_are_no_divergence():
    env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: 1e6 * reward)
    model = branches(env, policy_kwargs={"net_arch": []}).learn(160)
    assert model.policy.value_net.bias.item() < -1e4


@ESTIMATORS
@pytest.mark.parametrize("learner", ["fused", pytest.param("autograd", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "space, stuck", [(spaces.Box(-1, 1, (1,)), [-9.0]), (spaces.Discrete(2), [15.0, -15.0])], ids=["Box", "Discrete"]
)
def test_a_policy_that_is_stuck_on_a_wrong_action_comes_back(learn_from, learner, space, stuck):
    env = AnySpaces(spaces.Box(0, 1, (1,)), space, length=1)
    model = branches(env, learn_from=learn_from, learner=learner, learning_rate=0.01, ent_coef=0, batch_size=64)
    model.n_steps = 4 if learn_from == "every_step" else 16
    model.policy.action_net.bias.detach().copy_(th.tensor(stuck))
    assert model.learn(45 * model.n_steps).predict(np.float32([0.5]), deterministic=True)[0] > 0.5
