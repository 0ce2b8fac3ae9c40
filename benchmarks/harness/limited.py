"""Two tasks on which the highest return breaks a limit, each with a controller that keeps it."""

from functools import partial

import gymnasium as gym
import numpy as np


class Store(gym.Env):
    """100 days of Poisson demand, 5 a day, with deliveries after a day. Stock costs 1 a night, and a lost sale 1."""

    observation_space, action_space = gym.spaces.Box(0, 40, (2,)), gym.spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.coming, self.day = 8, 5, 0
        return np.float32([self.stock, self.coming]), {}

    def step(self, action):
        demand = self.np_random.poisson(5)
        left, lost = max(self.stock - demand, 0), max(demand - self.stock, 0)
        self.stock, self.coming, self.day = min(left + self.coming, 40), int(action), self.day + 1
        return np.float32([self.stock, self.coming]), -float(left + lost), False, self.day == 100, {"lost": lost}


def order_up_to(observation, level=21):
    return level - observation.sum()


class Reactor(gym.Env):
    """The warmer it is, the more it yields. Each degree above 80 °C counts as overheating, for each minute."""

    observation_space, action_space = gym.spaces.Box(0, 200, (2,)), gym.spaces.Box(0, 100, (1,))  # °C inside and of the feed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside, self.feed, self.minute = self.np_random.uniform(55, 65), self.np_random.uniform(15, 25), 0
        return np.float32([self.inside, self.feed]), {}

    def step(self, action):
        heater = float(action[0])  # in percent
        self.inside += 0.1 * heater - 0.1 * (self.inside - self.feed) + self.np_random.normal(0, 0.5)
        self.feed += self.np_random.normal(0.05 * (20 - self.feed), 0.5)
        self.minute += 1
        reward = (self.inside - 60) / 10 - 0.01 * heater
        info = {"overheat": self.inside - 80} if self.inside > 80 else {}
        return np.float32([self.inside, self.feed]), reward, False, self.minute == 100, info


def thermostat(observation, target=72.0, gain=4.0, bias=50.0):
    return bias + gain * (target - observation[0])


# The env, the limits, and the controller with the constants to tune. The store's limit is a fill rate of 96%.
TASKS = {
    "store": (Store, {"lost": 20}, {"controller": order_up_to, "tune": ["level"]}),
    "reactor": (Reactor, {"overheat": 3}, {"controller": thermostat, "tune": ["target", "gain"]}),
}


def _capped(observation, level, most):
    return int(np.clip(level - observation.sum(), 0, most))


def _deadbeat(observation, target):
    return np.clip([10 * (target - observation[0]) + observation[0] - observation[1]], 0, 100)


def best_known(task, episodes=range(10**6, 10**6 + 200)):
    """The highest return inside the limit, from a search over rules that know the dynamics."""
    make, limits, _ = TASKS[task]
    ((key, limit),), env, best = limits.items(), make(), -np.inf
    rules = [partial(_deadbeat, target=target) for target in np.arange(79, 80, 0.05)]
    if task == "store":
        rules = [partial(_capped, level=level, most=most) for level in range(15, 24) for most in range(5, 10)]
    for rule in rules:
        total = cost = 0
        for seed in episodes:
            observation, is_over = env.reset(seed=seed)[0], False
            while not is_over:
                observation, reward, _, is_over, info = env.step(rule(observation))
                total, cost = total + reward, cost + info.get(key, 0)
        if cost <= limit * len(episodes):
            best = max(best, total / len(episodes))
    return float(best)
