"""How far each export is from ``predict`` while it drives whole episodes, and the time of a decision in C."""

import subprocess
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.harness.measuring import print_table
from sb3_hybrid_grpo import HybridGRPO
from tests.export.runners import exported

TASKS = {"Pendulum-v1": 20_000, "CartPole-v1": 10_000, "HalfCheetah-v5": 4_000}  # and their simulator steps
SEED, EPISODES, CALLS = 800, 3, 200_000
TIMER = """
#include <stdio.h>
#include <time.h>
#include "pump.c"
int main(void) {
    float observations[][PUMP_OBSERVATION_SIZE] = {OBSERVATIONS}, action[PUMP_ACTION_SIZE];
    void (*volatile act)(const float *, float *) = pump_act;
    clock_t start = clock();
    for (long i = 0; i < CALLS; i++) act(observations[i % (sizeof observations / sizeof *observations)], action);
    printf("%f", 1e6 * (clock() - start) / CLOCKS_PER_SEC / CALLS);
}
"""


def _drive(run, model, env):
    """:return: the observations, and the largest difference from ``predict`` as a share of the action's range"""
    space, observations, actions = env.action_space, [], []
    is_box = isinstance(space, gym.spaces.Box)
    for seed in range(SEED, SEED + EPISODES):
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            observations.append(observation)
            actions.append(np.reshape(run(observation)[0], space.shape).astype(space.dtype))
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            is_over = terminated or truncated
    differences = abs(np.array(actions) - model.predict(np.array(observations), deterministic=True)[0])
    return observations, (differences / (space.high - space.low if is_box else 1)).max()


def _microseconds(folder, observations):
    rows = ", ".join("{" + ", ".join(map(str, row)) + "}" for row in observations[:200])
    (folder / "timer.c").write_text(TIMER.replace("OBSERVATIONS", rows).replace("CALLS", str(CALLS)))
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "-O2", "timer.c", "-lm"], cwd=folder, check=True)
    return float(subprocess.check_output(folder / "a.out"))


def measure(task, steps):
    model, env = HybridGRPO("MlpPolicy", task, seed=SEED).learn(simulator_steps=steps), gym.make(task)
    with tempfile.TemporaryDirectory() as folder:
        observations, errors = zip(*(_drive(run, model, env) for run in exported(model, Path(folder))), strict=True)
        return [task, *(f"{error:.1e}" for error in errors), f"{_microseconds(Path(folder), observations[0]):.1f}"]


if __name__ == "__main__":
    print_table(["Task", ".py", ".c", ".onnx", "µs in C"], [measure(task, steps) for task, steps in TASKS.items()])
