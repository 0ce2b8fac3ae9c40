"""Branches play whole episodes as the env would, and leave no trace in it."""

import gc
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from sb3_hybrid_grpo import FunctionSimulator, Simulator
from sb3_hybrid_grpo.simulators.snapshots.graph import Snapshot
from tests import user_envs
from tests.branching import BOX2D, SOUND, Jammed, assert_replay_is_the_same, record_training
from tests.helpers import Hook, every_step, weights
from tests.toy_envs import Scripted, Spoiled

# The fused learner plays one branch after another, and autograd steps them all at once.
ORDERS = pytest.mark.parametrize("learner", ["fused", "autograd"])


class Clock(gym.Env):
    """Shows the time, and a number drawn at reset."""

    observation_space, action_space = spaces.Box(0, 999, (2,)), spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.mark = 0, 1 + self.np_random.random()
        return np.float32([0, self.mark]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time, self.mark]), 0.0, False, self.time >= self.length, {}


def all_observations(model, timesteps):
    seen = []
    model.learn(timesteps, Hook(rollout_end=lambda _: seen.append(model.rollout_buffer.observations)))
    return np.concatenate(seen)


@ORDERS
def test_branches_go_on_from_their_tips_and_begin_episodes_of_their_own(learner):
    env = Monitor(Clock(length=50))
    seen = all_observations(every_step(env, learner=learner), 40)
    assert set(seen[:, 0]) == set(range(50))
    assert len(set(seen[:, 1])) == 1 + 8 and env.get_episode_lengths() == [] and env.get_total_steps() == 40


def test_a_restarted_branch_has_an_empty_frame_stack():
    seen = all_observations(every_step(VecFrameStack(make_vec_env(lambda: Clock(length=5)), 2)), 8)
    first = seen[:, 2] == 0
    assert_array_equal(seen[first, :2], 0)
    assert_array_equal(seen[~first, :2], seen[~first, 2:] - [1, 0])


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_array_code_plays_episodes_of_the_right_length(env):
    model = every_step(
        gym.make(env, max_episode_steps=6), simulator="auto", gamma=1, gae_lambda=1, reward_transform=np.ones_like
    )
    model.policy.value_net.requires_grad_(False).weight.zero_()
    batch = model.learn(24).rollout_buffer
    assert set(batch.returns.round()) == {1, 2, 3, 4, 5, 6} and len(np.unique(batch.observations, axis=0)) > 100


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "FrozenLake-v1", "LostSales-v0", "Hopper-v5", "wrappers", "GlobalGenerators", "CounterWithState"]
)
def test_both_orders_give_the_same_steps(name):
    fused, autograd = (
        every_step(SOUND[name](), learner=each, learning_rate=0).learn(24).rollout_buffer for each in ("fused", "autograd")
    )
    for field in ("observations", "actions", "returns"):
        assert_allclose(getattr(fused, field), getattr(autograd, field), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "name", [name for name in SOUND | BOX2D if name not in ("GlobalGenerators", "ModuleGenerator", "Humanoid-v5")]
)
def test_branches_leave_the_real_trajectory_bit_for_bit(name):
    def make():
        th.manual_seed(0)
        return (SOUND | BOX2D)[name]()

    model = every_step(make(), branch_steps=32, revisits=1)
    assert_replay_is_the_same(model._wrap_env(make()), record_training(model, 32))


def test_a_late_write_to_shared_data_is_undone():
    assert_replay_is_the_same(DummyVecEnv([user_envs.LateWriter]), record_training(every_step(user_envs.LateWriter()), 64))


@ORDERS
def test_workers_give_the_weights_of_one_process(learner):
    results = []
    for venv in (DummyVecEnv([user_envs.Walk] * 3), SubprocVecEnv([user_envs.Walk] * 3, start_method="fork")):
        results.append(weights(every_step(venv, learner=learner).learn(96).policy))
        venv.close()
    assert_array_equal(*results)


def test_every_env_gets_branches():
    makers = [lambda level=level: Scripted(lambda env, action: (level, True, False)) for level in range(12)]
    model, paid = every_step(DummyVecEnv(makers), n_steps=1, branch_steps=48), set()
    model.learn(48, Hook(rollout_end=lambda _: paid.update(model.rollout_buffer.returns[12:].round())))
    assert paid == set(range(12))


@pytest.mark.parametrize("moment", ["rollout_start", "rollout_end", "step"])
def test_a_curriculum_keeps_its_change_and_reaches_the_branches(moment):
    env = Scripted(lambda env, action: (env.level, False, False))
    promote = Hook(**{moment: lambda hook: setattr(env, "level", 5) if hook.num_timesteps in (16, 19) else None})
    assert_allclose(every_step(env, gamma=0).learn(24, promote).rollout_buffer.returns, 5, atol=1e-5)
    assert env.level == 5


def test_a_change_to_a_box2d_env_reaches_the_branches():
    env = gym.make("LunarLander-v3")
    model = every_step(env, learning_rate=0).learn(
        16, Hook(step=lambda hook: hook.n_calls != 11 or setattr(env.unwrapped.world, "gravity", (0, 99)))
    )
    speeds = model.rollout_buffer.observations[8:, 3].reshape(-1, 16)
    assert (speeds[:, 2] > speeds[:, 0] + 0.3).all()


GOAL = {"side": 0}


class GoalOutside(user_envs.Walk):
    def restart(self):
        GOAL["side"] = self.np_random.normal()

    def noise(self):
        return GOAL["side"]


def takes_levels():
    env, levels = user_envs.Walk(), iter(range(100))
    env.restart = lambda: setattr(env, "level", next(levels))
    return env


def test_a_goal_in_a_global_belongs_to_each_branch():
    assert_replay_is_the_same(DummyVecEnv([GoalOutside]), record_training(every_step(GoalOutside()), 64))


def test_a_reset_that_cannot_be_undone_is_left_to_the_real_env():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        steps = record_training(every_step(env := takes_levels()), 64)
    assert ["might use up the range_iterator" in str(each.message) for each in caught] == [False, True] and env.level == 1
    assert_replay_is_the_same(DummyVecEnv([takes_levels]), steps)


class CountsEpisodes(user_envs.Walk):
    """Its state leaves out a count that only the next reset reads."""

    def __init__(self):
        super().__init__()
        self.episodes = 0

    def get_state(self):
        return self.position, self.time

    def set_state(self, state):
        self.position, self.time = state

    def restart(self):
        self.episodes += 1

    def noise(self):
        return 0


@pytest.mark.parametrize("requested", ["auto", "snapshot"])
@pytest.mark.filterwarnings(r"ignore:.*leaves out self\.episodes")
def test_branches_do_not_hurry_a_count_of_episodes(requested):
    env, counts = CountsEpisodes(), []
    every_step(env, simulator=requested).learn(96, Hook(step=lambda _: counts.append(env.episodes)))
    assert counts[-1] - counts[0] == 2 and (requested == "snapshot" or counts[0] == 1)


def test_few_groups_still_get_real_states_and_a_baseline():
    model = every_step(Clock(length=999), group_size=4, n_steps=32, branch_steps=None)
    assert all_observations(model, 32 * 2)[-256:, 0].min() == 64
    noisy = every_step("LostSales-v0", group_size=16, n_steps=None, branch_steps=64)
    weights_of_siblings = []
    noisy.learn(1, Hook(rollout_end=lambda _: weights_of_siblings.append(noisy.logger.name_to_value["groups/sibling_weight"])))
    assert weights_of_siblings[0] > 0.2


class Countdown(Simulator):
    """Knows only the three methods that a simulator must have. Every branch ends after as many steps as its number."""

    def snapshot(self, observations):
        return list(observations)

    def start(self, states, group_size, rng):
        self.time = 0

    def step(self, branches, actions):
        self.time += 1
        size = len(branches)
        return np.zeros((size, 1), np.float32), np.ones(size), branches % 2 < self.time, np.zeros(size, bool)


def test_a_simulator_with_no_tips_has_branches_that_stop():
    model = every_step(Scripted(lambda env, action: (0.0, True, False)), simulator=Countdown(), gamma=1, gae_lambda=1).learn(1)
    assert model.num_simulator_steps == 8 + 8 * 3
    assert_allclose(model.rollout_buffer.returns, [0] * 8 + [1, 2, 1] * 8, atol=1e-6)


def test_a_function_has_branches_too():
    env = gym.make("LostSales-v0")
    model = every_step(env, simulator=FunctionSimulator(env.unwrapped.model), revisits=1).learn(64)
    assert model.num_simulator_steps == 64 * 33 and model.logger.name_to_value["train/n_updates"] == 16


@ORDERS
@pytest.mark.parametrize("what, name", [(0, "an observation"), (1, "a reward")])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_and_infinity_in_a_branch_are_refused(learner, what, name, value):
    model = every_step(Spoiled(what, value), learner=learner, branch_steps=128)
    before = weights(model.policy)
    with pytest.raises(ValueError, match=f"^A branch of Scripted returned {name} of {value}"):
        model.learn(1)
    assert_array_equal(weights(model.policy), before)


def test_an_error_in_a_branch_surfaces_and_the_env_is_as_it_was():
    def jam(env, action):
        if env.time > 130:
            raise Jammed("the conveyor jammed")
        return 0.0, False, False

    with pytest.raises(Jammed):
        every_step(env := Scripted(jam), branch_steps=128).learn(1)
    assert env.time == 8


def test_no_snapshots_pile_up():
    def alive():
        gc.collect()
        return sum(type(item) is Snapshot for item in gc.get_objects())

    model = every_step(user_envs.Walk()).learn(32)
    before = alive()
    model.learn(320, reset_num_timesteps=False)
    assert alive() <= before
