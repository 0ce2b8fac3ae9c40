"""A model and an unfinished job with a controller, as 0.4.0 wrote them. Never write them anew."""

import json
import shutil

import numpy as np
import pytest

from sb3_hybrid_grpo import HybridGRPO
from tests import TESTS
from tests.control.tasks import by_itself, by_model
from tests.helpers import Hook, saved_under_numpy_2
from tests.released_envs import PI, Tank

MODEL = TESTS / "models" / "v4" / "controller.zip"
OPTIONS = {"tune": {"ki": (0.01, 0.04)}, "limits": {"spill": 5}, "policy_kwargs": {"net_arch": [8]}, "seed": 0}
pytestmark = saved_under_numpy_2


def test_a_model_acts_as_it_did_and_trains_on():
    expected, model = json.loads(MODEL.with_suffix(".json").read_text()), HybridGRPO.load(MODEL, Tank())
    assert model.tuned == expected["tuned"] and model.plan.limits == {"spill": 5}
    assert np.ravel(by_model(model, Tank())[0]) == pytest.approx(expected["actions"], abs=1e-3)
    assert np.ravel(by_itself(model.controller, Tank())[0]) != pytest.approx(expected["actions"], abs=0.1)
    updates = model.n_updates
    assert model.learn(simulator_steps=500, reset_num_timesteps=False).n_updates > updates


@pytest.mark.filterwarnings("ignore:This job was begun on another machine")
def test_a_job_goes_on(tmp_path):
    """It was stopped at step 1,000, while it learned its correction."""
    shutil.copy(TESTS / "checkpoints" / "v3" / "controller.zip", tmp_path / "checkpoint.zip")
    model, steps = HybridGRPO("MlpPolicy", Tank(), controller=PI(), **OPTIONS), []
    model.learn(callback=Hook(lambda hook: steps.append(hook.num_timesteps)), simulator_steps=1500, checkpoint=tmp_path)
    assert 900 < steps[0] <= 1001 and by_model(model, Tank())[1] > by_itself(PI(), Tank())[1] + 10
