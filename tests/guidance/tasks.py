"""A small control task with a rule for it, and ways to look at a clone."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PROBES = np.float32([[290], [296], [304], [310]])


class Room(gym.Env):
    """Hold 300 K for 20 steps. The units are far from 1, so that whatever mixes up raw and scaled observations fails."""

    observation_space, action_space = spaces.Box(200, 400, (1,)), spaces.Box(-3, 3, (1,))

    def __init__(self):
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.kelvin, self.time = self.np_random.uniform(285, 315), 0
        return np.float32([self.kelvin]), {}

    def step(self, action):
        self.kelvin, self.time, self.steps = self.kelvin + float(action[0]), self.time + 1, self.steps + 1
        return np.float32([self.kelvin]), -abs(self.kelvin - 300), False, self.time == 20, {}


def thermostat(observation):
    """Too timid."""
    return np.clip(0.1 * (300 - observation), -3, 3)


def actions_of(model, observations=PROBES):
    return model.predict(observations, deterministic=True)[0]


def returns_of(act, env, episodes=10):
    totals = np.zeros(episodes)
    for episode in range(episodes):
        observation, ended = env.reset(seed=1000 + episode)[0], False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            totals[episode], ended = totals[episode] + reward, terminated or truncated
    return totals


def score(model, env=None):
    return returns_of(lambda observation: actions_of(model, observation), env or Room()).mean()
