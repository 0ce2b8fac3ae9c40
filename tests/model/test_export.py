"""Weights and policies that leave their model keep their scaling."""

import copy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from numpy.testing import assert_allclose
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_hybrid_grpo import HybridGRPO
from tests.helpers import STATES, hybrid_and_grpo, short_episodes, small


@hybrid_and_grpo
def test_parameters_and_the_policy_travel_with_their_scaling(tmp_path, algorithm):
    def score(model):
        return evaluate_policy(model, make_vec_env("Pendulum-v1", seed=0), 1)[0]

    model, other = (
        small(algorithm, "Pendulum-v1", **short_episodes(algorithm)).learn(48),
        small(algorithm, "Pendulum-v1", seed=5),
    )
    assert score(other) != score(model)
    other.set_parameters(model.get_parameters())
    model.policy.save(tmp_path / "policy")
    assert score(other) == score(model) == score(type(model.policy).load(tmp_path / "policy"))

    ppo = PPO("MlpPolicy", "Pendulum-v1", n_steps=64).learn(64)
    other.set_parameters(ppo.get_parameters())
    assert score(other) == score(ppo)


class Exported(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observations):
        return self.policy(observations, deterministic=True)[0]


@pytest.mark.filterwarnings("ignore")
def test_exports_hold_the_scaling(tmp_path):
    model = small(HybridGRPO, "Pendulum-v1").learn(48)
    module, inputs, expected = Exported(model.policy), th.as_tensor(STATES), model.predict(STATES, deterministic=True)[0]
    th.jit.trace(module, th.zeros(1, 3)).save(tmp_path / "policy.pt")
    assert_allclose(th.jit.load(tmp_path / "policy.pt")(inputs).detach(), expected, atol=1e-6)
    th.onnx.export(module, th.zeros(9, 3), tmp_path / "policy.onnx", input_names=["input"], dynamo=False)
    assert_allclose(
        onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"input": STATES})[0], expected, atol=1e-5
    )


class Dense(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 5)
        self.layer = nn.Linear(3, 5)

    def forward(self, observations):
        return self.layer(observations)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("policy_kwargs", [{}, {"features_extractor_class": Dense, "share_features_extractor": False}])
def test_the_actors_layers_alone_act_in_the_envs_units(tmp_path, policy_kwargs):
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(0), np.float32(100))
    small(HybridGRPO, env, policy_kwargs=policy_kwargs).learn(48).save(tmp_path / "model")
    model = HybridGRPO.load(tmp_path / "model")
    policy, expected = model.policy, model.predict(STATES, deterministic=True)[0]
    actor = nn.Sequential(policy.pi_features_extractor, policy.mlp_extractor.policy_net, policy.action_net)
    for exported in (actor, copy.deepcopy(actor), th.jit.trace(actor, th.zeros(1, 3))):
        assert_allclose(exported(th.as_tensor(STATES)).detach(), expected, atol=1e-4)


@pytest.mark.parametrize("replace", [lambda old: nn.Flatten(), lambda old: nn.Sequential(old)], ids=["new", "wrapped"])
def test_observations_are_scaled_once_under_an_extractor_that_was_put_in_later(replace):
    model = small(HybridGRPO, "Pendulum-v1").learn(48)
    before = model.predict(STATES, deterministic=True)[0]
    model.policy.pi_features_extractor = replace(model.policy.pi_features_extractor)
    assert_allclose(model.predict(STATES, deterministic=True)[0], before)
