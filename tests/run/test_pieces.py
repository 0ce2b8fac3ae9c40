"""A run in several calls of ``learn``."""

import io

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_hybrid_grpo import GRPO, HybridGRPO
from tests.helpers import Hook
from tests.toy_envs import Point


def sigmas(*pieces):
    model, seen = HybridGRPO("MlpPolicy", Point(), n_steps=20, seed=0), []
    for steps in pieces:
        note = Hook(rollout_end=lambda _: seen.append(model.policy.log_std.exp().item()))
        model.learn(callback=note, simulator_steps=steps, reset_num_timesteps=False)
    return np.array(seen)


def test_pieces_explore_as_much_as_one_call_and_a_top_up_does_not_start_over():
    assert sigmas(200, 200, 200).mean() == pytest.approx(sigmas(600).mean(), rel=0.1)
    assert sigmas(600, 40)[-2:].max() < 0.26


@pytest.mark.parametrize("learning_rate, share", [(None, 0.75), ("lin_0.0025_0.0001", 0.375)])
def test_a_default_schedule_starts_again_and_the_users_follows_sb3(learning_rate, share):
    options = {"learn_from": "first_action", "group_size": 1, "n_steps": 10, "learning_rate": learning_rate}
    model, rates = HybridGRPO("MlpPolicy", Point(), **options).learn(40), []
    note = Hook(rollout_start=lambda _: rates.append(model.policy.optimizer.param_groups[0]["lr"]))
    model.learn(40, note, reset_num_timesteps=False)
    assert rates[1] == pytest.approx(0.0001 + share * 0.0024)


def in_pieces(algorithm, make_env, pieces, steps, seed):
    model = algorithm("MlpPolicy", make_env(), seed=seed)
    for piece in range(pieces):
        if piece == pieces // 2:
            model.save(file := io.BytesIO())
            model = algorithm.load(file, make_env())
        model.learn(simulator_steps=steps, reset_num_timesteps=False)
    return model


@pytest.mark.parametrize("algorithm, steps", [(HybridGRPO, 150), (GRPO, 2400)])
def test_pieces_with_a_save_between_them_solve_the_task(algorithm, steps):
    assert Point.score(in_pieces(algorithm, Point, 5, steps, seed=0)) > Point.GOOD


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(800, 805))
def test_pendulum_in_percent_with_an_offset_and_in_pieces_ends_as_the_plain_run(seed):
    def in_percent():
        return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(0), np.float32(100))

    def score(model, env):
        env.reset(seed=10**6)
        return evaluate_policy(model, Monitor(env), 20)[0]

    plain = score(HybridGRPO("MlpPolicy", "Pendulum-v1", seed=seed).learn(simulator_steps=7000), gym.make("Pendulum-v1"))
    model = in_pieces(
        HybridGRPO, lambda: gym.wrappers.TransformReward(in_percent(), lambda reward: reward + 100), 7, 1000, seed
    )
    pieces = score(model, in_percent())
    print(f"Seed {seed}: {plain:.0f} in one call, and {pieces:.0f} in pieces")
    assert pieces > plain - 50
