"""Envs of a few lines, whose right answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class AnySpaces(gym.Env):
    """Shows random observations, insists on valid actions, and pays for large ones."""

    def __init__(self, observation_space=None, action_space=None, length=6):
        self.observation_space = spaces.Box(-2, 5, (3,)) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action).astype(self.action_space.dtype)), action
        self.time += 1
        return self.observation_space.sample(), float(np.sum(action)), self.time >= self.length, False, {}


class Scripted(gym.Env):
    """Shows its clock, and takes each step's reward and flags from ``script(env, action)``."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, script):
        self.script, self.level = script, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.array([self.time % 10 / 10], np.float32), *self.script(self, action), {}


class TwoSteps(gym.Env):
    """Pays 10 for each action of 1, and terminates only if the last action is 1."""

    observation_space, action_space = spaces.Box(0, 2, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(action)
        over = len(self.actions) == 2
        return np.float32([len(self.actions)]), 10.0 * action, bool(over and action), over, {"bold": self.actions[0] == 1}


UNIT, IMAGE = spaces.Box(0, 1, (3,)), spaces.Box(0, 255, (36, 36, 3), np.uint8)


class Spoiled(gym.Wrapper):
    """From its 131st step on, which the start-up check does not reach, the reward or the observation is ``value``."""

    def __init__(self, what, value):
        super().__init__(Scripted(lambda env, action: (1.0, False, False)))
        self.what, self.value = what, value

    def step(self, action):
        result = list(self.env.step(action))
        if self.env.time > 130:
            result[self.what] = result[self.what] * 0 + self.value
        return tuple(result)


class Toy(gym.Env):
    """Eight steps of noise. ``observe`` and ``pay`` choose the form of what it returns."""

    def __init__(self, space=None, actions=None, observe=np.asarray, pay=float):
        self.observation_space = spaces.Box(-9, 9, (3,)) if space is None else space
        self.action_space = spaces.Discrete(3) if actions is None else actions
        self.observe, self.pay, self.time = observe, pay, 0

    def show(self):
        return self.observe(self.np_random.uniform(-1, 1, 3).astype(np.float32))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        self.time += 1
        return self.show(), self.pay(float(np.sum(action)) / 8), self.time >= 8, False, {}


def pay_for_the_action(env, action):
    return 4.0 * action, True, False


class Point(gym.Env):
    """Bring x to 0. It never terminates. On the episodes of ``score``, the best is about -0.4, and doing nothing -13."""

    observation_space, action_space = spaces.Box(-3, 3, (1,)), spaces.Box(-1, 1, (1,))
    GOOD = -1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-1, 1), 0
        return np.float32([self.x]), {}

    def step(self, action):
        self.x, self.time = float(np.clip(self.x + 0.2 * action[0], -3, 3)), self.time + 1
        return np.float32([self.x]), -(self.x**2), False, self.time >= 30, {}

    @staticmethod
    def score(model):
        env, total = Point(), 0.0
        for seed in range(1000, 1010):
            observation, ended = env.reset(seed=seed)[0], False
            while not ended:
                observation, reward, _, ended, _ = env.step(model.predict(observation, deterministic=True)[0])
                total += reward
        return total / 10
