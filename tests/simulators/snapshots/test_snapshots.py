"""The walk over an env's objects, shared data, and the pool of states."""

import copy
import gc
import random
import tracemalloc
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_hybrid_grpo import HybridGRPO, check_branching
from sb3_hybrid_grpo.collect import pool
from sb3_hybrid_grpo.simulators.snapshots.graph import Snapshot
from sb3_hybrid_grpo.simulators.snapshots.own_state import OwnState
from sb3_hybrid_grpo.vec.observations import count
from tests import user_envs
from tests.branching import (
    SOUND,
    assert_replay_is_the_same,
    opened,
    record_training,
)
from tests.helpers import Hook, branches
from tests.outside_envs import Plain
from tests.toy_envs import Scripted

leaves = st.integers() | st.text(max_size=2) | st.lists(st.floats(allow_nan=False), max_size=3).map(np.array)
trees = st.recursive(
    leaves, lambda part: st.lists(part, max_size=3) | st.tuples(part) | st.dictionaries(st.integers(0, 3), part), max_leaves=12
)


def scramble(item):
    for child in list(item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()):
        scramble(child)
    if isinstance(item, np.ndarray):
        item[...] = 7
    elif isinstance(item, list):
        item[:] = ["new", *item[1:]]
    elif isinstance(item, dict):
        item.pop(0, None)
        item["new"] = 1


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(trees)
def test_a_snapshot_undoes_any_change_and_keeps_aliases_and_cycles(tree):
    root, expected = {"tree": tree, "alias": tree}, copy.deepcopy(tree)
    holder = [root]
    holder.append(holder)
    saved = Snapshot([holder])
    scramble(root)
    assert any(item is root for item in saved.changes())
    saved.restore()
    np.testing.assert_equal(root, {"tree": expected, "alias": expected})
    assert root["tree"] is root["alias"] is tree and holder[1] is holder and not saved.changes()


def test_large_constant_data_is_shared():
    for make in (user_envs.Tables, SOUND["Taxi-v4"]):
        venv = DummyVecEnv([make])
        assert opened(venv).snapshot(venv.reset())[0].nbytes < 30_000


@pytest.mark.parametrize("wrap", [np.asarray, th.from_numpy, pd.DataFrame, lambda table: list(table.reshape(50, -1))])
@pytest.mark.parametrize("simulator", ["auto", pytest.param("replay", marks=pytest.mark.slow)])
def test_a_table_that_envs_share_is_copied_once(wrap, simulator, monkeypatch):
    class Lookup(Plain):
        def __init__(self):
            self.table = table

    def clone(tensor):  # tracemalloc sees no memory of torch's.
        return th.from_numpy(tensor.numpy().copy())

    monkeypatch.setattr(th.Tensor, "clone", clone)
    numbers = np.random.default_rng(0).random(2_500_000)
    table, numbers[0] = wrap(numbers), np.nan
    model = HybridGRPO("MlpPolicy", make_vec_env(Lookup, 4), simulator=simulator, n_steps=2, n_epochs=1)
    tracemalloc.start()
    model.learn(24)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * numbers.nbytes and model.group_size == 2


@dataclass
class Saved:
    time: int
    rng: np.random.Generator
    names: list


@pytest.mark.filterwarnings("error::UserWarning")
def test_equal_states_from_get_state_are_no_change_and_unequal_ones_are():
    class Cloning(Plain):
        level = 0

        def get_state(self):
            twin, name = np.random.default_rng(), "level " + str(self.level)
            twin.bit_generator.state = self.np_random.bit_generator.state
            return Saved(self.time, twin, [name, random.choice([name, "level " + str(self.level)])])

        def set_state(self, state):
            self.time, self.np_random = state.time, state.rng

    env = Cloning()
    assert HybridGRPO("MlpPolicy", env, n_steps=32, seed=0).learn(64).num_timesteps == 64
    saved, env.level = OwnState().save(env), 1
    assert not OwnState().matches(env, saved)


def test_a_late_write_to_shared_data_is_undone():
    model = branches(user_envs.LateWriter(), n_steps=24, branch_steps=8, revisits=0, gamma=1)
    assert_replay_is_the_same(DummyVecEnv([user_envs.LateWriter]), record_training(model, 96))


def test_a_real_write_to_shared_data_does_not_reach_earlier_states():
    def eat(env, action):
        if env.time == 204:
            env.food[0] = 0
        return env.food[0], False, False

    env, batches = Scripted(eat), []
    env.food = np.ones(100_000)
    model = branches(env, branch_steps=1, gamma=0, simulator="snapshot")
    model.learn(234, Hook(rollout_end=lambda hook: batches.append((hook.num_timesteps, model.rollout_buffer.returns))))
    assert [steps for steps, _ in batches[-3:]] == [192, 224, 240]
    for steps, returns in batches:
        assert_allclose(returns, steps < 204, atol=1e-5)


def test_a_set_state_of_mujocos_kind_is_not_taken_for_ours():
    class WithHelper(type(gym.make("InvertedPendulum-v5").unwrapped)):
        def get_state(self):
            return self.state_vector()

    assert check_branching(WithHelper()).method == "snapshots"


def test_the_pool_is_bounded_in_count_and_bytes():
    states = pool.StatePool(max_states=5, max_bytes=100)
    states.add(pool.Visit(number, None, 1, 10) for number in range(8))
    assert [visit.state for visit in states.visits] == [3, 4, 5, 6, 7]
    states.add([pool.Visit(8, None, 1, 75)])
    assert [visit.state for visit in states.visits] == [6, 7, 8]


def test_snapshots_that_leave_the_pool_are_freed():
    model = branches(user_envs.Walk(), branch_steps=1).learn(16)
    model._holder.collector.pool.max_states = 20
    gc.collect()
    before = sum(type(item) is Snapshot for item in gc.get_objects())
    model.learn(480, reset_num_timesteps=False)
    assert sum(type(item) is Snapshot for item in gc.get_objects()) - before < 50
    assert count(model.rollout_buffer.observations) == 16 * 4
