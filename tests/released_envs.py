"""The env of the files that releases have written. Those files name what is here, so leave it as it is."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Corridor(gym.Env):
    """Step left, stay or step right, to reach the far end. Nothing leads left of the start."""

    action_space = spaces.Discrete(3)

    def __init__(self, length=4, toll=0.1):
        self.length, self.toll = length, toll
        self.observation_space = spaces.Box(0, length, (1,))

    def action_masks(self):
        return np.array([self.place > 0, True, True])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(2))
        return np.float32([self.place]), {}

    def step(self, action):
        self.place = max(self.place + int(action) - 1, 0)
        arrived = self.place == self.length
        return np.float32([self.place]), arrived - self.toll, arrived, False, {"is_success": arrived}


def corridor(**arguments):
    return gym.wrappers.TimeLimit(Corridor(**arguments), 8)


def walk(observations, actions, rng):
    """The default corridor, for a FunctionSimulator."""
    places = np.maximum(observations + actions[:, None] - 1, 0).astype(np.float32)
    return places, (places[:, 0] == 4) - 0.1, places[:, 0] == 4


class Tank(gym.Env):
    """Fill it to 60 cm with a valve in percent."""

    observation_space, action_space = spaces.Box(0, 200, (1,)), spaces.Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = self.np_random.uniform(10, 20), 0
        return np.float32([self.level]), {}

    def step(self, action):
        self.level, self.time = 0.8 * self.level + 0.3 * float(action[0]), self.time + 1
        return np.float32([self.level]), -abs(self.level - 60), False, self.time == 10, {"spill": max(self.level - 70, 0)}


class PI:
    def __init__(self):
        self.kp, self.ki, self.integral = 0.3, 0.02, 0.0

    def __call__(self, observation):
        error = 60 - float(observation[0])
        self.integral += error
        return self.kp * error + self.ki * self.integral
