"""The one-liner on other people's simulators, and on a walk whose goal is hidden in four ways: short runs, one seed each."""

import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.harness import FIRST_SEED, walks
from benchmarks.harness.measuring import hardware, print_table
from examples.simpy_queue import Staffing
from sb3_hybrid_grpo import HybridGRPO, check_branching
from sb3_hybrid_grpo.compare.jobs import EVALUATION_SEED
from sb3_hybrid_grpo.policies import policy_for
from sb3_hybrid_grpo.recipes.hybrid import DEFAULT_TIMESTEPS


def reactor():
    """pcgym's stirred tank, with one change of the set point."""
    from pcgym import make_env

    bounds = {"o_space": ([0.7, 300, 0.8], [1, 350, 0.9]), "a_space": ([295], [302])}
    settings = {name: {"low": np.float32(low), "high": np.float32(high)} for name, (low, high) in bounds.items()}
    task = {"model": "cstr", "N": 60, "tsim": 26, "SP": {"Ca": [0.85] * 30 + [0.9] * 30}, "x0": np.array([0.8, 330, 0.8])}
    return make_env(settings | task | {"r_scale": {"Ca": 1e3}, "normalise_a": True, "normalise_o": True})


def plain(make):
    return partial(make_vec_env, partial(gym.make, make) if isinstance(make, str) else make)


# How to make each, its simulator steps, and the episodes of an evaluation.
RUNS = {
    **{each.__name__: (plain(each), 130_000, 50) for each in (walks.Walk, *walks.Walk.__subclasses__())},
    "SimPy queue": (plain(Staffing), 120_000, 20),
    **{
        f"dm_control {task}": (plain(f"shimmy:dm_control/{task}-v0"), 100_000, 4)
        for task in ("pendulum-swingup", "reacher-easy", "cheetah-run")
    },
    "panda-gym PandaReachDense-v3": (plain("panda_gym:PandaReachDense-v3"), 30_000, 20),
    "pcgym cstr": (plain(reactor), 20_000, 1),
    "Atari Breakout": (lambda seed: VecFrameStack(make_atari_env("ale_py:BreakoutNoFrameskip-v4", seed=seed), 4), 10_000, 3),
}


def row(name):
    make, steps, episodes = RUNS[name]

    def score():
        venv = model._wrap_env(make(seed=EVALUATION_SEED))
        return f"{evaluate_policy(model, venv, episodes, deterministic='Atari' not in name)[0]:.1f}"

    report, venv = check_branching(make(seed=FIRST_SEED)), make(seed=FIRST_SEED)
    model = HybridGRPO(policy_for(venv.observation_space), venv, seed=FIRST_SEED)
    before, started = score(), time.perf_counter()
    model.learn(simulator_steps=steps)
    seconds = time.perf_counter() - started
    foretold = f"{report.run_seconds * model.num_timesteps / DEFAULT_TIMESTEPS:.0f}" if report.run_seconds else ""
    return [name, report.method, f"{model.num_simulator_steps:,}", f"{seconds:.0f}", foretold, before, score()]


if __name__ == "__main__":
    print(hardware())
    header = ["Env", "Way", "Simulator steps", "Seconds", "As the check foretold", "Return before", "After"]
    print_table(header, [row(name) for name in sys.argv[1:] or RUNS])
