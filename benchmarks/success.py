"""Success-or-fail tasks: MaxRL with a critic, beside PPO and the paper's form, at equal steps."""

import time
from functools import partial
from statistics import mean

import gymnasium as gym
import gymnasium_robotics  # noqa: F401
import numpy as np
import torch as th
from gymnasium.wrappers import FlattenObservation
from minigrid.wrappers import ImgObsWrapper, OneHotPartialObsWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.harness import FIRST_SEED, PPO_SETTINGS, maze
from benchmarks.harness.cache import cached
from benchmarks.harness.measuring import print_table, run_parts
from sb3_hybrid_grpo import HybridGRPO, MaxRL
from sb3_hybrid_grpo.compare.jobs import EVALUATION_SEED
from sb3_hybrid_grpo.learners.threads import limited_threads


def door_key():
    """The agent's view, one-hot. The mission's text never changes."""
    env = FlattenObservation(ImgObsWrapper(OneHotPartialObsWrapper(gym.make("MiniGrid-DoorKey-6x6-v0", agent_view_size=5))))
    return gym.wrappers.TransformObservation(env, np.float32, gym.spaces.Box(0, 1, env.observation_space.shape))


def point_maze():
    return FlattenObservation(gym.make("PointMaze_UMaze-v3", continuing_task=False))


# Each pays only on success. The numbers are the steps of a run.
TASKS = {
    "Maze-v0": (partial(gym.make, "Maze-v0"), 500_000),
    "FrozenLake8x8-v1": (partial(gym.make, "FrozenLake8x8-v1"), 150_000),
    "MiniGrid-DoorKey-6x6-v0": (door_key, 150_000),
    "PointMaze_UMaze-v3": (point_maze, 150_000),
}
N_ENVS, EPISODES = 8, 100
PAID = {"success": 1e-6}
# With these HybridGRPO is SB3's PPO with its defaults, weight for weight, in less time and with a schedule for the entropy.
AS_PPO = PPO_SETTINGS | {"n_steps": 2048 // N_ENVS, "group_size": 1, "scale_observations": False, "normalize_value": False}
METHODS = {
    "MaxRL, critic": partial(MaxRL, critic=True, **PAID),
    "MaxRL, the paper's form": partial(MaxRL, **PAID),
    "PPO": partial(HybridGRPO, **AS_PPO),
}
# On the maze the other two get the settings that were tuned for it without a critic.
TUNED = {"n_steps": 256, "batch_size": 1024, "n_epochs": 2, "ent_coef": "lin_0.15"}
MAZE_RATES, SEARCH_SEEDS = (0.001, 0.003, 0.01, 0.03), (0, 1)


def success_rate(model, task):
    """Of sampled actions, which is pass@1."""
    if task == "Maze-v0":
        return maze.exact_pass_at_k(model, 1)
    envs = make_vec_env(TASKS[task][0], 20, EVALUATION_SEED)
    returns, _ = evaluate_policy(model, envs, EPISODES, deterministic=False, return_episode_rewards=True)
    return float(np.mean(np.greater(returns, 0)))


@cached
def train(task, method, seed, steps=None, adam=False, **options):
    """:return: pass@1, and the CPU seconds of training"""
    make_env, default_steps = TASKS[task]
    options["policy_kwargs"] = {"optimizer_class": th.optim.Adam} if adam else None
    with limited_threads():
        model = METHODS[method]("MlpPolicy", make_vec_env(make_env, N_ENVS, seed), seed=seed, device="cpu", **options)
        started = time.process_time()
        model.learn(steps or default_steps)
        seconds = time.process_time() - started
        return success_rate(model, task), seconds


def cell(task, method, seeds, **options):
    scores, seconds = np.transpose([train(task, method, FIRST_SEED + place, **options) for place in range(seeds)])
    return f"{scores.mean():.2f} ({scores.min():.2f} to {scores.max():.2f}); {np.median(seconds):.0f}"


def on_the_maze():
    def settings(method, rate):
        """The paper's form was tuned with Adam."""
        rates = {"learning_rate": f"lin_{rate}", "desired_kl": 0}
        return rates | {"adam": "paper" in method} | ({} if "critic" in method else TUNED)

    def merit(method, rate):
        return mean(train("Maze-v0", method, seed, **settings(method, rate))[0] for seed in SEARCH_SEEDS)

    best = {method: max(MAZE_RATES, key=partial(merit, method)) for method in METHODS}
    cells = [cell("Maze-v0", method, 10, **settings(method, rate)) for method, rate in best.items()]
    print_table(["Task", *METHODS], [["Maze-v0", *cells], ["its first learning rate", *map(str, best.values())]])


def with_defaults():
    print_table(["Task", *METHODS], [[task, *(cell(task, method, 5) for method in METHODS)] for task in list(TASKS)[1:]])


def with_groups():
    cells = [cell("Maze-v0", "MaxRL, critic", 5, steps=150_000, group_size=size) for size in (1, 4)]
    print_table(["Task", "No groups", "Groups of 4"], [["Maze-v0, after 150,000 steps", *cells]])


if __name__ == "__main__":
    run_parts(on_the_maze, with_defaults, with_groups)
