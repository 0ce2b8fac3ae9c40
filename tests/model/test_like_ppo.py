"""What envs and scripts that were written for PPO may count on."""

import copy
import io
import pickle
import struct

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import HParam
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_hybrid_grpo import GRPO, MaxRL, OptionError
from sb3_hybrid_grpo.learners.fused import FusedLearner
from tests.helpers import ALGORITHMS, MAKERS, Hook, every_model, every_step, small, weights
from tests.toy_envs import Toy


class OwnPolicy(ActorCriticPolicy):
    pass


@every_model
def test_a_resumed_model_does_not_replay_its_episodes(make):
    def recording(seen):
        return Hook(step=lambda hook: seen.add(hook.locals["new_obs"].tobytes()))

    first, second, file = set(), set(), io.BytesIO()
    (model := make(Toy()).learn(64, recording(first))).save(file)
    file.seek(0)
    type(model).load(file, Toy()).learn(64, recording(second), reset_num_timesteps=False)
    assert second and not first & second


@every_model
@pytest.mark.parametrize("policy", ["MlpPolicy", OwnPolicy])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))], ids=["copy", "pickle"])
def test_a_trained_model_can_be_cloned_and_the_clone_trained(make, policy, clone):
    model, observations = make(Toy(), policy=policy).learn(16), np.random.default_rng(0).uniform(-1, 1, (20, 3))
    before, actions = weights(model.policy), model.predict(observations, deterministic=True)[0]
    assert_array_equal(clone(model.policy).predict(observations, deterministic=True)[0], actions)
    twin = clone(model)
    assert_array_equal(twin.predict(observations, deterministic=True)[0], actions)
    assert not np.array_equal(weights(twin.learn(16, reset_num_timesteps=False).policy), before)
    assert_array_equal(weights(model.policy), before)


ONE = spaces.Box(-1, 1, (1,))


FORMS = {
    "a scalar for a box of one": (
        {"space": ONE, "observe": lambda noise: float(noise[0])},
        {"space": ONE, "observe": lambda noise: noise[:1]},
    ),
    "a list": ({"observe": np.ndarray.tolist}, {}),
    "doubles": ({"observe": np.float64}, {}),
    "a tensor": ({"observe": th.from_numpy}, {}),
    "a reward from a network": ({"pay": lambda reward: 1 * th.tensor(reward, requires_grad=True)}, {}),
    "a reward as an array": ({"pay": np.array}, {}),
    "a dict with a spare key": (
        {"space": spaces.Dict(x=ONE), "observe": lambda noise: {"x": noise[0], "note": "hello"}},
        {"space": spaces.Dict(x=ONE), "observe": lambda noise: {"x": noise[:1]}},
    ),
}


@every_model
@pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:__array__")
@pytest.mark.parametrize(("odd", "plain"), FORMS.values(), ids=FORMS)
def test_what_a_vec_env_accepts_trains_as_its_plain_form_does(make, odd, plain):
    def train(arguments):
        policy = "MultiInputPolicy" if isinstance(arguments.get("space"), spaces.Dict) else "MlpPolicy"
        return weights(make(DummyVecEnv([lambda: Toy(**arguments)]), policy=policy).learn(32).policy)

    assert_allclose(train(odd), train(plain), atol=1e-6)


def test_odd_forms_train_alike_in_workers():
    def env():
        return Toy(observe=np.ndarray.tolist, pay=np.array)

    workers = SubprocVecEnv([env] * 2, "fork")
    for make in MAKERS.values():
        assert_allclose(
            weights(make(workers).learn(32).policy), weights(make(DummyVecEnv([Toy] * 2)).learn(32).policy), atol=1e-4
        )
    workers.close()


@pytest.mark.parametrize("simulator", ["snapshot", "replay"])
def test_the_check_sends_actions_as_training_does(simulator):
    class Halving(Toy):
        def step(self, action):
            action *= 0.5
            return super().step(action)

    assert every_step(Halving(actions=spaces.Box(-10, 10, (3,), np.int64)), simulator=simulator).learn(16).num_timesteps == 16


def test_an_episode_ends_on_its_raw_observation_under_vecnormalize():
    class Flag(Toy):
        def show(self):
            return np.float32([self.time, self.time == 8, 0])

    last = []
    env = VecNormalize(make_vec_env(Flag), clip_obs=1)
    small(GRPO, env, success=lambda episode: last.append(episode.observations[-1]) or True).learn(64)
    assert_array_equal(last, [[8, 1, 0]] * 9)


@every_model
def test_dropout_does_not_enter_the_ratio(make):
    model = make(Toy(), learning_rate=0.0, policy_kwargs={"activation_fn": th.nn.Dropout})
    model.policy.action_net.weight.detach().normal_()
    with pytest.warns(UserWarning, match="Dropout"):
        model.learn(16)
    assert model.logger.name_to_value["train/approx_kl"] < 1e-6


@every_model
def test_a_loop_of_ones_own_learns_what_learn_does(make):
    options = {"learning_rate": 1e-3, "ent_coef": 0.0, "batch_size": 64}
    expected, model = weights(make(Toy(), **options).learn(1).policy), make(Toy(), **options)
    _, callback = model._setup_learn(1)
    assert model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    model.train()
    assert_allclose(weights(model.policy), expected, atol=1e-6)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_default_schedules_can_be_logged_as_hyperparameters(algorithm, tmp_path):
    def log(hook):
        settings = HParam({"rate": model.learning_rate, "entropy": model.ent_coef}, {"rollout/ep_rew_mean": 0.0})
        model.logger.record("settings", settings, exclude=("stdout", "log", "json", "csv"))

    model = small(algorithm, tensorboard_log=tmp_path)
    model.learn(1, Hook(rollout_start=log))
    assert struct.pack("<d", 0.003) in next(tmp_path.rglob("events*")).read_bytes()


def test_a_default_schedule_reads_as_its_first_value_and_stays_a_schedule(tmp_path):
    model = small(GRPO)
    model.save(tmp_path / "model")
    for each in (model, GRPO.load(tmp_path / "model", model.env), pickle.loads(pickle.dumps(model))):
        assert f"{each.learning_rate:.0e}" == "3e-03" and each.plan.learning_rate(0) == pytest.approx(0.0003)
        assert each.learn(1).logger.name_to_value["train/learning_rate"] < 0.002 and each.lr_schedule(0) == pytest.approx(
            0.0003
        )
    for other in (PPO.load(tmp_path / "model"), small(GRPO, learning_rate=model.plan.learning_rate)):
        assert other.lr_schedule(0) == pytest.approx(0.0003)
    model.learning_rate, model.desired_kl = 0.003, 0
    assert model.learn(1).logger.name_to_value["train/learning_rate"] == 0.003


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_what_is_not_supported_points_to_what_is(algorithm):
    for env in ("Blackjack-v1", make_vec_env("Blackjack-v1"), Toy(space=spaces.Dict(x=spaces.Tuple([ONE])))):
        with pytest.raises(OptionError, match="FlattenObservation"):
            algorithm("MlpPolicy", env)
    for policy in (*RecurrentPPO.policy_aliases, *RecurrentPPO.policy_aliases.values()):
        with pytest.raises(OptionError, match="frame stacking"):
            algorithm(policy, "CartPole-v1")


@pytest.mark.parametrize(
    "form", [lambda x: th.tensor(x, requires_grad=True), lambda x: th.tensor([[x]]), np.array, np.atleast_1d, lambda x: [x]]
)
def test_a_score_may_be_any_container_of_one_number(form):
    def train(form):
        success = small(MaxRL, success=lambda episode: form(float(len(episode.rewards) > 20)))
        scored = small(GRPO, reward_funcs=[lambda episode: form(float(len(episode.rewards)))])
        return [weights(model.learn(100).policy) for model in (success, scored)]

    assert_array_equal(train(form), train(float))


def test_a_score_of_several_numbers_is_refused():
    with pytest.raises(ValueError, match="must return one finite number"):
        small(GRPO, reward_funcs=[lambda episode: th.tensor(episode.rewards)]).learn(1)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_stock_mlp_stays_on_the_cpu_beside_a_gpu(algorithm, tmp_path, monkeypatch):
    small(algorithm).learn(1).save(tmp_path / "model")
    monkeypatch.setattr(th.cuda, "is_available", lambda: True)
    for model in (small(algorithm), small(algorithm, policy=ActorCriticPolicy), algorithm.load(tmp_path / "model")):
        assert model.device.type == "cpu" and type(model._learner()) is FusedLearner


@pytest.mark.parametrize(
    "policy, options",
    [
        ("CnnPolicy", {}),
        ("CausalLMPolicy", {}),
        (OwnPolicy, {}),
        ("MlpPolicy", {"device": "cuda"}),
        ("MlpPolicy", {"policy_kwargs": {"net_arch": {"pi": [8], "vf": [1024, 1024]}}}),
        ("MlpPolicy", {"policy_kwargs": {"features_extractor_class": NatureCNN}}),
    ],
)
def test_other_networks_take_the_gpu(policy, options, monkeypatch):
    if policy == "CausalLMPolicy":
        pytest.importorskip("peft")
    monkeypatch.setattr(th.cuda, "is_available", lambda: True)
    assert GRPO(policy, "CartPole-v1", _init_setup_model=False, **options).device.type == "cuda"
