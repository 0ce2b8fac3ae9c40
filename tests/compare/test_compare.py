import csv
import dataclasses
import io
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gymnasium as gym
import pandas as pd
import psutil
import pytest
from markdown_it import MarkdownIt

from sb3_hybrid_grpo import HybridGRPO, cli
from sb3_hybrid_grpo.compare import Comparison, Variant, compare, jobs, store, training
from tests.comparison_helpers import SHORT, job_of, stamps, troubled, wait_for


def test_the_command_compares_a_users_env_file_and_variants(project, capsys):
    Path("mine.yml").write_text("Guess-v0:\n  n_steps: 32\n  batch_size: 32\n  learning_rate: 3e-3\n  normalize: true\n")
    command = "compare --env Guess-v0 --gym-packages my_envs --algo ppo --conf mine.yml --seeds 3 -n 600 --jobs 1 --out out"
    command += " --keep-models"
    variants = "--variant short hybrid_grpo learn_from:first_action branch_steps:1"
    variants += " --variant frozen grpo defaults learning_rate:0 n_steps:100 scale_observations:false"
    cli.main(f"{command} {variants}".split())
    assert "9/9" in capsys.readouterr().err

    runs = pd.read_csv("out/runs.csv").groupby("variant")
    assert runs.size().to_dict() == {"ppo": 3, "short": 3, "frozen": 3}
    assert runs.score.min()["short"] > 4.5 and runs.timesteps_to_threshold.count()["short"] == 3
    # A state, and three from the pool, each with two one-step branches.
    assert 7 * 640 < runs.simulator_steps.max()["short"] <= 9 * 640 + 5 and runs.simulator_steps.max()["ppo"] == 608
    frozen = pd.read_csv("out/curves.csv").query("variant == 'frozen'").groupby("seed").score
    assert (frozen.nunique() == 1).all() and (frozen.size() > 2).all()

    assert HybridGRPO.load(Comparison("out").models["Guess-v0", "short", 2]).branch_steps == 1

    report = Path("out/report.md").read_text()
    assert "learning_rate: 0.003" in report and "| short | 3 of 3 | 3 of 3 |" in report
    images = [word.partition("](")[2][:-1] for word in report.splitlines() if word.startswith("![")]
    assert len(images) == 2 and all(Path("out", image).read_bytes().startswith(b"\x89PNG") for image in images)


@pytest.mark.parametrize(
    ("trouble", "message"), [("raise", "server is down"), pytest.param("crash", "process died", marks=pytest.mark.slow)]
)
def test_a_failed_run_loses_no_other_and_is_tried_again(project, monkeypatch, trouble, message):
    def run():
        return compare("my_envs:Guess-v0", variant, seeds=3, out="out", jobs=1)

    monkeypatch.setattr("sb3_hybrid_grpo.compare.executors.RETRIES", 1)  # Each one imports torch again.
    variant = troubled(trouble, project / "gate")
    with pytest.warns(UserWarning, match="1 of 3 runs failed"):
        first = run()
    assert list(first.runs.seed) == [0, 2] and message in first.failures["Guess-v0", trouble, 1]
    assert message in Path("out/report.md").read_text()
    (project / "gate").unlink()
    second = run()
    assert not second.failures and second.runs.query("seed != 1").seconds.tolist() == first.runs.seconds.tolist()


@pytest.mark.slow
def test_a_repeat_that_fails_leaves_the_finished_run(project):
    def run(**options):
        return compare("my_envs:Guess-v0", variant, seeds=1, first_seed=1, out="out", jobs=1, **options)

    variant = troubled("raise", project / "gate")
    (project / "gate").unlink()
    first = run()
    (project / "gate").touch()
    with pytest.warns(UserWarning, match="1 of 1 runs failed"):
        run(keep_models=True)
    pd.testing.assert_frame_equal(run().runs, first.runs)


@pytest.mark.slow
def test_a_killed_comparison_goes_on_where_it_stopped(project):
    (project / "gate").touch()
    variant = ["--variant", "a", "hybrid_grpo", "branch_steps:2", "env_kwargs:{trouble: wait, gate: gate}"]
    arguments = [*"compare --env my_envs:Guess-v0 --seeds 3 -n 320 --jobs 1 --out out".split(), *variant]
    with subprocess.Popen([sys.executable, "-m", "sb3_hybrid_grpo", *arguments]) as process:
        try:
            wait_for(lambda: Path("gate.pids").exists() and Path("gate.pids").read_text())
            worker = psutil.Process(int(Path("gate.pids").read_text()))
            with pytest.raises(SystemExit, match="Another comparison is running"):
                cli.main(arguments)
        finally:
            process.kill()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    before = stamps("out")
    cli.main(["compare", "--out", "out"])
    assert len(before) == 1 and "2 of 3 runs have not ended" in Path("out/report.md").read_text()

    (project / "gate").unlink()
    cli.main(arguments)
    assert before.items() < stamps("out").items() and list(Comparison("out").runs.seed) == [0, 1, 2]


def test_a_run_goes_on_from_its_checkpoint_and_its_model_is_kept(project):
    def stop_once(hook):
        if hook.num_timesteps == 300:
            raise KeyboardInterrupt

    job = job_of(Variant("a", "hybrid_grpo", SHORT | {"n_timesteps": 640}))
    job = dataclasses.replace(job, checkpoint=project / "job", keep_model=True)
    with (
        pytest.raises(KeyboardInterrupt),
        mock.patch.object(training.CurveCallback, "_on_step", lambda self: stop_once(self) or True),
    ):
        training.train(job)
    earlier, outcome = json.loads((project / "job" / "curve.json").read_text()), training.train(job)
    assert [list(point.values()) for point in outcome["curve"][:2]] == earlier and outcome["curve"][-1]["timesteps"] == 684
    assert HybridGRPO.load(io.BytesIO(outcome["files"][".zip"])).num_timesteps == 684


NAMES = [
    "=1+1",
    "a | b",
    "<img src=x>",
    "[link](http://localhost)",
    "$\\frac$",
    "../../up",
    "_hidden_",
    "two\nlines",
    "Ünï, *x*",
]


def test_names_stay_plain_text(project):
    gym.register("up/..-v0", "my_envs:Guess", max_episode_steps=5)
    variants = [Variant(name, "hybrid_grpo", SHORT) for name in NAMES]
    result = compare("up/..-v0", variants, seeds=1, out="deep/out", metrics=lambda model: {"@n": model.n_steps, "score": 7})
    assert list(result.runs.variant) == NAMES and len(stamps("deep/out")) == 1
    assert set(result.runs["@n"]) == {64} and set(result.runs.metric_score) == {7}

    with open("deep/out/runs.csv", encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert [row[1] for row in rows] == ["'=1+1", *NAMES[1:-2], "two lines", NAMES[-1]] and "'@n" in header
    assert header[0] == "env" and Path("deep/out/curves.csv").read_bytes().startswith(b"env,")  # No byte order mark.
    tokens = MarkdownIt().enable("table").parse(Path("deep/out/report.md").read_text(encoding="utf-8"))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} <= {"text", "image", "softbreak"}
    assert {name.replace("\n", " ") for name in NAMES} <= {child.content for child in inline}
    assert {path.parent for path in project.rglob("*.png")} == {project / "deep/out"}


@pytest.mark.parametrize("scores, reached, stayed", [([9, 0, 9, 9], 1, 3), ([0, 9, 9, 0], 2, -1), ([9, 9, 9, 9], 1, 1)])
def test_reaching_the_threshold_is_told_from_staying_there(project, scores, reached, stayed):
    job = job_of(Variant("a", "grpo"))
    curve = [training.Point(step, step, step, score)._asdict() for step, score in enumerate([9, *scores])]
    store.start(Path("out"), {jobs.Label("Guess-v0", "a", 0): job}, {"Guess-v0": 5}, {})
    store.keep(Path("out"), job, {"score": 9, "curve": curve, "metrics": {}})
    run = Comparison("out").runs.fillna(-1).iloc[0]
    assert (run.seconds_to_threshold, run.seconds_to_stay) == (reached, stayed)


def test_an_untrained_policy_has_not_reached_the_threshold_and_dropped_runs_are_named(project):
    curve = [training.Point(steps, steps, steps / 100, score)._asdict() for steps, score in ((0, 5), (64, 2), (128, 5))]
    job = job_of(Variant("a", "grpo"))
    store.start(Path("out"), {jobs.Label("Guess-v0", "a", 0): job}, {"Guess-v0": 4.5}, {})
    store.keep(Path("out"), job, {"score": 5, "curve": curve, "metrics": {}})
    assert Comparison("out").runs.timesteps_to_threshold[0] == 128
    with pytest.warns(UserWarning, match="no longer shows a on Guess-v0"):
        store.start(Path("out"), {jobs.Label("Guess-v0", "b", 0): job_of(Variant("b", "maxrl"))}, {}, {})
