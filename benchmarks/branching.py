"""What branching an env through its own step costs: snapshots, replay, a history list, and the start-up check."""

import time
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.harness import FIRST_SEED
from benchmarks.harness.measuring import fastest, print_table, run_parts, timing
from examples.simpy_queue import Staffing
from sb3_hybrid_grpo import FunctionSimulator, HybridGRPO
from sb3_hybrid_grpo.collect.lanes import LaneCollector
from sb3_hybrid_grpo.learners.actor import RowActor
from sb3_hybrid_grpo.simulators.on_env import EnvSimulator


def bare_step(make, steps=2000):
    """Seconds for a step of the env without any wrapper."""
    env, spent = make().unwrapped, 0.0
    env.reset(seed=0)
    env.action_space.seed(0)
    for action in [env.action_space.sample() for _ in range(steps)]:
        started = time.perf_counter()
        terminated = any(env.step(action)[2:4])
        spent += time.perf_counter() - started
        if terminated:
            env.reset()
    return spent / steps


def run_timer(make, simulator, warm_up=400, timesteps=320):
    """A function that gives the seconds for each step that is learned from: in all of training, and in the lanes alone."""
    model = HybridGRPO("MlpPolicy", make(), simulator=simulator, seed=FIRST_SEED).learn(warm_up)

    def measure():
        learned = Learned()
        with timing((LaneCollector, "finish"), (RowActor, "__call__")) as spent:
            model.learn(timesteps, learned, reset_num_timesteps=False)
        lanes, started = (spent[LaneCollector] - spent[RowActor]) / (learned.steps - timesteps), time.perf_counter()
        model.learn(timesteps, learned := Learned(), reset_num_timesteps=False)
        return np.array([(time.perf_counter() - started) / learned.steps, lanes])

    return measure


class Learned(BaseCallback):
    steps = 0

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.steps += len(self.model.rollout_buffer.returns)


def ways():
    envs = {"SimPy queue": (Staffing, ["replay"])}
    for env_id, limit in [("Pendulum-v1", 200), ("HalfCheetah-v5", 200), ("HalfCheetah-v5", 1000), ("LunarLander-v3", 1000)]:
        envs[f"{env_id}, {limit} steps"] = partial(gym.make, env_id, max_episode_steps=limit), ["snapshot", "replay"]
    rows = []
    for name, (make, simulators) in envs.items():
        # LunarLander's episodes are long only once it has learnt to fly.
        timers = {each: run_timer(make, each, 3000 if "Lunar" in name else 400) for each in simulators}
        times = fastest(timers | {"bare": partial(bare_step, make)}, 3)
        for each in simulators:
            run, lanes = times[each]
            rows.append([name, each, f"{times['bare'] * 1e6:.0f}", f"{lanes / times['bare']:.1f}", f"{run * 1e6:.0f}"])
    print_table(["Env", "Way", "µs a bare step", "Bare steps for a lane step", "µs a step of the whole run"], rows)


class Diary(gym.Wrapper):
    def __init__(self, env, clears):
        super().__init__(env)
        self.history, self.clears = [], clears

    def reset(self, **kwargs):
        self.history = [] if self.clears else self.history
        return super().reset(**kwargs)

    def step(self, action):
        result = super().step(action)
        self.history.append({"observation": result[0], "action": action, "reward": result[1]})
        return result


def history():
    def seconds(env_id, wrap, simulator):
        model = HybridGRPO("MlpPolicy", wrap(gym.make(env_id, max_episode_steps=1000)), simulator=simulator, seed=FIRST_SEED)
        model.learn(1)  # Not timed, since under "auto" a first rollout has real steps that bring no lanes.
        started = time.perf_counter()
        model.learn(3000, reset_num_timesteps=False)
        return time.perf_counter() - started

    rows = []
    for env_id in ("Pendulum-v1", "HalfCheetah-v5"):
        timers = {clears: partial(seconds, env_id, partial(Diary, clears=clears), "auto") for clears in (True, False)}
        times = fastest(timers | {None: partial(seconds, env_id, lambda env: env, "snapshot")}, 2)
        rows.append([env_id, *(f"{times[clears] / times[None]:.2f}" for clears in (True, False))])
    print_table(["Times as long with a history, 1,000-step episodes", "Cleared at each reset", "Never cleared"], rows)


def check():
    def measure(make):
        venv = DummyVecEnv([make])
        kind, started = type(venv.envs[0].unwrapped), time.perf_counter()
        with mock.patch.object(kind, "step", autospec=True, side_effect=kind.step) as steps:
            (simulator := EnvSimulator(venv, "auto")).attach(venv)
            venv.seed(FIRST_SEED)
            simulator.snapshot(venv.reset())
        return simulator.method, steps.call_count, f"{time.perf_counter() - started:.2f}"

    ids = ("FrozenLake-v1", "Taxi-v4", "Humanoid-v5", "BipedalWalker-v3", "shimmy:dm_control/cheetah-run-v0")
    envs = {"SimPy queue": Staffing} | {each: partial(gym.make, each) for each in (*ids, "ale_py:PongNoFrameskip-v4")}
    print_table(["The check of", "Way", "Env steps", "Seconds"], [[name, *measure(make)] for name, make in envs.items()])


def function():
    def seconds(simulator):
        model = HybridGRPO("MlpPolicy", "LostSales-v0", learn_from="first_action", simulator=simulator, seed=FIRST_SEED)
        started = time.perf_counter()
        model.learn(320)
        return time.perf_counter() - started

    batched = FunctionSimulator(gym.make("LostSales-v0").unwrapped.model)
    times = fastest({"snapshots": partial(seconds, "snapshot"), "function": partial(seconds, batched)}, 3)
    print(f"\nLostSales-v0 trains {times['snapshots'] / times['function']:.1f} times as fast through its batched model.")


if __name__ == "__main__":
    run_parts(ways, history, check, function)
