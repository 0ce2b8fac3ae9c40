"""What the benchmarks share."""

import platform
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch as th

from sb3_hybrid_grpo.compare.plain_text import markdown_table
from sb3_hybrid_grpo.compare.training import processor
from sb3_hybrid_grpo.zoo.entries import zoo_file
from sb3_hybrid_grpo.zoo.yaml_files import read_yaml

# Gymnasium's, except that it has none for Pendulum, and -110 for MountainCar.
THRESHOLDS = {
    "CartPole-v1": 475,
    "Pendulum-v1": -200,
    "Acrobot-v1": -100,
    "MountainCar-v0": -115,
    "MountainCarContinuous-v0": 90,
}
# No setting was chosen on the seeds that it is reported with.
FIRST_SEED = 200
# PPO's defaults, where HybridGRPO's differ.
PPO_SETTINGS = {"learning_rate": 3e-4, "n_steps": 2048, "n_epochs": 10, "ent_coef": 0.0}


def zoo_entry(algo, env_id):
    """The zoo has entries for version 4 of the MuJoCo tasks. An env that it does not know gets SB3's defaults."""
    return read_yaml(zoo_file(algo)).get(env_id.replace("-v5", "-v4"), {})


def print_table(header, rows):
    print("\n" + markdown_table(header, rows), flush=True)


def hardware():
    return f"{processor()}, Python {platform.python_version()}, torch {th.__version__}"


def fastest(measurements, rounds):
    """The lowest result of each function, which is the least disturbed. They take turns, so a slow spell falls on all."""
    results = [{name: measure() for name, measure in measurements.items()} for _ in range(rounds)]
    return {name: min(result[name] for result in results) for name in measurements}


@contextmanager
def timing(*methods):
    """Adds up the seconds in each (class, name of a method), by class."""
    spent = Counter()

    def timed(owner, original):
        def wrapper(*arguments):
            spent[owner] -= time.perf_counter()
            result = original(*arguments)
            spent[owner] += time.perf_counter()
            return result

        return wrapper

    with ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(mock.patch.object(owner, name, timed(owner, getattr(owner, name))))
        yield spent
