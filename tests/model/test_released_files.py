"""Files that releases wrote, one for each kind of model. Never write them anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize

import sb3_hybrid_grpo
from sb3_hybrid_grpo import HybridGRPO, MaxRL
from tests import TESTS
from tests.helpers import Hook, saved_under_numpy_2, weights
from tests.released_envs import corridor, walk

MODELS, LANES = TESTS / "models" / "v2", TESTS / "checkpoints" / "v1" / "lanes.zip"
pytestmark = [
    pytest.mark.filterwarnings("error:Could not deserialize"),
    saved_under_numpy_2,
]


def assert_whole(model, path):
    saved = load_from_zip_file(path, load_data=False, device="cpu")[1]
    now = {name: tensor for name, tensor in model.policy.state_dict().items() if not name.endswith(".tail")}
    th.testing.assert_close(now, saved["policy"], rtol=0, atol=0)
    th.testing.assert_close(model.policy.optimizer.state_dict()["state"], saved["policy.optimizer"]["state"], rtol=0, atol=0)


def assert_predicts_as_it_did(model, expected):
    observations = np.float32(expected["observations"])
    actions = model.predict(observations, deterministic=True, action_masks=expected["action_masks"])[0]
    values, log_probs, _ = model.policy.evaluate_actions(th.as_tensor(observations), th.as_tensor(actions))
    assert actions.tolist() == expected["actions"]
    assert_allclose(values.detach().ravel(), expected["values"], atol=1e-5)
    assert_allclose(log_probs.detach(), expected["log_probs"], atol=1e-5)
    assert {name: getattr(model, name) for name in expected["attributes"]} == expected["attributes"]


def assert_trains_on(model):
    timesteps, before = model.num_timesteps, weights(model.policy)
    assert model.learn(64, reset_num_timesteps=False).num_timesteps >= timesteps + 64
    assert not np.array_equal(weights(model.policy), before)


@pytest.mark.parametrize("name", ["masks", "critic", "critic_with_groups", "lora", "function_simulator"])
def test_a_model_opens_whole_predicts_as_it_did_and_trains_on(name):
    if name == "lora":
        pytest.importorskip("peft")
    expected = json.loads((MODELS / f"{name}.json").read_text())
    model = getattr(sb3_hybrid_grpo, expected["algorithm"]).load(MODELS / name, corridor())
    assert_whole(model, MODELS / name)
    assert_predicts_as_it_did(model, expected)
    assert_trains_on(model)


def test_a_function_simulator_comes_back_with_its_function():
    assert HybridGRPO.load(MODELS / "function_simulator").simulator.fn is walk


def test_a_language_model_writes_as_it_did_and_trains_on(monkeypatch):
    pytest.importorskip("transformers")
    from sb3_hybrid_grpo.text import TextEnv
    from tests.text_models import ROWS, has_it

    monkeypatch.chdir(MODELS)  # The file names its base model by a relative path.
    expected, model = json.loads(Path("text.json").read_text()), MaxRL.load("text", TextEnv(ROWS, has_it, 6))
    assert_whole(model, "text")
    assert model.predict(expected["prompts"], deterministic=True)[0].tolist() == expected["completions"]
    assert_allclose(model.policy.lm(th.tensor([expected["tokens"]])).logits[0, -1].detach(), expected["logits"], atol=1e-4)
    assert model.num_timesteps == expected["num_timesteps"]
    assert_trains_on(model)


@pytest.mark.parametrize("learn_from", ["auto", "first_action"])
def test_a_job_whose_branch_steps_chose_first_actions_goes_on_with_them_and_with_adam(learn_from, tmp_path):
    """It was stopped at timestep 100."""
    shutil.copy(LANES.with_name("branch_steps.zip"), tmp_path / "checkpoint.zip")
    options = {"branch_steps": 4, "simulator": "snapshot", "n_steps": 16, "policy_kwargs": {"net_arch": [8]}, "seed": 0}
    model, steps = HybridGRPO("MlpPolicy", "CartPole-v1", learn_from=learn_from, **options), []
    model.learn(200, Hook(step=lambda hook: steps.append(hook.num_timesteps)), checkpoint=tmp_path)
    assert (steps[0], model.learn_from, type(model.policy.optimizer)) == (101, "first_action", th.optim.Adam)


def test_grpo_that_was_saved_with_adam_goes_on_with_it():
    assert type(sb3_hybrid_grpo.GRPO.load(TESTS / "models" / "v1" / "GRPO").policy.optimizer) is th.optim.Adam


def test_an_unfinished_job_of_a_clone_goes_on_and_still_falls_back_on_it(tmp_path):
    """It was stopped at timestep 100."""
    saved = HybridGRPO.load(shutil.copy(TESTS / "checkpoints" / "v2" / "clone.zip", tmp_path / "checkpoint.zip"))
    assert saved.imitation == {"simulator_steps": 200, "match": 1.0} and saved.num_simulator_steps == 300

    model, steps = HybridGRPO("MlpPolicy", corridor(), use_masking=False, policy_kwargs={"net_arch": [8]}, seed=0), []

    def spoil(hook):
        steps.append(hook.num_timesteps)
        model.policy.action_net.bias.data[0] = 100

    with pytest.warns(UserWarning, match="acts as the clone"):
        model.learn(callback=Hook(step=spoil), simulator_steps=400, checkpoint=tmp_path)
    assert steps[0] == 101 and model.predict(np.float32([[0], [1], [2], [3]]), deterministic=True)[0].tolist() == [2] * 4


def test_an_unfinished_job_of_branches_goes_on(tmp_path):
    """It was stopped at timestep 1,000, and its best policy dates from timestep 416."""
    saved = HybridGRPO.load(shutil.copy(LANES, tmp_path / "checkpoint.zip"))
    assert_whole(saved, LANES)
    assert_predicts_as_it_did(saved, json.loads(LANES.with_suffix(".json").read_text()))

    env, starts = VecNormalize(make_vec_env(lambda: corridor(length=5, toll=0.2))), []
    model = HybridGRPO("MlpPolicy", env, learn_from="every_step", use_masking=False, policy_kwargs={"net_arch": [8]}, seed=0)
    note = Hook(rollout_start=lambda _: starts.append((model.num_timesteps, env.obs_rms.count, weights(model.policy))))
    model.learn(1500, note, checkpoint=tmp_path, keep_best=True)
    assert starts[0][0] == 1000 < starts[0][1] and model.num_timesteps >= 1500
    assert_array_equal(starts[0][2], weights(saved.policy))
