"""What learning from every step costs: where the time goes, what a second core adds, and memory."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import psutil
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks.harness import FIRST_SEED
from benchmarks.harness.measuring import fastest, print_table, run_parts, timing
from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.collect.lanes import LaneCollector

STEPS = 10_000


def step_timer(model):
    """A function that gives the seconds for a simulator step, with all of training around it."""
    model.learn(1)

    def measure():
        started, before = time.perf_counter(), model.num_simulator_steps
        model.learn(simulator_steps=STEPS, reset_num_timesteps=False)
        return (time.perf_counter() - started) / (model.num_simulator_steps - before)

    return measure


def shares():
    rows = []
    for env_id in ("HalfCheetah-v5", "Hopper-v5", "LunarLander-v3"):
        env = gym.make(env_id)
        measure = step_timer(HybridGRPO("MlpPolicy", env, seed=FIRST_SEED))
        parts = (type(env.unwrapped), "step"), (LaneCollector, "finish"), (HybridGRPO, "train")
        with timing(*parts) as spent:
            started, each = time.perf_counter(), measure()
            stepping, lanes, update = (spent[owner] / (time.perf_counter() - started) for owner, _ in parts)
        around = lanes - stepping * 32 / 33
        split = stepping, around, update, 1 - stepping - around - update
        rows.append([env_id, f"{each * 1e6:.0f}", *(f"{part:.0%}" for part in split)])
    print_table(["Task", "µs a simulator step", "The env's step", "Lanes: policy and snapshots", "Update", "The rest"], rows)


def bare_steps(env):
    env.reset(seed=0)
    for action in [env.action_space.sample()] * 1000:
        env.step(action)


def second_core():
    """Threads would need a copy of the env each. Bare steps of two copies bound what they could gain."""

    def bare(threads, envs):
        with ThreadPoolExecutor(threads) as pool:
            started = time.perf_counter()
            list(pool.map(bare_steps, envs))
            return time.perf_counter() - started

    rows = []
    for env_id in ("HalfCheetah-v5", "Hopper-v5"):
        venvs = {kind: make_vec_env(env_id, 2, vec_env_cls=kind) for kind in (DummyVecEnv, SubprocVecEnv)}
        timers = {kind: step_timer(HybridGRPO("MlpPolicy", venv, seed=FIRST_SEED)) for kind, venv in venvs.items()}
        copies = [gym.make(env_id).unwrapped for _ in range(2)]
        times = fastest(timers | {threads: partial(bare, threads, copies) for threads in (1, 2)}, 3)
        venvs[SubprocVecEnv].close()
        rows.append([env_id, f"{times[DummyVecEnv] / times[SubprocVecEnv]:.2f}", f"{times[1] / times[2]:.2f}"])
    print_table(["Times as fast on two cores", "Training with two workers", "Bare steps in two threads"], rows)


def memory():
    model, rows = HybridGRPO("MlpPolicy", gym.make("Humanoid-v5"), seed=FIRST_SEED), []
    for _ in range(4):
        model.learn(simulator_steps=2 * STEPS, reset_num_timesteps=False)
        rows.append([f"{model.num_simulator_steps:,}", psutil.Process().memory_info().rss >> 20])
    print_table(["Humanoid-v5, simulator steps", "MB of the process"], rows)


if __name__ == "__main__":
    run_parts(shares, second_core, memory)
