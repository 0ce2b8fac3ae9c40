"""Groups in a vector env: branches from copied slots, episodes from equal starts, and the ways out where there are none."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, VectorWrapper
from numpy.testing import assert_array_equal
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper

from sb3_hybrid_grpo import GRPO, BranchingError, FunctionSimulator, HybridGRPO, MaxRL, OptionError, check_branching
from sb3_hybrid_grpo.errors import WayOut
from tests.helpers import Hook, messages_of
from tests.vec.vector_envs import Copyable, Guessing, guesses_right


@pytest.mark.parametrize("mode", AutoresetMode)
def test_siblings_begin_in_the_same_state_and_part_after_the_first_step(mode):
    steps = []
    model = HybridGRPO("MlpPolicy", Copyable(64, mode=mode), n_steps=4, seed=0)
    model.learn(256, Hook(step=lambda hook: steps.append((hook.locals["observations"], hook.locals["actions"])) or True))
    (_, first), (shown, second) = steps[:2]
    assert_array_equal(shown[::2], shown[1::2])
    assert (first[::2] == first[1::2]).all() and (second[::2] != second[1::2]).any() and len(np.unique(shown[:, 0])) == 32
    assert model.rollout_buffer.size() == 256 - 32 - 64 * (mode is AutoresetMode.NEXT_STEP)
    assert guesses_right(model.learn(15_000)) and model.group_size == 2
    assert {each["l"] for each in model.ep_info_buffer} == {3}


class Incomplete(Copyable):
    def set_state(self, state):
        self.state[:, 1:] = state["numbers"][:, 1:]


@pytest.mark.parametrize(
    ("make", "cause"),
    [(lambda: Incomplete(16), "leaves something out"), (lambda: VectorWrapper(Copyable(16)), "VectorWrapper")],
)
def test_copies_that_are_not_proven_exact_are_not_made(make, cause):
    model = HybridGRPO("MlpPolicy", make(), n_steps=4, seed=0)
    (message,) = messages_of(model, 200)
    assert cause in message and model.group_size == 1 and cause in str(check_branching(make()))
    with pytest.raises(BranchingError, match=cause):
        HybridGRPO("MlpPolicy", make(), group_size=4).learn(200)


def test_naming_a_simulator_forces_copies():
    assert HybridGRPO("MlpPolicy", Incomplete(16), simulator="snapshot").learn(200).group_size == 2


def test_the_check():
    assert "copies of its slots (exact)" in str(check_branching(Copyable(6)))
    assert "has no get_state()" in str(check_branching(gym.make_vec("CartPole-v1", 8)))


def test_a_group_must_fit_the_slots():
    with pytest.raises(OptionError, match="must divide the 16 envs"):
        HybridGRPO("MlpPolicy", Copyable(16), group_size=3).learn(200)


@pytest.mark.parametrize(
    ("make", "waves"),
    [
        (lambda: Copyable(8, seeded=False), 1),
        (lambda: Copyable(6, seeded=False, mode=AutoresetMode.NEXT_STEP), 2),
        (lambda: gym.make_vec("CartPole-v1", 8, "sync"), 1),
        (lambda: gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": AutoresetMode.DISABLED}), 4),
        (lambda: gym.make_vec("CartPole-v1", 8), 4),
    ],
)
def test_the_episodes_of_a_group_share_their_start_and_no_two_groups_do(make, waves):
    model, starts = GRPO("MlpPolicy", env := make(), group_size=4, n_steps=1, seed=0), []
    for _ in range(2):
        batch = model.learn(1, reset_num_timesteps=False).rollout_buffer.batch
        firsts = batch.observations[np.unique(batch.episodes, return_index=True)[1], 0].reshape(-1, 4)
        assert firsts.size == env.num_envs * waves and (firsts == firsts[:, :1]).all()
        starts += firsts[:, 0].tolist()
    assert len(set(starts)) == len(starts)


def test_a_state_that_is_not_copied_whole_gives_way_to_seeds():
    assert GRPO("MlpPolicy", Incomplete(8), group_size=4, n_steps=1).learn(1).num_timesteps == 8 * 4 * 3
    with pytest.raises(OptionError, match="leaves something out"):
        GRPO("MlpPolicy", Incomplete(8, seeded=False)).learn(1)


@pytest.mark.parametrize("how", ["sync", "async", "vector_entry_point"])
def test_the_envs_own_time_limit_holds_under_a_wrapper_that_normalises(how):
    env = gym.make_vec("CartPole-v1", 2, how, max_episode_steps=1200)
    model = GRPO("MlpPolicy", gym.wrappers.vector.NormalizeObservation(env), n_steps=1)
    assert not messages_of(model, 1) and model._holder.collector.max_length == 1200
    env.close()


def test_episodes_are_cut():
    model = GRPO("MlpPolicy", gym.make_vec("CartPole-v1", 4), max_episode_steps=5, group_size=2, n_steps=1)
    assert np.bincount(model.learn(1, keep_best=True).rollout_buffer.episodes).tolist() == [5] * 8


class OwnSteps(DummyVecEnv):
    def step_wait(self):
        return super().step_wait()


class Foreign(VecEnvWrapper):
    """It hides its envs."""

    unwrapped = property(lambda self: self)

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()


class OwnWrapper(Foreign):
    unwrapped = VecEnvWrapper.unwrapped


def cartpoles(kind=DummyVecEnv):
    return kind([lambda: gym.make("CartPole-v1")] * 2)


TAKING = {
    WayOut.MODEL: lambda env: HybridGRPO(
        "MlpPolicy", env, simulator=FunctionSimulator(lambda states, actions, rng: (states, np.ones(len(states)), False))
    ),
    WayOut.REAL_STEPS: lambda env: HybridGRPO("MlpPolicy", env, group_size=1),
    WayOut.SUCCESS_CRITIC: lambda env: MaxRL("MlpPolicy", env, critic=True, success=20),
    WayOut.SLOT_STATE: lambda env: HybridGRPO("MlpPolicy", Copyable(8), group_size=2),
}


@pytest.mark.parametrize(
    "make", [lambda: cartpoles(OwnSteps), lambda: OwnWrapper(cartpoles()), lambda: Foreign(cartpoles()), lambda: Guessing(8)]
)
def test_every_way_out_that_is_offered_works(make):
    with pytest.raises(BranchingError) as refusal:
        HybridGRPO("MlpPolicy", make(), group_size=2).learn(100)
    ways = [line.strip(" -;.") for line in refusal.value.ways_out.splitlines()[1:]]
    assert len(ways) >= 2 and all(TAKING[way](make()).learn(100).n_updates for way in ways)


@pytest.mark.parametrize(
    ("make", "missing"),
    [(lambda: Guessing(8, seeded=False), "reset.seed.*get_state"), (lambda: Foreign(cartpoles()), "seed each reset")],
)
def test_without_equal_starts_grpo_says_what_is_missing_and_what_works(make, missing):
    with pytest.raises(OptionError, match=f"{missing}.*HybridGRPO.*critic=True"):
        GRPO("MlpPolicy", make()).learn(100)
    assert all(TAKING[way](make()).learn(100).n_updates for way in (WayOut.REAL_STEPS, WayOut.SUCCESS_CRITIC))
