"""The tasks behind docs/results.md, and who runs on each."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from benchmarks.harness import THRESHOLDS, lost_sales
from benchmarks.harness.measuring import zoo_entry
from examples import job_shop
from sb3_hybrid_grpo.compare import Variant

OURS, PPO = "HybridGRPO", "PPO"
ABLATIONS = {
    "no groups": {"group_size": 1},
    "first action only": {"learn_from": "first_action"},
    "no scaling": {"scale_observations": False, "normalize_value": False},
    "the paper's form": {"advantage": "paper", "group_size": 5, "reward_transform": "tanh"},
}


def breakout(**_):
    """MinAtar shows 10 by 10 by 4 flags, which is too small for SB3's CNN."""
    from minatar.gym import BaseEnv

    env = gym.wrappers.FlattenObservation(BaseEnv("breakout", use_minimal_action_set=True))
    return gym.wrappers.DtypeObservation(env, np.float32)


gym.register("Staffing-v0", "examples.simpy_queue:Staffing")
gym.register("JobShop-v0", "examples.job_shop:JobShop")
gym.register("MinAtarBreakout-v0", "benchmarks.harness.suites:breakout", max_episode_steps=1000)


def gap(model):
    return {"% over the optimum": lost_sales.percent_over_optimum(model)}


def makespan(model):
    return {"makespan": job_shop.makespan(job_shop.policy_of(model))}


def ours(name=OURS, **params):
    """With the constructor's defaults, and not the shipped entry."""
    return Variant(name, "hybrid_grpo", params, conf={})


def theirs(algo, env_id):
    """The off-policy algorithms get fewer runs, to keep the whole within its hours."""
    entry = zoo_entry(algo, env_id)
    return Variant(algo.upper(), algo, conf={"default": entry}, seeds=None if algo == "ppo" else 3)


class Task(NamedTuple):
    title: str
    env: str
    seconds: int
    algos: list[Variant]
    protocol: dict[str, Any]  # further arguments of compare


def task(title, env, seconds, off_policy, *more, **protocol):
    return Task(title, env, seconds, [theirs("ppo", env), ours(), theirs(off_policy, env), *more], protocol)


def classic(env):
    episode_groups = [Variant(name, name.lower(), seeds=3) for name in ("GRPO", "MaxRL")]
    off_policy = "sac" if env in ("Pendulum-v1", "MountainCarContinuous-v0") else "dqn"
    return task(f"{env} (built in)", env, 15, off_policy, *episode_groups, thresholds={env: THRESHOLDS[env]})


LONG_EPISODES = {"curve_episodes": 4, "eval_episodes": 20}
ABLATED = [ours(name, **params) for name, params in ABLATIONS.items()]
MASKED = [Variant(PPO, "maskable_ppo", conf={}), ours(use_masking=True)]
TASKS = [
    task("LunarLander-v3", "LunarLander-v3", 60, "dqn", *ABLATED, curve_episodes=4, eval_episodes=40),
    task("BipedalWalker-v3", "BipedalWalker-v3", 120, "sac", **LONG_EPISODES),
    task("Hopper-v5", "Hopper-v5", 60, "sac", **LONG_EPISODES),
    task("HalfCheetah-v5", "HalfCheetah-v5", 60, "sac", *ABLATED, **LONG_EPISODES),
    task("Ant-v5", "Ant-v5", 120, "sac", **LONG_EPISODES),
    task("LostSales-v0", "LostSales-v0", 30, "dqn", *ABLATED, metrics=gap, **LONG_EPISODES),
    task("SimPy queue", "Staffing-v0", 30, "dqn", curve_episodes=10),
    task("Maze-v0", "Maze-v0", 60, "dqn", Variant("MaxRL", "maxrl"), stochastic=True, curve_episodes=100, eval_episodes=1000),
    Task("Job shop ta01", "JobShop-v0", 60, MASKED, {"metrics": makespan, "curve_episodes": 1, "eval_episodes": 1}),
    # No default was tuned on these two.
    task("dm_control finger-spin", "shimmy:dm_control/finger-spin-v0", 60, "sac", curve_episodes=2, eval_episodes=10),
    task("MinAtar Breakout", "MinAtarBreakout-v0", 60, "dqn"),
    *map(classic, THRESHOLDS),
]
