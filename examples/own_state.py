"""An env whose state lies where snapshots cannot see it, made branchable by get_state and set_state."""

import sqlite3

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_hybrid_grpo import HybridGRPO, check_branching


class Reservoir(gym.Env):
    """Keep the water at half height while rain falls. The level lives in a database, as it might in a C library."""

    observation_space = spaces.Box(0, 10, (1,))
    action_space = spaces.Discrete(3)  # how much to let out

    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.database.executescript("CREATE TABLE tank (level REAL); INSERT INTO tank VALUES (5)")

    def get_state(self):
        return self.database.execute("SELECT level FROM tank").fetchone()[0]

    def set_state(self, state):
        self.database.execute("UPDATE tank SET level = ?", (state,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.set_state(level := self.np_random.uniform(0, 10))
        return np.float32([level]), {}

    def step(self, action):
        # The state need not hold np_random: each branch gets random numbers of its own.
        level = min(max(self.get_state() + self.np_random.uniform(0, 2) - float(action), 0), 10)
        self.set_state(level)
        return np.float32([level]), -abs(level - 5), False, False, {}


def make_env():
    return gym.wrappers.TimeLimit(Reservoir(), max_episode_steps=50)


print(check_branching(make_env()))
model = HybridGRPO("MlpPolicy", make_env(), seed=0)
print(f"Return before: {evaluate_policy(model, make_vec_env(make_env, seed=1))[0]:.0f}")
print(f"Return after: {evaluate_policy(model.learn(1000), make_vec_env(make_env, seed=1))[0]:.0f}")
