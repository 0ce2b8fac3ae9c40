"""Runs that end by seconds or by simulator steps."""

import time
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.utils import LinearSchedule

from sb3_hybrid_grpo import HybridGRPO, OptionError, cli
from sb3_hybrid_grpo.compare import Variant, training
from sb3_hybrid_grpo.run.budget import Budget
from sb3_hybrid_grpo.zoo.budgets import learn_within
from tests.comparison_helpers import job_of
from tests.helpers import ALGORITHMS, Hook, branches, every_step, small, weights
from tests.toy_envs import Scripted


@pytest.fixture
def slow_env(monkeypatch):
    """An env whose every step takes 1/128 s, on a clock that nothing else moves."""

    class Clock:
        now = 0.0

    def tick(env, action):
        Clock.now += 1 / 128
        return float(action), True, False

    monkeypatch.setattr("sb3_hybrid_grpo.run.budget.time", type("time", (), {"perf_counter": lambda: Clock.now}))
    return Scripted(tick)


def rates(model, **budget):
    seen = []
    model.learn(callback=Hook(rollout_start=lambda _: seen.append(model.policy.optimizer.param_groups[0]["lr"])), **budget)
    return seen[1:]


def test_simulator_steps_end_the_run_and_drive_the_schedules():
    model = every_step("Pendulum-v1", learning_rate="lin_0.004")
    assert rates(model, simulator_steps=4 * 264) == pytest.approx([0.003, 0.002, 0.001])
    assert (model.num_timesteps, model.num_simulator_steps) == (32, 4 * 264)
    assert model.learn(simulator_steps=1, reset_num_timesteps=False).num_simulator_steps == 5 * 264


@pytest.mark.parametrize("algorithm", ALGORITHMS[1:])
def test_without_branches_simulator_steps_are_timesteps(algorithm):
    assert_array_equal(
        weights(small(algorithm).learn(simulator_steps=300).policy), weights(small(algorithm).learn(300).policy)
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_seconds_end_the_run_and_drive_the_schedules(slow_env, algorithm):
    model = small(algorithm, slow_env, learning_rate="lin_0.008", group_size=1 if algorithm is HybridGRPO else 4)
    # The seconds last for 70.4 steps. The first 8 time the env, and a rollout has 16.
    assert rates(model, seconds=0.55) == pytest.approx([0.008 * (1 - steps / 70.4) for steps in (24, 40, 56)])
    assert (model.num_timesteps, model.num_simulator_steps) == (63, 71)


def test_a_model_saved_in_mid_run_goes_on_from_its_share_of_the_seconds(slow_env, tmp_path):
    model = branches(slow_env, learning_rate="lin_0.008", group_size=1)
    model.learn(callback=CheckpointCallback(64, str(tmp_path)), seconds=0.6)
    loaded = HybridGRPO.load(tmp_path / "rl_model_64_steps", slow_env)
    # It was saved after 8 + 64 steps, and has the time for 64 more, of which 8 time the env again.
    expected = [0.008 * (1 - steps / 136) for steps in (96, 112, 128)]
    assert rates(loaded, seconds=0.5, reset_num_timesteps=False) == pytest.approx(expected)


@pytest.mark.parametrize("others", [{"seconds": 1e6}, {"simulator_steps": 10**9}, {"seconds": float("inf")}])
def test_the_first_budget_to_run_out_counts(others):
    assert rates(branches(learning_rate="lin_0.004"), total_timesteps=64, **others) == pytest.approx([0.003, 0.002, 0.001])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_real_clock_and_no_limit_on_timesteps(algorithm):
    model, started = small(algorithm), time.perf_counter()
    assert model.learn(seconds=0.5).num_timesteps > 0 and 0.5 <= time.perf_counter() - started < 5
    assert model.learn(seconds=0).num_timesteps == model.learn(simulator_steps=0).num_timesteps == 0


def test_the_progress_bar_follows_the_budget():
    shown = []
    hook = Hook(rollout_start=lambda hook: shown.append(hook.locals["callback"].callbacks[1].pbar))
    hook.step = lambda _: shown.append(shown[0].n)
    every_step("Pendulum-v1").learn(callback=hook, simulator_steps=4 * 264, progress_bar=True)
    assert {25, 50, 75} < set(shown[1:]) and shown[0].n == shown[0].total == 100


@pytest.mark.parametrize("name", ["total_timesteps", "seconds", "simulator_steps"])
@pytest.mark.parametrize("value", [-1, np.nan, "60", True, [5]])
def test_a_wrong_budget_is_refused_by_name(name, value):
    with pytest.raises(OptionError, match=f"^{name}=.* must be a number of at least 0"):
        branches().learn(**{name: value})


def test_sb3s_own_algorithms_keep_to_seconds_and_save_nothing_of_ours(slow_env, tmp_path):
    ppo = PPO("MlpPolicy", slow_env, LinearSchedule(0.008, 0, 1), n_steps=16, batch_size=16)
    learn_within(ppo, Budget(None, seconds=0.55), [CheckpointCallback(64, str(tmp_path))])
    assert (ppo.num_timesteps, ppo.policy.optimizer.param_groups[0]["lr"]) == (71, pytest.approx(0.008 * (1 - 4 / 4.4)))
    assert b"sb3_hybrid_grpo" not in zipfile.ZipFile(tmp_path / "rl_model_64_steps.zip").read("data")

    dqn = DQN("MlpPolicy", slow_env, exploration_fraction=1, exploration_final_eps=0, buffer_size=99)
    learn_within(dqn, Budget(None, seconds=0.5))
    assert dqn.num_timesteps == 64 and dqn.exploration_rate < 0.05


def test_a_budget_replaces_the_lengths_of_the_entry_below_it():
    def lengths(variant, **others):
        entry = job_of(variant, "CartPole-v1", **others).entry
        return {name: entry[name] for name in ("n_timesteps", "seconds", "simulator_steps") if name in entry}

    assert lengths(Variant("a", "ppo", {"seconds": "1e2"})) == {"seconds": 100}
    assert lengths(Variant("a", "grpo", conf={"default": {"seconds": 5}}), timesteps=9) == {"n_timesteps": 9}
    both = {"n_timesteps": 7, "simulator_steps": 8}
    assert lengths(Variant("a", "hybrid_grpo", conf={"default": both})) == both


@pytest.mark.parametrize("algo, timesteps", [("ppo", 512), ("hybrid_grpo", 513)])
def test_compare_keeps_every_algorithm_to_the_budget(algo, timesteps):
    def last_point(**budget):
        job = job_of(Variant("a", algo, budget), "CartPole-v1", eval_episodes=1, curve_episodes=1)
        return training.train(job)["curve"][-1]

    assert 0.7 <= last_point(seconds=0.7)["seconds"] < 4 and last_point(simulator_steps=512)["timesteps"] == timesteps


@pytest.mark.parametrize("flag", ["--seconds=-1", "--seconds=nan", "--seconds=soon", "--simulator-steps=0.5"])
def test_compare_refuses_a_wrong_budget(tmp_path, flag):
    with pytest.raises(SystemExit, match=r"(seconds|simulator_steps)=.* is not valid"):
        cli.main(["compare", "--env", "CartPole-v1", "--algo", "ppo", "--out", str(tmp_path), flag])
