"""With a controller, a file takes that controller's action, and a state that the caller owns."""

import json

import numpy as np
import onnx
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.policies import policy_for
from sb3_hybrid_grpo.vec.masks import Layout
from tests.export.helpers import MaskedNoise, Noise, assert_exports_act_alike, corrected
from tests.export.runners import InC, InOnnx, InPython, exported
from tests.export.test_like_predict import DISCRETE, PARTS, SMALL

NEAR_ONE = spaces.Box(-1, 1, (3,))


class Integrator:
    """It often asks for more than the bounds allow."""

    def __init__(self):
        self.kp, self.ki, self.total = 40.0, np.array([9.0, 5.0]), 0.0

    def __call__(self, observation):
        error = observation["z"][0] / 50 - 1 if isinstance(observation, dict) else observation[:2]
        self.total = self.total + error
        return 50 + self.kp * error + self.ki * self.total


class Rota:
    def __init__(self, space):
        self.space, self.steps = space, 0

    def __call__(self, observation, action_masks=None):
        self.steps += 1
        self.space.seed(self.steps)
        action = self.space.sample()
        return action if action_masks is None else Layout(self.space).nearest_legal(action_masks, action)


def controlled(env, controller, **options):
    options = {
        "policy_kwargs": SMALL if options["correction"] else None,
        "use_masking": isinstance(env, MaskedNoise),
    } | options
    return HybridGRPO(policy_for(env.observation_space), env, controller=controller, seed=0, **options)


@pytest.mark.parametrize(
    "env, options",
    [
        (Noise(NEAR_ONE), {}),
        (Noise(PARTS, spaces.Box(0, 100, (2, 1), np.float64)), {}),
        (Noise(NEAR_ONE, spaces.Box(0, 100, (2,), np.int64)), {}),
        (Noise(NEAR_ONE), {"use_sde": True, "policy_kwargs": SMALL | {"squash_output": True}}),
    ],
)
def test_a_correction_in_a_box(env, options, tmp_path):
    model = corrected(controlled(env, Integrator(), tune=["kp"], correction=0.3, **options), 0.3, kp=np.array(55.0))
    assert model.controller.kp == 55
    assert_exports_act_alike(model, env, tmp_path, episodes=2)


@pytest.mark.parametrize("kind", [Noise, MaskedNoise])
@pytest.mark.parametrize("space", DISCRETE, ids=str)
def test_a_correction_of_discrete_actions(kind, space, tmp_path):
    env = kind(NEAR_ONE, space)
    actions = assert_exports_act_alike(corrected(controlled(env, Rota(space), correction=0.3), 1.0), env, tmp_path)
    (tmp_path / "alone").mkdir()
    alone = assert_exports_act_alike(controlled(env, Rota(space), correction=0.3), env, tmp_path / "alone")
    assert 0.1 < (actions != alone).mean() < 0.9


def test_a_saved_model_under_vecnormalize_takes_raw_observations(tmp_path):
    venv = VecNormalize(DummyVecEnv([lambda: Noise(NEAR_ONE)]))
    venv.obs_rms.mean += 2
    corrected(controlled(venv, Integrator(), correction=0.3)).save(tmp_path / "model")
    assert_exports_act_alike(HybridGRPO.load(tmp_path / "model"), Noise(NEAR_ONE), tmp_path, venv.normalize_obs)


def test_the_caller_need_not_change_when_a_correction_wins(tmp_path):
    env = Noise(NEAR_ONE)
    model = controlled(env, Integrator(), correction=0.3)
    assert_exports_act_alike(model, env, tmp_path)
    assert "no learned correction" in (tmp_path / "pump.c").read_text()
    before = InC(tmp_path / "pump.c").sizes, InOnnx(tmp_path / "pump.onnx").shapes
    _, c, runtime = exported(corrected(model), tmp_path, "later")
    assert (c.sizes, runtime.shapes) == before
    assert list(c.sizes) == ["observation", "controller_action", "state", "action"]


def test_each_file_lists_the_tuned_constants(tmp_path):
    model = controlled(Noise(NEAR_ONE), Integrator(), tune=["kp", "ki"], correction=0)
    model._state.control["incumbent"] = {"values": {"kp": np.array(41.123456789), "ki": np.array([1.5, 2])}, "weights": None}
    exported(model, tmp_path)
    saved, tuned = onnx.load(tmp_path / "pump.onnx"), {"kp": 41.123456789, "ki": [1.5, 2]}
    for text in (saved.doc_string, (tmp_path / "pump.c").read_text(), (tmp_path / "pump.py").read_text()):
        assert "'kp' = 41.123456789\n" in text and "'ki' = [1.5, 2.0]" in text
    assert InPython(tmp_path / "pump.py").module["TUNED"] == json.loads(saved.metadata_props[0].value) == tuned


def test_a_failed_sensor_gives_no_action_and_spoils_no_state(tmp_path):
    python, *others = exported(corrected(controlled(Noise(NEAR_ONE), Integrator(), correction=0.3)), tmp_path)
    with pytest.raises(ValueError, match="NaN"):
        python([0, np.nan, 0], controller_action=[50, 50])
    for run in others:
        state = run([0.5, 0.25, 0], controller_action=[50, 50])[1]
        action, after = run([0, np.nan, 0], state, controller_action=[50, 50])
        assert np.isnan(action).all() and after.tolist() == state.tolist() == [1, 0.5, 0.25, 0]
