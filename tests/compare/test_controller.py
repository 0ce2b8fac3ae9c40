"""A user's controller beside the runs."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_hybrid_grpo import cli
from sb3_hybrid_grpo.compare import Comparison, Variant, compare, plots, store
from sb3_hybrid_grpo.compare.statistics import paired_gain
from sb3_hybrid_grpo.errors import OptionError
from tests.comparison_helpers import stamps


@pytest.mark.slow
def test_a_clone_of_the_controller_gains_nothing_on_the_same_episodes(project):
    command = "compare --env my_envs:Guess-v0 --variant clone hybrid_grpo controller:my_envs.always_one learning_rate:0"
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
        result = compare("my_envs:Guess-v0", variant, controller=lambda _: 2, **options)
    assert len(result.runs) == 1 and "not in Discrete(2)" in result.failures["Guess-v0", "controller", 0]


def test_the_interval_is_paired_and_has_both_kinds_of_noise():
    rng = np.random.default_rng(0)
    luck, by_run, by_episode = 1000 * rng.normal(size=100), rng.normal(size=(100, 1)), rng.normal(size=100)
    assert paired_gain(np.tile(luck + 2, (5, 1)), luck) == pytest.approx((2, 2, 2))
    # The means of 100 standard normal numbers have a standard error of 0.1 each.
    _, low, high = paired_gain(luck + by_run + by_episode, luck)
    assert high - low == pytest.approx(2 * 1.96 * 0.1 * 2**0.5, rel=0.15)
