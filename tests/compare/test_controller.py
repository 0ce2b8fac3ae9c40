"""A user's controller beside the runs."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_hybrid_grpo import cli
from sb3_hybrid_grpo.compare import Comparison, Variant, compare, executors, plots, store, training
from sb3_hybrid_grpo.errors import OptionError
from tests.comparison_helpers import stamps
from tests.evidence.heater import PI, by_hand


@pytest.mark.slow
def test_a_clone_of_the_controller_gains_nothing_on_the_same_episodes(project):
    command = "compare --env my_envs:Guess-v0 --variant clone hybrid_grpo imitate:my_envs.always_one learning_rate:0"
    command += (
        " --controller my_envs.always_one --seeds 2 --simulator-steps 300 --eval-episodes 30 --curve-episodes 4 --out out"
    )
    cli.main(command.split())

    env, expected = gym.make("my_envs:Guess-v0"), []
    for episode in range(30):
        env.reset(seed=1_000_000 + episode)
        expected.append(sum(env.step(1)[1] for _ in range(5)))
    assert Comparison("out").controller_returns["Guess-v0"] == pytest.approx(expected, abs=1e-5) and np.std(expected) > 0.5
    # The curve has the clone before it trains, and on the episodes of the controller's line.
    clones = Comparison("out").curves.query("timesteps == 0 and simulator_steps > 0").score.tolist()
    assert clones == pytest.approx([store.read(Path("out")).controller_level("Guess-v0")] * 2) != [np.mean(expected)] * 2
    report = Path("out/report.md").read_text()
    assert "| Gain over controller |" in report and "| 0 (0 to 0) |" in report
    assert f"| controller |  | {np.mean(expected):.4g} |" in report

    before = stamps("out")
    cli.main(command.replace("--controller my_envs.always_one", "--controller Guess-v0=my_envs.by_sign").split())
    assert stamps("out").items() > before.items() and min(Comparison("out").controller_returns["Guess-v0"]) >= 5
    figure = plots.curves_figure("Guess-v0", Comparison("out").curves, ["clone"], None, 5.0)
    assert all(list(axes.lines[-1].get_ydata()) == [5, 5] for axes in figure.axes)
    assert figure.legends[0].get_texts()[-1].get_text() == "controller"


def test_a_controller_that_fails_loses_no_run(project):
    options = {"out": "out", "seeds": 1, "timesteps": 16, "eval_episodes": 2, "jobs": 1, "progress_bar": False}
    variant = Variant("short", "hybrid_grpo", {"group_size": 1})
    with pytest.raises(OptionError, match="controller for Gues-v0"):
        compare("my_envs:Guess-v0", variant, controller={"Gues-v0": "my_envs.by_sign"}, **options)
    with pytest.warns(UserWarning, match="1 of 2 runs failed"):
        result = compare("my_envs:Guess-v0", variant, controller=lambda _: 0.5, **options)
    assert len(result.runs) == 1 and "not in Discrete(2)" in result.failures["Guess-v0", "controller", 0]


@pytest.fixture
def in_this_process(monkeypatch):
    """A worker takes seconds to start."""
    monkeypatch.setattr(executors, "run_locally", lambda jobs, _: ((job, training.train(job)) for job in jobs))


def test_a_tuned_controller_has_a_curve_and_all_have_costs(tmp_path, in_this_process):
    def run(*variants):
        options = {"seeds": 2, "eval_episodes": 5, "curve_episodes": 2, "progress_bar": False}
        return compare("tests.evidence.heater:Heater-v0", variants, controller=PI(kp=90), out=tmp_path, **options)

    plain = Variant("plain", "ppo", {"n_timesteps": 16, "n_steps": 16, "batch_size": 16}, conf={})
    params = {"controller": PI(), "tune": ["kp"], "correction": 0, "limits": {"overheat": 50}, "simulator_steps": 1200}
    assert "cost_overheat" not in run(plain).runs
    result = run(plain, Variant("tuned", "hybrid_grpo", params, conf={}))
    assert result.curves.query("variant == 'tuned' and seed == 0").timesteps.tolist()[:5] == [0, 256, 363, 513, 725]
    assert (result.runs.cost_overheat > 0).tolist() == [False, True] * 2  # So short a PPO does not heat.

    # This controller asks for more than 100%, which is clipped, and overshoots.
    returns, costs = np.mean([by_hand(PI(kp=90), 1_000_000 + episode) for episode in range(5)], axis=0)
    assert np.mean(result.controller_returns["Heater-v0"]) == pytest.approx(returns) and 0 < costs < 50
    report = (tmp_path / "report.md").read_text()
    assert "| Final score | overheat |" in report and f"| {costs:.3g}; 1 of 1 within 50 |" in report
    assert "; 2 of 2 within 50 |" in report and "| 0, never reported |" in report

    before = stamps(tmp_path)
    assert "| overheat |" not in run(plain).write_report().read_text() and stamps(tmp_path) == before
