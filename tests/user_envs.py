"""Envs as users write them, sound and unsound."""

import itertools
import random
from collections import deque
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pandas as pd
import torch as th
from gymnasium import spaces


class Walk(gym.Env):
    """A walk whose steps are the action plus ``self.noise()``."""

    observation_space = spaces.Box(-100, 100, (1,))

    def __init__(self):
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = np.zeros(1, np.float32), 0
        self.restart()
        return self.position.copy(), {}

    def restart(self):
        pass

    def noise(self):
        return self.np_random.normal()

    def step(self, action):
        self.position += action - 1 + self.noise()
        self.time += 1
        # The same array every time, as many envs return.
        return self.position, -abs(float(self.position[0])), self.time >= 40, False, {}


class Aliased(Walk):
    def restart(self):
        self.rng = self.np_random
        history = deque([0.0], maxlen=3)
        self.remember = lambda value: history.append(value) or sum(history)

    def noise(self):
        return self.remember(self.rng.normal()) / 3


class OwnGenerators(Walk):
    def __init__(self):
        super().__init__()
        self.sources = {"legacy": np.random.RandomState(0), "python": random.Random(0), "torch": th.Generator().manual_seed(0)}
        self.philox = np.random.Generator(np.random.Philox(0))

    def noise(self):
        legacy, python, torch = self.sources.values()
        return legacy.randn() + python.gauss(0, 1) + th.randn(1, generator=torch).item() + self.philox.normal()


class GlobalGenerators(Walk):
    def noise(self):
        return np.random.randn() + random.random() + th.randn(1).item() + self.action_space.sample() - 1.5


@dataclass(slots=True)
class Spring:
    speed: th.Tensor
    calls: int = 0


class TorchState(Walk):
    def __init__(self):
        super().__init__()
        self.network = th.nn.Linear(1, 1)

    def restart(self):
        self.spring = Spring(th.zeros(1))

    @th.no_grad()
    def noise(self):
        self.spring.calls += 1
        return self.spring.speed.mul_(0.5).add_(self.network(th.from_numpy(self.position)).tanh()).item() / self.spring.calls


class Market:
    def __init__(self, rows):
        self.prices, self.day = pd.DataFrame({"close": np.sin(np.arange(rows)), "volume": np.arange(rows)}), 0


class Tables(Walk):
    """A large constant table inside an object that changes, and a small table that changes."""

    def __init__(self):
        super().__init__()
        self.market, self.records = Market(200_000), [{"fee": day % 3} for day in range(5000)]

    def restart(self):
        self.market.day, self.book = int(self.np_random.integers(1000)), pd.DataFrame({"held": [0.0]})

    def noise(self):
        self.market.day += 1
        self.book.iat[0, 0] += self.market.prices["close"].iat[self.market.day]
        return self.book.iat[0, 0] + self.records[self.market.day]["fee"] - 1


class LateWriter(Walk):
    """Writes to its large map only after the start-up check has stopped watching."""

    def __init__(self):
        super().__init__()
        self.map = np.zeros(100_000)

    def noise(self):
        if self.time >= 25:
            self.map[0] += 0.125
        return self.map[0]


class Counter(Walk):
    """Holds an iterator, which cannot be saved."""

    def restart(self):
        self.ticks = itertools.count()

    def noise(self):
        return next(self.ticks) % 7 - 3


class CounterWithState(Counter):
    def get_state(self):
        tick = next(self.ticks)
        self.ticks = itertools.count(tick)
        return self.position, self.time, tick, self.np_random

    def set_state(self, state):
        self.position, self.time, tick, self.np_random = state
        self.ticks = itertools.count(tick)

    def noise(self):
        return super().noise() + self.np_random.normal()


class ForgetfulState(Walk):
    def get_state(self):
        return self.time

    def set_state(self, state):
        self.time = state


DRIFT = [0.0]


class GlobalState(Walk):
    def noise(self):
        DRIFT[0] += 0.01
        return DRIFT[0]


SOURCE = np.random.default_rng(0)


def draw():
    return SOURCE.normal()


class ModuleGenerator(Walk):
    def noise(self):
        return draw()


class LateClock(Walk):
    """Its state leaves out a counter that only tells at the end of a long episode."""

    def get_state(self):
        return self.position

    def set_state(self, state):
        self.position = state

    def step(self, action):
        return *super().step(action)[:2], False, self.time >= 1000, {}


class CountsItsSteps(Walk):
    steps = 0

    def noise(self):
        CountsItsSteps.steps += 1
        return 0


class FileReader(Walk):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def noise(self):
        return float(self.file.readline())


class FreshEntropy(Walk):
    def noise(self):
        return np.random.default_rng().normal()


class Diary(Walk):
    def restart(self):
        self.history = []

    def noise(self):
        self.history.append({"time": self.time, "position": self.position.copy()})
        return super().noise()
