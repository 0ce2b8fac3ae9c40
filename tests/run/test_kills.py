"""A job that is killed outright, again and again, still ends whole."""

import subprocess
import sys
import time

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_hybrid_grpo import HybridGRPO

KILLS, STEPS = 10, 15_000
# With a checkpoint after every update, many of the kills fall while one is being written.
JOB = f"""
import sys
from sb3_hybrid_grpo import HybridGRPO
model = HybridGRPO("MlpPolicy", "Pendulum-v1", seed=0)
model.learn(simulator_steps={STEPS}, checkpoint=sys.argv[1], checkpoint_seconds=0)
"""


def written_at(path):
    return path.stat().st_mtime_ns if path.exists() else None


def wait_for_a_write(path, job):
    before = written_at(path)
    while written_at(path) == before and job.poll() is None:
        time.sleep(0.01)


@pytest.mark.slow
def test_each_kill_leaves_a_whole_checkpoint_and_the_job_learns_all_the_same(tmp_path):
    command, path, reached = [sys.executable, "-c", JOB, tmp_path], tmp_path / "checkpoint.zip", [0]
    for delay in np.random.default_rng(0).uniform(0, 0.5, KILLS):
        with subprocess.Popen(command) as job:
            for _ in ("as it starts", "after an update"):
                wait_for_a_write(path, job)
            time.sleep(delay)
            job.kill()
        reached.append(HybridGRPO.load(path).num_simulator_steps)
    assert (np.diff(reached) > 0).all() and reached[-1] < STEPS

    subprocess.run(command, check=True)
    model = HybridGRPO.load(path)
    assert STEPS <= model.num_simulator_steps <= 1.05 * STEPS
    assert evaluate_policy(model, make_vec_env("Pendulum-v1", 10, seed=0), 50)[0] > -250
    assert {each.name for each in tmp_path.iterdir()} <= {path.name, ".lock"}
