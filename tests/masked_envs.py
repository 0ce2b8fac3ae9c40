"""An env that raises on any action that its mask forbids."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SPACES = {
    "Discrete": spaces.Discrete(7, start=-2),
    "few": spaces.Discrete(3),
    "MultiDiscrete": spaces.MultiDiscrete([3, 4], start=[1, 0]),
    "MultiBinary": spaces.MultiBinary(3),
}


class Strict(gym.Env):
    """Each choice is legal with the given chance, unseen by the observation. Larger choices pay more.

    Like many real envs, it checks an action against the mask that it was last asked for, and has none once it has ended.
    """

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, action_space=SPACES["Discrete"], chance=0.4, length=5):
        self.action_space, self.chance, self.length = action_space, chance, length
        binary = isinstance(action_space, spaces.MultiBinary)
        self.sizes = (
            [2] * action_space.n
            if binary
            else np.ravel(getattr(action_space, "nvec", None) if action_space.shape else action_space.n)
        )

    def _draw(self):
        self.legal = [self.np_random.random(size) < self.chance for size in self.sizes]
        for part in self.legal:
            part[self.np_random.integers(len(part))] = True
        self.asked = self.chance == 1
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def action_masks(self):
        assert self.time < self.length, "asked for a mask after the end"
        self.asked = True
        return np.concatenate(self.legal)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action):
        choices = np.ravel(action - getattr(self.action_space, "start", 0)).astype(int)
        if not (self.asked and all(part[choice] for part, choice in zip(self.legal, choices, strict=True))):
            raise RuntimeError(f"illegal action {action}")
        self.time += 1
        return self._draw(), float(choices.sum()), self.time == self.length, False, {"is_success": choices.sum() > 2}


gym.register("Strict-v0", f"{__name__}:Strict", max_episode_steps=9, kwargs={"action_space": spaces.Discrete(7)})
