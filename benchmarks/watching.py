"""What it costs to watch an env for effects: a default run beside one that names the same simulator, and watches nothing."""

import multiprocessing
import time

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import ConvertCallback

from benchmarks.harness import FIRST_SEED
from benchmarks.harness.measuring import hardware, print_table
from examples.simpy_queue import Staffing
from sb3_hybrid_grpo import HybridGRPO

ENVS = {
    "LostSales-v0": (lambda: gym.make("LostSales-v0"), "snapshot"),
    "LunarLander-v3": (lambda: gym.make("LunarLander-v3"), "snapshot"),
    "HalfCheetah-v5": (lambda: gym.make("HalfCheetah-v5"), "snapshot"),
    "SimPy queue": (Staffing, "replay"),
}
ROLLOUTS = 150


def train(name, simulator, pipe):
    """It waits for its turn before each rollout, and says how long the last one took."""
    turns = ConvertCallback(None)
    # Not at the first step: a named simulator is checked before that step, and "auto" only after it.
    turns.on_rollout_start = lambda: pipe.send(time.process_time()) or pipe.recv()
    HybridGRPO("MlpPolicy", ENVS[name][0](), simulator=simulator, learning_rate=0.0, seed=FIRST_SEED).learn(10**6, turns)


def cost(name):
    """Each run has a process, since Python's audit hooks cannot be removed."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for simulator in ("auto", ENVS[name][1]):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=train, args=(name, simulator, theirs), daemon=True))
        processes[-1].start()
        pipes.append(ours)
    clocks = [[pipe.recv() for pipe in pipes]]
    for _ in range(ROLLOUTS):
        clocks.append([pipe.send(None) or pipe.recv() for pipe in pipes])
    for process in processes:
        process.kill()
    watched, plain = np.diff(clocks, axis=0).T
    return f"{100 * (np.median(watched / plain) - 1):.1f}%", f"{watched[0] - plain[0]:.2f}"


if __name__ == "__main__":
    print(hardware())
    rows = [[name, *cost(name)] for name in ENVS]
    print_table(["Env", "More time for a rollout, median", "More seconds for the first"], rows)
