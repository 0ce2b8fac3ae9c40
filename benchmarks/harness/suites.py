"""The tasks behind docs/results.md, and who runs on each."""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym

from benchmarks.harness import lost_sales
from benchmarks.harness.measuring import zoo_entry
from examples import job_shop
from sb3_hybrid_grpo.compare import Variant

OURS, PPO, OFF_POLICY = "HybridGRPO", "PPO", "SAC or DQN"
ABLATIONS = {
    "no groups": {"group_size": 1},
    "the paper's form": {"advantage": "paper", "group_size": 5, "reward_transform": "tanh"},
}
# SAC, DQN and the ablations get fewer runs, to keep the whole within its hours.
SECONDS, FEWER_SEEDS = 45, 3
# The zoo's SAC acts at random for 10,000 steps on MuJoCo, which suits runs of a million.
LEARNING_STARTS = 1000

gym.register("Aircraft-v0", "benchmarks.harness.engineering:aircraft")
gym.register("Reactor-v0", "benchmarks.harness.engineering:reactor")
gym.register("Network-v0", "benchmarks.harness.engineering:network")
gym.register("Staffing-v0", "examples.simpy_queue:Staffing")
gym.register("JobShop-v0", "examples.job_shop:JobShop")


def gap(model):
    return {"% over the optimum": lost_sales.percent_over_optimum(model)}


def makespan(model):
    return {"makespan": job_shop.makespan(job_shop.policy_of(model))}


class Task(NamedTuple):
    title: str
    env: str
    off_policy: str | None  # the one that takes its actions
    episodes: tuple[int, int]  # of a point of the curve, and of the final score
    steps: int | None = None  # of the runs at equal steps
    metrics: Callable | None = None
    masked: bool = False
    ablated: bool = False

    def ours(self, name=OURS, seeds=None, **params):
        """With the constructor's defaults, and not the shipped entry."""
        return Variant(name, "hybrid_grpo", params | ({"use_masking": True} if self.masked else {}), conf={}, seeds=seeds)

    def rivals(self):
        """Without an entry in the zoo they get VecNormalize, but for the job shop, whose observations lie in [0, 1]."""
        entry = zoo_entry("ppo", self.env) or {"normalize": not self.masked}
        rivals = [Variant(PPO, "maskable_ppo" if self.masked else "ppo", conf={"default": entry})]
        if self.off_policy:
            entry = zoo_entry(self.off_policy, self.env) or {"normalize": {"norm_obs": True, "norm_reward": False}}
            entry |= {"learning_starts": min(entry.get("learning_starts", 100), LEARNING_STARTS)}
            rivals.append(Variant(OFF_POLICY, self.off_policy, conf={"default": entry}, seeds=FEWER_SEEDS))
        return rivals

    def at_equal_seconds(self):
        ablations = [self.ours(name, FEWER_SEEDS, **params) for name, params in ABLATIONS.items() if self.ablated]
        return {"algos": [*self.rivals(), self.ours(), *ablations], "seconds": SECONDS}

    def at_equal_steps(self):
        return {"algos": [*self.rivals(), self.ours()], "simulator_steps": self.steps}


TASKS = [
    Task("Aircraft", "Aircraft-v0", "sac", (3, 20), 30_000),
    Task("Reactor", "Reactor-v0", "sac", (4, 40), 10_000),
    Task("Mobile network", "Network-v0", None, (2, 20), 15_000),
    Task("LunarLander-v3", "LunarLander-v3", "dqn", (4, 40), 30_000, ablated=True),
    Task("HalfCheetah-v5", "HalfCheetah-v5", "sac", (2, 10), 30_000),
    Task("Hopper-v5", "Hopper-v5", "sac", (3, 10)),
    Task("LostSales-v0", "LostSales-v0", "dqn", (4, 4), 20_000, metrics=gap, ablated=True),
    Task("SimPy queue", "Staffing-v0", "dqn", (10, 40)),
    Task("Job shop ta01", "JobShop-v0", None, (1, 1), metrics=makespan, masked=True),
]
