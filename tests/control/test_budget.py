"""One budget for tuning, correcting and the verdict, and what a run says of them."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.control.search import tuning_is_done
from tests.control.tasks import PID, PIDS_ERROR, Heater, by_itself, by_model, error_of
from tests.helpers import Hook, scalars


def model_on(env=None, **options):
    return HybridGRPO("MlpPolicy", env or Heater(), **{"controller": PID(), "tune": ["kp", "ki"], "seed": 0} | options)


def is_unchanged(model):
    return np.array_equal(by_model(model)[0], by_itself(PID())[0]) and model.tuned == {"kp": 0.5, "ki": 0.05}


@pytest.mark.parametrize(
    "gains, spent, is_done",
    [
        ([9], 0.1, False),
        ([0], 0.6, False),
        ([9, 6], 0.2, False),
        ([9, 6], 0.4, True),
        ([9, 1], 0.2, True),
        ([0, 0], 0.1, True),
    ],
)
def test_tuning_keeps_the_steps_while_it_gains(gains, spent, is_done):
    assert tuning_is_done(gains, spent) == is_done


def test_a_correction_that_fails_its_verdict_leaves_the_tuned_constants(monkeypatch):
    model = model_on(learning_rate=0)

    def spoil(hook):
        model.policy.action_net.bias.data[:] = 1

    # No look may warn of it.
    monkeypatch.setattr("sb3_hybrid_grpo.control.search.gives_way", lambda *_: False)
    model.learn(simulator_steps=3500, callback=Hook(rollout_end=spoil))
    assert model.n_updates and error_of(model) < PIDS_ERROR / 3
    assert np.array_equal(by_model(model)[0], by_itself(model.controller)[0])


def test_both_methods_and_the_verdict_fit_the_budget_and_show_beside_the_controller(tmp_path, capsys):
    env = Heater()
    model = model_on(env, tensorboard_log=tmp_path, verbose=1).learn(2500, progress_bar=True)
    assert error_of(model) < PIDS_ERROR / 4 and model.n_updates and 2200 < env.steps == model.num_simulator_steps <= 2500
    curves, shown = scalars(tmp_path / "HybridGRPO_1"), capsys.readouterr().out
    ours, theirs = ([value for _, value in curves[f"eval/{whose}_mean_reward"]] for whose in ("policy", "controller"))
    assert ours[0] == theirs[0] == theirs[-1] < ours[-1] and curves["verdict/gain"][0][1] > 200 and curves["tune/kp"]
    assert "tuning and correcting" in str(model.plan) and "the result had a mean return" in shown
    assert f", controller {theirs[0]:.5g}" in shown


def test_where_nothing_is_better_the_controller_comes_back_unchanged():
    model = model_on(gym.wrappers.TransformReward(Heater(), lambda reward: 1.0))
    with pytest.warns(UserWarning, match="no evidence of a gain. So the model acts as your controller, unchanged"):
        assert is_unchanged(model.learn(simulator_steps=1000))


@pytest.mark.parametrize("steps", [0, 10, 100, 300])
def test_so_it_does_from_a_run_that_is_too_short_for_a_verdict(steps):
    model = model_on()
    with pytest.warns(UserWarning, match="too few steps for a verdict.*unchanged"):
        assert is_unchanged(model.learn(simulator_steps=steps)) and model.num_simulator_steps <= 1.05 * steps + 1


def test_and_from_an_env_that_never_ends(monkeypatch):
    class Endless(Heater):
        def step(self, action):
            return *super().step(action)[:3], False, {}

    monkeypatch.setattr("sb3_hybrid_grpo.model.searching.LONGEST_EPISODE", 200)
    with pytest.warns(UserWarning, match="did not end. Wrap the env in a TimeLimit"):
        assert model_on(Endless()).learn(simulator_steps=5000).num_simulator_steps == 200


def test_a_callback_that_stops_the_run_leaves_the_controller_and_a_further_call_goes_on():
    model = model_on(correction=0)
    with pytest.warns(UserWarning, match="stopped the run before its verdict"):
        model.learn(simulator_steps=5000, callback=Hook(lambda hook: hook.num_timesteps < 1000))
    assert is_unchanged(model) and error_of(model.learn(simulator_steps=300, reset_num_timesteps=False)) < PIDS_ERROR / 3


@pytest.mark.filterwarnings("ignore:.*acts as your controller")
@pytest.mark.parametrize("piece", [100, 500])
def test_pieces_add_up_even_if_none_could_hold_a_verdict(piece, tmp_path):
    model = model_on(correction=0)
    for _ in range(2500 // piece):
        model.learn(simulator_steps=piece, reset_num_timesteps=False)
        if model.num_simulator_steps in range(1000, 1200):
            model.save(tmp_path / "model")
            model = HybridGRPO.load(tmp_path / "model", Heater())
    assert error_of(model) < PIDS_ERROR / 3 and model.num_simulator_steps <= 2500


def test_a_target_ends_the_run_early():
    model = model_on(correction=0).learn(simulator_steps=10_000, target_return=1800)
    assert error_of(model) < 220 and model.num_simulator_steps < 3000


def test_a_budget_in_seconds_holds_a_verdict_too():
    assert error_of(model_on(correction=0).learn(seconds=1.5)) < PIDS_ERROR
