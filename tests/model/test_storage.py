import base64
import errno
import io
import json
import pickletools
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

import sb3_hybrid_grpo
from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL
from sb3_hybrid_grpo.model.storage import FORMAT_VERSION
from tests import TESTS
from tests.helpers import ALGORITHMS, Hook, saved_under_numpy_2, small, weights

# Never regenerate these: each stands for the files that users have saved. A new format version adds a folder.
MODELS = TESTS / "models"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["HybridGRPO", "GRPO", "MaxRL"])
@saved_under_numpy_2
def test_models_of_every_format_predict_as_they_did_and_train_on(version, name):
    expected = json.loads((MODELS / f"v{version}" / f"{name}.json").read_text())
    model = getattr(sb3_hybrid_grpo, name).load(MODELS / f"v{version}" / name, gym.make(expected["env"]))
    observations = np.float32(expected["observations"])
    actions = model.predict(observations, deterministic=True)[0]
    assert_allclose(actions, expected["actions"], atol=1e-5)
    values, log_probs, _ = model.policy.evaluate_actions(th.as_tensor(observations), th.as_tensor(actions))
    assert_allclose(values.detach().ravel(), expected["values"], rtol=1e-4, atol=1e-5)
    assert_allclose(log_probs.detach(), expected["log_probs"], atol=1e-5)
    assert {key: getattr(model, key) for key in expected["attributes"]} == expected["attributes"]
    assert model.learn(1, reset_num_timesteps=False).num_timesteps > expected["attributes"]["num_timesteps"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_round_trip_keeps_weights_optimizer_and_options(algorithm):
    model, file = small(algorithm, ent_coef="lin_0.3_0.1", batch_size=7).learn(48), io.BytesIO()
    model.save(file)
    loaded = algorithm.load(file, make_vec_env("CartPole-v1", 3))
    th.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)
    th.testing.assert_close(loaded.policy.optimizer.state_dict()["state"], model.policy.optimizer.state_dict()["state"])
    assert (loaded.batch_size, loaded.ent_coef(0.5), loaded.n_envs) == (7, pytest.approx(0.2), 3)
    assert loaded.learn(48, reset_num_timesteps=False).num_simulator_steps > model.num_simulator_steps


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_default_model_holds_no_pickled_code(tmp_path, algorithm):
    algorithm("MlpPolicy", "CartPole-v1").learn(1).save(tmp_path / "model")
    header = json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))
    blobs = [base64.b64decode(value[":serialized:"]) for value in header.values() if ":serialized:" in str(value)]
    words = {word for blob in blobs for _, word, _ in pickletools.genops(blob) if isinstance(word, str)}
    assert not any("cloudpickle" in word for word in words)
    assert {word for word in words if word.startswith("sb3_hybrid_grpo")} == {"sb3_hybrid_grpo.policies"}


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_save_leaves_the_earlier_file_whole(tmp_path, monkeypatch, failure):
    model = small(HybridGRPO)
    model.save(tmp_path / "new" / "model")
    earlier = (tmp_path / "new" / "model.zip").read_bytes()

    def write_half(contents, file):
        file.write(b"half")
        raise failure

    monkeypatch.setattr(th, "save", write_half)
    with pytest.raises(type(failure)):
        model.learn(16).save(tmp_path / "new" / "model")
    assert [path.read_bytes() for path in (tmp_path / "new").iterdir()] == [earlier]


def test_files_that_cannot_be_read_are_refused_clearly(tmp_path):
    with zipfile.ZipFile(tmp_path / "newer.zip", "w") as archive:
        archive.writestr("data", json.dumps({"format_version": FORMAT_VERSION + 1}))
    (tmp_path / "torn.zip").write_bytes(b"PK")
    DQN("MlpPolicy", "CartPole-v1", buffer_size=1).save(tmp_path / "dqn")
    for name, message in (
        ("newer", f"format version {FORMAT_VERSION + 1}.*Upgrade"),
        ("torn", "damaged"),
        ("dqn", "not saved by PPO"),
    ):
        with pytest.raises(ValueError, match=message):
            HybridGRPO.load(tmp_path / name)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_saving_in_the_middle_of_a_rollout_changes_nothing(tmp_path, algorithm):
    saving = small(algorithm).learn(40, Hook(step=lambda hook: hook.n_calls % 10 or hook.model.save(tmp_path / "model")))
    assert_array_equal(weights(saving.policy), weights(small(algorithm).learn(40).policy))
    with pytest.raises(ValueError, match="no env"):
        algorithm.load(tmp_path / "model").learn()


def test_what_counts_as_success_passes_to_another_algorithm_or_is_missed_aloud(tmp_path):
    small(GRPO, success=100.0).save(tmp_path / "model")
    assert MaxRL.load(tmp_path / "model").success == 100
    with pytest.warns(UserWarning, match="drops the file's success"):
        HybridGRPO.load(tmp_path / "model")
