"""Workers: equal shares of the branches, runs that repeat, and a worker that dies."""

import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecMonitor, VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO, WorkerError
from sb3_hybrid_grpo.simulators.on_env import EnvSimulator
from tests.helpers import Hook, weights


def inventory():
    return gym.make("sb3_hybrid_grpo:LostSales-v0")


@pytest.mark.parametrize("n_envs", [2, 3, 12, 20])
def test_every_env_gets_as_many_branches_in_every_rollout(n_envs, monkeypatch):
    shares, start = [], EnvSimulator.start

    def noting(self, states, *arguments):
        shares.append(np.bincount([state.env_index for state in states], minlength=n_envs))
        start(self, states, *arguments)

    monkeypatch.setattr(EnvSimulator, "start", noting)
    HybridGRPO("MlpPolicy", make_vec_env(inventory, n_envs), n_epochs=1).learn(10**6, Hook(step=lambda _: len(shares) < 9))
    assert np.min(shares) == np.max(shares) > 0


def test_revisits_find_room_among_many_envs():
    model = HybridGRPO("MlpPolicy", make_vec_env(inventory, 8), revisits=3, n_steps=4, n_epochs=1).learn(200)
    assert len(model._holder.collector._roots_from_end_states(8, np.random.default_rng(0))[1]) == 8 - 1 - 3


def test_workers_give_the_weights_of_envs_in_one_process():
    def trained(**kind):
        model = HybridGRPO("MlpPolicy", env := make_vec_env(inventory, 3, **kind), seed=0).learn(150)
        env.close()
        return weights(model.policy)

    np.testing.assert_array_equal(trained(), trained(vec_env_cls=SubprocVecEnv))


class Boxing(gym.Wrapper):
    def __init__(self, box):
        super().__init__(gym.make("sb3_hybrid_grpo:LostSales-v0", max_episode_steps=5, disable_env_checker=True))
        self.box = box

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, self.box(float(reward)), self.box(terminated), self.box(truncated), info


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: VecNormalize(VecMonitor(env))])
@pytest.mark.parametrize(
    "algorithm", [partial(HybridGRPO, learn_from="every_step"), partial(HybridGRPO, learn_from="first_action"), GRPO]
)
def test_rewards_and_flags_may_be_arrays_of_one_element(algorithm, wrap):
    def trained(*boxes):
        env = SubprocVecEnv([partial(Boxing, box) for box in boxes], start_method="fork")
        model = algorithm("MlpPolicy", wrap(env), n_steps=8, group_size=2, seed=0).learn(32)
        env.close()
        return weights(model.policy)

    as_tensor = lambda value: th.as_tensor(np.array([[value]]))  # noqa: E731
    np.testing.assert_array_equal(trained(lambda value: np.array([value]), as_tensor), trained(*[lambda value: value] * 2))


def test_a_reward_of_several_numbers_is_refused():
    env = SubprocVecEnv([lambda: gym.wrappers.TransformReward(inventory(), lambda reward: np.full(2, reward))], "fork")
    with pytest.raises(ValueError, match=r"reward of shape \(2,\)"):
        HybridGRPO("MlpPolicy", env, group_size=1).learn(32)
    env.close()


@pytest.mark.parametrize(("algorithm", "method"), [(HybridGRPO, "fork"), (HybridGRPO, "forkserver"), (GRPO, "fork")])
@pytest.mark.slow
def test_a_worker_that_dies_is_named_and_the_job_goes_on_from_its_checkpoint(algorithm, method, tmp_path):
    def job():
        env = make_vec_env(inventory, 3, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": method})
        return env, algorithm("MlpPolicy", env, n_steps=4, group_size=2, seed=0)

    def kill_the_last(hook):
        if model.n_updates and env.processes[2].is_alive():
            os.kill(env.processes[2].pid, signal.SIGKILL)
        return True

    env, model = job()
    steps = 100 if algorithm is HybridGRPO else 20_000
    with pytest.raises(WorkerError, match=rf"Worker 2 \(process {env.processes[2].pid}\) was killed by signal 9"):
        model.learn(steps, Hook(step=kill_the_last), checkpoint=tmp_path, checkpoint_seconds=0)
    env.close()
    saved, (env, model), seen = model.n_updates, job(), []
    model.learn(steps, Hook(step=lambda _: seen.append(model.n_updates) or True), checkpoint=tmp_path)
    env.close()
    assert seen[0] == saved > 0 and model.num_timesteps >= 0.9 * steps
