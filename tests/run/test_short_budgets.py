"""Defaults that follow the budget."""

import time

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL, check_branching
from sb3_hybrid_grpo.simulators.replay.journal import Journal
from tests.helpers import Hook, scalars
from tests.toy_envs import Scripted


def sizes_for(algorithm=HybridGRPO, env="LostSales-v0", options=(), **budget):
    model = algorithm("MlpPolicy", env, **dict(options)).learn(callback=Hook(step=lambda _: False), **budget)
    return model.n_steps, model.batch_size, model.n_epochs


@pytest.mark.parametrize(
    "algorithm, env, n_envs, options",
    [
        (HybridGRPO, "LostSales-v0", 1, {}),
        (HybridGRPO, "CartPole-v1", 8, {}),
        pytest.param(HybridGRPO, "LostSales-v0", 1, {"simulator": "snapshot"}, marks=pytest.mark.slow),
        (HybridGRPO, "CartPole-v1", 1, {"learn_from": "every_step", "simulator": "snapshot"}),
        (HybridGRPO, "LostSales-v0", 2, {"learn_from": "every_step"}),
        (HybridGRPO, "LostSales-v0", 1, {"learn_from": "first_action", "branch_steps": 4}),
        (GRPO, "CartPole-v1", 1, {}),
        (MaxRL, "FrozenLake-v1", 4, {"critic": True}),
    ],
)
def test_a_run_passes_its_simulator_steps_by_at_most_5_percent(algorithm, env, n_envs, options):
    model = algorithm("MlpPolicy", make_vec_env(env, n_envs), seed=0, **options).learn(simulator_steps=2500)
    assert 2500 <= model.num_simulator_steps <= 2625 and model.n_updates >= 4 * model.n_epochs


@pytest.mark.parametrize("env", ["LostSales-v0", "CartPole-v1"])
def test_and_so_its_timesteps(env):
    model = HybridGRPO("MlpPolicy", env, seed=0).learn(41)
    assert 41 <= model.num_timesteps <= 43 and model.learn_from != "q_critic"


def test_a_short_run_takes_no_step_that_it_does_not_count():
    steps = []
    model = HybridGRPO("MlpPolicy", Scripted(lambda env, action: (steps.append(action) or 0.0, False, env.time == 9)))
    assert model.learn(simulator_steps=200).num_simulator_steps == len(steps)


def test_groups_stay_unless_they_would_spend_few_steps_on_replay():
    def group_size(hidden):
        env, stop = Scripted(lambda env, action: (0.0, False, env.time == 9)), Hook(step=lambda hook: hook.num_timesteps < 30)
        env.hidden = hidden
        return HybridGRPO("MlpPolicy", env, learn_from="every_step").learn(callback=stop, simulator_steps=20_000).group_size

    assert (group_size(None), group_size(memoryview(b""))) == (2, 1)


def test_sizes_grow_smoothly_to_those_of_a_default_run():
    options = {"learn_from": "every_step", "group_size": 1}
    sizes = np.array([sizes_for(options=options, total_timesteps=steps) for steps in np.geomspace(1000, 400_000, 24)])
    ratios = sizes[1:] / sizes[:-1]
    assert (ratios[:, :2] >= 1).all() and (ratios[:, 2] <= 1).all() and (abs(np.log(ratios)) < 0.3).all()
    assert tuple(sizes[-1]) == sizes_for(options=options) == (1024, 256, 4)
    assert sizes_for(options={"learn_from": "every_step"}, simulator_steps=10**6) == sizes_for() == (32, 264, 4)


@pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])
def test_what_the_user_sets_is_used_as_it_is(algorithm):
    assert sizes_for(algorithm, options={"n_steps": 500, "batch_size": 9, "n_epochs": 3}, simulator_steps=600) == (500, 9, 3)


def test_runs_that_continue_one_another_count_together():
    model = HybridGRPO("MlpPolicy", "LostSales-v0", seed=0).learn(simulator_steps=100)
    assert model.learn(simulator_steps=100, reset_num_timesteps=False).group_size == 1
    model.num_simulator_steps = 10**6
    assert model.learn(simulator_steps=100, reset_num_timesteps=False).group_size == 2 and model.learn_from == "q_critic"


class Slow(gym.Wrapper):
    def step(self, action):
        time.sleep(0.005)
        return super().step(action)


def test_under_seconds_they_follow_the_pace():
    def chosen(env, seconds):
        model = HybridGRPO("MlpPolicy", env).learn(callback=Hook(step=lambda hook: hook.num_timesteps < 12), seconds=seconds)
        return model.learn_from, model.group_size, model.n_steps

    (estimator, size, minute), hour = (
        chosen(Slow(gym.make("LostSales-v0")), 60),
        chosen(Slow(gym.make("LostSales-v0")), 1200)[2],
    )
    assert (estimator, size) == ("q_critic", 1) and 40 < minute < 100 and 2 * minute < hour
    assert chosen("CartPole-v1", 1) == ("first_action", 2, 64)


@pytest.mark.parametrize(
    "env, options",
    [("LostSales-v0", {}), ("HalfCheetah-v5", {}), ("LunarLander-v3", {}), ("LostSales-v0", {"simulator": "replay"})],
)
def test_recording_a_quick_env_does_not_make_it_pass_for_a_slow_one(env, options, monkeypatch):
    # Replay's record is made slow, so that the margin is wide on any machine.
    settle = Journal.settle
    monkeypatch.setattr(Journal, "settle", lambda journal: time.sleep(0.02) or settle(journal))
    monkeypatch.setattr("sb3_hybrid_grpo.run.budget.SLOW_STEP", 0.01)
    model = HybridGRPO("MlpPolicy", env, **options)
    model.learn(callback=Hook(step=lambda hook: hook.num_timesteps < 12), seconds=120)
    assert (model.learn_from, model.group_size, model.n_steps) == ("every_step", 2, 32)


def test_the_check_tells_the_owner_of_a_slow_env_what_to_do():
    slow, quick = (str(check_branching(env)) for env in (Slow(gym.make("LostSales-v0")), "LostSales-v0"))
    assert all(word in slow and word not in quick for word in ("learn(simulator_steps=", "SubprocVecEnv", "controller"))


@pytest.mark.parametrize("learn_from", ["q_critic", "every_step"])
@pytest.mark.parametrize("gamma", [None, 0.995])
def test_the_horizon_grows_unless_gamma_is_given_and_quitting_is_logged(learn_from, gamma, tmp_path):
    def end_every_other_episode(env, action):
        env.count = getattr(env, "count", 0) + 1
        return 0.0, env.count % 4 == 2, env.count % 4 == 0

    options = {"learn_from": learn_from, "gamma": gamma, "group_size": 1, "n_steps": 100, "tensorboard_log": tmp_path}
    HybridGRPO("MlpPolicy", Scripted(end_every_other_episode), **options).learn(300)
    logged = {tag: [value for _, value in points] for tag, points in scalars(tmp_path / "HybridGRPO_1").items()}
    first, second, third = logged["train/gamma"]
    assert first < second < third < 0.99 if gamma is None else first == third == pytest.approx(gamma)
    assert logged["rollout/terminated_share"] == [0.5] * 3
