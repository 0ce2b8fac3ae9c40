"""Every space and kind of policy that PPO takes."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_hybrid_grpo import GRPO
from tests.helpers import STATES, LaplacePolicy, assert_learns_to_act_large, branches, hybrid_and_grpo, small
from tests.toy_envs import IMAGE, UNIT, AnySpaces


@hybrid_and_grpo
@pytest.mark.parametrize("n_envs", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "action_space",
    [
        *(
            spaces.Discrete(3, start=-1),
            spaces.Discrete(7),
            spaces.MultiDiscrete([2, 3], start=[4, -1]),
            spaces.MultiBinary(3),
        ),
        *(spaces.Box(-1, 1, (2,), np.float64), spaces.Box(-1, 1, (2, 1))),
    ],
    ids=str,
)
def test_every_action_space(algorithm, action_space, n_envs):
    venv = make_vec_env(lambda: AnySpaces(UNIT, action_space, length=1), n_envs)
    assert_learns_to_act_large(small(algorithm, venv, learning_rate=3e-3), 200 * n_envs)


@hybrid_and_grpo
@pytest.mark.parametrize(
    "policy, space",
    [
        pytest.param("CnnPolicy", IMAGE, marks=pytest.mark.slow),
        pytest.param(
            "MultiInputPolicy",
            spaces.Dict({"image": IMAGE, "vector": spaces.Box(-1, 9, (2,)), "choice": spaces.Discrete(3)}),
            marks=pytest.mark.slow,
        ),
        ("MlpPolicy", spaces.Box(0, 9, (2,), np.int64)),
    ],
)
def test_every_policy(algorithm, policy, space):
    venv = VecNormalize(make_vec_env(lambda: AnySpaces(space, length=1), 2), norm_obs=False)
    timesteps = 128
    if algorithm is GRPO:  # It has no branches to add steps.
        timesteps = 2000 if policy == "MlpPolicy" else 320
    assert_learns_to_act_large(small(algorithm, venv, policy, learning_rate=1e-3), timesteps)


@hybrid_and_grpo
@pytest.mark.parametrize("squash", [False, True])
def test_gsde(algorithm, squash):
    env, settings = AnySpaces(UNIT, spaces.Box(-1, 1, (2,)), length=1), {"squash_output": squash, "log_std_init": -2}
    assert_learns_to_act_large(
        small(algorithm, env, use_sde=True, sde_sample_freq=1, policy_kwargs=settings, learning_rate=3e-3)
    )


@hybrid_and_grpo
def test_a_policy_class_with_its_own_distribution(tmp_path, algorithm):
    model = small(algorithm, AnySpaces(UNIT, spaces.Box(-1, 1, (2,)), length=1), LaplacePolicy, learning_rate=3e-3)
    assert_learns_to_act_large(model)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model")
    assert isinstance(loaded.policy, LaplacePolicy)
    assert_array_equal(loaded.predict(STATES, deterministic=True)[0], model.predict(STATES, deterministic=True)[0])


class Noisy(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers, self.modes = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)), []

    def forward(self, observations):
        self.modes.append((self.training, th.is_grad_enabled()))
        return self.layers(observations)


@hybrid_and_grpo
@pytest.mark.parametrize("shared", [True, False])
def test_batch_norm_and_dropout_are_on_only_in_updates(algorithm, shared):
    settings = {"features_extractor_class": Noisy, "share_features_extractor": shared, "optimizer_class": th.optim.RMSprop}
    model = small(algorithm, AnySpaces(), policy_kwargs=settings | {"net_arch": {"pi": [5], "vf": []}}, batch_size=1024).learn(
        1
    )
    assert set(model.policy.features_extractor.modes) == {(True, True), (False, False)}
    assert model.policy.features_extractor.layers[1].num_batches_tracked == 2


class Embedded(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.table = nn.Embedding(10, 4)

    def forward(self, observations):
        return self.table(observations.long()[:, 0])


def test_an_extractor_can_take_whole_numbers_for_indices():
    env = AnySpaces(spaces.Box(0, 9, (1,), np.int64), length=1)
    policy = branches(env, policy_kwargs={"features_extractor_class": Embedded}).learn(32).policy
    assert th.equal(policy.extract_features(th.tensor([[7]]))[0], policy.features_extractor.table.weight[7])
