"""A controller in saved models, checkpoints and YAML."""

import copy
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from sb3_hybrid_grpo import GRPO, HybridGRPO, OptionError, cli
from tests.control.tasks import PID, PIDS_ERROR, Heater, by_itself, by_model, error_of, with_correction
from tests.helpers import Hook


def new(controller=None, **options):
    return HybridGRPO(
        "MlpPolicy", Heater(), controller=controller or PID(), tune={"kp": (0, 9), "ki": None}, seed=0, **options
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = with_correction(new(), [0.3]), tmp_path_factory.mktemp("saved") / "model.zip"
    model._state.control["incumbent"]["values"] = {"kp": [2.0]}
    model.save(path)
    return model, path


@pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
def test_a_loaded_model_acts_as_before_with_no_env(saved, algorithm):
    model, path = saved
    for twin in (algorithm.load(path), copy.deepcopy(model)):
        assert np.array_equal(by_model(twin)[0], by_model(model)[0]) and twin.tuned == {"kp": 2.0, "ki": 0.05}


def test_load_can_drop_the_correction_or_take_another_controller_but_not_none(saved):
    _, path = saved
    assert np.array_equal(by_model(HybridGRPO.load(path, correction=0))[0], by_itself(PID(kp=2.0))[0])
    with pytest.warns(UserWarning, match="kp is not what it was"):
        assert np.array_equal(by_model(HybridGRPO.load(path, controller=PID(3.0)))[0], by_itself(PID(3.0))[0])
    with pytest.raises(OptionError, match="neither add nor drop"):
        HybridGRPO.load(path, controller=None)


def test_load_can_drop_a_correction_that_was_all_there_was_to_learn(tmp_path):
    with_correction(HybridGRPO("MlpPolicy", Heater(), controller=PID()), [0.3]).save(tmp_path / "model")
    model = HybridGRPO.load(tmp_path / "model", Heater(), correction=0)
    assert np.array_equal(by_model(model)[0], by_itself(PID())[0])
    with pytest.raises(OptionError, match="nothing to learn"):
        model.learn()


def test_load_takes_a_controller_whose_constants_have_other_names(saved):
    with pytest.warns(UserWarning, match="starts from this controller again"):
        model = HybridGRPO.load(saved[1], controller=lambda kelvin, gain=0.5: gain * (330 - kelvin), tune=["gain"])
    assert model.tuned == {"gain": 0.5} and model.predict(np.float32([300]))[0] == 15


def interrupt(at):
    def step(hook):
        if hook.num_timesteps == at:
            raise KeyboardInterrupt

    return Hook(step)


@pytest.mark.filterwarnings("error:predict got no state")
@pytest.mark.parametrize("at", [150, 900, 1290])
def test_a_job_resumes_in_tuning_in_correcting_and_in_its_verdict(at, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        new().learn(simulator_steps=1500, checkpoint=tmp_path, callback=interrupt(at))
    model = new().learn(simulator_steps=1500, checkpoint=tmp_path)
    assert error_of(model) < PIDS_ERROR / 2 and model.num_simulator_steps <= 1575
    assert model.env.envs[0].unwrapped.steps < 1500 - at + 700  # The checkpoint tries the env too.
    assert np.array_equal(by_model(HybridGRPO.load(tmp_path / "checkpoint.zip"))[0], by_model(model)[0])


def with_a_password(observation, kp=0.5, ki=0.05, login=""):
    return kp * (330 - observation)


@pytest.mark.filterwarnings("ignore:.*acts as your controller")
def test_a_job_refuses_another_controller_and_holds_no_text_of_its_own(tmp_path):
    controller = partial(with_a_password, login="hunter2")
    new(controller).learn(simulator_steps=100, checkpoint=tmp_path)
    with pytest.raises(OptionError, match="the controller's ki differs"):
        new(partial(controller, ki=0.06)).learn(simulator_steps=100, checkpoint=tmp_path)
    path = tmp_path / "checkpoint.zip"
    with pytest.raises(OptionError, match=r"Pass it again: load\(path, env, controller="):
        HybridGRPO.load(path).predict(np.float32([300]))
    assert HybridGRPO.load(path, controller=controller).predict(np.float32([300]))[0] == 15
    with zipfile.ZipFile(path) as archive:
        assert not any(b"hunter2" in archive.read(name) for name in archive.namelist())


def test_yaml_and_params_take_the_keys_and_enjoy_plays_the_result(project, capsys):
    Path("heating.py").write_text(
        "import gymnasium as gym\nfrom tests.control.tasks import PID, Heater\npid = PID()\n"
        "gym.register('MyHeater-v0', Heater)"
    )
    entry = "controller: heating.pid\n  tune: {kp: [0, 1e1], ki: }\n  limits: {gas: 30}\n  simulator_steps: 1500"
    Path("mine.yml").write_text(f"MyHeater-v0:\n  {entry}\n")
    common = "--algo hybrid_grpo --env heating:MyHeater-v0 --seed 0".split()
    cli.main(["train", *common, *"-conf mine.yml --eval-freq -1 -params correction:0".split()])
    model = HybridGRPO.load("logs/hybrid_grpo/MyHeater-v0_1/MyHeater-v0.zip")
    assert error_of(model) < PIDS_ERROR / 3 and model.tune == {"kp": [0, 10.0], "ki": None} and model.n_updates == 0
    capsys.readouterr()
    cli.main(["enjoy", *common, *"-f logs --no-render -n 20".split()])
    played = float(capsys.readouterr().out.split("Episode Reward: ")[1].split()[0])
    assert played == pytest.approx(by_model(model, seed=0)[1], abs=0.01)
