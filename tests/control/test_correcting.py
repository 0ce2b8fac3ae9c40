"""Training a correction: under each estimator, in branches and in vector envs."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL
from tests.control.tasks import PID, PIDS_ERROR, Heater, by_itself, by_model, error_of
from tests.helpers import Hook


@pytest.mark.parametrize(
    "algorithm, options, steps",
    [
        (HybridGRPO, {}, 4000),
        (HybridGRPO, {"learn_from": "every_step", "group_size": 2, "branch_steps": 8}, 3000),
        (HybridGRPO, {"learn_from": "first_action", "branch_steps": 4}, 4000),
        (GRPO, {}, 3000),
        (MaxRL, {"group_size": 4}, 3000),
    ],
)
def test_it_beats_the_pid_and_counts_every_step(algorithm, options, steps):
    pid = PID()
    model = algorithm("MlpPolicy", Heater(), controller=pid, seed=0, **options).learn(simulator_steps=steps)
    assert error_of(model) < 0.8 * PIDS_ERROR and vars(pid) == vars(PID())
    assert 0.85 * steps < model.num_simulator_steps <= 1.05 * steps


@pytest.mark.filterwarnings("ignore:.*acts as your controller")
def test_it_starts_at_exactly_zero_and_callbacks_see_the_envs_units():
    seen = []

    def note(hook):
        seen.append((hook.locals["new_obs"].item(), hook.locals["clipped_actions"].item()))

    def compare(hook):
        seen.append(np.array_equal(by_model(hook.model)[0], by_itself(PID())[0]))

    model = HybridGRPO("MlpPolicy", Heater(), controller=PID(), seed=0)
    model.learn(simulator_steps=600, callback=Hook(step=note, rollout_start=compare))
    kelvins, percents = np.transpose([each for each in seen if isinstance(each, tuple)])
    assert [each for each in seen if isinstance(each, bool)][:2] == [True, False]
    assert len(kelvins) == model.num_timesteps and kelvins.min() > 280 and percents.mean() > 10


class Clock(gym.Env):
    observation_space, action_space = spaces.Box(0, 20, (1,)), spaces.Box(0, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 0.0, False, self.time == 7, {}


class Counter:
    steps = -1

    def __call__(self, observation):
        self.steps += 1
        assert observation[0] == self.steps
        return self.steps


class Clocks(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012
    num_envs, single_observation_space, single_action_space = 8, Clock.observation_space, Clock.action_space

    def reset(self, *, seed=None, options=None):
        self.times, self.lengths = np.zeros(8), 5 + np.arange(8)
        return np.zeros((8, 1), np.float32), {}

    def step(self, actions):
        is_over = self.times == self.lengths
        self.times = np.where(is_over, 0, self.times + 1)
        return np.float32(self.times[:, None]), np.zeros(8), self.times == self.lengths, np.zeros(8, bool), {}

    def get_state(self):
        return self.times.copy(), self.lengths.copy()

    def set_state(self, state):
        self.times, self.lengths = state


BRANCHES = {"learn_from": "every_step", "branch_steps": 5}


@pytest.mark.filterwarnings("ignore:.*acts as your controller")
@pytest.mark.parametrize(
    "make, options",
    [
        (Clock, BRANCHES | {"simulator": "snapshot"}),
        (Clock, BRANCHES | {"simulator": "replay"}),
        (Clock, {"learn_from": "first_action", "simulator": "snapshot", "branch_steps": 3}),
        (lambda: VecFrameStack(VecNormalize(make_vec_env(Clock, 3)), 2), BRANCHES | {"simulator": "snapshot"}),
        (Clocks, {"learn_from": "every_step", "group_size": 2, "n_steps": 3}),
    ],
)
def test_each_env_and_branch_has_the_memory_of_its_own_episode(make, options):
    model = HybridGRPO("MlpPolicy", make(), controller=Counter(), seed=0, **options)
    assert model.learn(simulator_steps=1200).n_updates and model.group_size == 2


class Doors(gym.Env):
    """Two of three doors are open, and a higher one pays more."""

    observation_space, action_space = spaces.MultiBinary(3), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.shut_one(), {}

    def shut_one(self):
        self.unlocked = np.arange(3) != self.np_random.integers(3)
        return self.unlocked.astype(np.int8)

    def action_masks(self):
        return self.unlocked

    def step(self, action):
        assert self.unlocked[action]
        self.time += 1
        return self.shut_one(), float(action), False, self.time == 10, {}


@pytest.mark.parametrize("holds_env", [False, True])
def test_a_masked_policy_overrules_a_poor_rule_in_branches_too(holds_env):
    env = Doors()
    rule = (lambda _: env.unlocked.argmax()) if holds_env else (lambda _, action_masks: action_masks.argmax())
    model = HybridGRPO("MlpPolicy", env, controller=rule, use_masking=True, seed=0, group_size=2, branch_steps=8)
    model.learn(simulator_steps=2500)
    env.unlocked = np.array([True, False, True])
    assert model.predict(env.unlocked, deterministic=True, action_masks=env.unlocked)[0] == 2


def test_a_controller_that_holds_another_env_is_warned_of():
    other = Heater()
    other.reset()
    with pytest.warns(UserWarning) as told:
        HybridGRPO("MlpPolicy", Heater(), controller=lambda _: 330 - other.kelvin).learn(simulator_steps=50)
    assert "holds an env" in str(told[0].message)


def test_a_controller_that_can_write_is_not_called_in_branches(tmp_path):
    def controller(observation):
        with open(tmp_path / "log", "a") as file:
            file.write(".")
        return 30

    model = HybridGRPO("MlpPolicy", Heater(), controller=controller, learn_from="every_step", seed=0)
    with pytest.warns(UserWarning) as told:
        model.learn(simulator_steps=20_000, callback=Hook(lambda hook: hook.num_timesteps < 400))
    assert "controller is not called in branches" in str(told[0].message) and model.group_size == 1


@pytest.mark.filterwarnings("ignore:.*acts as your controller")
def test_reward_functions_see_episodes_in_the_envs_units():
    def heat(episode):
        before, after = episode.observations[:-1, 0], episode.observations[1:, 0]
        assert after == pytest.approx(before + 0.2 * episode.actions[:, 0] - 0.2 * (before - 290), abs=1e-3)
        return episode.rewards.sum()

    assert GRPO("MlpPolicy", Heater(), controller=PID(), reward_funcs=[heat], seed=0).learn(simulator_steps=800).n_updates


@pytest.mark.filterwarnings("ignore:.*acts as your controller")
@pytest.mark.parametrize("terminates, gamma", [(False, 0.95), (True, 0.995)])
def test_the_horizon_follows_the_episodes_unless_their_end_may_pay(terminates, gamma):
    class Ending(Heater):
        def step(self, action):
            observation, reward, _, is_over, info = super().step(action)
            return observation, reward, is_over and terminates, is_over and not terminates, info

    assert HybridGRPO("MlpPolicy", Ending(), controller=PID(), seed=0).learn(simulator_steps=500).plan.gamma == gamma
