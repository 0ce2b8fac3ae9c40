"""A heater in degrees and percent, with rewards that have an offset, and its PI controller."""

import gymnasium as gym
import numpy as np

from sb3_hybrid_grpo import HybridGRPO


class Heater(gym.Env):
    observation_space = gym.spaces.Box(0, 200, (2,))

    def __init__(self, loss=0.05, power=100, key="overheat"):
        self.loss, self.key, self.action_space = loss, key, gym.spaces.Box(0, power, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.target = self.np_random.uniform(20, 30), self.np_random.uniform(45, 55)
        return np.float32([self.temperature, self.target]), {}

    def step(self, action):
        assert action in self.action_space
        self.temperature += 0.06 * float(action[0]) - self.loss * (self.temperature - 20) + self.np_random.normal(0, 0.1)
        error = self.temperature - self.target
        info = {"power": float(action[0])} | ({self.key: error} if error > 0 else {})
        return np.float32([self.temperature, self.target]), 100 - abs(error), False, False, info


class PI:
    def __init__(self, kp=2.0, ki=0.3):
        self.kp, self.ki, self.integral = kp, ki, 0.0

    def reset(self):
        self.integral = 0.0

    def __call__(self, observation):
        error = float(observation[1] - observation[0])
        self.integral += error
        return [self.kp * error + self.ki * self.integral]


gym.register("Heater-v0", f"{__name__}:Heater", max_episode_steps=20)


def heater(**parameters):
    return gym.make("Heater-v0", disable_env_checker=True, **parameters)


def by_hand(controller, seed, **parameters):
    """The return and the overheat of one episode."""
    env = heater(**parameters)
    observation, sums = env.reset(seed=seed)[0], np.zeros(2)
    for _ in range(20):
        observation, reward, *_, info = env.step(np.float32(controller(observation)).clip(0, env.action_space.high))
        sums += reward, info.get("overheat", 0)
    return sums


def tuned_to(kp, env=None, **options):
    """As if tuning had found this value."""
    model = HybridGRPO("MlpPolicy", env or heater(), controller=PI(), tune=["kp"], seed=0, **options)
    model._state.control["incumbent"] = {"values": {"kp": [kp]}, "weights": None}
    return model
