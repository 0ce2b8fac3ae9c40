"""BatchedVecEnv against what Gymnasium's vector envs really do, and what SB3 asks of a VecEnv."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from numpy.testing import assert_array_equal
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from sb3_hybrid_grpo import GRPO, BatchedVecEnv, OptionError
from sb3_hybrid_grpo.vec.arrays import rows_of
from tests.vec.vector_envs import Guessing, Numbered


def episodes_of(env, steps):
    seen = []
    GRPO("MlpPolicy", env, group_size=3, n_steps=3, seed=0, reward_funcs=[lambda each: seen.append(each) or 0]).learn(steps)
    assert len(seen) >= 4
    return seen


@pytest.fixture
def unshared():
    env = AsyncVectorEnv([partial(Numbered, index) for index in (0, 2)], shared_memory=False, context="fork")
    yield env
    env.close()


def test_the_step_after_a_reset_is_a_real_one_without_shared_memory(unshared):
    for _ in range(3):  # The first env ends in each step.
        venv = BatchedVecEnv(unshared)
        venv.seed(0)
        venv.reset()
        assert venv.step(np.zeros(2, int))[1].tolist() == [2, 2]
    for episode in episodes_of(unshared, 24):
        assert episode.observations[:, 1:].tolist() == [[0, time] for time in range(len(episode.observations))]


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("outer", [lambda env: env, VecMonitor])
@pytest.mark.parametrize("kind", [DummyVecEnv, lambda makers: BatchedVecEnv(SyncVectorEnv(makers))])
def test_reward_functions_see_raw_observations_from_the_true_start(kind, outer):
    env = outer(VecNormalize(kind([lambda: gym.make("CartPole-v1", max_episode_steps=3)] * 2)))
    for episode in episodes_of(env, 36):
        position, velocity = episode.observations[:, :2].T
        np.testing.assert_allclose(np.diff(position), 0.02 * velocity[:-1], atol=1e-6)


def test_infos_of_a_torch_env_keep_text_and_objects():
    marker = object()

    class Wordy(Guessing):
        def step(self, actions):
            *result, info = super().step(actions)
            extra = {"task": "reach", "names": ["a", "b"], 7: marker, "loss": th.ones(2, requires_grad=True).bfloat16()}
            return *result, info | extra

    venv = BatchedVecEnv(Wordy(2, th))
    venv.reset()
    info = venv.step(np.zeros(2, int))[3][1]
    assert [info[key] for key in ("task", "names", 7, "loss")] == ["reach", "b", marker, 1]


def test_last_observations_may_be_a_list_with_gaps():
    class Listing(VectorWrapper):
        def step(self, actions):
            *result, info = super().step(actions)
            return *result, info | {"final_obs": list(info["final_obs"])}

    venv = BatchedVecEnv(Listing(SyncVectorEnv([partial(Numbered, index) for index in (0, 1)], autoreset_mode="SameStep")))
    venv.seed(0)
    venv.reset()
    assert venv.step(np.zeros(2, int))[3][0]["terminal_observation"].tolist() == [0, 0, 1]


def test_a_wrapper_may_change_the_autoreset_mode():
    wrapper = VectorWrapper(SyncVectorEnv([partial(Numbered, 0)], autoreset_mode=AutoresetMode.DISABLED))
    wrapper.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    assert BatchedVecEnv(wrapper).mode is AutoresetMode.SAME_STEP


@dataclass(frozen=True, slots=True)
class Frozen:
    rows: Any


class Named(NamedTuple):
    rows: Any


class Plain:
    def __init__(self, rows):
        self.rows = rows


@pytest.mark.parametrize("xp", [np, th])
@pytest.mark.parametrize("inner", [Frozen, Named, SimpleNamespace])
@pytest.mark.parametrize("outer", [Frozen, Named, Plain])
def test_a_state_may_be_any_record(outer, inner, xp):
    shared = Plain(np.arange(3))
    state = outer({"own": inner(rows=xp.arange(3)), "shared": shared})
    copied = rows_of(state, np.array([0, 0, 2]))
    assert type(copied) is outer and copied.rows["shared"] is shared
    assert copied.rows["own"].rows.tolist() == [0, 0, 2] and state.rows["own"].rows.tolist() == [0, 1, 2]


def test_options_reach_the_env_as_they_are_and_must_be_the_same_for_all():
    class Noting(Guessing):
        def reset(self, *, seed=None, options=None):
            given.append(options)
            return super().reset(seed=seed)[0], {"slot": th.arange(2)}

    given = []
    venv = BatchedVecEnv(Noting(2, th))
    with pytest.raises(OptionError, match="the same options"):
        venv.set_options([{"goal": np.zeros(2)}, {"goal": np.ones(2)}])
    venv.set_options([{"level": "hard", "size": 3}] * 2)
    venv.reset()
    assert given[-1] == {"level": "hard", "size": 3} and list(venv.reset_infos) == [{"slot": 0}, {"slot": 1}]
    venv.reset()
    assert given[-1] is None


def test_attributes_are_not_called_and_a_missing_one_costs_no_worker(unshared):
    venv = BatchedVecEnv(unshared)
    for ask in (venv.get_attr, venv.env_method):
        with pytest.raises(AttributeError, match="no attribute 'levle'"):
            ask("levle")
    venv.set_attr("rule", abs)
    assert venv.get_attr("rule") == [abs, abs] and venv.env_method("rule", -1) == [1, 1]


def test_pictures_may_be_tensors_or_one_for_the_batch():
    env = Guessing(2, th)
    for pictures, expected in [(th.ones(2, 4, 5, 3), 2), (np.ones((4, 5, 3)), 1)]:
        env.render = lambda pictures=pictures: pictures
        assert_array_equal(BatchedVecEnv(env).get_images(), np.ones((expected, 4, 5, 3)), strict=False)
        assert len(BatchedVecEnv(env).get_images()) == expected


def test_envpool_draws_all_its_envs():
    envpool = pytest.importorskip("envpool")
    venv = BatchedVecEnv(envpool.make_gymnasium("CartPole-v1", num_envs=4, num_threads=1, render_mode="rgb_array"))
    venv.reset()
    assert len(venv.get_images()) == 4 and venv.render().ndim == 3
