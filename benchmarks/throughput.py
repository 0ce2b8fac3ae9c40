"""Steps per second beside PPO's, how time and memory grow, and where the time goes."""

import gc
import time
from functools import partial

import gymnasium as gym
import psutil
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv
from threadpoolctl import threadpool_limits

from benchmarks.harness import FIRST_SEED, PPO_SETTINGS
from benchmarks.harness.measuring import fastest, hardware, print_table, timing
from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL
from sb3_hybrid_grpo.collect.branches import BranchCollector
from sb3_hybrid_grpo.simulators.classic import ClassicSimulator

AS_PPO = PPO_SETTINGS | {"group_size": 1}


def seconds_per_step(algorithm, env_id, timesteps, n_envs=1, **options):
    model = algorithm("MlpPolicy", make_vec_env(env_id, n_envs), **options | {"seed": FIRST_SEED})
    started = time.perf_counter()
    model.learn(timesteps)
    return (time.perf_counter() - started) / model.num_timesteps


def threads():
    def seconds(learner, count):
        th.set_num_threads(count)
        with threadpool_limits(count):
            return seconds_per_step(HybridGRPO, "Pendulum-v1", 640, learner=learner)

    # Not torch's own count, which OMP_NUM_THREADS may have set to the 1 that it is compared with.
    allowed, learners = psutil.cpu_count(), ("fused", "autograd")
    times = fastest({(name, count): partial(seconds, name, count) for name in learners for count in (allowed, 1)}, 7)
    rows = [[name, f"{times[name, allowed] / times[name, 1]:.2f}"] for name in learners]
    print_table(["Learner", f"Seconds with {allowed} threads allowed, over seconds with one"], rows)


def like_for_like():
    runs = {
        "SB3 PPO": (PPO, {}),
        "HybridGRPO, `group_size=1`, PPO's settings": (HybridGRPO, AS_PPO),
        'the same with `learner="autograd"`': (HybridGRPO, AS_PPO | {"learner": "autograd"}),
        "GRPO": (GRPO, {}),
        "MaxRL": (MaxRL, {}),
    }
    times = fastest({name: partial(seconds_per_step, run[0], "CartPole-v1", 6144, **run[1]) for name, run in runs.items()}, 3)
    rows = [[name, f"{1 / each:,.0f}", f"{times['SB3 PPO'] / each:.1f}"] for name, each in times.items()]
    print_table(["CartPole-v1, one env", "Timesteps per second", "Times PPO"], rows)


def growth():
    base = {"timesteps": 1280, "learn_from": "first_action", "n_steps": 64, "group_size": 2, "branch_steps": 16}
    changes = {"timesteps": {"timesteps": 12_800}, "n_envs": {"n_envs": 10, "timesteps": 12_800}}
    changes |= {"group_size": {"group_size": 20}, "branch_steps": {"branch_steps": 160}}

    def seconds(options):
        return seconds_per_step(HybridGRPO, "Pendulum-v1", **options) * options["timesteps"]

    times = fastest({name: partial(seconds, base | change) for name, change in {"base": {}, **changes}.items()}, 3)
    print_table(["Ten times the", "Times the seconds"], [[name, f"{times[name] / times['base']:.1f}"] for name in changes])


def memory():
    rows = []
    for algorithm, timesteps in ((HybridGRPO, 12_000), (GRPO, 40_000)):
        model, sizes = algorithm("MlpPolicy", gym.make("Pendulum-v1"), seed=FIRST_SEED), []
        for _ in range(4):
            model.learn(timesteps, reset_num_timesteps=False)
            gc.collect()
            sizes.append(f"{psutil.Process().memory_info().rss / 2**20:.0f} at {model.num_timesteps:,}")
        rows.append([algorithm.__name__, ", ".join(sizes)])
    print_table(["Pendulum-v1", "MB of the process, at timesteps"], rows)


def shares():
    rows = []

    def measure(env_id):
        methods = (DummyVecEnv, "step_wait"), (ClassicSimulator, "step"), (BranchCollector, "_follow"), (HybridGRPO, "train")
        with timing(*methods) as spent:
            total = seconds_per_step(HybridGRPO, env_id, 3200) * 3200
        real, simulator, branches, update = (spent[owner] for owner, _ in methods)
        return total, [real, simulator, branches - simulator, update]

    for env_id in ("CartPole-v1", "Pendulum-v1", "Acrobot-v1"):
        total, parts = min(measure(env_id) for _ in range(3))
        rows.append([env_id, f"{total / 3200 * 1e6:.0f}", *(f"{part / total:.0%}" for part in [*parts, total - sum(parts)])])
    print_table(["Task", "µs a timestep", "Real env", "Branches: env", "Branches: policy", "Update", "The rest"], rows)


if __name__ == "__main__":
    print(hardware())
    threads()
    th.set_num_threads(1)
    with threadpool_limits(1):
        for part in (like_for_like, growth, shares, memory):
            part()
