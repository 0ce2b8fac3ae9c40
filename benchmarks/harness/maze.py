"""Exact pass@k of a policy in Maze-v0, over every pair of start and goal."""

import gymnasium as gym
import numpy as np
import torch as th


def success_chances(model):
    env = gym.make("Maze-v0")
    neighbours, size = env.unwrapped.neighbours, len(env.unwrapped.cells)
    goals, cells = np.indices((size, size))
    observations = np.concatenate([np.eye(size)[cells], np.eye(size)[goals]], axis=2).reshape(size * size, -1)
    with th.no_grad():
        moves = model.policy.get_distribution(th.as_tensor(observations)).distribution.probs.numpy().reshape(size, size, -1)
    chances = np.eye(size)  # [goal, cell]
    for _ in range(env.spec.max_episode_steps):
        chances = np.where(goals == cells, 1, (moves * chances[:, neighbours] * (neighbours >= 0)).sum(axis=2))
    return chances[goals != cells].clip(0, 1)


def exact_pass_at_k(model, k):
    return float(np.mean(1 - (1 - success_chances(model)) ** k))
