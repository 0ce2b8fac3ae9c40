"""What learning costs beside PPO's, and what branching costs. Each figure is a ratio of times that were taken in turns."""

import time
from functools import partial

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.harness import FIRST_SEED, PPO_SETTINGS
from benchmarks.harness.measuring import fastest, print_table, run_parts, timing
from examples.simpy_queue import Staffing
from sb3_hybrid_grpo import FunctionSimulator, HybridGRPO
from sb3_hybrid_grpo.collect.branches import BranchCollector
from sb3_hybrid_grpo.learners.actor import RowActor
from sb3_hybrid_grpo.learners.threads import limited_threads

# What makes each env, and the ways in which it can be branched.
ENVS = {
    "LostSales-v0": (partial(gym.make, "LostSales-v0"), ["snapshot", "replay"]),
    "HalfCheetah-v5": (partial(gym.make, "HalfCheetah-v5"), ["snapshot", "replay"]),
    "LunarLander-v3": (partial(gym.make, "LunarLander-v3"), ["snapshot", "replay"]),
    "SimPy queue": (Staffing, ["replay"]),
}


def learner():
    def seconds(algorithm, **options):
        model, started = algorithm("MlpPolicy", "CartPole-v1", seed=FIRST_SEED, **options), time.perf_counter()
        model.learn(6144)
        return time.perf_counter() - started

    as_ppo = partial(seconds, HybridGRPO, group_size=1, scale_observations=False, normalize_value=False, **PPO_SETTINGS)
    runs = {"SB3": partial(seconds, PPO)} | {name: partial(as_ppo, learner=name) for name in ("fused", "autograd")}
    times = fastest(runs, 3)
    print_table(["PPO on CartPole-v1", "Times as fast"], [[name, f"{times['SB3'] / times[name]:.1f}"] for name in runs])


def bare_step(make, steps=2000):
    """Seconds for a step of the env without any wrapper."""
    env, spent = make().unwrapped, 0.0
    env.reset(seed=0)
    env.action_space.seed(0)
    for action in [env.action_space.sample() for _ in range(steps)]:
        started = time.perf_counter()
        terminated = any(env.step(action)[2:4])
        spent += time.perf_counter() - started
        if terminated:
            env.reset()
    return spent / steps


class Learned(BaseCallback):
    steps = 0

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.steps += len(self.model.rollout_buffer.returns)


def branch_timer(make, simulator, warm_up, timesteps=320):
    """A function that gives the seconds of a branch's step, without the policy's."""
    model = HybridGRPO("MlpPolicy", make(), simulator=simulator, seed=FIRST_SEED).learn(warm_up)

    def measure():
        with timing((BranchCollector, "finish"), (RowActor, "__call__")) as spent:
            model.learn(timesteps, learned := Learned(), reset_num_timesteps=False)
        return (spent[BranchCollector] - spent[RowActor]) / (learned.steps - timesteps)

    return measure


def branching():
    rows = []
    for name, (make, simulators) in ENVS.items():
        # LunarLander's episodes are long only once it has learnt to fly.
        timers = {each: branch_timer(make, each, 3000 if "Lunar" in name else 400) for each in simulators}
        times = fastest(timers | {"bare": partial(bare_step, make)}, 3)
        ratios = (f"{times[each] / times['bare']:.1f}" if each in times else "" for each in ("snapshot", "replay"))
        rows.append([name, f"{times['bare'] * 1e6:.0f}", *ratios])
    print_table(["Env", "µs a bare step", "Bare steps for a branch's: snapshots", "Replay"], rows)


def batched_model():
    def seconds(simulator):
        model = HybridGRPO("MlpPolicy", "LostSales-v0", learn_from="first_action", simulator=simulator, seed=FIRST_SEED)
        started = time.perf_counter()
        model.learn(320)
        return time.perf_counter() - started

    batched = FunctionSimulator(gym.make("LostSales-v0").unwrapped.model)
    times = fastest({"snapshots": partial(seconds, "snapshot"), "function": partial(seconds, batched)}, 3)
    print(f"\nLostSales-v0 trains {times['snapshots'] / times['function']:.1f} times as fast through its batched model.")


if __name__ == "__main__":
    with limited_threads():
        run_parts(learner, branching, batched_model)
