"""A checkpoint tells its env from another by how it behaves, and by the arguments that Gymnasium has recorded."""

import dataclasses
import itertools
import random
import tempfile
import time

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from numpy.testing import assert_array_equal
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from sb3_hybrid_grpo import GRPO, OptionError
from tests.helpers import ALGORITHMS, small, weights
from tests.masked_envs import Strict
from tests.run.plants import Plant, go_on, made, new


@dataclasses.dataclass
class Config:
    depth: int
    started: float = dataclasses.field(default_factory=time.time)


class GlobalNoise(Plant):
    def noise(self):
        return 0.01 * (np.random.randn() + random.random() + th.rand(()).item())


OTHERS = {
    "dynamics": lambda x: Plant(gain=x / 10),
    "reward": lambda x: Plant(price=1 + x / 100),
    "length": lambda x: Plant(length=10 * x),
    "global generators": lambda x: GlobalNoise(price=x),
    "wrapper's closure": lambda x: wrappers.TransformReward(Plant(), lambda reward: x * reward),
    "normalised": lambda x: VecNormalize(DummyVecEnv([lambda: wrappers.NormalizeReward(Plant(price=1e6 * x))])),
    "second worker": lambda x: SubprocVecEnv([Plant, lambda: Plant(price=x)], "fork"),
    "sync": lambda x: SyncVectorEnv([lambda: Plant(price=x)]),
    "async": lambda x: AsyncVectorEnv([lambda: Plant(price=x)], context="fork"),
    # These do not show in the first steps.
    "number": lambda x: made(fine=x),
    "text": lambda x: made(season=f"winter {x}"),
    "array": lambda x: made(prices=np.r_[np.zeros(500), x]),
    "tensor": lambda x: made(prices=th.full((3,), x)),
    "table": lambda x: made(prices=pd.DataFrame({"day": ["a", "b"], "price": [0, x]})),
    "nested": lambda x: made(config={"inner": [Config(x)]}),
    "one more": lambda x: made(**{"fine": 1} if x == 1 else {}),
    "wrapper's argument": lambda x: wrappers.ClipReward(Plant(), -100 * x, 0),
    "argument in a worker": lambda x: AsyncVectorEnv([lambda: made(fine=x)], context="fork"),
}


@pytest.mark.parametrize("make", OTHERS.values(), ids=OTHERS)
def test_another_env_is_refused_and_the_same_one_goes_on(tmp_path, make):
    first, other, same = models = [new(make(x), seed=None) for x in (1, 2, 1)]
    begun = go_on(first, tmp_path)
    with pytest.raises(OptionError, match="the env was another"):
        go_on(other, tmp_path)
    assert go_on(same, tmp_path) == 2 * begun
    for model in models:
        model.env.close()


@pytest.mark.filterwarnings("ignore:.*(precision lowered|EnvPool seeds)")
def test_envpool_is_known_by_its_arguments(tmp_path):
    envpool = pytest.importorskip("envpool")

    def job(limit, threads):
        env = envpool.make_gymnasium("CartPole-v1", num_envs=2, num_threads=threads, max_episode_steps=limit)
        return go_on(new(env), tmp_path)

    assert [job(50, 1), job(50, 2)] == [20, 40]
    with pytest.raises(OptionError, match="max_episode_steps differs"):
        job(60, 1)


CHANCE, DAYS = random.SystemRandom(), itertools.count()
NOISES = {
    "always": lambda: CHANCE.gauss(0, 0.01),
    "rare": lambda: 0.1 * (CHANCE.random() < 0.02),
    "days": lambda: 1e-3 * (next(DAYS) % 1009),
}


@pytest.mark.filterwarnings("ignore:The env does not repeat")
@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_an_env_that_does_not_repeat_goes_on(tmp_path, noise, monkeypatch):
    monkeypatch.setattr(Plant, "noise", staticmethod(noise))
    assert [go_on(new(Plant()), tmp_path) for _ in range(3)] == [10, 20, 30]


def test_credentials_temporary_folders_and_what_is_shown_may_change(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for turn in (1, 2):
        env = made(login={"db_password": f"secret {turn}"}, pin=turn, folder=tempfile.mkdtemp(), verbose=turn)
        assert go_on(new(env), tmp_path / "job") == 10 * turn


def test_on_another_machine_only_the_behaviour_is_compared_and_a_warning_says_so(tmp_path, monkeypatch):
    go_on(new(made(fine=1)), tmp_path / "job")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    with pytest.warns(UserWarning, match="another machine"):
        with pytest.raises(OptionError, match="same seed and actions"):
            go_on(new(made(fine=1, price=2)), tmp_path / "job")
        assert go_on(new(made(fine=1)), tmp_path / "job") == 20
    with pytest.raises(OptionError, match="fine differs"):
        go_on(new(made(fine=2)), tmp_path / "job")


def test_an_env_that_a_curriculum_has_changed_goes_on_with_its_model(tmp_path):
    go_on(model := new(env := Plant()), tmp_path)
    env.price = 2
    assert [go_on(model, tmp_path), go_on(new(Plant()), tmp_path)] == [20, 30]


def test_the_recorded_steps_keep_to_the_masks(tmp_path):
    assert [go_on(small(GRPO, Strict(), use_masking=True, seed=None), tmp_path) for _ in range(2)] == [10, 20]


class Lives(gym.Wrapper):
    """As for Atari, a reset passes only when the game is over."""

    over = True

    def step(self, action):
        self.seen, reward, _, self.over, info = self.env.step(action)
        return self.seen, reward, self.unwrapped.time % 5 == 0, self.over, info

    def reset(self, **kwargs):
        self.seen = self.env.reset(**kwargs)[0] if self.over else self.seen
        self.over = False
        return self.seen, {}


def watched(log):
    random.seed(0)  # A worker has its own.
    np.random.seed(0)
    th.manual_seed(0)
    env = GlobalNoise(length=3)
    env.reset(seed=0)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Monitor(env, log)))


WATCHED = {
    "wrappers": watched,
    "VecEnv wrappers": lambda log: VecNormalize(VecMonitor(DummyVecEnv([GlobalNoise] * 2), log)),
    "workers": lambda log: SubprocVecEnv([lambda: watched(log)], "fork"),
    "vector env": lambda log: wrappers.vector.NormalizeReward(SyncVectorEnv([lambda: watched(log)])),
    "async": lambda log: AsyncVectorEnv([lambda: watched(log)], context="fork"),
}


@pytest.mark.parametrize("make", WATCHED.values(), ids=WATCHED)
def test_a_checkpoint_changes_neither_what_is_learned_nor_what_is_logged(tmp_path, make):
    def train(name, **arguments):
        (tmp_path / name).mkdir()
        model = new(make(str(tmp_path / name))).learn(24).learn(48, **arguments)
        model.env.close()
        return weights(model.policy), load_results(tmp_path / name).r

    for plain, checkpointed in zip(train("plain"), train("checkpointed", checkpoint=tmp_path / "job"), strict=True):
        assert_array_equal(checkpointed, plain)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_new_seeded_job_learns_what_it_would_without_a_checkpoint(tmp_path, algorithm):
    plain, saved = (small(algorithm, Lives(Monitor(Plant()))).learn(32, checkpoint=folder) for folder in (None, tmp_path))
    assert_array_equal(weights(saved.policy), weights(plain.policy))
