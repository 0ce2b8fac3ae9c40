"""Small envs and shortcuts that several test files use."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL

ALGORITHMS = [HybridGRPO, GRPO, MaxRL]


def small(algorithm, env="CartPole-v1", policy="MlpPolicy", **options):
    """A model whose rollouts take a moment."""
    quick = {"branch_steps": 4} if algorithm is HybridGRPO else {"group_size": 3}
    return algorithm(policy, env, **{"n_steps": 16, "n_epochs": 2, "seed": 0, **quick, **options})


def lanes(env, policy="MlpPolicy", **options):
    """A HybridGRPO that learns from every step: from 8 real steps, and 8 groups of 2 lanes of 16."""
    quick = {"learn_from": "every_step", "simulator": "snapshot", "n_steps": 8, "branch_steps": 16, "n_epochs": 2, "seed": 0}
    return HybridGRPO(policy, env, **quick | options)


def weights(module):
    return th.nn.utils.parameters_to_vector(module.parameters()).detach().numpy().copy()


def scalars(folder):
    """TensorBoard's own reading of a run: {tag: [(step, value), ...]}."""
    events = EventAccumulator(str(folder)).Reload()
    # Files from the same second are read in the order of their names, where 10 comes before 9.
    return {tag: sorted((event.step, event.value) for event in events.Scalars(tag)) for tag in events.Tags()["scalars"]}


class Hook(BaseCallback):
    """Calls the given functions with itself."""

    def __init__(self, step=None, rollout_start=None, rollout_end=None):
        super().__init__()
        self.step, self.rollout_start, self.rollout_end = step, rollout_start, rollout_end

    def _on_step(self):
        return self.step is None or self.step(self) is not False

    def _on_rollout_start(self):
        if self.rollout_start:
            self.rollout_start(self)

    def _on_rollout_end(self):
        if self.rollout_end:
            self.rollout_end(self)


class AnySpaces(gym.Env):
    """Shows random observations, insists on valid actions, and pays for large ones."""

    def __init__(self, observation_space=None, action_space=None, length=6):
        self.observation_space = spaces.Box(-2, 5, (3,)) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(3) if action_space is None else action_space
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action).astype(self.action_space.dtype)), action
        self.time += 1
        return self.observation_space.sample(), float(np.sum(action)), self.time >= self.length, False, {}


class Scripted(gym.Env):
    """Shows its clock, and takes each step's reward and flags from ``script(env, action)``."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, script):
        self.script, self.level = script, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.array([self.time % 10 / 10], np.float32), *self.script(self, action), {}


class TwoSteps(gym.Env):
    """Pays 10 for each action of 1, and terminates only if the last action is 1."""

    observation_space, action_space = spaces.Box(0, 2, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(action)
        over = len(self.actions) == 2
        return np.float32([len(self.actions)]), 10.0 * action, bool(over and action), over, {"bold": self.actions[0] == 1}


def with_constant_critic(model, value):
    model.policy.value_net.weight.detach().zero_()
    model.policy.value_net.bias.detach().fill_(value)
    return model
