"""Success-or-fail tasks: MaxRL with a critic, beside PPO and the paper's form, at equal steps."""

import argparse
import json
import time
from functools import partial
from statistics import mean

import gymnasium as gym
import gymnasium_robotics  # noqa: F401
import numpy as np
from gymnasium.wrappers import FlattenObservation
from minigrid.wrappers import ImgObsWrapper, OneHotPartialObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks import maze
from benchmarks.harness import FIRST_SEED, hardware, print_table
from benchmarks.races import FOLDER
from sb3_hybrid_grpo import MaxRL
from sb3_hybrid_grpo.compare.jobs import EVALUATION_SEED
from sb3_hybrid_grpo.compare.statistics import interquartile_mean
from sb3_hybrid_grpo.learners.guards import limited_threads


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
N_ENVS, EPISODES = 8, 200
PAID = {"success": 1e-6}
METHODS = {
    "MaxRL, critic": partial(MaxRL, critic=True, **PAID),
    "MaxRL, critic, groups of 4": partial(MaxRL, critic=True, group_size=4, **PAID),
    "MaxRL, the paper's form": partial(MaxRL, **PAID),
    "PPO": partial(PPO, n_steps=2048 // N_ENVS),
}
# On the maze PPO gets fewer and larger minibatches and an entropy bonus, which both help it there.
MAZE_SETTINGS = {"PPO": {"batch_size": 256, "n_epochs": 4, "ent_coef": 0.03}}
MAZE_RATES, SEARCH_SEEDS = (0.0003, 0.001, 0.003, 0.01, 0.03), (0, 1)


def success_rate(model, task):
    """Of sampled actions, which is pass@1."""
    if task == "Maze-v0":
        return maze.exact_pass_at_k(model, 1)
    envs = make_vec_env(TASKS[task][0], 20, EVALUATION_SEED)
    return float(
        np.mean(np.greater(evaluate_policy(model, envs, EPISODES, deterministic=False, return_episode_rewards=True)[0], 0))
    )


def train(task, method, seed, **options):
    """:return: pass@1, and the seconds of training"""
    make_env, steps = TASKS[task]
    with limited_threads():
        model = METHODS[method]("MlpPolicy", make_vec_env(make_env, N_ENVS, seed), seed=seed, device="cpu", **options)
        started = time.perf_counter()
        seconds = model.learn(steps) and time.perf_counter() - started
        return success_rate(model, task), seconds


def stored(task, method, seed, rate=None):
    path = FOLDER / f"{task}_{method}_{rate}_{seed}.json"
    if not path.exists():
        options = {} if rate is None else MAZE_SETTINGS.get(method, {}) | {"learning_rate": lambda left: rate * max(left, 0)}
        FOLDER.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(train(task, method, seed, **options)))
    return json.loads(path.read_text())


def cells(task, method, seeds, rate=None):
    scores, seconds = np.transpose([stored(task, method, FIRST_SEED + place, rate) for place in range(seeds)])
    interval = interquartile_mean([scores])
    spread = f"{interval.value:.3f} ({interval.low:.3f} to {interval.high:.3f})"
    return [f"{scores.mean():.3f}", spread, f"{scores.min():.3f}", f"{np.median(seconds):.0f}"]


COLUMNS = ["Mean pass@1", "Interquartile mean", "Worst", "Seconds"]


def on_the_maze():
    methods = [method for method in METHODS if "groups" not in method]
    search = {
        method: {rate: mean(stored("Maze-v0", method, seed, rate)[0] for seed in SEARCH_SEEDS) for rate in MAZE_RATES}
        for method in methods
    }
    print_table(["Rate", *map(str, MAZE_RATES)], [[name, *(f"{x:.3f}" for x in row.values())] for name, row in search.items()])
    best = {method: max(row, key=row.get) for method, row in search.items()}
    print_table(
        ["Maze-v0", "Rate", *COLUMNS], [[name, rate, *cells("Maze-v0", name, 10, rate)] for name, rate in best.items()]
    )


def with_defaults():
    rows = [
        [task, method, *cells(task, method, 5)] for task in list(TASKS)[1:] for method in METHODS if "groups" not in method
    ]
    rows += [["Maze-v0", method, *cells("Maze-v0", method, 5)] for method in METHODS if "critic" in method]
    print_table(["Task", "With its defaults", *COLUMNS], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"maze": on_the_maze, "defaults": with_defaults}
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    print(hardware())
    for name in parser.parse_args().only:
        parts[name]()
