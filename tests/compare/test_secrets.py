"""A comparison's files hold nothing of what its envs, wrappers and functions were given."""

import importlib
import json
from pathlib import Path

import cloudpickle
import gymnasium as gym
import pytest

from sb3_hybrid_grpo.compare import Variant, compare, executors
from tests.comparison_helpers import SHORT, stamps


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    def run(jobs, _):
        return ((job, executors._attempt(cloudpickle.dumps(job))) for job in jobs)

    monkeypatch.setattr(executors, "run_locally", run)


def test_no_file_holds_a_secret_and_the_runs_are_still_told_apart(project):
    def run(out):
        compare("my_envs:Guess-v0", variants, seeds=1, out=out, eval_episodes=2, curve_episodes=1, metrics=metrics)
        return stamps(out)

    def metrics(model, key="secret of a function"):
        return {}

    quick = SHORT | {"n_timesteps": 64}
    wrapped = quick | {"env_wrapper": [{"gymnasium.wrappers.ClipReward": {"max_reward": 90417733}}]}
    variants = [
        Variant("a", "hybrid_grpo", wrapped | {"env_kwargs": {"gate": "secret text"}}),
        Variant("b", "hybrid_grpo", quick | {"env_kwargs": {"gate": {"secret key": 90417733}}}),
        Variant("misspelt", "hybrid_grpo", quick | {"env_kwargs": {"gat": "secret in an error"}}),
    ]
    importlib.import_module("my_envs")
    gym.spec("Guess-v0").kwargs["gate"] = "registered secret"
    with pytest.warns(UserWarning, match="1 of 3 runs failed"):
        first = run("out")
    text = "".join(path.read_text() for path in Path("out").rglob("*") if path.suffix in (".json", ".md", ".csv"))
    text = text.replace(json.dumps(str(project))[1:-1], "")
    assert "secret" not in text and "90417733" not in text and "ClipReward" in text
    assert "different `env_kwargs`" in Path("out/report.md").read_text()

    variants.pop()
    assert run("out") == {name: stamp for name, stamp in first.items() if not name.endswith(".failed.json")}
    assert not run("elsewhere").keys() & first.keys()
