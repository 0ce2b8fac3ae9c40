"""A user's module of envs, which the comparison tests copy into a folder of their own."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

PRIZE = 1.0


class Guess(gym.Env):
    """Five times, name the sign of the observation."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw(), {}

    def _draw(self):
        self.sign = self.np_random.uniform(-1, 1)
        return np.float32([self.sign])

    def step(self, action):
        reward = PRIZE * (action == (self.sign > 0)) + self.np_random.uniform(0, 0.01)
        return self._draw(), reward, False, False, {}


class Troubled(Guess):
    """:param trouble: what happens in the run with seed 1: "raise", "crash", or "wait" for as long as ``gate`` exists"""

    def __init__(self, trouble, gate):
        self.trouble, self.gate = trouble, gate

    def reset(self, *, seed=None, options=None):
        if seed == 1 and Path(self.gate).exists():
            with open(f"{self.gate}.pids", "a") as file:
                print(os.getpid(), file=file)
            if self.trouble == "raise":
                raise RuntimeError("the *licence* server is down")
            if self.trouble == "crash":
                os._exit(1)
            while Path(self.gate).exists():
                time.sleep(0.05)
        return super().reset(seed=seed)


def make(trouble=None, gate=None):
    return Troubled(trouble, gate) if trouble else Guess()


def always_one(observation):
    return 1


def by_sign(observation):
    return int(observation[0] > 0)


gym.register("Guess-v0", f"{__name__}:make", max_episode_steps=5, reward_threshold=4.5)
