"""What workers gain. A step that sleeps lets two cores stand for many."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.harness import SEEDS
from benchmarks.harness.measuring import in_subprocess, print_table, run_parts
from sb3_hybrid_grpo import HybridGRPO
from tests.vec.ray_cluster import quiet_environment

SLEEPING_SEEDS, SCORE = SEEDS[:3], -250


class Sleepy(gym.Wrapper):
    def __init__(self, env, seconds):
        super().__init__(env)
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Over(Exception):
    pass


def workers_of(kind, seconds, count):
    def make():
        return Sleepy(gym.make("Pendulum-v1"), seconds)

    if kind == "Ray":
        from sb3_hybrid_grpo.ray import RayVecEnv

        return make_vec_env(make, count, vec_env_cls=RayVecEnv)
    return make_vec_env(make, count, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})


def marks_of(model, is_over, **budget):
    """The seconds and the simulator steps at each update of a run. The clock stands still for ``is_over``."""
    train, marks, started = model.train, [], time.perf_counter()

    def train_and_look():
        nonlocal started
        train()
        marks.append((time.perf_counter() - started, model.num_simulator_steps))
        if is_over(marks):
            raise Over
        started = time.perf_counter() - marks[-1][0]

    model.train = train_and_look
    with suppress(Over):
        model.learn(**budget)
    return marks


def to_the_score(kind, count, seeds):
    """:return: the seconds and the simulator steps of each seed"""
    env, judge = workers_of(kind, 0.005, count), make_vec_env("Pendulum-v1", 10)

    def is_over(marks):
        judge.seed(10**6)
        return evaluate_policy(model, judge, 10)[0] >= SCORE

    results = []
    for seed in seeds:
        model = HybridGRPO("MlpPolicy", env, seed=seed)
        results.append(marks_of(model, is_over)[-1])
    env.close()
    return results


def sleeping():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, ThreadPoolExecutor(len(SLEEPING_SEEDS)) as pool:
        os.environ.update(quiet_environment(home))
        # One worker hardly uses a core, so those runs go side by side. It has no Ray, which would only slow it down.
        alone = [pool.submit(in_subprocess, to_the_score, "SubprocVecEnv", 1, [seed]) for seed in SLEEPING_SEEDS]
        many = {
            f"16, {kind}": in_subprocess(to_the_score, kind, 16, list(SLEEPING_SEEDS)) for kind in ("SubprocVecEnv", "Ray")
        }
    runs = {"1": [run.result()[0] for run in alone], **many}
    medians = {name: np.median(each, axis=0) for name, each in runs.items()}
    rows = [
        [name, f"{seconds:.0f}", f"{steps:,.0f}", f"{medians['1'][0] / seconds:.1f}"]
        for name, (seconds, steps) in medians.items()
    ]
    print_table(["Workers", f"Seconds to {SCORE}", "Steps", "Times sooner"], rows)


def budgeted_pace(count, seconds, seed):
    """Steps a second, after the start-up check, over the first 30 rollouts of a run of 30,000 steps."""
    env = workers_of("SubprocVecEnv", seconds, count)
    marks = marks_of(HybridGRPO("MlpPolicy", env, seed=seed), lambda marks: len(marks) > 30, simulator_steps=30_000)
    env.close()
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def budgeted():
    rows = []
    for seconds in (0.005, 0.01, 0.02):
        with ThreadPoolExecutor(len(SEEDS)) as pool:
            one = np.median(list(pool.map(partial(in_subprocess, budgeted_pace, 1, seconds), SEEDS)))
        many = np.median([in_subprocess(budgeted_pace, 12, seconds, seed) for seed in SEEDS])
        rows.append([f"{1000 * seconds:.0f} ms", f"{one:.0f}", f"{many:.0f}", f"{many / one:.1f}"])
    print_table(["A step", "Steps a second, 1", "12", "Ratio"], rows)


if __name__ == "__main__":
    run_parts(sleeping, budgeted)
