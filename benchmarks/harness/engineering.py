"""Other people's engineering simulators, and an autopilot whose gains are the best of five that were tried."""

import random

import gymnasium as gym
import numpy as np


class Seeded(gym.Wrapper):
    """Calls ``begin(env, rng)`` before each episode, for envs whose own ``reset`` ignores its seed."""

    def __init__(self, env, begin):
        super().__init__(gym.wrappers.DtypeObservation(env, np.float32))
        self.begin, self.rng = begin, np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.begin(self.unwrapped, self.rng)
        return self.env.reset(seed=seed)


def aircraft():
    """JSBSim's Cessna 172 turns to a random heading, and holds its altitude."""
    import jsbsim
    from jsbgym import TurnHeadingControlTask, c172
    from jsbgym.environment import NoFGJsbSimEnv

    jsbsim.FGJSBBase().debug_lvl = 0
    env = NoFGJsbSimEnv(c172, TurnHeadingControlTask)
    return Seeded(env, lambda _, rng: random.seed(rng.random()))


def autopilot(
    observation,
    turn=0.1,
    most_bank=1.1,
    climb=0.002,
    most_climb=0.15,
    roll_gain=2.0,
    roll_damping=0.2,
    pitch_gain=6.0,
    pitch_damping=0.5,
):
    """The heading's error asks for a bank, and the altitude's for a pitch."""
    _, pitch, roll, _, _, _, roll_rate, pitch_rate, _, too_high, off_course = observation
    bank, slope = np.clip(-turn * off_course, -most_bank, most_bank), np.clip(-climb * too_high, -most_climb, most_climb)
    aileron = roll_gain * (bank - roll) - roll_damping * roll_rate
    return np.clip([aileron, pitch_gain * (pitch - slope) + pitch_damping * pitch_rate, 0], -1, 1)


def reactor():
    """PC-Gym's stirred tank. The concentration follows three set points, through the temperature of the coolant."""
    from pcgym import make_env

    def draw_set_points(env, rng):
        env.SP = {"Ca": rng.uniform(0.83, 0.9, 3).repeat(20)}
        env.env_params["x0"][2] = env.SP["Ca"][0]

    bounds = {"o_space": ([0.7, 300, 0.8], [1, 350, 0.9]), "a_space": ([295], [302])}
    settings = {name: {"low": np.float32(low), "high": np.float32(high)} for name, (low, high) in bounds.items()}
    task = {"model": "cstr", "N": 60, "tsim": 26, "SP": {"Ca": [0.85] * 60}, "x0": np.array([0.8, 330, 0.85])}
    env = make_env(settings | task | {"r_scale": {"Ca": 1e3}, "normalise_a": True, "normalise_o": False})
    return Seeded(env, draw_set_points)


def network():
    """mobile-env's small network: each of five moving users joins or leaves one of three stations."""
    from mobile_env.scenarios.small import MComSmall

    return Seeded(MComSmall(), lambda env, rng: setattr(env.movement, "rng", np.random.default_rng(rng.integers(2**63))))
