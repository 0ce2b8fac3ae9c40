"""A walk to a goal that is drawn at reset, and kept where a snapshot could miss it. The best policy scores about -12."""

from functools import cache

import gymnasium as gym
import numpy as np
import pygame


class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(-30, 30, (2,)), gym.spaces.Discrete(3)

    def distance(self, x):
        return abs(x - self.goal)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t, self.goal = 0, 0, int(self.np_random.integers(-9, 10))
        return np.float32([self.x, self.goal]), {}

    def step(self, action):
        self.x, self.t = self.x + int(action) - 1, self.t + 1
        return np.float32([self.x, self.goal]), -float(self.distance(self.x)), False, self.t >= 20, {}


class GoalInClassDict(Walk):
    params = {"goal": 0}  # noqa: RUF012
    goal = property(lambda self: self.params["goal"], lambda self, goal: self.params.update(goal=goal))


class GoalInRect(Walk):
    goal = property(lambda self: self.rect.x, lambda self, goal: setattr(self.rect, "x", goal))

    def __init__(self):
        self.rect = pygame.Rect(0, 0, 1, 1)


class CachedDistance(Walk):
    distance = cache(Walk.distance)

    def reset(self, **kwargs):
        self.distance.cache_clear()
        return super().reset(**kwargs)
