"""A job that began with the clone of one controller does not go on for another."""

from pathlib import Path

import numpy as np
import pytest

from sb3_hybrid_grpo import HybridGRPO, OptionError, cli
from tests.run.plants import Plant, go_on, new


def clone(gain, seed=0, model=None):
    return (model or new(Plant(), seed)).imitate(lambda observation: np.clip(gain * observation, -1, 1), simulator_steps=200)


@pytest.mark.parametrize("seed, other_gain", [(0, -2.9), (None, 3)])
def test_another_controller_is_refused_and_the_same_one_goes_on(tmp_path, seed, other_gain):
    go_on(clone(-3, seed), tmp_path)
    with pytest.raises(OptionError, match="clone of another controller"):
        go_on(clone(other_gain, seed), tmp_path)
    assert [go_on(clone(-3, seed), tmp_path), go_on(new(Plant(), seed), tmp_path)] == [20, 30]


def test_a_seeded_job_goes_on_though_its_env_has_a_generator_without_a_seed(tmp_path):
    class Windy(Plant):
        def __init__(self):
            super().__init__()
            self.rng = np.random.default_rng()

        def noise(self):
            return self.rng.normal(0, 0.02)

    assert [go_on(clone(-3, model=new(Windy())), tmp_path) for _ in range(2)] == [10, 20]


def test_a_model_that_imitates_anew_is_refused_and_one_that_only_goes_on_is_not(tmp_path):
    go_on(model := clone(3), tmp_path)
    assert [go_on(model, tmp_path), go_on(HybridGRPO.load(tmp_path / "checkpoint.zip", Plant()), tmp_path)] == [20, 30]
    with pytest.raises(OptionError, match="clone of another controller"):
        go_on(clone(-3, model=model), tmp_path)


def test_a_job_that_began_from_nothing_takes_no_clone(tmp_path):
    go_on(new(Plant()), tmp_path)
    with pytest.raises(OptionError, match="began with no controller"):
        go_on(clone(-3), tmp_path)


def test_other_trained_weights_are_not_replaced_in_silence(tmp_path):
    go_on(new(Plant()).learn(8), tmp_path)
    with pytest.warns(UserWarning, match="began from other weights"):
        go_on(new(Plant()).learn(16), tmp_path)


def test_an_entrys_controller_is_known_by_its_code(project, monkeypatch):
    def train(code):
        Path("edited_rule.py").write_text(f"def rule(observation):\n    return {code}\n")
        cli.main("train --algo grpo --env my_envs:Guess-v0 -conf mine.yml --eval-freq -1 --verbose 0 --checkpoint job".split())

    monkeypatch.setattr("sys.argv", [])
    Path("mine.yml").write_text("Guess-v0:\n  imitate: edited_rule.rule\n  imitation_steps: 50\n  simulator_steps: 150\n")
    train("0")
    with pytest.warns(UserWarning, match="has finished"):
        train("0  # the same")
    with pytest.raises(SystemExit, match="controller's module differs"):
        train("int(observation[0] > 0)")
