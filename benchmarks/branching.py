"""What snapshots cost: for the first actions of branches: against the bare step, and against a batched model."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.harness import FIRST_SEED, fastest, hardware, print_table
from sb3_hybrid_grpo import FunctionSimulator, HybridGRPO
from sb3_hybrid_grpo.simulators.snapshot import SnapshotSimulator


def bare_step(env_id, steps=2000):
    """Seconds for a step of the env without any wrapper."""
    env, spent = gym.make(env_id).unwrapped, 0.0
    env.reset(seed=0)
    env.action_space.seed(0)
    for action in [env.action_space.sample() for _ in range(steps)]:
        started = time.perf_counter()
        terminated = env.step(action)[2]
        spent += time.perf_counter() - started
        if terminated:
            env.reset()
    return spent / steps


def branch_timer(venv, size=512, horizon=32):
    """A function that gives the seconds for a step of a branch, with all that opens and closes the branches."""
    simulator, rng = SnapshotSimulator(venv, may_reset=True), np.random.default_rng(0)
    venv.seed(0)
    venv.action_space.seed(0)
    states = (list(simulator.snapshot(venv.reset())) * size)[: size // 2]
    actions = np.array([venv.action_space.sample() for _ in range(size)])

    def measure():
        running, steps, started = np.arange(size), 0, time.perf_counter()
        simulator.start(states, 2, rng)
        for step in range(horizon):
            if len(running):
                steps += len(running)
                running = running[~simulator.step(running, actions[(running + step) % size]).terminated]
        simulator.stop()
        return (time.perf_counter() - started) / steps

    return measure


def function():
    def seconds(simulator):
        model, started = (
            HybridGRPO("MlpPolicy", "LostSales-v0", learn_from="first_action", simulator=simulator, seed=FIRST_SEED),
            time.perf_counter(),
        )
        model.learn(320)
        return time.perf_counter() - started

    batched = FunctionSimulator(gym.make("LostSales-v0").unwrapped.model)
    times = fastest({"snapshots": partial(seconds, "snapshot"), "function": partial(seconds, batched)}, 3)
    print(f"\nLostSales-v0 trains {times['snapshots'] / times['function']:.1f} times as fast through its batched model.")


def main():
    print(hardware())
    rows = []
    for env_id in ("Pendulum-v1", "FrozenLake-v1", "Hopper-v5", "LunarLander-v3"):
        venv = DummyVecEnv([lambda env_id=env_id: Monitor(gym.make(env_id))])
        times = fastest({"bare": partial(bare_step, env_id), "branch": branch_timer(venv)}, 3)
        rows.append([env_id, *(f"{each * 1e6:.1f}" for each in times.values())])
    print_table(["Env", "µs a bare step", "µs a branch step"], rows)
    function()


if __name__ == "__main__":
    main()
