"""The array code against Gymnasium's own ``step``, and when "auto" may take it."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv, pendulum
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_hybrid_grpo import BranchingError, check_branching
from sb3_hybrid_grpo.simulators import equations
from sb3_hybrid_grpo.simulators.classic import ClassicSimulator
from tests.helpers import Hook, branches

ARRAYS = ClassicSimulator.method


def changed(env_id, attributes, **kwargs):
    env = gym.make(env_id, **kwargs)
    vars(env.unwrapped).update(attributes)
    return env


def pushing(observations, space, rng):
    """Mostly along the last velocity, which reaches the goals, the walls and the speed limits."""
    direction = np.where(rng.random(len(observations)) < 0.9, np.sign(observations[:, -1]), rng.choice([-1, 1]))
    if isinstance(space, gym.spaces.Box):
        return (direction * rng.uniform(0.3, 1.3, len(direction)) * space.high)[:, None].astype(np.float32)
    return (direction > 0) * (space.n - 1)


@pytest.mark.parametrize(
    "env_id, attributes, kwargs",
    [
        ("CartPole-v1", {}, {}),
        ("CartPole-v1", {"kinematics_integrator": "semi", "length": 0.9, "force_mag": 4.0}, {"sutton_barto_reward": True}),
        ("Pendulum-v1", {}, {}),
        ("Pendulum-v1", {"m": 0.7, "l": 1.2, "dt": 0.03}, {"g": 3.0, "max_episode_steps": 50}),
        ("Acrobot-v1", {}, {}),
        ("Acrobot-v1", {"book_or_nips": "nips", "LINK_MASS_2": 1.4, "LINK_LENGTH_1": 0.8, "MAX_VEL_2": 3.0}, {}),
        ("MountainCar-v0", {}, {}),
        ("MountainCar-v0", {"force": 0.002, "gravity": 0.003}, {"goal_velocity": 0.03}),
        ("MountainCarContinuous-v0", {}, {}),
        ("MountainCarContinuous-v0", {"power": 0.003}, {"goal_velocity": 0.02}),
    ],
)
def test_every_step_is_gymnasiums(env_id, attributes, kwargs):
    # The second env keeps its defaults, so each branch must use the parameters of its own env.
    venv = DummyVecEnv([lambda: changed(env_id, attributes, **kwargs), lambda: gym.make(env_id)])
    simulator, rng, ends = ClassicSimulator(venv), np.random.default_rng(0), 0
    assert simulator.fits()
    venv.seed(0)
    observations = venv.reset()
    for _ in range(450):
        actions = pushing(observations, venv.action_space, rng)
        simulator.start(simulator.snapshot(observations), 1, rng)
        branch = simulator.step(np.arange(2), actions)
        observations, rewards, dones, infos = venv.step(actions)
        finals = [info.get("terminal_observation", row) for info, row in zip(infos, observations, strict=True)]
        assert_allclose(branch.observations, finals, atol=1e-5)
        assert_allclose(branch.rewards, rewards, atol=1e-5)
        assert_array_equal(branch.terminated | branch.truncated, dones)
        assert_array_equal(branch.truncated & ~branch.terminated, [info["TimeLimit.truncated"] for info in infos])
        ends += dones.sum()
    assert ends >= 2


def test_torque_noise_is_shared_within_a_group_only():
    venv = DummyVecEnv([lambda: changed("Acrobot-v1", {"torque_noise_max": 0.5})])
    simulator = ClassicSimulator(venv)
    assert simulator.fits()
    simulator.start(simulator.snapshot(venv.reset()) * 2, 2, np.random.default_rng(0))
    first, sibling, other, _ = simulator.step(np.arange(4), np.ones(4, int)).observations.tolist()
    assert first == sibling != other


class Subclass(PendulumEnv):
    pass


def with_patched_method():
    env = gym.make("Pendulum-v1")
    env.unwrapped._get_obs = lambda: np.zeros(3, np.float32)
    return env


@pytest.mark.parametrize("make", [Subclass, with_patched_method, lambda: gym.Wrapper(gym.make("Pendulum-v1"))])
def test_anything_unknown_goes_to_snapshots(make):
    assert check_branching(make()).method == "snapshots"


@pytest.mark.parametrize("owner, name", [(PendulumEnv, "step"), (pendulum, "angle_normalize")])
def test_a_patched_class_or_module_goes_to_snapshots(monkeypatch, owner, name):
    original = getattr(owner, name)
    assert check_branching("Pendulum-v1").method == ARRAYS
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *arguments: original(*arguments)))
    assert check_branching("Pendulum-v1").method == "snapshots"


def test_equations_that_differ_from_gymnasiums_are_not_used(monkeypatch):
    monkeypatch.setattr(equations, "_wrapped", lambda angles: angles + 0.01)
    assert check_branching("Pendulum-v1").method == "snapshots"


def test_a_patch_during_training_is_refused():
    model = branches(gym.make("Pendulum-v1"), group_size=2)
    env = model.env.envs[0].unwrapped
    with pytest.raises(BranchingError, match='simulator="snapshot"'):
        model.learn(32, Hook(rollout_start=lambda _: setattr(env, "step", env.step)))


def test_workers_get_the_array_code_too():
    venv = SubprocVecEnv([lambda: gym.make("CartPole-v1")] * 2, start_method="fork")
    assert check_branching(venv).method == ARRAYS
    assert branches(venv).learn(64).num_simulator_steps > 64 * 8
    venv.close()
