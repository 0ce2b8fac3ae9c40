"""Short seeded runs with the defaults. `make results` has the full ones."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.harness import THRESHOLDS, lost_sales, maze
from sb3_hybrid_grpo import GRPO, FunctionSimulator, HybridGRPO, MaxRL, evaluate_pass_at_k


def mean_return(model, make_env, episodes=50):
    return evaluate_policy(model, make_vec_env(make_env, episodes, seed=1000), episodes)[0]


@pytest.mark.slow
@pytest.mark.parametrize("env_id", THRESHOLDS)
def test_a_bare_learn_solves_classic_control(env_id):
    model = HybridGRPO("MlpPolicy", gym.make(env_id), seed=0).learn()
    assert model.num_timesteps <= 30_000 and mean_return(model, env_id) >= THRESHOLDS[env_id]


@pytest.mark.parametrize("bound", [np.inf, 1e9])
def test_bounds_that_say_nothing_train_as_well_as_honest_ones(bound):
    def make_env():
        env = gym.make("MountainCarContinuous-v0", disable_env_checker=True)
        env.unwrapped.observation_space = gym.spaces.Box(-bound, bound, (2,))
        return env

    assert mean_return(HybridGRPO("MlpPolicy", make_env(), seed=0).learn(5000), make_env) >= 90


@pytest.mark.slow
def test_many_envs_need_no_tuning():
    assert mean_return(HybridGRPO("MlpPolicy", make_vec_env("Pendulum-v1", 8), seed=0).learn(8000), "Pendulum-v1") >= -200


@pytest.mark.slow
def test_lost_sales_comes_within_one_percent():
    env = gym.make("LostSales-v0")
    model = HybridGRPO("MlpPolicy", env, simulator=FunctionSimulator(env.unwrapped.model), seed=0).learn(5000)
    assert lost_sales.policy_cost(env.unwrapped, model) < 1.01 * 4.395


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [GRPO, MaxRL])
def test_episode_groups_solve_cartpole(algorithm):
    assert mean_return(algorithm("MlpPolicy", "CartPole-v1", seed=0).learn(60_000), "CartPole-v1") >= 475


@pytest.mark.slow
def test_gsde_takes_most_runs_of_episode_groups_out_of_the_valley():
    def solves(seed):
        env_id, policy_kwargs = "MountainCarContinuous-v0", {"log_std_init": -1, "optimizer_class": th.optim.Adam}
        options = {"group_size": 4, "use_sde": True, "policy_kwargs": policy_kwargs}
        model = GRPO("MlpPolicy", make_vec_env(env_id, 4, seed=seed), "lin_0.002", seed=seed, **options)
        return mean_return(model.learn(100_000), env_id, 5) > 75

    assert sum(map(solves, range(10, 22))) >= 9


@pytest.mark.slow
def test_maxrl_learns_the_maze_and_sampled_pass_at_k_is_the_exact_one():
    model = MaxRL("MlpPolicy", "Maze-v0", learning_rate=3e-3, seed=0)
    before = maze.exact_pass_at_k(model, 1)
    sampled = evaluate_pass_at_k(model.learn(40_000), make_vec_env("Maze-v0", 100), k=[1, 8], n_starts=600)
    assert sampled == pytest.approx({k: maze.exact_pass_at_k(model, k) for k in (1, 8)}, abs=0.06)
    assert sampled[1] > 3 * before
