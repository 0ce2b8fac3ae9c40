"""The curve of the present policy, stopping at a target, and keeping the best."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO, OptionError
from sb3_hybrid_grpo.collect.evaluate import simulated_episodes
from sb3_hybrid_grpo.run import curve
from tests.helpers import ALGORITHMS, Hook, every_step, scalars, small, weights

REWARD = "eval/policy_mean_reward"


class Lever(gym.Env):
    """Ten steps, each of which pays the action times ``worth``, and some noise."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, noise=0.0):
        self.noise, self.worth = noise, 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.ones(1, np.float32), self.worth * action + self.noise * self.np_random.normal(), self.time == 10, False, {}


def prefer(model, action):
    model.policy.action_net.bias.detach()[action] = model.policy.action_net.bias[1 - action].item() + 30
    return model


def test_the_curve_agrees_with_evaluate_policy_and_leaves_eval_callbacks_keys_alone(tmp_path):
    model = HybridGRPO("MlpPolicy", "Pendulum-v1", seed=0, tensorboard_log=tmp_path)
    model.learn(6000, EvalCallback(make_vec_env("Pendulum-v1"), eval_freq=2000, n_eval_episodes=1, verbose=0))
    logs, (mean, std) = scalars(tmp_path / "HybridGRPO_1"), evaluate_policy(model, make_vec_env("Pendulum-v1", 20, 1), 100)
    assert logs[REWARD][-1] == (model.num_timesteps, pytest.approx(mean, abs=0.5 * std))
    assert [step for step, _ in logs["eval/mean_reward"]] == [2000, 4000, 6000]
    assert logs["by_simulator_steps/policy_mean_reward"][-1] == (model.num_simulator_steps, logs[REWARD][-1][1])


@pytest.mark.parametrize("simulator", ["snapshot", "replay"])
def test_watching_changes_nothing_and_takes_a_tenth_of_the_steps_at_most(tmp_path, monkeypatch, simulator):
    def train(folder):
        model = every_step(Lever(noise=1.0), simulator=simulator, n_steps=64, tensorboard_log=folder)
        return weights(model.learn(simulator_steps=25_000).policy), sum(spent)

    def counted(*arguments):
        spent.append((result := simulated_episodes(*arguments))[0].steps)
        return result

    spent = []
    monkeypatch.setattr("sb3_hybrid_grpo.collect.states.simulated_episodes", counted)
    (unwatched, none), (watched, steps) = train(None), train(tmp_path)
    assert_array_equal(watched, unwatched)
    assert len(scalars(tmp_path / "HybridGRPO_1")[REWARD]) > 3 and none == 0 < steps < 2500


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_with_nothing_to_simulate_it_shows_the_raw_returns_of_the_latest_episodes(tmp_path, algorithm):
    env, options = VecNormalize(make_vec_env(Lever, 2)), {"group_size": 1} if algorithm is HybridGRPO else {}
    model = prefer(small(algorithm, env, learning_rate=0.0, tensorboard_log=tmp_path, **options), 0)
    model.learn(600, Hook(step=lambda hook: prefer(model, 1) if hook.num_timesteps == 300 else None))
    points = scalars(tmp_path / f"{algorithm.__name__}_1")[REWARD]
    assert {value for step, value in points if step <= 300} == {0} and {value for step, value in points if step > 380} == {10}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_run_stops_at_its_target(algorithm):
    model = small(algorithm, Lever(), n_steps=200, learning_rate=0.003).learn(10**6, target_return=9.5)
    assert model.num_simulator_steps < 30_000 and evaluate_policy(model, make_vec_env(Lever), 1)[0] == 10


def test_a_few_lucky_episodes_do_not_pass_for_the_target():
    # The mean of five episodes passes 2.5 one time in 25, and that of twenty one time in 5,000.
    model = prefer(every_step(Lever(noise=1.0), n_steps=64, learning_rate=0.0), 0)
    assert model.learn(simulator_steps=100_000, target_return=2.5).num_simulator_steps >= 100_000


@pytest.mark.parametrize("make", [every_step, pytest.param(partial(small, GRPO), marks=pytest.mark.slow, id="GRPO")])
def test_keep_best_ends_on_the_best_policy(make):
    def spoil(hook):
        if hook.model.num_simulator_steps > 20_000:
            prefer(hook.model, 0)

    model = prefer(make(Lever(), n_steps=200, learning_rate=0.0), 1)
    model.learn(simulator_steps=30_000, callback=Hook(rollout_end=spoil), keep_best=True)
    assert model.predict(np.ones(1), deterministic=True)[0] == 1


@pytest.mark.parametrize("bad", [{"target_return": float("nan")}, {"keep_best": "often"}, {"checkpoint_seconds": -1}])
def test_bad_values_are_refused_by_name(bad):
    with pytest.raises(OptionError, match=next(iter(bad))):
        every_step(Lever()).learn(8, **bad)


def test_keep_best_counts_the_policy_that_fine_tuning_starts_from():
    model = prefer(small(GRPO, Lever()).learn(1), 1)
    model.learn(90, Hook(rollout_start=lambda hook: prefer(model, 0) if hook.num_timesteps else None), keep_best=True)
    assert model.predict(np.ones(1), deterministic=True)[0] == 1


def test_monitor_records_no_evaluation():
    model = small(GRPO, env := Monitor(Lever())).learn(60, target_return=99)
    assert sum(env.get_episode_lengths()) == model.num_timesteps


class Counted(Lever):
    """Only the whole episode shows that the action which pays at each step costs more in the end."""

    steps = 0

    def __init__(self, length):
        super().__init__()
        self.length = length

    def step(self, action):
        self.steps += 1
        self.time += 1
        ended = self.time == self.length
        return np.ones(1, np.float32), action * (1.0 - 2 * self.length * ended), ended, False, {}


@pytest.mark.parametrize("goal", [{"keep_best": True}, {"target_return": 1e6}])
@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("length", [10, 150])
def test_a_goals_episodes_come_out_of_the_budget(goal, limited, length, monkeypatch):
    monkeypatch.setattr(curve, "FIRST_COST", 10)
    env = Counted(length)
    model = small(HybridGRPO, gym.wrappers.TimeLimit(env, length) if limited else env, group_size=1, n_steps=50, n_epochs=1)
    model.learn(simulator_steps=2000, **goal)
    assert model.num_timesteps < env.steps == model.num_simulator_steps
    assert 1900 <= env.steps <= 2100


def test_a_budget_that_pays_for_no_whole_episode_says_so_and_keeps_the_clone():
    env = Counted(500)
    model = small(HybridGRPO, gym.wrappers.TimeLimit(env, 500), group_size=1, n_steps=50)
    model.imitate((np.ones((50, 1)), np.zeros(50, int)))
    with pytest.warns(UserWarning, match="too short to test the trained policy on 4 whole episodes"):
        model.learn(
            simulator_steps=400, keep_best=True, callback=Hook(step=lambda hook: hook.num_timesteps < 100 or prefer(model, 1))
        )
    assert env.steps == 400 and model.predict(np.ones(1), deterministic=True)[0] == 0


def test_a_target_is_not_confirmed_by_fewer_episodes_than_it_takes(monkeypatch):
    monkeypatch.setattr(curve, "FIRST_COST", 1)
    with pytest.warns(UserWarning, match="20 whole episodes"):
        model = small(HybridGRPO, Lever(), group_size=1).learn(simulator_steps=500, target_return=-1)
    assert model.num_simulator_steps >= 500
