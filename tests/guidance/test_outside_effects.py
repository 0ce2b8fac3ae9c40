"""Nothing that a controller does outside itself is done for a made-up observation."""

import logging
import os

import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_hybrid_grpo import GRPO
from sb3_hybrid_grpo.guidance.controller import Controller
from sb3_hybrid_grpo.guidance.stand_in import stand_in_for
from tests.guidance.tasks import Room, thermostat
from tests.guidance.test_made_up import made_up_for


class Appending:
    def __init__(self, path):
        self.path = str(path)

    def __call__(self, observation):
        with open(self.path, "a") as file:
            file.write("asked\n")
        return thermostat(observation)


class Saving(Appending):
    def predict(self, observations):
        np.save(self.path, observations)
        return thermostat(observations)


@pytest.mark.parametrize("make", [Appending, Saving, lambda path: lambda seen: os.mkdir(path) or thermostat(seen)])
def test_a_controller_that_writes_is_not_copied(make, tmp_path):
    with pytest.warns(UserWarning, match="cannot be copied.*line"):
        assert made_up_for(make(tmp_path / "log")) is None
    assert not list(tmp_path.iterdir())


def test_a_log_has_the_real_steps_alone(tmp_path):
    with pytest.warns(UserWarning) as caught:
        GRPO("MlpPolicy", Room(), seed=0).imitate(Appending(tmp_path / "log"), 20)
    assert "open in __call__()" in str(caught[0].message)
    assert (tmp_path / "log").read_text() == "asked\n" * 20


def talkative(observation):
    print(observation)
    logging.getLogger("plant").warning("Asked")
    return thermostat(observation)


def test_copies_print_and_log_nothing(capsys, caplog):
    assert len(made_up_for(talkative)) == 6
    assert not capsys.readouterr().out and not caplog.records


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("algorithm", [PPO, GRPO])
def test_a_model_is_copied_also_inside_a_function(algorithm):
    model = algorithm("MlpPolicy", Room(), device="cpu")
    policy = model.policy
    for given in (model, lambda observation: policy.predict(observation, deterministic=True)[0]):
        assert stand_in_for(Controller(given, make_vec_env(Room)), np.random.default_rng(0)) is not None
