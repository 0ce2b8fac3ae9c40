"""Changes that a callback makes to the env stay, and reach the branches."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from numpy.testing import assert_allclose
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_hybrid_grpo import FunctionSimulator
from tests import user_envs
from tests.helpers import Hook, branches, every_step
from tests.toy_envs import Scripted


@pytest.mark.parametrize("moment", ["rollout_start", "rollout_end", "step"])
@pytest.mark.parametrize("workers", [False, True])
@pytest.mark.parametrize("way", ["snapshot", "replay"])
def test_a_curriculum_keeps_its_change_and_reaches_the_branches(moment, workers, way):
    makers = [lambda: Scripted(lambda env, action: (env.level, True, False))]
    venv = SubprocVecEnv(makers, start_method="fork") if workers else DummyVecEnv(makers)

    def promote(hook):
        if 24 <= hook.num_timesteps <= 32:
            venv.env_method("set_wrapper_attr", "level", 5)

    model = branches(venv, simulator=way).learn(48, Hook(**{moment: promote}))
    assert venv.get_attr("level") == [5]
    assert_allclose(model.rollout_buffer.returns, 5, atol=1e-5)
    venv.close()


@pytest.mark.parametrize("way", ["snapshot", "replay"])
def test_old_states_are_paid_on_the_present_scale_of_normalize_reward(way):
    env = wrappers.NormalizeReward(Scripted(lambda env, action: (1.0, False, False)))
    returns = branches(env, branch_steps=1, gamma=0, simulator=way).learn(64).rollout_buffer.returns
    assert returns.max() < 1.2 * returns.min()


def test_a_change_at_every_step_does_not_fill_the_batch_with_one_state():
    env = Scripted(lambda env, action: (0.0, False, False))
    model = branches(env, n_steps=10).learn(20, Hook(step=lambda hook: setattr(env, "level", hook.num_timesteps)))
    assert np.unique(model.rollout_buffer.observations, return_counts=True)[1].tolist() == [1] * 10


class Breezy(user_envs.Walk):
    def restart(self):
        self.weather = {"wind": np.zeros(1), "gusts": []}

    def noise(self):
        return self.weather["wind"][0] + len(self.weather["gusts"])


def test_a_replay_repeats_changes_to_the_objects_of_an_episode():
    def blow(env, time):
        if time % 7 == 0:
            env.weather["wind"] += 0.5
        if time % 11 == 0:
            env.weather["gusts"].append({})

    env, twin, steps = Breezy(), DummyVecEnv([Breezy]), []

    def note(hook):
        steps.append((hook.locals["clipped_actions"], hook.locals["rewards"].copy()))
        blow(env, len(steps))

    every_step(env, simulator="replay").learn(64, Hook(step=note))
    twin.seed(0)
    twin.reset()
    for time, (actions, rewards) in enumerate(steps, 1):
        assert twin.step(actions)[1] == rewards
        blow(twin.envs[0], time)


class AlwaysChanged(FunctionSimulator):
    def changed(self, thorough):
        return True


def test_a_simulator_that_has_always_changed_still_learns():
    env = gym.make("LostSales-v0")
    with pytest.warns(UserWarning, match="two rollouts in a row") as caught:
        model = branches(env, simulator=AlwaysChanged(env.unwrapped.model)).learn(80)
    assert model.num_timesteps == 80 and model._n_updates == 2 * 4 and len(caught) == 1
