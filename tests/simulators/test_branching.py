"""Branches reproduce the real env, leave its trajectory as it was, and do not see its future."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import wrappers
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_hybrid_grpo import HybridGRPO
from tests import case_envs
from tests.branching import (
    BOX2D,
    RNG,
    SOUND,
    assert_branches_are_real,
    assert_old_states_are_real,
    assert_replay_is_the_same,
    opened,
    record_training,
)
from tests.helpers import branches, every_step, weights


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("requested", ["snapshot", "replay"])
@pytest.mark.filterwarnings("error:Branches of")
def test_a_branch_with_the_real_actions_and_random_numbers_is_the_real_future(name, requested, real_randomness):
    assert_branches_are_real(DummyVecEnv([SOUND[name]]), requested=requested)


@pytest.mark.parametrize(
    "name", [name for name in SOUND | BOX2D if name not in ("GlobalGenerators", "ModuleGenerator", "Humanoid-v5")]
)
def test_training_leaves_the_real_trajectory_bit_for_bit(name):
    def make():
        th.manual_seed(0)
        return (SOUND | BOX2D)[name]()

    model = branches(make(), n_steps=24, branch_steps=3, revisits=1, group_size=2, simulator="snapshot")
    assert_replay_is_the_same(model._wrap_env(make()), record_training(model, 72))


@pytest.mark.slow
def test_frozen_lake_branches_follow_the_table_and_not_the_real_future():
    env = gym.make("FrozenLake-v1")
    simulator, pairs = opened(DummyVecEnv([lambda: env])), []
    for seed in range(1800):
        env.reset(seed=seed)
        simulator.start(simulator.snapshot(None), 1, RNG)
        branch = simulator.step(np.arange(1), np.array([1])).observations[0]
        simulator.stop()
        pairs.append((branch, env.step(1)[0]))
    table = {state: probability for probability, state, _, _ in env.unwrapped.P[0][1]}
    for ours, theirs in [(ours, theirs) for ours in table for theirs in table]:
        assert pairs.count((ours, theirs)) / len(pairs) == pytest.approx(table[ours] * table[theirs], abs=0.025)


@pytest.mark.parametrize(
    "name", ["Aliased", "OwnGenerators", "GlobalGenerators", "ModuleGenerator", "CounterWithState", "LunarLander"]
)
@pytest.mark.parametrize("requested", ["snapshot", "replay"])
def test_random_numbers_are_shared_within_a_group_and_new_at_each_visit(name, requested):
    venv = DummyVecEnv([(SOUND | BOX2D)[name]])
    venv.seed(0)
    simulator = opened(venv, requested)
    simulator.start(list(simulator.snapshot(venv.reset())) * 2, 2, RNG)
    first, sibling, other, _ = [simulator.step(np.arange(4), np.full(4, 2)) for _ in range(3)][-1].observations.tolist()
    simulator.stop()
    real = [venv.step(np.array([2])) for _ in range(3)][-1][0][0].tolist()
    assert first == sibling and len({str(first), str(other), str(real)}) == 3


def test_workers_give_the_weights_of_one_process():
    results = []
    for kind in (DummyVecEnv, SubprocVecEnv):
        venv = kind([lambda: gym.make("sb3_hybrid_grpo:LostSales-v0")] * 2)
        results.append(weights(branches(venv).learn(96).policy))
        venv.close()
    assert_array_equal(*results)


def limited(wrapper, env_id):
    return lambda: wrapper(gym.make(env_id, max_episode_steps=30))


WALKS = [case_envs.Walk, case_envs.GoalInClassDict, case_envs.GoalInRect, case_envs.CachedDistance]
CASES = {
    **{each.__name__: each for each in (*WALKS, case_envs.OpenJobs)},
    **{each.__name__: lambda each=each: wrappers.TimeLimit(each(), 47) for each in (case_envs.Weekdays, case_envs.Staffing)},
    "RandomPhysics": limited(case_envs.RandomPhysics, "HalfCheetah-v5"),
    "GravityCompensation": limited(case_envs.GravityCompensation, "Hopper-v5"),
    "HeavyLander": limited(case_envs.HeavyLander, "LunarLander-v3"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("requested", ["auto", "replay"])
def test_branches_from_earlier_episodes_match_the_hard_cases(name, requested, real_randomness):
    approximate = (name, requested) == ("HeavyLander", "auto")
    assert assert_old_states_are_real(CASES[name], requested, tolerance=1e-3 * approximate).exact is not approximate


@pytest.mark.parametrize("name", CASES)
def test_training_leaves_the_hard_cases_bit_for_bit(name):
    assert_replay_is_the_same(DummyVecEnv([CASES[name]]), record_training(every_step(CASES[name](), simulator="auto"), 64))


@pytest.mark.slow
def test_the_walks_all_score_alike():
    scores = [
        evaluate_policy(HybridGRPO("MlpPolicy", walk(), seed=0).learn(500), make_vec_env(walk, seed=0), 50)[0]
        for walk in WALKS
    ]
    # Standing still scores about -95, and the best policy -14.
    assert min(scores) > -60 and max(scores) - min(scores) < 8
