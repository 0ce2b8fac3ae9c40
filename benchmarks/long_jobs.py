"""Jobs that look after themselves: killed again and again, and how true and how dear their curve is."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.harness import FIRST_SEED
from benchmarks.harness.measuring import hardware, print_table, timing
from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.compare.jobs import EVALUATION_SEED
from sb3_hybrid_grpo.evaluation import own_random_numbers
from sb3_hybrid_grpo.run.curve import REWARD
from sb3_hybrid_grpo.run.run import Run

KILLS, STEPS = 20, 300_000
JOB = f"""
import sys
from sb3_hybrid_grpo import HybridGRPO
model = HybridGRPO("MlpPolicy", "Pendulum-v1", simulator="snapshot", seed={FIRST_SEED})
print(flush=True)
model.learn(simulator_steps={STEPS}, checkpoint=sys.argv[1], checkpoint_seconds=0)
"""


def score(model, env_id, episodes):
    with own_random_numbers(model, EVALUATION_SEED):
        return evaluate_policy(model, make_vec_env(env_id, 10, EVALUATION_SEED), episodes)


def job(folder, kill_after=None):
    """:return: its seconds, from when the model was built"""
    with subprocess.Popen([sys.executable, "-c", JOB, folder], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        started = time.perf_counter()
        if kill_after is not None:
            time.sleep(kill_after)
            process.kill()
    assert process.returncode == (0 if kill_after is None else -9)
    return time.perf_counter() - started


def killed(scratch):
    """With a checkpoint after every update, many of the kills fall while one is being written."""
    seconds, rows = job(scratch / "unbroken"), []
    for share in np.random.default_rng(FIRST_SEED).uniform(0, 1.6 / KILLS, KILLS):
        job(scratch / "killed", share * seconds)
    resumed_at = HybridGRPO.load(scratch / "killed" / "checkpoint.zip").num_simulator_steps
    job(scratch / "killed")
    for name, start in (("unbroken", 0), ("killed", resumed_at)):
        model = HybridGRPO.load(scratch / name / "checkpoint.zip")
        files = ", ".join(sorted(path.name for path in (scratch / name).iterdir()))
        final = score(model, "Pendulum-v1", 100)[0]
        rows.append([name, f"{start:,}", f"{model.num_simulator_steps:,}", f"{final:.0f}", files])
    print_table([f"Pendulum-v1, {KILLS} kills", "Last start", "Simulator steps", "Return", "Files"], rows)


class Audit(BaseCallback):
    """Scores the policy again at each point of the curve."""

    def __init__(self, env_id):
        super().__init__()
        self.env_id, self.points, self.seconds = env_id, [], 0.0

    def _on_rollout_start(self):
        if REWARD in self.logger.name_to_value:
            started = time.perf_counter()
            self.points.append([self.logger.name_to_value[REWARD], *score(self.model, self.env_id, 20)])
            self.seconds += time.perf_counter() - started

    def _on_step(self):
        return True


def curves(folder):
    rows = []
    for env_id, episodes, budget in (("Pendulum-v1", 100, {}), ("LunarLander-v3", 5, {"simulator_steps": STEPS})):
        model = HybridGRPO("MlpPolicy", env_id, seed=FIRST_SEED, tensorboard_log=folder)
        audit, started = Audit(env_id), time.perf_counter()
        with timing((Run, "after_update")) as spent:
            model.learn(callback=audit, tb_log_name=env_id, **budget)
        share = spent[Run] / (time.perf_counter() - started - audit.seconds)
        curve, mean, std = np.transpose(audit.points)
        errors = np.abs(curve - mean) / (std * np.sqrt(1 / episodes + 1 / 20))
        rows.append([env_id, len(errors), f"{np.mean(errors < 2):.0%}", f"{errors.max():.1f}", f"{share:.1%}"])
    print_table(["", "Points", "Within 2 standard errors", "Worst, in those", "Share of the time"], rows)


if __name__ == "__main__":
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        killed(Path(scratch))
    curves("runs/bench/curves")
