import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_array_equal

from benchmarks.harness.lost_sales import optimal_cost
from sb3_hybrid_grpo.envs.lost_sales import LostSalesEnv
from sb3_hybrid_grpo.envs.maze import COLORS, MazeEnv


@pytest.mark.parametrize("env_id", ["LostSales-v0", "Maze-v0"])
def test_gymnasiums_own_checks(env_id):
    check_env(gym.make(env_id, render_mode="rgb_array").unwrapped)


@pytest.mark.parametrize("lead_time, published", [(2, 4.395), (3, 4.599), (4, 4.729)])
def test_lost_sales_has_the_published_optimum(lead_time, published):
    assert optimal_cost(LostSalesEnv(lead_time=lead_time)) == pytest.approx(published, abs=1e-3)


def test_an_order_arrives_after_the_lead_time():
    env = LostSalesEnv(lead_time=3)
    env.reset(seed=0)
    assert [env.step(order)[0].tolist() for order in (7, 2, 0)] == [[0, 0, 7], [0, 7, 2], [7, 2, 0]]


@pytest.mark.parametrize("lead_time", [1, 4])
def test_the_batched_model_is_the_env(lead_time):
    env, rng = LostSalesEnv(penalty=9, lead_time=lead_time, max_order=12), np.random.default_rng(5)
    observation, _ = env.reset(seed=5)
    for action in np.random.default_rng(0).integers(13, size=300):
        predicted, reward, _ = env.model(observation[None], np.array([action]), rng)
        observation, real_reward, *_ = env.step(action)
        assert_array_equal(predicted[0], observation)
        assert reward[0] == real_reward and observation in env.observation_space


def test_the_maze_pays_at_the_goal_and_ends_at_a_wall():
    env = MazeEnv(["...", "##."], render_mode="rgb_array")
    env.reset(seed=0)
    env.position, env.goal = 0, 3
    assert tuple(env.render()[0, 0]) == COLORS["agent"] and tuple(env.render()[-1, -1]) == COLORS["goal"]
    assert [env.step(action)[1:3] for action in (1, 1, 2)] == [(0, False), (0, False), (1, True)]
    env.position = 0
    assert env.step(2)[1:] == (0, True, False, {"is_success": False})


def test_every_maze_start_can_be_solved_and_they_run_from_trivial_to_hard():
    env = MazeEnv()
    steps = np.eye(len(env.cells), dtype=bool)
    steps[np.nonzero(env.neighbours >= 0)[0], env.neighbours[env.neighbours >= 0]] = True
    distances = sum(~np.linalg.matrix_power(steps, length) for length in range(64))
    assert distances[distances > 0].min() == 1 and 20 <= distances.max() < 64


@pytest.mark.parametrize(
    "make", [lambda: LostSalesEnv(lead_time=0), lambda: LostSalesEnv(penalty=-1), lambda: MazeEnv([".", ".."])]
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()
