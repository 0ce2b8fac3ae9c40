"""What works with PPO works with all three algorithms."""

import json

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks, logger
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_hybrid_grpo import GRPO, GroupRolloutBuffer, HybridGRPO
from tests.helpers import ALGORITHMS, AnySpaces, Hook, Scripted, scalars, small, weights

both = pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
UNIT, IMAGE = spaces.Box(0, 1, (3,)), spaces.Box(0, 255, (36, 36, 3), np.uint8)
STATES = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)


def assert_learns_to_act_large(model, timesteps=200):
    """AnySpaces pays the sum of the action."""
    observations = model.env.reset()
    before = np.mean([model.predict(observations)[0] for _ in range(60)])
    model.learn(timesteps)
    after = [model.predict(observations)[0] for _ in range(60)]
    assert all(model.action_space.contains(action[0].astype(model.action_space.dtype)) for action in after)
    assert np.mean(after) > before + 0.1


@both
@pytest.mark.parametrize("n_envs", [1, 2])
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


@both
@pytest.mark.parametrize(
    "policy, space",
    [
        ("CnnPolicy", IMAGE),
        ("MultiInputPolicy", spaces.Dict({"image": IMAGE, "vector": spaces.Box(-1, 9, (2,)), "choice": spaces.Discrete(3)})),
        ("MlpPolicy", spaces.Box(0, 9, (2,), np.int64)),
    ],
)
def test_every_policy(algorithm, policy, space):
    venv = VecNormalize(make_vec_env(lambda: AnySpaces(space, length=1), 2), norm_obs=False)
    assert_learns_to_act_large(small(algorithm, venv, policy, learning_rate=1e-3), 320 if policy != "MlpPolicy" else 2000)


@both
@pytest.mark.parametrize("squash", [False, True])
def test_gsde(algorithm, squash):
    env, settings = AnySpaces(UNIT, spaces.Box(-1, 1, (2,)), length=1), {"squash_output": squash, "log_std_init": -2}
    assert_learns_to_act_large(
        small(algorithm, env, use_sde=True, sde_sample_freq=1, policy_kwargs=settings, learning_rate=3e-3)
    )


class Laplace(DiagGaussianDistribution):
    def proba_distribution(self, mean_actions, log_std):
        self.distribution = th.distributions.Laplace(mean_actions, log_std.exp())
        return self


class LaplacePolicy(ActorCriticPolicy):
    def _build(self, lr_schedule):
        self.action_dist = Laplace(2)
        super()._build(lr_schedule)


@both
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


@both
@pytest.mark.parametrize("shared", [True, False])
def test_batch_norm_and_dropout_are_on_only_in_updates(algorithm, shared):
    settings = {"features_extractor_class": Noisy, "share_features_extractor": shared, "optimizer_class": th.optim.RMSprop}
    model = small(algorithm, AnySpaces(), policy_kwargs=settings | {"net_arch": {"pi": [5], "vf": []}}).learn(1)
    assert set(model.policy.features_extractor.modes) == {(True, True), (False, False)}
    assert model.policy.features_extractor.layers[1].num_batches_tracked == 2


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("options", [{}, {"learner": "autograd"}])
def test_a_seed_decides_the_weights_and_verbose_0_is_silent(capfd, algorithm, options):
    first, again, other = (
        weights(small(algorithm, "LostSales-v0", seed=seed, **cut(algorithm), **options).learn(48).policy)
        for seed in (1, 1, 2)
    )
    assert_array_equal(first, again)
    assert (first != other).any() and capfd.readouterr() == ("", "")


@both
def test_global_seeding_is_enough_as_for_ppo(algorithm):
    def run():
        set_random_seed(0)
        return weights(small(algorithm, make_vec_env("CartPole-v1", seed=0), seed=None).learn(32).policy)

    assert_array_equal(run(), run())


class Embedded(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.table = nn.Embedding(10, 4)

    def forward(self, observations):
        return self.table(observations.long()[:, 0])


def test_an_extractor_can_take_whole_numbers_for_indices():
    env = AnySpaces(spaces.Box(0, 9, (1,), np.int64), length=1)
    policy = small(HybridGRPO, env, policy_kwargs={"features_extractor_class": Embedded}).learn(32).policy
    assert th.equal(policy.extract_features(th.tensor([[7]]))[0], policy.features_extractor.table.weight[7])


def cut(algorithm):
    return {} if algorithm is HybridGRPO else {"max_episode_steps": 8}


@both
def test_callbacks_see_ppos_locals(algorithm):
    def describe(model):
        seen = {}
        model.learn(1, Hook(step=lambda hook: seen.update(hook.locals) or False))
        assert seen["self"] is model
        names = ("obs_tensor", "new_obs", "actions", "clipped_actions", "rewards", "dones", "values", "log_probs")
        return {name: (type(seen[name]), tuple(seen[name].shape), seen[name].dtype) for name in names}, len(seen["infos"])

    for env in ("Pendulum-v1", "CartPole-v1"):
        assert describe(small(algorithm, make_vec_env(env, 2))) == describe(PPO("MlpPolicy", make_vec_env(env, 2)))


@both
def test_built_in_callbacks(tmp_path, algorithm):
    def evaluation(**options):
        return callbacks.EvalCallback(make_vec_env("CartPole-v1"), eval_freq=20, n_eval_episodes=1, verbose=0, **options)

    checkpoints = callbacks.EveryNTimesteps(30, callbacks.CheckpointCallback(1, str(tmp_path)))
    everything = [evaluation(best_model_save_path=str(tmp_path)), checkpoints, callbacks.LogEveryNTimesteps(25)]
    small(algorithm).learn(64, everything, progress_bar=True)
    assert algorithm.load(tmp_path / "rl_model_60_steps").num_timesteps == 60 and (tmp_path / "best_model.zip").exists()

    def stopped_at(callback):
        return small(algorithm, Scripted(lambda env, action: (0.0, env.time == 5, False))).learn(999, callback).num_timesteps

    assert stopped_at(callbacks.StopTrainingOnMaxEpisodes(7)) == 35
    assert (
        small(algorithm).learn(999, evaluation(callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(1))).num_timesteps
        == 20
    )
    patience = callbacks.StopTrainingOnNoModelImprovement(0)
    assert small(algorithm, learning_rate=0).learn(999, evaluation(callback_after_eval=patience)).num_timesteps < 999


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_tensorboard_has_ppos_keys_and_resuming_continues_the_curves(tmp_path, algorithm):
    PPO("MlpPolicy", "CartPole-v1", n_steps=64, tensorboard_log=str(tmp_path)).learn(128)
    model = small(algorithm, tensorboard_log=tmp_path).learn(128)
    halfway = model.num_timesteps, model.num_simulator_steps
    model.learn(128, reset_num_timesteps=False)
    curves = scalars(tmp_path / f"{algorithm.__name__}_1")

    missing = set() if algorithm is HybridGRPO else {"train/value_loss", "train/explained_variance"}
    assert scalars(tmp_path / "PPO_1").keys() - curves.keys() == missing
    assert {"groups/spread", "groups/no_signal_share"} <= curves.keys()
    costs = curves["time/simulator_steps"]
    assert (np.diff(costs, axis=0) > 0).all()
    assert halfway in costs and costs[-1] == (model.num_timesteps, model.num_simulator_steps)
    if algorithm is HybridGRPO:
        assert all(0 < share < 1 for _, share in curves["time/branching_share"])
    assert model.learn(1).num_simulator_steps < halfway[1]


@both
def test_every_logger_format(tmp_path, capsys, algorithm):
    model = small(algorithm)
    model.set_logger(logger.configure(str(tmp_path), ["stdout", "log", "csv", "json", "tensorboard"]))
    model.learn(100)
    last = json.loads((tmp_path / "progress.json").read_text().splitlines()[-1])
    assert last["time/simulator_steps"] == pd.read_csv(tmp_path / "progress.csv")["time/simulator_steps"].max()
    assert last["time/simulator_steps"] == scalars(tmp_path)["time/simulator_steps"][-1][1] == model.num_simulator_steps
    assert "simulator_steps" in capsys.readouterr().out and "simulator_steps" in (tmp_path / "log.txt").read_text()


@both
def test_parameters_and_the_policy_travel_with_their_scaling(tmp_path, algorithm):
    def score(model):
        return evaluate_policy(model, make_vec_env("Pendulum-v1", seed=0), 1)[0]

    model, other = small(algorithm, "Pendulum-v1", **cut(algorithm)).learn(48), small(algorithm, "Pendulum-v1", seed=5)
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


def test_a_buffer_class_of_the_users():
    class Counting(GroupRolloutBuffer):
        def __init__(self, *args, tally, **kwargs):
            super().__init__(*args, **kwargs)
            self.tally = tally

        def get(self, *args):
            self.tally.append(self.actions.shape)
            return super().get(*args)

    tally = []
    small(HybridGRPO, rollout_buffer_class=Counting, rollout_buffer_kwargs={"tally": tally}).learn(1)
    assert tally == [(64, 2, 1)] * 2


class Spoiled(gym.Wrapper):
    """From its 131st step on, which the start-up check does not reach, the reward or the observation is ``value``."""

    def __init__(self, what, value):
        super().__init__(Scripted(lambda env, action: (1.0, False, False)))
        self.what, self.value = what, value

    def step(self, action):
        result = list(self.env.step(action))
        if self.env.time > 130:
            result[self.what] = result[self.what] * 0 + self.value
        return tuple(result)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("what, name", [(0, "an observation"), (1, "a reward")])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    "algorithm, n_steps, source",
    [(HybridGRPO, 128, "A branch of Scripted"), (HybridGRPO, 140, "Scripted"), (GRPO, 1, "Scripted")],
)
def test_nan_and_infinity_are_refused_before_any_weight_changes(algorithm, n_steps, source, what, name, value, normalize):
    venv = make_vec_env(lambda: Spoiled(what, value))
    model = small(algorithm, VecNormalize(venv) if normalize else venv, n_steps=n_steps)
    before = weights(model.policy)
    with pytest.raises(ValueError, match=f"^{source} returned {name} of {value}"):
        model.learn(1)
    assert_array_equal(weights(model.policy), before)


@both
@pytest.mark.parametrize("learner", ["fused", "autograd"])
@pytest.mark.parametrize("env, rate", [("Pendulum-v1", 1e3), ("CartPole-v1", 1e6), ("CartPole-v1", 1e38)])
def test_divergence_is_reported_and_the_last_finite_weights_remain(algorithm, learner, env, rate):
    model, history = small(algorithm, env, learning_rate=rate, learner=learner), []
    with pytest.raises(ValueError, match="diverged"):
        model.learn(3000, Hook(rollout_end=lambda _: history.append(weights(model.policy))))
    assert_array_equal(weights(model.policy), history[-1])
    assert np.isfinite(history[-1]).all()
