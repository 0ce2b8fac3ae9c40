"""What workers gain. A step that sleeps lets two cores stand for many."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from statistics import median

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv

from benchmarks.harness.measuring import in_subprocess, print_table, run_parts
from sb3_hybrid_grpo import HybridGRPO
from tests.vec.ray_cluster import quiet_environment

SEEDS, SCORE, TIMED_ROLLOUTS = range(400, 403), -250, 4
BUDGETED_SEEDS = range(800, 805)


class Sleepy(gym.Wrapper):
    """So many seconds a step, or where they vary anything from 0.9 to 9 ms."""

    def __init__(self, env, varies, seconds=0.005):
        super().__init__(env)
        self.varies, self.seconds = varies, seconds

    def step(self, action):
        time.sleep(0.0009 * (1 + 9 * os.urandom(1)[0] / 255) if self.varies else self.seconds)
        return super().step(action)


class Over(Exception):
    pass


def workers_of(kind, make, count):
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


def pace(marks):
    """Steps a second, after the start-up check."""
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def sleepy_runs(kind, count, varies, seeds):
    """:return: for each seed the pace, and the seconds and steps to the score. Where steps vary, only the pace is taken."""
    env, judge, results = (
        workers_of(kind, lambda: Sleepy(gym.make("Pendulum-v1"), varies), count),
        make_vec_env("Pendulum-v1", 10),
        [],
    )

    def is_over(marks):
        judge.seed(10**6)
        return len(marks) > TIMED_ROLLOUTS if varies else evaluate_policy(model, judge, 10)[0] >= SCORE

    for seed in seeds:
        marks = marks_of(model := HybridGRPO("MlpPolicy", env, seed=seed), is_over)
        results.append([pace(marks), *marks[-1]])
    env.close()
    return results


def sleeping():
    cells = [("SubprocVecEnv", False), ("Ray", False), ("SubprocVecEnv", True)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, ThreadPoolExecutor(8) as pool:
        os.environ.update(quiet_environment(home))
        # One worker hardly uses a core, so those runs go side by side. It has no Ray, which would only slow it down.
        alone = {
            varies: [pool.submit(in_subprocess, sleepy_runs, "SubprocVecEnv", 1, varies, [seed]) for seed in SEEDS]
            for varies in (False, True)
        }
        many = [in_subprocess(sleepy_runs, kind, 16, varies, list(SEEDS)) for kind, varies in cells]
    rows = []
    for (kind, varies), runs in zip(cells, many, strict=True):
        one, all_16 = ([*map(median, zip(*each, strict=True))] for each in ([run.result()[0] for run in alone[varies]], runs))
        to_score = [f"{each[1]:.0f} s, {each[2]:,} steps" for each in (one, all_16)] + [f"{one[1] / all_16[1]:.1f}"]
        paces = f"{one[0]:,.0f}", f"{all_16[0]:,.0f}", f"{all_16[0] / one[0]:.1f}"
        rows.append([kind + ", steps vary" * varies, *paces, *([""] * 3 if varies else to_score)])
    print_table(["Workers", "Steps a second, 1", "16", "Ratio", f"To {SCORE}, 1", "16", "Ratio"], rows)


def budgeted_pace(count, seconds, seed):
    """Over the first 30 rollouts of a run of 30,000 steps."""
    env = workers_of("SubprocVecEnv", lambda: Sleepy(gym.make("Pendulum-v1"), False, seconds), count)
    marks = marks_of(HybridGRPO("MlpPolicy", env, seed=seed), lambda marks: len(marks) > 30, simulator_steps=30_000)
    env.close()
    return pace(marks)


def budgeted():
    rows = []
    for seconds in (0.005, 0.01, 0.02):
        with ThreadPoolExecutor(len(BUDGETED_SEEDS)) as pool:
            one = median(pool.map(partial(in_subprocess, budgeted_pace, 1, seconds), BUDGETED_SEEDS))
        many = median(in_subprocess(budgeted_pace, 12, seconds, seed) for seed in BUDGETED_SEEDS)
        rows.append([f"{1000 * seconds:.0f} ms", f"{one:.0f}", f"{many:.0f}", f"{many / one:.1f}"])
    print_table(["A step", "Steps a second, 1", "12", "Ratio"], rows)


def bare_pace(_):
    (env := gym.make("Hopper-v5")).reset(seed=0)
    action, started = env.action_space.sample(), time.perf_counter()
    for _ in range(10_000):
        if any(env.step(action)[2:4]):
            env.reset()
    return 10_000 / (time.perf_counter() - started)


def hopper_paces(count):
    with multiprocessing.get_context("fork").Pool(count) as pool:
        bare = sum(pool.map(bare_pace, range(count), 1))
    model = HybridGRPO("MlpPolicy", workers_of("SubprocVecEnv", "Hopper-v5", count), seed=SEEDS[0])
    return bare, pace(marks_of(model, lambda marks: len(marks) > 20))


def hopper():
    rounds = [[in_subprocess(hopper_paces, count) for count in (1, 2)] for _ in range(3)]
    bare, ours = (median(two[place] / one[place] for one, two in rounds) for place in (0, 1))
    print_table(
        ["Two bare processes over one", "Two workers over one", "Share"],
        [[f"{bare:.2f}", f"{ours:.2f}", f"{ours / bare:.0%}"]],
    )


if __name__ == "__main__":
    run_parts(sleeping, budgeted, hopper)
