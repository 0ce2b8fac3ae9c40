"""Engines that people use, as they are."""

import ale_py
import gymnasium as gym
import mujoco
import numpy as np
import pytest
import shimmy
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_hybrid_grpo import HybridGRPO
from tests.branching import RNG, assert_old_states_are_real, assert_replay_is_the_same, opened, record_training
from tests.helpers import every_step

gym.register_envs(ale_py)
gym.register_envs(shimmy)
pytestmark = pytest.mark.filterwarnings("error:.*(may be wrong|is dropped|cannot restart)")


@pytest.mark.parametrize("task", ["pendulum-swingup", "reacher-easy", "cheetah-run"])
def test_dm_control(task, real_randomness):
    def make():
        return gym.make(f"dm_control/{task}-v0", max_episode_steps=30)

    simulator = assert_old_states_are_real(make, steps=80)
    assert simulator.method == "snapshots" and simulator.exact


def test_training_leaves_dm_control_bit_for_bit():
    def make():
        return gym.make("dm_control/reacher-easy-v0", max_episode_steps=20)

    model = every_step(make(), "MultiInputPolicy", simulator="auto")
    assert_replay_is_the_same(DummyVecEnv([make]), record_training(model, 32))


class Rough(gym.Wrapper):
    """Draws fields of every type at reset, and pays for results of the last step."""

    def reset(self, **kwargs):
        result, model, rng = self.env.reset(**kwargs), self.unwrapped.model, self.np_random
        model.opt.iterations, model.opt.density = int(rng.integers(1, 4)), rng.uniform(0, 500)
        model.geom_condim[:], model.hfield_data[:] = rng.choice([1, 3]), rng.random(model.hfield_data.shape)
        return result

    def step(self, action):
        data, force = self.unwrapped.data, np.zeros(6)
        if data.ncon:
            mujoco.mj_contactForce(self.unwrapped.model, data, 0, force)
        bonus = force[0] + data.contact.dist.sum() + data.cvel.sum() + data.actuator_force.sum()
        observation, reward, *rest = self.env.step(action)
        return observation, reward + bonus, *rest


def test_mujoco_with_random_terrain_and_contacts_read_before_a_step(tmp_path, real_randomness):
    with open(gym.make("HalfCheetah-v5").unwrapped.fullpath) as file:
        text = file.read().replace("<asset>", '<asset><hfield name="h" nrow="8" ncol="8" size="3 3 .1 1"/>')
    (tmp_path / "rough.xml").write_text(text.replace('type="plane"', 'type="hfield" hfield="h"'))
    simulator = assert_old_states_are_real(
        lambda: Rough(gym.make("HalfCheetah-v5", xml_file=str(tmp_path / "rough.xml"), max_episode_steps=30))
    )
    assert simulator.method == "snapshots" and simulator.exact


@pytest.mark.parametrize("sticky, method", [(0.0, "snapshots"), (0.25, "replay")])
def test_atari(sticky, method, real_randomness, monkeypatch):
    monkeypatch.setattr("sb3_hybrid_grpo.simulators.snapshots.ale.Emulator.reseed", lambda *_: None)
    simulator = assert_old_states_are_real(
        lambda: AtariWrapper(gym.make("ALE/Breakout-v5", frameskip=1, repeat_action_probability=sticky)), steps=60
    )
    assert simulator.method == method and simulator.exact


def test_sticky_actions_are_drawn_anew_and_shared_by_siblings():
    venv = DummyVecEnv([lambda: gym.make("ALE/Breakout-v5", obs_type="ram")])
    simulator, plan = opened(venv), [2, 3] * 10
    venv.seed(0)
    simulator.start(list(simulator.snapshot(venv.reset())) * 2, 2, RNG)
    first, sibling, other, _ = (
        b"".join(simulator.step(np.array([branch]), np.array([action])).observations.tobytes() for action in plan)
        for branch in range(4)
    )
    simulator.stop()
    real = b"".join(venv.step(np.array([action]))[0].tobytes() for action in plan)
    assert first == sibling and len({first, other, real}) == 3


def test_atari_trains_under_sb3s_wrappers():
    def make():
        return VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4"), 4)

    model = HybridGRPO("CnnPolicy", make(), n_steps=4, n_epochs=1, seed=0)
    assert_replay_is_the_same(model._wrap_env(make()), record_training(model, 8))
    assert model.num_simulator_steps == 8 * 33


@pytest.mark.slow
def test_a_replay_goes_through_lost_lives():
    def make():
        return AtariWrapper(gym.make("ALE/Breakout-v5", frameskip=1), frame_skip=16, screen_size=8)

    steps = record_training(model := every_step(make(), simulator="auto", n_steps=2, branch_steps=32, n_epochs=1), 16)
    assert_replay_is_the_same(model._wrap_env(make()), steps)
    assert any(dones[0] for *_, dones in steps)
