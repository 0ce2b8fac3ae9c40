"""Replay: resets of all kinds, what episodes inherit, and what it costs."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_hybrid_grpo import HybridGRPO
from tests import case_envs, user_envs
from tests.branching import RNG, SOUND, assert_old_states_are_real, assert_replay_is_the_same, opened, record_training
from tests.helpers import Hook, branches, every_step, weights
from tests.toy_envs import AnySpaces, Scripted

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Ladder(user_envs.Counter):
    """Gets harder with each episode, and with each win."""

    def __init__(self):
        super().__init__()
        self.episodes, self.wins, self.levels = 0, 0, list(range(99))

    def restart(self):
        super().restart()
        self.episodes, self.level = self.episodes + 1, self.levels.pop()

    def noise(self):
        self.wins += self.time == 35
        return super().noise() + self.episodes + self.wins / 2 + self.level / 99


class LoadsOnce(user_envs.Walk):
    """Its first reset adds a body to an engine that cannot be seen into."""

    def __init__(self):
        super().__init__()
        self.engine, self.loaded = memoryview(bytearray(1)), False

    def restart(self):
        if not self.loaded:
            self.engine[0], self.loaded = self.engine[0] + 1, True

    def noise(self):
        return self.engine[0]


class IgnoresItsSeed(user_envs.Counter):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset()

    def restart(self):
        super().restart()
        self.position += np.random.randn()


@pytest.mark.parametrize("make", [Ladder, LoadsOnce])
def test_an_episode_inherits_what_it_did_the_first_time(make, real_randomness):
    assert assert_old_states_are_real(make).method == "replay"
    steps = record_training(every_step(make(), simulator="auto"), 96)
    assert_replay_is_the_same(DummyVecEnv([make]), steps)


def test_a_reset_may_draw_from_the_global_generator(real_randomness):
    assert assert_old_states_are_real(IgnoresItsSeed).method == "replay"


class SeedsItself(user_envs.Counter):
    """With no seed it takes the system's entropy."""

    def reset(self, *, seed=None, options=None):
        self.draws = (lambda rng: (rng.normal() for _ in range(99)))(np.random.default_rng(seed))
        return super().reset(seed=seed)

    def noise(self):
        return next(self.draws)


@pytest.mark.parametrize("seed", [0, None])
def test_a_reset_that_needs_a_seed_gets_one(seed):
    runs = [record_training(every_step(SeedsItself(), simulator="auto", seed=seed), 96) for _ in range(2)]
    rewards = [[step[2][0] for step in steps] for steps in runs]
    assert (rewards[0] == rewards[1]) == (seed == 0) and rewards[0][:40] != rewards[0][40:80]


def test_a_generator_inside_a_process_is_reseeded():
    venv = DummyVecEnv([SeedsItself])
    venv.seed(0)
    simulator = opened(venv)
    simulator.start(list(simulator.snapshot(venv.reset())) * 2, 2, RNG)
    first, sibling, other, _ = simulator.step(np.arange(4), np.ones(4, int)).rewards
    simulator.stop()
    assert first == sibling and len({np.float32(first), np.float32(other), venv.step(np.ones(1, int))[1][0]}) == 3


@pytest.mark.parametrize("make", [case_envs.CachedDistance, case_envs.GoalInClassDict])
def test_envs_that_share_state_in_one_process_go_as_without_branches(make):
    steps = record_training(every_step(make_vec_env(make, 3), simulator="replay"), 3 * 48)
    assert_replay_is_the_same(make_vec_env(make, 3), steps)


def test_envs_that_share_the_global_generators_are_replayed():
    assert every_step(make_vec_env(user_envs.GlobalGenerators, 3), simulator="replay").learn(3 * 48)._n_updates == 6 * 2


@pytest.mark.parametrize("learn_from", ["every_step", "first_action"])
@pytest.mark.parametrize("learner", ["fused", "autograd"])
def test_with_no_randomness_it_gives_the_batch_that_snapshots_give(learn_from, learner):
    def batch(way):
        env = Scripted(lambda env, action: (float(action) * env.time, env.time >= 7 and action == 1, env.time >= 11))
        return every_step(env, simulator=way, learn_from=learn_from, learner=learner, learning_rate=0).learn(16).rollout_buffer

    replayed, restored = batch("replay"), batch("snapshot")
    for field in ("observations", "actions", "returns", "advantages"):
        assert_allclose(getattr(replayed, field), getattr(restored, field), atol=1e-4)


def test_any_policy_and_wrapper_takes_turns():
    space = spaces.Dict(vector=spaces.Box(-1, 4, (2,)), cell=spaces.Discrete(3))

    def make():
        return VecNormalize(DummyVecEnv([lambda: AnySpaces(space, spaces.MultiBinary(2))]), norm_obs_keys=["vector"])

    model = every_step(make(), "MultiInputPolicy", simulator="replay")
    assert_replay_is_the_same(make(), record_training(model, 32))
    assert model.num_simulator_steps < 32 * 33 * 1.5


def test_workers_give_the_weights_of_one_process():
    results = []
    for venv in (DummyVecEnv([case_envs.Weekdays] * 2), SubprocVecEnv([case_envs.Weekdays] * 2, start_method="fork")):
        results.append(weights(every_step(venv, simulator="auto").learn(64).policy))
        venv.close()
    assert_array_equal(*results)


@pytest.mark.parametrize("length, most", [(200, 2.5), (1000, 3.5)])
def test_branches_grow_with_the_way_to_them(length, most):
    env = Scripted(lambda env, action: (0.0, False, env.time >= length))
    model = HybridGRPO("MlpPolicy", env, simulator="replay", learn_from="every_step", n_epochs=1, seed=0)
    learned = []
    model.learn(1000, Hook(rollout_end=lambda _: learned.append(len(model.rollout_buffer.returns))))
    assert sum(learned) < model.num_simulator_steps < most * sum(learned)


@pytest.mark.parametrize("learn_from, most", [("every_step", 1 + 2 * 32 + 256), ("first_action", 1 + 2 * (16 + 128))])
def test_in_an_endless_episode_a_timestep_has_a_bounded_cost_and_branches_go_on(learn_from, most):
    env = Scripted(lambda env, action: (0.0, False, False))
    model, costs = every_step(env, simulator="replay", learn_from=learn_from, n_steps=2, revisits=0, n_epochs=1), []
    with pytest.warns(UserWarning, match="so long.*TimeLimit"):
        model.learn(300, Hook(rollout_end=lambda _: costs.append(model.num_simulator_steps)))
    assert env.time == 300 and (np.array(costs) <= most * np.arange(2, 301, 2)).all()
    assert np.diff(costs)[-20:].min() == 2 < np.diff(costs)[-20:].max()


def test_a_second_call_goes_on_with_the_episode_unless_the_env_was_used():
    model = every_step(env := user_envs.Counter(), simulator="auto").learn(8).learn(8, reset_num_timesteps=False)
    assert env.time == 16
    evaluate_policy(model, model.get_env(), 1)
    env.step(0)
    assert model.learn(8, reset_num_timesteps=False).num_timesteps == 24 and env.time == 8


def test_branching_that_begins_in_mid_episode_begins_a_new_one():
    model = branches(env := user_envs.Counter(), group_size=1).learn(16)
    model.group_size = 2
    assert model.learn(16, reset_num_timesteps=False).num_simulator_steps > 32 and env.time == 16


def test_a_write_to_hidden_state_is_noticed():
    env = case_envs.GoalInRect()
    with pytest.warns(UserWarning, match="did not repeat.*at step 12.*callback"):
        model = every_step(env, simulator="replay").learn(32, Hook(step=lambda hook: hook.n_calls != 11 or env.set_goal(20)))
    assert np.abs(model.rollout_buffer.observations[:, 1]).max() < 10


def test_an_error_in_a_branch_leaves_the_env_as_it_was():
    with pytest.raises(ZeroDivisionError):
        every_step(env := Scripted(lambda env, action: (1 / (env.time - 23), False, False)), simulator="replay").learn(8)
    assert env.time == 8


@pytest.mark.parametrize("name", ["wrappers", "Hopper-v5", "MiniGrid obstacles", "Tables"])
def test_branches_leave_the_real_trajectory_bit_for_bit(name):
    model = every_step(SOUND[name](), simulator="replay", revisits=1)
    assert_replay_is_the_same(model._wrap_env(SOUND[name]()), record_training(model, 48))


def test_box2d_is_exact_where_each_reset_makes_a_new_world(real_randomness):
    assert assert_old_states_are_real(lambda: gym.make("LunarLander-v3"), "replay", steps=250, every=30).exact


class Game(gym.Env):
    """Counts its frames where they cannot be seen, and pays their number."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.frames = memoryview(bytearray(1))

    def reset(self, *, seed=None, options=None):
        self.frames[0] = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.frames[0] = (self.frames[0] + 1) % 200
        return np.zeros(1, np.float32), float(self.frames[0]), False, False, {}


class PlaysOn(gym.Wrapper):
    """As Atari's wrapper does, it starts a game once, and after that a reset is a step."""

    def __init__(self, env):
        super().__init__(env)
        self.is_over = True

    def reset(self, **kwargs):
        was_over, self.is_over = self.is_over, False
        return self.env.reset(**kwargs) if was_over else (self.env.step(0)[0], {})


def test_a_reset_that_plays_on_is_not_taken_for_a_new_game_that_looks_the_same():
    steps = record_training(every_step(PlaysOn(Game()), simulator="replay", n_steps=2, branch_steps=4), 6)
    assert [rewards[0] for _, _, rewards, _ in steps] == [1, 2, 3, 4, 5, 6]
