"""The Q critic's networks: their gradients, and what they make of noise."""

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from torch import nn

from sb3_hybrid_grpo.estimators.q_settings import DECAY, MINIBATCH, WIDTH
from sb3_hybrid_grpo.learners.q_function import Lesson, NormalizedNetwork, QFunction, new_q_function


def fitted(inputs, targets, are_siblings, passes, space=spaces.Discrete(2)):  # noqa: B008
    rng = np.random.default_rng(0)
    critic = QFunction(new_q_function(WIDTH, inputs.shape[-1], space, rng))
    for rate in np.linspace(0.003, 0.0003, passes):
        critic.fit(Lesson(np.float32(inputs), targets, np.full(len(targets), are_siblings)), MINIBATCH, rate, DECAY, rng)
    return critic


def test_the_gradients_are_autograds():
    th.manual_seed(0)
    first, second, head, inputs = nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 1), th.randn(5, 3)
    hidden = inputs
    for layer in (first, second):
        hidden = nn.functional.normalize(layer(hidden).relu()) * 2  # Half of the 8 units are then of size 1.
    head(hidden).sum().backward()
    network = NormalizedNetwork(nn.Sequential(first, nn.ReLU(), second, nn.ReLU()), head)
    assert_allclose(network(inputs.numpy()), head(hidden).detach(), atol=1e-3)
    gradients = [np.zeros_like(array) for array in network.arrays]
    network.backward(np.ones((5, 1), np.float32), gradients)
    for gradient, parameter in zip(gradients, nn.ModuleList([first, second, head]).parameters(), strict=True):
        assert_allclose(gradient, parameter.grad, atol=0.01)


def test_values_stay_bounded_far_from_what_was_seen():
    inputs = np.random.default_rng(0).normal(size=(200, 2, 1))
    critic = fitted(inputs, inputs[..., 0], False, 60, spaces.Box(-1, 1))
    near, far = critic(np.float32([[1], [1e4]]))
    assert abs(near - 1) < 0.1 and abs(far) < 10


def test_siblings_show_a_small_difference_through_the_noise_that_they_share():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(1500, 2))
    states, noise = rng.normal(size=(1500, 1, 4)).repeat(2, axis=1), rng.normal(0, 3, (1500, 1))
    inputs, probes = np.dstack([states, actions]), np.float32(rng.normal(size=(200, 4)))

    def error_of_the_difference(are_siblings):
        critic = fitted(inputs, noise + 0.3 * actions, are_siblings, 20)
        without, with_it = (critic(np.insert(probes, 4, action, axis=1)) for action in (0, 1))
        return np.abs(with_it - without - 0.3).mean()

    assert error_of_the_difference(True) < min(0.3, error_of_the_difference(False)) / 2
