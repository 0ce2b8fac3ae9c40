"""Engines whose calls are missing or fail, as in their earlier versions and on other systems."""

import struct

import ale_py
import gymnasium as gym
import mujoco
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.simulators.snapshots import ale, catalog
from sb3_hybrid_grpo.simulators.snapshots.graph import Snapshot
from tests.branching import assert_old_states_are_real, opened

gym.register_envs(ale_py)
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def untried_engines():
    catalog.KINDS.clear()
    yield
    catalog.KINDS.clear()


@pytest.fixture(params=["missing", "failing"])
def break_call(request, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("not in this version")

    if request.param == "missing":
        return lambda owner, name: monkeypatch.delattr(owner, name, raising=False)
    return lambda owner, name: monkeypatch.setattr(owner, name, fail, raising=False)


def breakout(sticky):
    return gym.make("ALE/Breakout-v5", obs_type="ram", repeat_action_probability=sticky, max_episode_steps=20)


@pytest.mark.parametrize("call", ["mj_copyData", "mj_getState", "mjtState"])
def test_mujoco_that_cannot_be_saved_is_replayed(break_call, call, real_randomness):
    break_call(mujoco, call)
    simulator = assert_old_states_are_real(lambda: gym.make("Hopper-v5", max_episode_steps=20), steps=40)
    assert simulator.method == "replay" and simulator.exact and "MjData in self.data" in simulator.reason


@pytest.mark.parametrize("call", ["cloneState", "restoreState"])
def test_an_emulator_that_cannot_be_saved_is_replayed(break_call, call, real_randomness):
    break_call(ale_py.ALEInterface, call)
    simulator = assert_old_states_are_real(lambda: breakout(0.0), steps=30)
    assert simulator.method == "replay" and simulator.exact and "ALEInterface in self.ale" in simulator.reason


@pytest.mark.parametrize("owner, call", [(ale_py.ALEState, "serialize"), (ale_py.ALEInterface, "cloneState")])
def test_sticky_actions_that_cannot_be_drawn_anew_are_refused(break_call, owner, call):
    break_call(owner, call)
    venv = DummyVecEnv([lambda: breakout(0.25)])
    with pytest.raises(BranchingError, match=f"sticky actions cannot be drawn anew.*({call}|not in this version)"):
        opened(venv).snapshot(venv.reset())


def test_a_restore_that_fails_later_is_refused(break_call):
    snapshot = Snapshot([breakout(0.0).unwrapped.ale])
    assert snapshot.hidden() == []
    break_call(ale_py.ALEInterface, "restoreState")
    with pytest.raises(BranchingError, match="ALEInterface cannot be restored"):
        snapshot.restore()


@pytest.mark.parametrize("position", [b" 624", b"", b" "], ids=["libstdc++", "libc++", "MSVC"])
def test_only_the_last_generator_is_shuffled_however_it_is_written(position):
    words = np.random.default_rng(0).integers(2**32, size=(2, 624))
    first, last = (b" ".join(b"%d" % word for word in row) + position for row in words)
    # The lengths and numbers around a generator are binary, and may pass for digits.
    head, tail = b"System" + first + struct.pack("<i", len(last)), b"7k\x00\x00"
    texts = [ale._shuffled(head + last + tail, seed) for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]
    for text in texts:
        assert text.startswith(head) and text.endswith(position + tail)
        shuffled = np.array(text[len(head) : -len(position + tail)].split(), np.int64)
        assert sorted(shuffled) == sorted(words[1]) and (shuffled != words[1]).sum() > 600


def test_a_generator_in_an_unknown_form_is_refused(monkeypatch):
    emulator = breakout(0.25).unwrapped.ale
    monkeypatch.setattr(ale_py.ALEState, "serialize", lambda _: b"0x1f,0x2e," * 312)
    with pytest.raises(BranchingError, match="no generator in a known form"):
        Snapshot([emulator]).reseed_engines(0)


@pytest.mark.parametrize("call", [None, "saveState", "restoreState", "removeState", "getNumBodies"])
def test_pybullet_is_replayed_whatever_it_can_save(break_call, call, real_randomness):
    pybullet = pytest.importorskip("pybullet")
    from pybullet_utils.bullet_client import BulletClient

    class Ball(gym.Env):
        observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (3,), float), gym.spaces.Discrete(3)

        def __init__(self):
            self.client = BulletClient(pybullet.DIRECT)
            self.ball = self.client.createMultiBody(1, self.client.createCollisionShape(pybullet.GEOM_SPHERE))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.client.resetBasePositionAndOrientation(self.ball, start := self.np_random.random(3), (0, 0, 0, 1))
            return start, {}

        def step(self, action):
            self.client.applyExternalForce(self.ball, -1, (100 * (action - 1), 0, 0), (0, 0, 0), pybullet.LINK_FRAME)
            self.client.stepSimulation()
            position = np.array(self.client.getBasePositionAndOrientation(self.ball)[0])
            return position, position[0], False, False, {}

    if call is not None:
        break_call(pybullet, call)
    simulator = assert_old_states_are_real(lambda: gym.wrappers.TimeLimit(Ball(), 20), steps=40)
    assert simulator.method == "replay" and simulator.exact
