"""Envs that can be branched, and ways to hold their branches against them."""

import copy

import gymnasium as gym
import minigrid.wrappers
import numpy as np
from gymnasium import wrappers
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_hybrid_grpo.simulators.base import Disturbed
from sb3_hybrid_grpo.simulators.on_env import EnvSimulator
from sb3_hybrid_grpo.vec.observations import arrays, take
from sb3_hybrid_grpo.vec.view import VecView
from tests import user_envs
from tests.helpers import Hook

RNG = np.random.default_rng(0)


def wrapped_pendulum():
    env = wrappers.RescaleAction(gym.make("Pendulum-v1", max_episode_steps=30), np.float32(-1), np.float32(1))
    env = wrappers.NormalizeReward(wrappers.TransformReward(wrappers.StickyAction(env, 0.3), lambda reward: reward / 2))
    env = wrappers.NormalizeObservation(wrappers.TimeAwareObservation(Monitor(wrappers.RecordEpisodeStatistics(env))))
    return wrappers.FrameStackObservation(env, 3)


REGISTERED = (
    "CartPole-v1 Acrobot-v1 FrozenLake-v1 Taxi-v4 CliffWalking-v1 LostSales-v0 Maze-v0 "
    "Hopper-v5 Ant-v5 Humanoid-v5 Reacher-v5 InvertedPendulum-v5"
)
SOUND = {
    **{name: lambda name=name: gym.make(name) for name in REGISTERED.split()},
    "Blackjack": lambda: wrappers.FlattenObservation(gym.make("Blackjack-v1")),
    "MiniGrid doors": lambda: minigrid.wrappers.ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0")),
    "MiniGrid obstacles": lambda: minigrid.wrappers.ImgObsWrapper(gym.make("MiniGrid-Dynamic-Obstacles-6x6-v0")),
    "wrappers": wrapped_pendulum,
    **{
        name: getattr(user_envs, name)
        for name in (
            "Aliased",
            "OwnGenerators",
            "GlobalGenerators",
            "ModuleGenerator",
            "TorchState",
            "Tables",
            "CounterWithState",
        )
    },
}
BOX2D = {
    "LunarLander": lambda: gym.make("LunarLander-v3", render_mode="rgb_array", enable_wind=True),
    "BipedalWalker": lambda: gym.make("BipedalWalker-v3"),
}


class Jammed(Exception):
    pass


def opened(venv, requested="auto"):
    (simulator := EnvSimulator(venv, requested)).attach(venv)
    return simulator


def assert_branches_are_real(venv, tolerance=0.0, rounds=3, requested="auto"):
    """Branch each env for 25 steps, then take the same steps for real."""
    view, simulator, space = VecView(venv), opened(venv, requested), copy.deepcopy(venv.action_space)
    space.seed(0)
    venv.seed(0)
    frames, everyone = view.first_frames(view.raw(venv.reset()), venv.num_envs), np.arange(venv.num_envs)
    for _ in range(rounds):
        plan, expected, ahead = [np.array([space.sample() for _ in everyone]) for _ in range(25)], [], frames
        simulator.start(simulator.snapshot(frames.latest()), 1, RNG)
        for actions in plan:
            raw, rewards, terminated, truncated = simulator.step(everyone, actions)
            ahead = view.next_frames(ahead, raw)
            expected.append((view.show(ahead), view.rewards(rewards), terminated, truncated))
            if (terminated | truncated).any():
                break
        simulator.stop()

        for actions, (shown, rewards, terminated, truncated) in zip(plan, expected, strict=False):
            observations, real_rewards, dones, infos = venv.step(actions)
            frames = view.next_frames(frames, view.raw(observations), dones)
            for index, info in enumerate(infos):
                real = info.get("terminal_observation", take(observations, index))
                for ours, theirs in zip(arrays(take(shown, index)), arrays(real), strict=True):
                    assert_allclose(ours, theirs, atol=tolerance, rtol=0)
            assert_allclose(rewards, real_rewards, atol=100 * tolerance, rtol=1e-6)
            assert_array_equal(terminated | truncated, dones)
            assert_array_equal(truncated & ~terminated, [info["TimeLimit.truncated"] for info in infos])


def record_training(model, timesteps):
    steps = []
    names = ("clipped_actions", "new_obs", "rewards", "dones")
    model.learn(timesteps, Hook(step=lambda hook: steps.append([hook.locals[name].copy() for name in names])))
    return steps


def assert_replay_is_the_same(venv, steps):
    venv.seed(0)
    venv.reset()
    for actions, *outcome in steps:
        for real, recorded in zip(venv.step(actions), outcome, strict=False):
            np.testing.assert_equal(real, recorded)


def _outcome(observations, rewards, dones, infos):
    seen = infos[0].get("terminal_observation", take(observations, 0))
    return [*map(np.array, arrays(seen)), rewards[0], dones[0]]


def _branch(simulator, state, plan):
    outcomes = []
    try:
        simulator.start([state], 1, RNG)
        for actions in plan:
            raw, rewards, terminated, truncated = simulator.step(np.arange(1), actions)
            outcomes.append([*arrays(take(raw, 0)), np.float32(rewards[0]), terminated[0] or truncated[0]])
            if outcomes[-1][-1]:
                break
    finally:
        simulator.stop()
    return outcomes


def assert_old_states_are_real(make, requested="auto", steps=120, every=20, tolerance=0.0):
    """Branches from any earlier state do what the env did, and the env does what it does with no branches.

    It needs the fixture ``real_randomness``. It returns the simulator.
    """
    venv = DummyVecEnv([make])
    space, rng = copy.deepcopy(venv.action_space), np.random.default_rng(0)
    space.seed(0)
    plan = np.array([[space.sample()] for _ in range(steps)])
    venv.seed(0)
    venv.reset()
    truth = [_outcome(*venv.step(actions)) for actions in plan]

    simulator, states = opened(venv := DummyVecEnv([make]), requested), {}
    venv.seed(0)
    venv.reset()
    for time, actions in enumerate(plan):
        states[time] = simulator.snapshot(None)[0]
        simulator.after_real_step()
        if simulator.changed(thorough=True):
            states = {time: simulator.snapshot(None)[0]}
        for start in [time, *rng.choice(list(states), 2)] if time % every == every - 1 else ():
            try:
                branch = _branch(simulator, states[start], plan[start : start + 25])
            except Disturbed:
                states = {}
                break
            for ours, real in zip(branch, truth[start:], strict=False):
                assert_allclose(
                    np.concatenate(ours[:-2], axis=None), np.concatenate(real[:-2], axis=None), atol=tolerance, rtol=0
                )
                assert abs(ours[-2] - real[-2]) <= 100 * tolerance and ours[-1] == real[-1]
        np.testing.assert_equal(_outcome(*venv.step(actions)), truth[time])
    simulator.detach()
    return simulator
