import time
from pathlib import Path

from sb3_hybrid_grpo.compare import Variant, jobs

SHORT = {"n_timesteps": 320, "learn_from": "first_action", "n_steps": 64, "branch_steps": 2}


def troubled(trouble, gate):
    gate.touch()
    return Variant(trouble, "hybrid_grpo", SHORT | {"env_kwargs": {"trouble": trouble, "gate": str(gate)}})


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).glob("runs/*.json")}


def job_of(variant, env="my_envs:Guess-v0", timesteps=None, **protocol):
    settings = {"eval_episodes": 10, "curve_episodes": 5, "metrics": None} | protocol
    (job,) = jobs.plan(jobs.find_specs([env]), [variant], 1, 0, {"n_timesteps": timesteps}, jobs.Protocol(**settings)).values()
    return job
