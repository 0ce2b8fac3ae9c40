"""The files as their users meet them: alone, in a closed loop, with odd names, on bad input, and when they are refused."""

import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize
from torch import nn

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL, OptionError, cli
from sb3_hybrid_grpo.errors import MissingExtraError
from tests import TESTS
from tests.export.helpers import MaskedNoise, Noise, assert_exports_act_alike, assert_same
from tests.export.runners import STRICT, InPython, exported
from tests.export.test_like_predict import made

MAIN = """
#include <stdio.h>
void pump_act(const float *observation, float *action);
int main(void) { float o[3] = {20, 100, -7}, a[2]; pump_act(o, a); printf("%f %f", a[0], a[1]); return 0; }
"""
ALONE = "import sys; sys.modules.update(torch=None, gymnasium=None, sb3_hybrid_grpo=None); import pump; "


def test_programs_need_only_libm_or_numpy(tmp_path):
    model = made(Noise())
    exported(model, tmp_path)
    (tmp_path / "pump.so").unlink()
    (tmp_path / "main.c").write_text(MAIN)
    assert "void pump_act(const float *observation, float *action)\n" in (tmp_path / "pump.c").read_text()
    subprocess.run([*STRICT, "main.c", "pump.c", "-lm"], cwd=tmp_path, check=True)
    for command in (["./a.out"], [sys.executable, "-c", f"{ALONE}print(*pump.act([20, 100, -7]))"]):
        printed = subprocess.check_output(command, cwd=tmp_path, text=True)
        assert_same(model.action_space, np.float32(printed.split()), model.predict([20, 100, -7], deterministic=True)[0])
    onnx.checker.check_model(tmp_path / "pump.onnx", full_check=True)


@pytest.mark.slow
def test_each_file_drives_a_whole_episode_as_the_model_does(tmp_path):
    def episode(act):
        env, actions = gym.make("Pendulum-v1"), []
        observation = env.reset(seed=800)[0]
        for _ in range(200):
            actions.append(act(observation)[0])
            observation = env.step(actions[-1])[0]
        return np.array(actions)

    model = HybridGRPO("MlpPolicy", "Pendulum-v1", seed=0).imitate(lambda o: [-o[2] / 5], simulator_steps=400)
    expected = episode(lambda observation: model.predict(observation, deterministic=True))
    assert np.ptp(expected) > 1
    for run in exported(model, tmp_path):
        assert abs(episode(run) - expected).max() < 1e-4 * 4


@pytest.mark.parametrize(
    "keys",
    [
        ("*/ #error x /*", "??/", "'\"\n\\", "température {0}", "# coding: rot13"),
        ("action", "action_masks", "/value0", "state"),
    ],
)
def test_odd_keys_stay_text(keys, tmp_path):
    env = MaskedNoise(spaces.Dict({key: spaces.Box(-9, 9, (1,)) for key in keys}), spaces.Discrete(4))
    assert_exports_act_alike(made(env, "MultiInputPolicy"), env, tmp_path)


@pytest.mark.parametrize("name, function", [("2 pumps.v1", "policy_2_pumps_v1"), ('a"\n*é', "a____"), ("泵", "policy")])
def test_odd_file_names_give_a_name_that_c_takes(name, function, tmp_path):
    assert exported(made(Noise()), tmp_path / "new folder", name)[1].function.__name__ == f"{function}_act"


def test_bad_input_gives_no_action(tmp_path):
    model = made(MaskedNoise(spaces.Discrete(3, start=1), spaces.Discrete(2, start=5)))
    python, *others = exported(model, tmp_path)
    for observation, masks in ((0, [1, 1]), (1.5, [1, 1]), (np.nan, [1, 1]), (2, [0, 0])):
        with pytest.raises(ValueError, match="act got"):
            python(observation, action_masks=masks)
        assert [run(observation, action_masks=masks)[0].item() for run in others] == [4, 4]
    with pytest.raises(ValueError, match=r"action_masks has the shape \(3,\)"):
        python(1, action_masks=[1, 1, 1])


class Guarded(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return super()._predict(observation, deterministic) * (observation[:, :1] < 1e6)


class Cautious(HybridGRPO):
    def predict(self, *arguments, **options):
        return super().predict(*arguments, **options)[0] / 2, None


class Passing(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


def hooked():
    model = made(Noise())
    model.policy.action_net.register_forward_hook(lambda module, inputs, output: output + 1)
    return model


def diverged():
    model = made(Noise())
    model.policy.action_net.bias.detach().fill_(th.nan)
    return model


REFUSED = {
    "NatureCNN": lambda: HybridGRPO("CnnPolicy", Noise(spaces.Box(0, 255, (36, 36, 1), np.uint8))),
    "Softsign": lambda: made(Noise(), policy_kwargs={"activation_fn": nn.Softsign}),
    "Guarded has a _predict of its own": lambda: made(Noise(), Guarded),
    "Cautious has a predict of its own": lambda: made(Noise(), algorithm=Cautious),
    "hook": hooked,
    "not finite": diverged,
    "NormalizeObservation": lambda: HybridGRPO("MlpPolicy", gym.wrappers.NormalizeObservation(Noise())),
    "Passing, a wrapper": lambda: HybridGRPO("MlpPolicy", Passing(VecNormalize(DummyVecEnv([Noise])))),
    "cannot tell apart": lambda: made(Noise(action_space=spaces.Discrete(3, start=10**9))),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_cause_and_touches_no_file(cause, tmp_path):
    model = REFUSED[cause]()
    (tmp_path / "pump.c").write_text("earlier")
    for name in ("pump.c", "pump.py", "new/pump.onnx"):
        with pytest.raises(OptionError, match=cause):
            model.export(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.slow
def test_a_language_model_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(TESTS / "models" / "v2")
    with pytest.raises(OptionError, match="language model"):
        MaxRL.load("text").export(tmp_path / "pump.py")


def test_a_wrong_suffix_and_a_missing_extra_say_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(OptionError, match=r"\.onnx, \.c, \.py"):
        made(Noise()).export(tmp_path / "pump.zip")
    with pytest.raises(MissingExtraError, match=r"\[onnx\]"):
        made(Noise()).export(tmp_path / "pump.onnx")
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_an_earlier_one_but_not_the_users_own_module(project):
    import my_envs  # noqa: F401

    source, model = (project / "my_envs.py").read_text(), made(Noise())
    with pytest.raises(OptionError, match="program that is running"):
        model.export("my_envs.py")
    assert (project / "my_envs.py").read_text() == source
    (project / "my_envs.py").unlink()
    model.export("my_envs.py")
    made(Noise(action_space=spaces.Discrete(2))).export("my_envs.py")
    assert InPython(project / "my_envs.py")([0, 0, 0])[0] in (0, 1)


def test_the_env_may_have_been_closed(tmp_path):
    env = gym.make_vec("CartPole-v1", 1, "async")
    model = HybridGRPO("MlpPolicy", env)
    env.close()
    model.export(tmp_path / "pump.py")
    assert InPython(tmp_path / "pump.py")([0, 0, 1, 0])[0] == model.predict([0, 0, 1, 0], deterministic=True)[0]


def test_statistics_are_never_dropped_for_an_env_that_lacks_them(tmp_path):
    made(VecNormalize(DummyVecEnv([Noise]))).save(tmp_path / "model")
    with pytest.raises(OptionError, match="its env has none"):
        HybridGRPO.load(tmp_path / "model", Noise()).export(tmp_path / "pump.py")


def test_the_command_exports_a_saved_model(tmp_path):
    model = made(MaskedNoise(action_space=spaces.Discrete(3)), algorithm=GRPO)
    model.save(tmp_path / "model")
    model.export(tmp_path / "expected" / "pump.c")
    cli.main(["export", str(tmp_path / "model.zip"), str(tmp_path / "pump.c")])
    assert (tmp_path / "pump.c").read_text() == (tmp_path / "expected" / "pump.c").read_text()
    for model_file, out, cause in (
        ("none.zip", "a.c", "none.zip"),
        ("pump.c", "a.c", "not a model"),
        ("model", "a.h", "suffix"),
    ):
        with pytest.raises(SystemExit, match=cause):
            cli.main(["export", str(tmp_path / model_file), str(tmp_path / out)])


def test_the_command_needs_the_statistics_of_a_file_that_lacks_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    venv = VecNormalize(DummyVecEnv([lambda: Noise(action_space=spaces.Box(-1, 1, (2,)))]))
    model = PPO("MlpPolicy", venv, n_steps=64, n_epochs=1, seed=0).learn(64)
    model.save("model")
    venv.save("vecnormalize.pkl")
    (tmp_path / "other.pkl").write_bytes(pickle.dumps({}))
    for flags, cause in (([], "--vecnormalize"), (["--vecnormalize", "other.pkl"], "VecNormalize.save")):
        with pytest.raises(SystemExit, match=cause):
            cli.main(["export", "model.zip", "pump.py", *flags])
    cli.main(["export", "model.zip", "pump.py", "--vecnormalize", "vecnormalize.pkl"])
    observation = np.float32([20, 100, -7])
    expected = model.predict(venv.normalize_obs(observation), deterministic=True)[0]
    assert_same(model.action_space, InPython(tmp_path / "pump.py")(observation)[0], expected)
