"""Staffing a SimPy queue. Its processes cannot be copied, so it is branched by replay, with nothing added to the env."""

import gymnasium as gym
import numpy as np
import simpy
from gymnasium import spaces

from sb3_hybrid_grpo import HybridGRPO, check_branching


class Staffing(gym.Env):
    """Each hour, choose how many of three desks are open. A desk costs 1 an hour, and a waiting customer 0.5."""

    observation_space = spaces.Box(0, 50, (3,))  # customers waiting, busy desks, the hour of the day
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sim, self.open, self.busy = simpy.Environment(), 0, 0
        self.queue = simpy.Store(self.sim)
        self.sim.process(self.arrivals())
        for desk in range(3):
            self.sim.process(self.serve(desk))
        return self.observe(), {}

    def arrivals(self):
        while True:
            rush = 8 <= self.sim.now % 24 < 16
            yield self.sim.timeout(self.np_random.exponential(0.5 if rush else 1.5))
            if len(self.queue.items) < 50:
                self.queue.put(self.sim.now)

    def serve(self, desk):
        while True:
            if desk < self.open and self.queue.items:
                yield self.queue.get()
                self.busy += 1
                yield self.sim.timeout(self.np_random.exponential(0.8))
                self.busy -= 1
            else:
                yield self.sim.timeout(0.25)

    def observe(self):
        return np.float32([len(self.queue.items), self.busy, self.sim.now % 24])

    def step(self, action):
        self.open = int(action)
        self.sim.run(until=self.sim.now + 1)
        # A desk that was closed in the middle of serving someone is still paid for.
        cost = max(self.open, self.busy) + 0.5 * len(self.queue.items)
        return self.observe(), -cost, False, self.sim.now >= 200, {}


def mean_return(policy, episodes=20):
    env, total = Staffing(), 0.0
    for seed in range(episodes):
        observation, over = env.reset(seed=1000 + seed)[0], False
        while not over:
            observation, reward, _, over, _ = env.step(policy(observation))
            total += reward
    return total / episodes


if __name__ == "__main__":
    print(check_branching(Staffing()))
    fixed = max(mean_return(lambda _, desks=desks: desks) for desks in range(4))
    print(f"The best fixed staffing, before: {fixed:.0f}")
    model = HybridGRPO("MlpPolicy", Staffing(), seed=0).learn(2000)
    print(f"The policy, after: {mean_return(lambda observation: model.predict(observation, deterministic=True)[0]):.0f}")
