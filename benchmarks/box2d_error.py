"""How far a branch of a Box2D env, given the real actions and random numbers, drifts from the real episode in 25 steps."""

from unittest import mock

import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d.bipedal_walker import BipedalWalkerHeuristics
from gymnasium.envs.box2d.lunar_lander import LunarLander, heuristic
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.harness.measuring import print_table
from sb3_hybrid_grpo.common import randomness
from sb3_hybrid_grpo.simulators.on_env import EnvSimulator

HORIZON = 25


def _play(env, simulator, seed, max_steps):
    """Gymnasium's own controller on even seeds, and random actions on odd ones."""
    observation, walker, steps = env.reset(seed=seed)[0], BipedalWalkerHeuristics(), []
    env.action_space.seed(seed)
    while len(steps) < max_steps and not (steps and steps[-1][-1]):
        state = simulator.snapshot(observation)[0]
        if seed % 2:
            action = env.action_space.sample()
        elif isinstance(env.unwrapped, LunarLander):
            action = heuristic(env, observation)
        else:
            action = walker.step_heuristic(observation).copy()
        observation, reward, terminated, _, _ = env.step(action)
        steps.append((state, action, observation, reward, terminated))
    return steps


def _compare(simulator, steps):
    """The error of an observation is the largest over its dimensions."""
    simulator.start([steps[0][0]], 1, np.random.default_rng(0))
    gaps, total = [], 0.0
    for _, action, observation, _, _ in steps:
        branch = simulator.step(np.arange(1), np.array([action]))
        gaps.append(np.abs(branch.observations[0] - observation).max())
        total += branch.rewards[0]
        if branch.terminated[0]:
            break
    simulator.stop()
    return gaps[0], max(gaps), abs(total - sum(step[3] for step in steps)), branch.terminated[0] == steps[-1][-1]


def measure(env, episodes, stride, max_steps=400):
    """For each branch: the errors of its first step, of its worst and of its rewards, and whether it ended alike."""
    branches = []
    with mock.patch.object(randomness, "reseed"):  # So that branches keep the real random numbers.
        simulator = EnvSimulator(DummyVecEnv([lambda: env]), "snapshot")
        for seed in range(episodes):
            steps = _play(env, simulator, seed, max_steps)
            branches += [_compare(simulator, steps[start : start + HORIZON]) for start in range(0, len(steps), stride)]
    return np.array(branches).T


def row(env_id, episodes, stride):
    *errors, same = measure(gym.make(env_id), episodes, stride)
    cells = [" / ".join(f"{value:.1g}" for value in np.percentile(each, [50, 90, 99])) for each in errors]
    return [env_id, len(same), *cells, f"{same.mean():.1%}"]


if __name__ == "__main__":
    header = ["Env", "Branches", "After 1 step", "Worst of 25 steps", "Sum of rewards", "Same ending"]
    print_table(header, [row("LunarLander-v3", 20, 3), row("BipedalWalker-v3", 10, 8)])
