"""The three kinds of file give the actions of ``predict``, whatever the spaces, the network and the wrappers."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecExtractDictObs, VecFrameStack, VecNormalize
from torch import nn

import sb3_hybrid_grpo
from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL
from tests import TESTS
from tests.export.helpers import PLAIN, STEPS, MaskedNoise, Noise, assert_exports_act_alike, assert_same, shaken
from tests.export.runners import InOnnx, InPython, exported
from tests.helpers import saved_under_numpy_2

SMALL = {"net_arch": [8, 8]}
DISCRETE = [spaces.Discrete(4, start=-1), spaces.MultiDiscrete([3, 4], start=[5, -2]), spaces.MultiBinary(3)]
PARTS = spaces.Dict(
    [
        ("z", spaces.Box(-5, 90, (2, 2), np.float64)),
        ("mode", spaces.Discrete(3, start=2)),
        ("gears", spaces.MultiDiscrete([2, 3], start=[-1, 1])),
        ("a", spaces.MultiBinary(2)),
        ("count", spaces.Box(0, 20, (1,), np.int64)),
    ]
)


def made(env, policy="MlpPolicy", algorithm=HybridGRPO, **options):
    options["use_masking"] = isinstance(env, MaskedNoise)
    return shaken(algorithm(policy, env, seed=0, **{"policy_kwargs": SMALL} | options), 0.5)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.array([[0.1, -3], [1e3, 7]]), np.array([[0.3, 3], [9e3, 7]]), dtype=np.float64),
        spaces.Box(np.float32([-3e38, 0]), np.float32([3e38, 3e38])),
        spaces.Box(0, 20, (2,), np.int64),
        *DISCRETE,
    ],
    ids=str,
)
def test_actions(space, tmp_path):
    env = Noise(action_space=space)
    model = made(env)
    assert_exports_act_alike(model, env, tmp_path)
    action = InPython(tmp_path / "pump.py")(env.reset(seed=0)[0])[0]
    is_whole_box = isinstance(space, spaces.Box) and space.dtype == np.int64  # There predict gives fractions too.
    assert is_whole_box or action in space


@pytest.mark.parametrize("space", DISCRETE, ids=str)
def test_masks(space, tmp_path):
    env = MaskedNoise(action_space=space)
    assert_exports_act_alike(made(env), env, tmp_path)


@pytest.mark.parametrize("space", [PARTS, spaces.Discrete(9, start=-3), spaces.Box(0, 255, (4, 5, 3), np.uint8)], ids=str)
def test_observations(space, tmp_path):
    env = Noise(space)
    assert_exports_act_alike(made(env, "MultiInputPolicy" if space is PARTS else "MlpPolicy"), env, tmp_path)


def test_outliers_are_compressed_as_in_the_model(tmp_path):
    model = made(Noise())
    model.policy.mlp_extractor.policy_net[0].weight.detach().mul_(0.03)
    assert_exports_act_alike(model, Noise(spaces.Box(-1e5, 1e5, (3,))), tmp_path)


@pytest.mark.parametrize("squash", [False, True])
def test_gsde(squash, tmp_path):
    model = made(Noise(), use_sde=True, policy_kwargs=SMALL | {"squash_output": squash})
    assert_exports_act_alike(model, Noise(), tmp_path)


def test_a_policy_class_of_the_users_with_every_known_layer(tmp_path):
    class Mixed(ActorCriticPolicy):
        def _build_mlp_extractor(self):
            super()._build_mlp_extractor()
            layers = [
                nn.ReLU(),
                nn.LeakyReLU(0.3),
                nn.ELU(0.7),
                nn.SiLU(),
                nn.GELU(),
                nn.GELU("tanh"),
                nn.Dropout(),
                nn.Sigmoid(),
            ]
            self.mlp_extractor.policy_net.extend(nn.Sequential(nn.Linear(8, 8, bias=False), layer) for layer in layers)

    assert_exports_act_alike(made(Noise(), Mixed, GRPO), Noise(), tmp_path)


@pytest.mark.parametrize(
    "algorithm, options",
    [
        *((HybridGRPO, {"learn_from": name}) for name in ("every_step", "first_action", "q_critic")),
        (GRPO, {}),
        (MaxRL, {"success": lambda episode: episode.rewards.sum() > STEPS / 2}),
    ],
)
def test_a_trained_model_under_vecnormalize_and_its_saved_file(algorithm, options, tmp_path):
    """A pressure in pascals, whose mean a float32 cannot hold well enough."""
    env = Noise(spaces.Box(101_300, 101_350, (3,)), spaces.Box(-1, 3, (1,)))
    venv = VecNormalize(DummyVecEnv([lambda: env]), clip_obs=1.5)
    model = algorithm("MlpPolicy", venv, seed=0, policy_kwargs=SMALL, **options).learn(simulator_steps=330)
    shaken(model, 0.5).save(tmp_path / "model")
    assert_exports_act_alike(algorithm.load(tmp_path / "model"), env, tmp_path, venv.normalize_obs)
    model.export(tmp_path / "live.py")
    assert (tmp_path / "live.py").read_text() == (tmp_path / "pump.py").read_text()


def test_numpy_keeps_the_digits_of_float64_observations(tmp_path):
    env = Noise(spaces.Box(1e9, 1e9 + 100, (3,), np.float64))
    venv = VecNormalize(DummyVecEnv([lambda: env]))
    venv.obs_rms.mean[:], venv.obs_rms.var[:] = 1e9 + 50, 900
    model = made(venv)
    model.export(tmp_path / "pump.py")
    for seed in range(5):
        observation = env.reset(seed=seed)[0]
        expected = model.predict(venv.normalize_obs(observation), deterministic=True)[0]
        assert_same(env.action_space, InPython(tmp_path / "pump.py")(observation)[0], expected)


BOXES = spaces.Dict({"b": spaces.Box(0, 9, (2, 3)), "a": PLAIN})


@pytest.mark.parametrize(
    "space, wrap",
    [
        (PLAIN, lambda venv: VecFrameStack(VecNormalize(venv), 3)),
        (BOXES, lambda venv: VecNormalize(VecFrameStack(venv, 2, {"a": "last", "b": "first"}), norm_obs_keys=["b"])),
        (BOXES, lambda venv: VecExtractDictObs(VecNormalize(VecFrameStack(venv, 2)), "b")),
        (spaces.Box(0, 255, (4, 5, 1), np.uint8), lambda venv: VecFrameStack(venv, 3)),
    ],
)
def test_vec_wrappers_are_inside(space, wrap, tmp_path):
    venv, env = wrap(DummyVecEnv([lambda: Noise(space)])), Noise(space)
    model = made(venv, "MultiInputPolicy" if isinstance(venv.observation_space, spaces.Dict) else "MlpPolicy")
    venv.reset()
    for _ in range(30):
        venv.step(np.zeros((1, 2)))
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().training = False
    for run in exported(model, tmp_path):
        venv.seed(800)
        shown, observation, state = venv.reset(), env.reset(seed=800)[0], None
        for _ in range(6):
            action, state = run(observation, state)
            assert_same(env.action_space, action, model.predict(shown, deterministic=True)[0][0])
            shown, observation = venv.step(np.zeros((1, 2)))[0], env.step(0)[0]


def test_onnx_takes_batches(tmp_path):
    model = made(MaskedNoise(action_space=DISCRETE[0]))
    model.export(tmp_path / "pump.onnx")
    rng = np.random.default_rng(0)
    observations, masks = (
        rng.uniform(-50, 300, (20, 3)).astype(np.float32),
        rng.permuted(np.float32([[0, 0, 1, 1]] * 20), axis=1),
    )
    (actions,) = InOnnx(tmp_path / "pump.onnx").session.run(None, {"observation": observations, "action_masks": masks})
    assert actions.dtype == np.int64
    assert actions.tolist() == model.predict(observations, deterministic=True, action_masks=masks)[0].tolist()


RELEASED = sorted(path for path in (TESTS / "models").glob("v*/*.json") if path.stem not in ("text", "controller"))


@saved_under_numpy_2
@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_models_of_earlier_releases_act_as_they_did_then(path, tmp_path):
    if path.stem == "lora":
        pytest.importorskip("peft")
    expected = json.loads(path.read_text())
    model = getattr(sb3_hybrid_grpo, expected.get("algorithm", path.stem)).load(path.with_suffix(".zip"))
    for run in exported(model, tmp_path):
        for row, observation in enumerate(expected["observations"]):
            masks = {"action_masks": expected["action_masks"][row]} if model.use_masking else {}
            assert_same(model.action_space, run(observation, **masks)[0], np.array(expected["actions"][row]))
