import copy

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from sb3_hybrid_grpo.estimators.reference import weights_of
from sb3_hybrid_grpo.maths.set_points import find_set_points
from sb3_hybrid_grpo.vec.masks import Layout
from sb3_hybrid_grpo.vec.observations import stack
from tests.export.runners import exported

STEPS = 40
PLAIN = spaces.Box(-50, 300, (3,))


class Noise(gym.Env):
    """Shows samples of its space."""

    def __init__(self, observation_space=PLAIN, action_space=spaces.Box(0, 100, (2,))):  # noqa: B008
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action) > 1), False, self.steps == STEPS, {}


class MaskedNoise(Noise):
    def action_masks(self):
        layout, rng = Layout(self.action_space), np.random.default_rng(self.steps)
        masks = rng.random(layout.size) < 0.5
        masks[layout.firsts + rng.integers(layout.sizes)] = True
        return masks


def shaken(model, size=0.2):
    """With a scaling and weights under which every input counts, as after a long training."""
    policy, generator = model.policy, th.Generator().manual_seed(0)
    if policy.scaler is not None and model.controller is None:
        space = copy.deepcopy(model.observation_space)
        space.seed(0)
        rows = [space.sample() for _ in range(50)]
        policy.scaler.observe(gym.vector.utils.concatenate(space, rows, gym.vector.utils.create_empty_array(space, 50)))
    for parameter in policy.parameters():
        parameter.detach().add_(size * th.randn(parameter.shape, generator=generator))
    return model


def corrected(model, size=0.2, **values):
    """As if a correction had won, and training had gone on to other weights."""
    space, correction = copy.deepcopy(model.observation_space), model._control.correction
    space.seed(0)
    seen = correction.flat(stack([space.sample() for _ in range(20)]))
    correction.set_points = model._state.control["set_points"] = find_set_points(seen)
    model._state.control["incumbent"] = {"values": values, "weights": weights_of(shaken(model, size).policy)}
    return shaken(model, size)


def assert_same(space, action, expected):
    tolerance = 1e-4 * np.minimum(space.high - space.low.astype(float), 1e3) if isinstance(space, spaces.Box) else 0
    assert (abs(np.reshape(action, space.shape) - expected.astype(float)) <= tolerance).all(), (action, expected)


def assert_exports_act_alike(model, env, folder, shown=lambda observation: observation, episodes=1):
    """:param shown: what the wrappers make of an observation
    :return: the actions of ``predict``
    """
    runners, actions = exported(model, folder), []
    for seed in range(episodes):
        observation, is_over = env.reset(seed=800 + seed)[0], False
        controller, state, states = copy.deepcopy(model.controller), None, [None] * len(runners)
        while not is_over:
            masks = {"action_masks": env.action_masks()} if isinstance(env, MaskedNoise) else {}
            inputs = masks if controller is None else masks | {"controller_action": controller(observation, **masks)}
            expected, state = model.predict(shown(observation), state, deterministic=True, **masks)
            for index, run in enumerate(runners):
                action, states[index] = run(observation, states[index], **inputs)
                assert_same(env.action_space, action, expected)
            actions.append(expected)
            observation, _, terminated, truncated, _ = env.step(expected)
            is_over = terminated or truncated
    assert len(np.unique(actions, axis=0)) > 1, "a constant policy shows little"
    return np.array(actions)
