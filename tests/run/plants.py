"""A plant for the tests of checkpoints, and a job on it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo import HybridGRPO
from tests.helpers import Hook


class Plant(gym.Env):
    """Bring x to 0. It takes any further arguments, and they change nothing in its first steps."""

    observation_space, action_space = spaces.Box(-3, 3, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, gain=0.2, price=1.0, length=20, **others):
        self.gain, self.price, self.length, self.others = gain, price, length, others

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-1, 1), 0
        return np.float32([self.x]), {}

    def step(self, action):
        self.x, self.time = float(np.clip(self.x + self.gain * action[0] + self.noise(), -3, 3)), self.time + 1
        return np.float32([self.x]), -self.price * self.x**2, False, self.time == self.length, {}

    def noise(self):
        return 0.0


def made(**arguments):
    return gym.make(gym.envs.registration.EnvSpec("Plant-v0", Plant), **arguments)


def new(env, seed=0):
    return HybridGRPO("MlpPolicy", env, learn_from="every_step", group_size=1, n_steps=8, n_epochs=1, seed=seed)


def go_on(model, folder):
    """Take ten steps of a long job. :return: the timesteps that the job then has"""
    return model.learn(1000, Hook(step=lambda hook: hook.n_calls < 10), checkpoint=folder).num_timesteps
