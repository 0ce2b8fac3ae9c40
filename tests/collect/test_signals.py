"""An estimator names keys of ``info``, and finds them beside the rewards of every step that it gets."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from numpy.testing import assert_array_equal
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_hybrid_grpo import FunctionSimulator, HybridGRPO, OptionError
from sb3_hybrid_grpo.estimators.replay_buffer import ReplayBuffer
from sb3_hybrid_grpo.options import ESTIMATORS
from tests.vec.vector_envs import Copyable

# By the reward, which tells the time and the action. The heat is reported only where it is not 0.
HEAT = {10: 0, 11: 0.5, 20: 0, 21: 1.5, 30: 7, 31: 9.5}
ALARM = {10: 0, 11: 0, 20: 0, 21: 0, 30: 1, 31: 1}


class Stove(gym.Env):
    """It writes all its infos into one dict, and its reset reports what no step does."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {"heat": np.nan}

    def step(self, action):
        self.time += 1
        reward = 10 * self.time + int(action)
        self.info.clear()
        self.info["alarm"] = self.time == 3
        if HEAT[reward]:
            self.info["heat"] = float(HEAT[reward])
        return np.full(1, self.time, np.float32), float(reward), self.time == 3, False, self.info


@pytest.fixture
def make(monkeypatch):
    """Makes a model whose estimator is a built-in one that names signals, and keeps its rollouts in ``make.rollouts``."""

    def make(base, env, **options):
        class Watching(ESTIMATORS[base].estimator):
            signals = property(lambda self: make.keys)

            def estimate(self, record, learner, rng):
                make.rollouts.append(record)
                return super().estimate(record, learner, rng)

        monkeypatch.setitem(ESTIMATORS, "watching", ESTIMATORS[base]._replace(name="watching", estimator=Watching))
        return HybridGRPO("MlpPolicy", env, learn_from="watching", n_steps=6, n_epochs=1, seed=0, **options)

    make.keys, make.rollouts = ("heat", "alarm"), []
    return make


def assert_stoves(rewards, signals):
    rewards = np.round(rewards).astype(int)
    assert {11, 21, 31} & {*rewards.flat} and signals.keys() == {"heat", "alarm"}
    for key, table in (("heat", HEAT), ("alarm", ALARM)):
        # A slot that is being reset has a reward of 0.
        assert_array_equal(signals[key], np.vectorize((table | {0: 0}).get, otypes=[float])(rewards))


def remembered(model):
    buffer = ReplayBuffer(model._state.replay_buffer)
    return buffer.back(np.arange(len(buffer)))


def assert_both_estimators(make, venv, **options):
    make("every_step", venv, branch_steps=5, **options).learn(1)
    make("first_action", venv, branch_steps=3, revisits=0, **options).learn(1)
    every_step, first_action = make.rollouts[-2:]
    for steps in (every_step.real, every_step.branches, first_action.real, *first_action.first_actions[0].steps):
        assert_stoves(steps.rewards, steps.signals)


@pytest.mark.parametrize("simulator", ["snapshot", "replay"])
@pytest.mark.parametrize("n_envs", [1, 2])
def test_real_steps_branches_and_first_actions(make, simulator, n_envs):
    assert_both_estimators(make, DummyVecEnv([Stove] * n_envs), simulator=simulator)


@pytest.mark.parametrize("simulator", ["snapshot", "replay"])
def test_branches_that_step_together(make, simulator):
    assert_both_estimators(make, VecNormalize(DummyVecEnv([Stove] * 2), norm_reward=False), simulator=simulator)


def test_in_workers(make):
    venv = SubprocVecEnv([Stove] * 2, start_method="fork")
    try:
        for simulator in ("snapshot", "replay"):
            assert_both_estimators(make, venv, simulator=simulator)
    finally:
        venv.close()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_gives_those_of_its_steps_and_not_of_its_resets(make, mode):
    make("every_step", SyncVectorEnv([Stove] * 4, autoreset_mode=mode), group_size=1).learn(1)
    assert_stoves(make.rollouts[0].real.rewards, make.rollouts[0].real.signals)


def test_copied_slots(make):
    class Billed(Copyable):
        def step(self, actions):
            observations, rewards, *flags, info = super().step(actions)
            return observations, rewards, *flags, info | {"bill": 5 + 2 * rewards}

    make.keys = ("bill",)
    make("every_step", Billed(8, mode=AutoresetMode.DISABLED), group_size=2).learn(1)
    branches = make.rollouts[0].branches
    assert {*zip(branches.rewards.flat, branches.signals["bill"].flat, strict=True)} == {(0, 5), (1, 7)}


def test_the_replay_buffer_has_them_raw_from_imitation_real_steps_and_branches(make):
    model = make("q_critic", VecNormalize(DummyVecEnv([Stove]), clip_reward=1e9), simulator="snapshot", branch_steps=4)
    cloned = len(remembered(model.imitate(lambda observation: 1, 30)).rewards)
    model.learn(1, keep_best=False)
    steps = remembered(model)
    assert len(steps.rewards) > cloned + 6 > 6
    assert_stoves(steps.rewards, steps.signals)


def test_steps_from_before_they_were_named_are_not_passed_off_as_zeros(make):
    make.keys = ()
    model = make("q_critic", Stove(), group_size=1).learn(12)
    assert make.rollouts[-1].real.signals == remembered(model).signals == {}
    make.keys = ("heat", "alarm")
    steps = remembered(model.learn(12, reset_num_timesteps=False))
    assert_stoves(steps.rewards, steps.signals)


def test_array_code_is_passed_over(make):
    assert make("first_action", "CartPole-v1", branch_steps=2).learn(1).plan.branching == "snapshots"


def test_a_simulator_with_no_infos_is_refused(make):
    simulator = FunctionSimulator(lambda observations, actions, rng: np.zeros(len(actions)))
    with pytest.raises(OptionError, match=r"needs info\['heat'\].*FunctionSimulator"):
        make("first_action", Stove(), simulator=simulator).learn(1)


@pytest.mark.parametrize("value", [np.nan, None, "hot", [1, 2]])
def test_what_is_no_number_is_an_error_that_names_the_key(make, value):
    class Broken(Stove):
        def step(self, action):
            return *super().step(action)[:4], {"heat": value}

    with pytest.raises(ValueError, match=r"info\['heat'\]. It must be one finite number"):
        make("every_step", Broken(), group_size=1).learn(1)
