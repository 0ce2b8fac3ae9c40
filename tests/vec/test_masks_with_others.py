"""Masks with sb3-contrib's tools and models, and in the commands."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal
from sb3_contrib import MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete, InvalidActionEnvMultiBinary, InvalidActionEnvMultiDiscrete
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env

from sb3_hybrid_grpo import GRPO, HybridGRPO, OptionError, cli
from sb3_hybrid_grpo.compare import Variant, compare
from tests.helpers import ALGORITHMS, Hook, every_model, small, weights
from tests.masked_envs import Strict


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_maskable_evaluations_take_our_models_also_after_a_load(algorithm, tmp_path):
    callback = MaskableEvalCallback(make_vec_env(Strict), eval_freq=8, verbose=0, best_model_save_path=tmp_path)
    small(algorithm, Strict(), use_masking=True).learn(16, callback)
    model = algorithm.load(tmp_path / "best_model", Strict()).learn(16)
    assert evaluate_policy(model, make_vec_env(Strict, 2), 4)[0] > 0


def test_action_masker_around_a_built_in_task():
    def taken(hook):
        actions.extend(hook.model.rollout_buffer.actions.ravel())

    env, actions = ActionMasker(gym.make("MountainCar-v0"), lambda env: [True, False, True]), []
    HybridGRPO("MlpPolicy", env, use_masking=True, seed=0).learn(1, Hook(rollout_end=taken))
    assert set(actions) == {0, 2}


def in_a_dict():
    env = InvalidActionEnvDiscrete(6, n_invalid_actions=3)
    return gym.wrappers.TransformObservation(env, lambda state: {"x": state}, spaces.Dict(x=env.observation_space))


@pytest.mark.parametrize(
    ("policy", "make_env"),
    [
        ("MlpPolicy", lambda: InvalidActionEnvDiscrete(6, n_invalid_actions=3)),
        ("MlpPolicy", lambda: InvalidActionEnvMultiDiscrete([3, 4], n_invalid_actions=2)),
        ("MlpPolicy", lambda: InvalidActionEnvMultiBinary(4, n_invalid_actions=2)),
        ("MultiInputPolicy", in_a_dict),
    ],
)
def test_a_model_of_maskable_ppo_predicts_as_it_did_and_trains_on(policy, make_env, tmp_path):
    venv = make_vec_env(make_env, 30, seed=0)
    theirs = MaskablePPO(policy, make_env(), n_steps=32, batch_size=32, n_epochs=2, seed=0).learn(32)
    theirs.save(tmp_path / "model")
    observations, masks = venv.reset(), np.stack(venv.env_method("action_masks"))
    for algorithm in ALGORITHMS:
        ours = algorithm.load(tmp_path / "model")
        expected = theirs.predict(observations, deterministic=True, action_masks=masks)[0]
        assert_array_equal(ours.predict(observations, deterministic=True, action_masks=masks)[0], expected)
    assert GRPO.load(tmp_path / "model", make_env(), n_steps=8, group_size=2).learn(8).rollout_buffer.action_masks is not None


def test_check_train_and_enjoy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [])
    env = "--algo hybrid_grpo --env tests.masked_envs:Strict-v0"
    cli.main(["check", "Strict-v0"])
    cli.main(f"train {env} -n 32 --eval-freq 16 -params use_masking:True".split())
    cli.main(f"enjoy {env} -f logs -n 20 --no-render".split())
    assert "Mean episode length: 5.00" in capsys.readouterr().out


@pytest.mark.slow
def test_a_comparison_with_maskable_ppo(tmp_path):
    algos = [Variant("theirs", "maskable_ppo", {"n_steps": 64}), Variant("ours", "hybrid_grpo", {"use_masking": True})]
    comparison = compare("tests.masked_envs:Strict-v0", algos, out=tmp_path, seeds=1, timesteps=64, jobs=1, eval_episodes=20)
    assert not comparison.failures and (comparison.runs.score > 5).all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("name", MaskablePPO.policy_aliases)
def test_the_policy_classes_of_maskable_ppo_turn_masking_on(algorithm, name, tmp_path):
    image = spaces.Box(0, 255, (1, 36, 36), np.uint8)
    space = {"MlpPolicy": Strict.observation_space, "CnnPolicy": image, "MultiInputPolicy": spaces.Dict(x=image)}[name]
    seen = space.sample()
    env = gym.wrappers.TransformObservation(Strict(), lambda _: seen, space)
    small(algorithm, env, MaskablePPO.policy_aliases[name]).learn(1).save(tmp_path / "model")
    model = algorithm.load(tmp_path / "model")
    assert model.use_masking and type(model.policy) is algorithm.policy_aliases[name]


def test_a_maskable_policy_of_ones_own_is_told_what_to_derive_from():
    class Own(MaskablePPO.policy_aliases["MlpPolicy"]):
        pass

    with pytest.raises(OptionError, match=r"Own builds on.*use_masking=True"):
        GRPO(Own, Strict())


@every_model
@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
def test_an_unsigned_multi_discrete_trains_as_a_signed_one_does(make, dtype):
    def train(dtype):
        return weights(make(Strict(spaces.MultiDiscrete([3, 4], dtype, start=[1, 0])), use_masking=True).learn(16).policy)

    assert_array_equal(train(dtype), train(np.int64))
