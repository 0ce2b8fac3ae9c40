"""Small envs whose every transition is known, one at a time and as a batch."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Numbered(gym.Env):
    """Shows its index, episode and step. Episodes of changing length terminate and are cut in turns."""

    observation_space, action_space = spaces.Box(0, 1000, (3,)), spaces.Discrete(2)

    def __init__(self, index):
        self.index, self.episode = index, 0

    def _shown(self):
        return np.float32([self.index, self.episode, self.time])

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = 0 if seed is not None else self.episode + 1, 0
        return self._shown(), {}

    def step(self, action):
        self.time += 1
        ends = self.time == 1 + (self.index + self.episode) % 4
        return (
            self._shown(),
            1.0 + self.time,
            ends and self.episode % 2 == 0,
            ends and self.episode % 2 == 1,
            {"at": self.time},
        )


class Guessing(VectorEnv):
    """Name the sign of a number three times, in arrays of ``xp``. The episode succeeds if all three were right."""

    single_observation_space, single_action_space = spaces.Box(-3, 3, (2,)), spaces.Discrete(2)

    def __init__(self, num_envs, xp=np, mode=AutoresetMode.SAME_STEP, seeded=True):
        self.num_envs, self.xp, self.seeded, self.metadata = num_envs, xp, seeded, {"autoreset_mode": mode}
        self.rng, self.state, self.ended = np.random.default_rng(0), np.zeros((num_envs, 3)), np.zeros(num_envs, bool)

    def _restart(self, slots):
        self.state[slots] = self.rng.uniform(-1, 1, (self.num_envs, 1))[slots] * [1, 0, 0]

    def _shown(self):
        return self.xp.asarray(self.state[:, :2].astype(np.float32))

    def reset(self, *, seed=None, options=None):
        if seed is not None and self.seeded:
            self.rng = np.random.default_rng(seed)
        self._restart(np.asarray(options["reset_mask"]) if options else slice(None))
        self.ended[:] = False
        return self._shown(), {}

    def step(self, actions):
        assert type(actions) is type(self._shown())
        right, mode = np.asarray(actions) == (self.state[:, 0] > 0), self.metadata["autoreset_mode"]
        self.state[:, 1:] += np.column_stack([np.ones(self.num_envs), right])
        if mode is AutoresetMode.NEXT_STEP:
            self._restart(self.ended)
        self.ended = self.state[:, 1] == 3
        won = self.ended & (self.state[:, 2] == 3)
        info = {"is_success": self.xp.asarray(won)}
        if mode is AutoresetMode.SAME_STEP:
            info["final_obs"] = self._shown()
            self._restart(self.ended)
        return self._shown(), *map(self.xp.asarray, (np.float32(won), self.ended.copy(), self.ended & False)), info


class Copyable(Guessing):
    def get_state(self):
        return {"numbers": self.state, "ended": self.ended}

    def set_state(self, state):
        self.state, self.ended = state["numbers"], state["ended"]


def guesses_right(model):
    shown = np.float32([[number, time] for number in (-0.9, -0.4, 0.4, 0.9) for time in range(3)])
    return (model.predict(shown, deterministic=True)[0] == (shown[:, 0] > 0)).all()
