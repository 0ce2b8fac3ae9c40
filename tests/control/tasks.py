"""A heater in real units with a PID that has memory, and ways to play it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.estimators.reference import weights_of


class Heater(gym.Env):
    """Reach 330 K within 20 steps, with a valve in percent. Each step pays 100, less the error."""

    observation_space, action_space = spaces.Box(200, 500, (1,)), spaces.Box(0, 100, (1,))

    def __init__(self):
        self.steps, self.seeds, self.actions = 0, [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.kelvin, self.time = self.np_random.uniform(295, 305), 0
        self.seeds.append(seed)
        return np.float32([self.kelvin]), {}

    def step(self, action):
        assert 0 <= action[0] <= 100
        self.kelvin += 0.2 * float(action[0]) - 0.2 * (self.kelvin - 290)
        self.time, self.steps = self.time + 1, self.steps + 1
        info = {"gas": float(action[0]) / 100}
        return np.float32([self.kelvin]), 100 - abs(self.kelvin - 330), False, self.time == 20, info


class PID:
    """Too timid."""

    def __init__(self, kp=0.5, ki=0.05):
        self.kp, self.ki, self.integral = kp, ki, 0.0

    def reset(self):
        self.integral = 0.0

    def __call__(self, observation):
        error = 330 - float(observation[0])
        self.integral += error
        return self.kp * error + self.ki * self.integral


def by_itself(controller, env=None, seed=1000):
    """:return: the actions and the return of one episode"""
    getattr(controller, "reset", lambda: None)()
    return _episode(lambda observation: np.clip(np.ravel(controller(observation)), 0, 100), env or Heater(), seed)


def by_model(model, env=None, seed=1000):
    state = None

    def act(observation):
        nonlocal state
        action, state = model.predict(observation, state, deterministic=True)
        return action

    return _episode(act, env or Heater(), seed)


def _episode(act, env, seed):
    observation, is_over, actions, total = env.reset(seed=seed)[0], False, [], 0.0
    while not is_over:
        actions.append(np.float32(act(observation)))
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        total, is_over = total + reward, terminated or truncated
    return np.ravel(actions), total


def error_of(model):
    """In kelvin, summed over an episode. The PID's is about 385."""
    return 2000 - by_model(model)[1]


PIDS_ERROR = 2000 - by_itself(PID())[1]


def with_correction(model, bias):
    """As if this constant correction had won."""
    model.policy.action_net.bias.data[:] = model.policy.action_net.bias.new_tensor(bias)
    model._state.control["incumbent"] = {"values": {}, "weights": weights_of(model.policy)}
    return model
