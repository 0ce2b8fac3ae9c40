"""A checkpoint tells its env from another by what the env was given, whatever it counts or draws."""

import dataclasses
import itertools
import os
import random
import tempfile
import time
import uuid
from types import SimpleNamespace

import datasets
import gymnasium as gym
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch as th
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_hybrid_grpo import GRPO, OptionError
from tests.helpers import ALGORITHMS, Hook, small

pytestmark = pytest.mark.filterwarnings("ignore:The job in", "error:.*constructor can draw")
NUMBERS = itertools.count()


class Base(gym.Env):
    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        self.act(action)
        return np.float32([0]), float(action), self.time == 4, False, {}

    def act(self, action):
        pass


class Holds(Base):
    def __init__(self, value):
        self.value = value


class Renames(Base):
    def __init__(self, value):
        self.started, self._price = time.time(), float(value)


class Derives(Base):
    def __init__(self, value):
        self.build(value + 1)

    def build(self, size):
        self.table = ramp(size)


def ramp(size):
    return np.linspace(0, 1, size)


class Chooses(Base):
    def __init__(self, value):
        self.slip = 0.0
        if value > 1:
            self.slip = 0.3


class PassesOn(Holds):
    def __init__(self, level):
        super().__init__(2 * level)


class TakesAny(Base):
    def __init__(self, **settings):
        for name, value in settings.items():
            setattr(self, name, value)


class Seeded(Base):
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.prices = rng.normal(size=30)


class Adapts(Base):
    def __init__(self, gravity):
        self.env = gym.make("Pendulum-v1", g=gravity)


class Tabulates(Base):
    def __init__(self, price):
        self.facts = {"prices": pd.Series([price]).fillna(0).to_numpy(), "started": time.time()}


class Spends(Base):
    def __init__(self, cash):
        self.cash = cash

    def act(self, action):
        self.cash -= 1


class Tax(gym.RewardWrapper):
    def __init__(self, env, rate):
        super().__init__(env)
        self.kept = 1 - rate

    def reward(self, reward):
        return self.kept * reward


@dataclasses.dataclass
class Config:
    sizes: dict = dataclasses.field(default_factory=dict)
    tolls: list = dataclasses.field(default_factory=lambda: [0])
    run: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    started: float = dataclasses.field(default_factory=time.time)
    steps: int = 0


def clique(size):
    towns = [SimpleNamespace(size=size) for _ in range(20)]
    for town in towns:
        town.neighbours = list(towns)
    return Holds(towns)


def in_a_closure(value):
    class Closed(Base):
        def act(self, action):
            return value

    return Closed()


OTHERS = {
    **{
        kind.__name__: kind
        for kind in (Holds, Renames, Derives, Chooses, PassesOn, Seeded, Adapts, Tabulates, Spends, in_a_closure)
    },
    "keywords": lambda x: TakesAny(size=x),
    "text": lambda x: Holds(f"map {x}"),
    "array": lambda x: Holds(np.r_[np.zeros(5000), x, np.zeros(5000)]),
    "tensor": lambda x: Holds(th.full((3,), x)),
    "table": lambda x: Holds(pd.DataFrame({"day": ["a", "b"], "price": [0, x]})),
    "rows": lambda x: Holds([{"answer": x * (row == 70)} for row in range(100)]),
    "data set": lambda x: Holds(datasets.Dataset.from_dict({"answer": [x] * 100})),
    "default of a dataclass": lambda x: Holds(Config(tolls=[x])),
    "linked objects": clique,
    "set": lambda x: Holds({"a", x}),
    "graph": lambda x: Holds(nx.path_graph(x + 1)),
    "distribution": lambda x: Holds(scipy.stats.poisson(x)),
    "namespace": lambda x: Holds(SimpleNamespace(inner={"size": [0, x]})),
    "dataclass": lambda x: Holds(Config({"depth": x})),
    "registered": lambda x: gym.make(EnvSpec("Holds-v0", lambda config: Base()), config=Config({"depth": x})),
    "function": lambda x: Holds(lambda: x),
    "lambda": lambda x: Holds((lambda r: r + 1) if x == 1 else (lambda r: r - 1)),
    "own wrapper": lambda x: Tax(Base(), x / 10),
    "Gymnasium's wrapper": lambda x: gym.wrappers.ClipReward(Base(), 0, x),
    "time limit": lambda x: gym.wrappers.TimeLimit(Base(), x),
    "wrapper's closure": lambda x: gym.wrappers.TransformReward(Base(), lambda reward: x * reward),
}


@pytest.mark.parametrize("make", OTHERS.values(), ids=OTHERS)
def test_another_argument_is_another_job(tmp_path, make):
    done = small(GRPO, make(1)).learn(1, checkpoint=tmp_path)
    with pytest.raises(OptionError, match="the env was another"):
        small(GRPO, make(2)).learn(1, checkpoint=tmp_path)
    assert small(GRPO, make(1)).learn(1, Hook(step=pytest.fail), checkpoint=tmp_path).num_timesteps == done.num_timesteps


def scatter(grid):
    grid[random.randrange(len(grid))] = random.random()


class Restless(Base):
    """All that can differ between two envs with the same arguments."""

    made = 0

    def __init__(self, size, config, log, folder, name=None, seed=None, level=0):
        Restless.made += 1
        self.size, self.episodes, self.started, self.process = size, 0, time.time(), os.getpid()
        self.config, self.log, self.folder, self.level = config, log, folder, level
        self.name, self.label, self.number = name or uuid.uuid4().hex, f"{size}-{Restless.made}", size + next(NUMBERS)
        self.rng = np.random.default_rng(seed)
        self.weights, self.goal = self.rng.normal(size=size), random.uniform(0, size)
        self.maze, self.roads = self.dig(size), nx.gnp_random_graph(size, 0.5)
        self.deck, self.grid, self.stock = list(range(size)), np.zeros(size), np.zeros(size)
        random.shuffle(self.deck)
        scatter(self.grid)
        self.network, self.deadline = th.nn.Linear(size, 1), time.time() + size
        self.walls = []
        for _ in range(size):
            self.walls.append(np.random.rand())

    def dig(self, size):
        return [self.np_random.random() for _ in range(size)]

    def act(self, action):
        self.episodes += self.time == 1
        self.level += 1
        self.config.steps += 1
        self.stock[action] += 1
        self.log.append(action)


@pytest.fixture
def restless(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    log = []

    def make(size=9):
        random.seed()  # A model seeds these.
        np.random.seed()
        return Restless(size, Config({}), log, tempfile.mkdtemp())

    return make


def stop_at(timestep, error=KeyboardInterrupt):
    def stop(hook):
        if hook.num_timesteps >= timestep:
            raise error

    return Hook(step=stop)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", [DummyVecEnv, lambda makers: SubprocVecEnv(makers, "fork")], ids=["dummy", "workers"])
def test_the_same_arguments_are_the_same_job_whatever_is_counted_or_drawn(tmp_path, restless, algorithm, kind):
    def learn(env, callback):
        return small(algorithm, env).learn(200, callback, checkpoint=tmp_path / "job")

    first, second, other = envs = [kind([restless] * 2), kind([restless] * 2), kind([restless, lambda: restless(8)])]
    for env, begin, end in ((first, 0, 50), (second, 50, 100), (second, 100, 150)):
        with pytest.raises(KeyboardInterrupt):
            learn(env, stop := stop_at(end))
        assert 2 * stop.n_calls == end - begin
    with pytest.raises(OptionError, match=r"Restless\.size\[1\] was 9, and is now 8"):
        learn(other, None)
    assert learn(first, None).num_timesteps == learn(first, Hook(step=pytest.fail)).num_timesteps >= 200
    for env in envs:
        env.close()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("checked_first", [False, True])
def test_an_env_may_have_run_before(tmp_path, restless, error, checked_first):
    check_env(checked := restless())
    first, second = (checked, restless()) if checked_first else (restless(), checked)
    with pytest.raises(error):
        small(GRPO, first).learn(50, stop_at(10, error), checkpoint=tmp_path / "job")
    for env in (first, second):
        assert small(GRPO, env).learn(50, checkpoint=tmp_path / "job").num_timesteps >= 50


def test_a_setting_that_a_callback_raises_counts_as_it_began(tmp_path):
    env = Holds(1)
    small(GRPO, env).learn(1, Hook(step=lambda hook: setattr(env, "value", hook.n_calls + 1)), checkpoint=tmp_path)
    assert all(small(GRPO, same).learn(1, checkpoint=tmp_path).num_timesteps for same in (env, Holds(1)))
    with pytest.raises(OptionError, match="value was 1, and is now 2"):
        small(GRPO, Holds(2)).learn(1, checkpoint=tmp_path)


def test_an_argument_that_may_have_been_drawn_gets_a_warning(tmp_path):
    class Aims(Base):
        def __init__(self, goal=None):
            self.goal = random.random() if goal is None else goal

    small(GRPO, Aims(1)).learn(1, checkpoint=tmp_path)
    with pytest.warns(UserWarning, match="goal was 1, and is now 2.*constructor can draw"):
        small(GRPO, Aims(2)).learn(1, checkpoint=tmp_path)


def test_without_source_the_names_of_the_parameters_tell(tmp_path):
    typed = {"Base": Base, "time": time}
    exec("class Typed(Base):\n def __init__(self, size): self._size, self.started = size, time.time()", typed)
    assert all(small(GRPO, typed["Typed"](1)).learn(1, checkpoint=tmp_path).num_timesteps for _ in range(2))
    with pytest.raises(OptionError, match="_size was 1"):
        small(GRPO, typed["Typed"](2)).learn(1, checkpoint=tmp_path)


def test_an_argument_that_cannot_be_read_costs_a_warning_and_no_checkpoint(tmp_path):
    with pytest.warns(UserWarning, match="Not all settings of Holds"):
        done = small(GRPO, Holds(th.empty(1, device="meta"))).learn(1, checkpoint=tmp_path)
    assert GRPO.load(tmp_path / "checkpoint.zip").num_timesteps == done.num_timesteps


def test_text_that_an_env_was_given_is_not_written_out(tmp_path):
    small(GRPO, Holds("a password")).learn(1, checkpoint=tmp_path)
    assert b"a password" not in (tmp_path / "checkpoint.zip").read_bytes()
