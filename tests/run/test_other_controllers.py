"""A job that began with the clone of one controller does not go on for another."""

from pathlib import Path

import numpy as np
import pytest

from sb3_hybrid_grpo import HybridGRPO, OptionError, cli
from tests.run.plants import Plant, go_on, new


def clone(gain, model=None):
    return (model or new(Plant())).imitate(lambda observation: np.clip(gain * observation, -1, 1), simulator_steps=200)


def unseeded(gain, luck, env=None):
    """As a script without a seed may make it, but the same each time that the test runs."""
    model = clone(gain, model=new(env or Plant(), luck))
    model.seed = None
    return model


def test_another_controller_is_refused_and_the_same_one_goes_on(tmp_path):
    go_on(clone(-3), tmp_path)
    with pytest.raises(OptionError, match="clone of another controller"):
        go_on(clone(-2.9), tmp_path)
    assert [go_on(clone(-3), tmp_path), go_on(new(Plant()), tmp_path)] == [20, 30]


def test_without_a_seed_a_clone_is_known_by_its_actions(tmp_path):
    go_on(unseeded(-3, luck=0), tmp_path)
    with pytest.raises(OptionError, match="clone of another controller"):
        go_on(unseeded(3, luck=1), tmp_path)
    assert [go_on(unseeded(-3, luck=2), tmp_path), go_on(new(Plant(), None), tmp_path)] == [20, 30]


def test_controllers_that_act_alike_at_the_start_of_an_episode_are_told_apart(tmp_path):
    class LateLoad(Plant):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.x = 0.0
            return np.float32([0]), {}

        def step(self, action):
            return super().step(action if self.time >= 40 else [0])

        def noise(self):
            return self.np_random.normal(0, 0.3) if self.time >= 40 else 0.0

    go_on(unseeded(-3, 0, LateLoad(length=80)), tmp_path)
    with pytest.raises(OptionError, match="clone of another controller"):
        go_on(unseeded(3, 1, LateLoad(length=80)), tmp_path)


def test_a_saved_clone_holds_none_of_its_examples_so_its_job_can_only_warn(tmp_path):
    def loaded(gain):
        unseeded(gain, luck=0).save(tmp_path / "clone")
        return HybridGRPO.load(tmp_path / "clone", Plant())

    go_on(model := loaded(-3), tmp_path / "job")
    assert model._cloned_states is None
    with pytest.warns(UserWarning, match="began from other weights"):
        go_on(loaded(3), tmp_path / "job")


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
