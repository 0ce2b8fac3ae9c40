import re
import runpy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.options import ESTIMATORS
from tests.control.tasks import PID, Heater
from tests.toy_envs import Point

ROOT = Path(__file__).parent.parent
# .ci/install-test runs the quick start too.
LONG = ("fine_tune_ppo", "job_shop", "maxrl_pass_at_k", "quick_start", "simpy_queue")
EXAMPLES = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.slow] if path.stem in LONG else [])
    for path in sorted((ROOT / "examples").glob("*.py"))
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_improves_its_policy(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(example), "2000"])  # The long ones take their length from here.
    runpy.run_path(str(example), run_name="__main__")
    before, after = map(float, re.findall(r"(?:before|after): (\S+)", capsys.readouterr().out))
    assert after < 0.95 * before if example.stem == "job_shop" else after > before + abs(before) / 5
    if example.stem == "quick_start":
        assert (tmp_path / "runs/demo/oven.c").exists() and (tmp_path / "runs/demo/report/report.html").exists()
        assert list(tmp_path.glob("runs/demo/*/events.*"))


def names_after_running(page, **given):
    names = {"__name__": __name__, **given}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(code, names)
    return names


def test_the_readmes_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sb3_hybrid_grpo.estimators.hybrid.DEFAULT_TIMESTEPS", 256)
    monkeypatch.setattr("sb3_hybrid_grpo.plan.control.DEFAULT_STEPS", 2000)
    names = names_after_running("README.md", env=Heater(), pid=PID())
    assert names["model"].num_timesteps == 256
    assert names["better"].tuned["kp"] > PID().kp
    assert (tmp_path / "report" / "report.html").exists() and (tmp_path / "heater.c").exists()


@pytest.mark.slow
def test_the_tutorial_exports_a_result_that_beats_its_pid_within_the_limit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    names = names_after_running("docs/tutorial.md")
    report = names["report"]
    assert report.limits_met and report.gain_interval[0] > 0 and report.gain > 0.2 * abs(report.mean)
    assert names["total"] == pytest.approx(report.episodes.iloc[0]["return"], rel=1e-3)


@pytest.mark.slow
def test_the_notebook_runs_from_any_folder(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "own_env.ipynb", 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert re.search(r"degrees: \[2 \d 0\]", "".join(output.get("text", "") for output in outputs))
    assert any("image/png" in output.get("data", ()) for output in outputs) and not list(tmp_path.iterdir())


def test_the_language_models_notebook_runs_with_a_tiny_model(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cells = nbformat.read(ROOT / "examples" / "language_model.ipynb", 4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    exec(re.sub(r"MODEL, COMPLETIONS = .*", f"MODEL, COMPLETIONS = {tiny!r}, 32", code), {})
    assert "PeftModelForCausalLM" in capsys.readouterr().out


def test_the_estimator_of_the_architecture_page_learns():
    try:
        names_after_running("docs/architecture.md")
        model = HybridGRPO("MlpPolicy", Point(), learn_from="one_step", n_steps=200, seed=0).learn(3000)
    finally:
        ESTIMATORS.pop("one_step", None)
    assert Point.score(model) > Point.GOOD and model.num_simulator_steps == model.num_timesteps
