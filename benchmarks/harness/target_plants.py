"""The plants of TargetGym (https://github.com/YannBerthelot/TargetGym), with its tuned PIDs and its MPC's recorded returns."""

import os
import re
from functools import cache

os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1")

import gymnasium as gym
import jax
import numpy as np
from target_gym.provenance import load_recorded_baselines
from target_gym.registry import REGISTRY

from sb3_hybrid_grpo.control.constants import all_constants

jax.config.update("jax_cpu_enable_async_dispatch", False)

# The seeds of the episodes for which it has recorded returns.
RECORDED_SEEDS = range(10)


@cache
def _compiled(name):
    """:return: its reset and its step, its action space, and the steps of an episode"""
    model, settings = REGISTRY[name].make_env(), REGISTRY[name].make_test_params()
    bounds = model.action_space(settings)
    low, high = (np.full(bounds.shape or 1, bound, np.float32) for bound in (bounds.low, bounds.high))
    reset = jax.jit(lambda key: model.reset_env(key, settings))
    step = jax.jit(lambda key, state, action: model.step_env(key, state, action, settings)[:4])
    return reset, step, gym.spaces.Box(low, high), int(settings.max_steps_in_episode)


class Plant(gym.Env):
    def __init__(self, name):
        self.begin, self.advance, self.action_space, self.length = _compiled(name)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset(seed=0)[0].shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is None:
            seed = self.np_random.integers(len(RECORDED_SEEDS), 2**31)
        self.key, self.steps = jax.random.PRNGKey(seed), 0
        observation, self.state = self.begin(self.key)
        return np.array(observation, np.float32), {}

    def step(self, action):
        self.steps += 1
        observation, self.state, reward, has_ended = self.advance(self.key, self.state, np.asarray(action, np.float32))
        return np.array(observation, np.float32), float(reward), bool(has_ended), self.steps >= self.length, {}


def pid(name):
    return REGISTRY[name].make_pid()


def with_pid(name):
    """The model's options: the PID, and all its proportional, integral and derivative gains that are in use."""
    gains = [each for each, value in all_constants(pid(name)) if re.search(r"(^|\.)K[pid](_\w+)?$", each) and value != 0]
    return {"controller": pid(name), "tune": gains}


def share_of_gap(name, mean_return):
    """In percent of the way from the PID to the MPC."""
    recorded = load_recorded_baselines()[name]
    of_pid, of_mpc = np.mean(recorded["pid_returns"]), np.mean(recorded["mpc_returns"])
    return 100 * (mean_return - of_pid) / (of_mpc - of_pid)
