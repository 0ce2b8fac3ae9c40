"""The learner for the stock MLP on CPU: forward, backward and Adam in NumPy.

With networks this small, torch's time goes to dispatch and not to arithmetic.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_hybrid_grpo.data import Batch
from sb3_hybrid_grpo.learners.actor import RowActor
from sb3_hybrid_grpo.learners.base import Gradients, Learner, Outputs, StepSettings
from sb3_hybrid_grpo.learners.distributions import Bernoulli, Categorical, Distribution, Gaussian, MultiCategorical
from sb3_hybrid_grpo.learners.soap import SOAP, Rotation, adam_state, soap_step
from sb3_hybrid_grpo.maths.moments import scaled
from sb3_hybrid_grpo.policies import MlpPolicy
from sb3_hybrid_grpo.vec.masks import restricted, split


class TorchNoise:
    """Takes from torch's generator just what SB3's distributions would, so that a seed gives PPO's trajectory."""

    def standard_exponential(self, size: tuple[int, int]) -> np.ndarray:
        return th.empty(size, device="cpu").exponential_().numpy()

    def standard_normal(self, size: tuple[int, int]) -> np.ndarray:
        return th.randn(size, device="cpu").numpy()

    def random(self, size: tuple[int, int]) -> np.ndarray:
        return th.rand(size, device="cpu").numpy()


class Network:
    """A stack of linear layers. ``arrays`` are views of ``parameters``: weight, bias, weight, ..., then perhaps log σ."""

    def __init__(self, body: nn.Sequential, head: nn.Module, log_std: nn.Parameter | None = None) -> None:
        layers: list[Any] = [*list(body)[::2], head]
        self.depth, self.relu = len(layers), any(type(module) is nn.ReLU for module in body)
        self.parameters = [each for layer in layers for each in (layer.weight, layer.bias)]
        self.parameters += [] if log_std is None else [log_std]
        self.bind()

    def bind(self) -> None:
        self.arrays = [parameter.numpy(force=True) for parameter in self.parameters]
        self.address = self.parameters[0].data_ptr()

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        self.inputs = []
        for layer in range(self.depth):
            if layer:
                inputs = self._activate(layer, inputs)
            self.inputs.append(inputs)
            inputs = inputs.dot(self.arrays[2 * layer].T)
            inputs += self.arrays[2 * layer + 1]
        return inputs

    def backward(self, gradient: np.ndarray, into: list[np.ndarray]) -> None:
        gradient = gradient.astype(np.float32, copy=False)
        ones = np.ones(len(gradient), np.float32)
        for layer in reversed(range(self.depth)):
            inputs = self.inputs[layer]
            gradient.T.dot(inputs, out=into[2 * layer])
            ones.dot(gradient, out=into[2 * layer + 1])
            if layer:
                gradient = self._through_activation(layer, gradient.dot(self.arrays[2 * layer]))

    def _activate(self, layer: int, sums: np.ndarray) -> np.ndarray:
        """In place. :return: the inputs of that layer"""
        return np.maximum(sums, 0, out=sums) if self.relu else np.tanh(sums, out=sums)

    def _through_activation(self, layer: int, gradient: np.ndarray) -> np.ndarray:
        """In place, from the gradient by that layer's inputs to the one by the sums before them."""
        inputs = self.inputs[layer]
        gradient *= inputs > 0 if self.relu else 1 - inputs * inputs
        return gradient


def one_hot(space: Any, rows: np.ndarray, start: Any = 0) -> np.ndarray:
    """For a Discrete or a MultiDiscrete space. :param start: what the rows count from"""
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    features = np.zeros((len(rows), sizes.sum()), np.float32)
    features[np.arange(len(rows))[:, None], rows + (sizes.cumsum() - sizes - start)] = 1
    return features


def _part(span: slice, shape: tuple[int, ...], vector: np.ndarray) -> np.ndarray:
    return vector[span].reshape(shape)


class FlatAdam:
    """torch's Adam, or SOAP, for one network. During an update its weights and moments each lie in one vector."""

    def __init__(self, network: Network, optimizer: th.optim.Optimizer, rate: float, std_rate: float | None) -> None:
        self.network = network
        self.betas, self.eps = optimizer.param_groups[0]["betas"], optimizer.param_groups[0]["eps"]
        self.states = [adam_state(optimizer, parameter) for parameter in network.parameters]
        self.steps = int(self.states[0]["step"])
        self.homes = [network.arrays, *([state[key].numpy() for state in self.states] for key in ("exp_avg", "exp_avg_sq"))]
        self.weights, self.mean, self.square = (np.concatenate(arrays, axis=None) for arrays in self.homes)
        ends = itertools.pairwise(np.cumsum([0, *(array.size for array in network.arrays)]).tolist())
        self.parts = [partial(_part, slice(*span), array.shape) for span, array in zip(ends, network.arrays, strict=True)]
        self.gradient = np.zeros_like(self.weights)
        self.gradients, network.arrays = self._split(self.gradient), self._split(self.weights)
        self.rates = np.full_like(self.weights, rate)
        if std_rate is not None and len(network.parameters) % 2:
            self._split(self.rates)[-1][:] = std_rate
        self.last_gradient, self.rotations = self.gradient, []
        if isinstance(optimizer, SOAP):
            rotations = [Rotation(*pair, th.Tensor.numpy) for pair in zip(network.parameters, self.states, strict=True)]
            self.rotations = [pair for pair in zip(rotations, self.parts, strict=True) if pair[0].sides]

    def _split(self, vector: np.ndarray) -> list[np.ndarray]:
        return [part(vector) for part in self.parts]

    def step_in(self, unit: np.ndarray) -> None:
        """Stretch the steps of the last layer's rows. Its gradients must then be given in those units too."""
        weight, bias = self._split(self.rates)[2 * self.network.depth - 2 : 2 * self.network.depth]
        weight *= unit[:, None]
        bias *= unit

    def step(self, gradient_scale: float) -> None:
        self.steps += 1
        self.gradient *= gradient_scale
        self.last_gradient = self.gradient.copy() if self.rotations else self.gradient
        moments = self.mean, self.square
        self.weights -= soap_step(self.gradient, moments, self.rates, self.steps, self.betas, self.eps, self.rotations)

    def write_back(self) -> None:
        # Moments that have decayed to subnormal numbers move nothing, and are very slow to compute with.
        for moment in (self.mean, self.square):
            moment[np.abs(moment) < 1e-30] = 0
        for arrays, vector in zip(self.homes, (self.weights, self.mean, self.square), strict=True):
            for array, view in zip(arrays, self._split(vector), strict=True):
                array[...] = view
        for state in self.states:
            state["step"].fill_(self.steps)
        for parameter, gradient in zip(self.network.parameters, self._split(self.last_gradient), strict=True):
            parameter.grad = th.from_numpy(gradient)
        self.network.bind()


class FusedLearner(Learner):
    def __init__(self, policy: MlpPolicy) -> None:
        super().__init__(policy)
        self.actor = Network(policy.mlp_extractor.policy_net, policy.action_net, getattr(policy, "log_std", None))
        self.critic = Network(policy.mlp_extractor.value_net, policy.value_net)
        self._bind_scaler()

    def _bind_scaler(self) -> None:
        self.scaler = self.policy.scaler
        boxes = self.scaler.by_key().values() if self.scaler else ()
        self.scaling = [tuple(each.numpy().ravel() for each in (box.center, box.scale, box.limit, box.tail)) for box in boxes]

    def features(self, observations: Any) -> np.ndarray:
        # A callback may have given the policy new tensors.
        if self.actor.parameters[0].data_ptr() != self.actor.address or self.policy.scaler is not self.scaler:
            self.actor.bind()
            self.critic.bind()
            self._bind_scaler()
        space, rows = self.policy.observation_space, observations.reshape(len(observations), -1)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return one_hot(space, rows, space.start)
        features = rows.astype(np.float32, copy=False)
        return scaled(features, *self.scaling[0]) if self.scaling else features

    def _head(self, observations: Any, features: np.ndarray, masks: np.ndarray | None) -> Distribution:
        outputs, space = self.actor(features), self.policy.action_space
        self._heads = outputs
        if self.policy.has_bonuses:
            outputs = outputs + observations[:, -outputs.shape[1] :]
        if masks is not None:
            outputs = restricted(outputs, masks, isinstance(space, spaces.MultiBinary))
        if isinstance(space, spaces.Discrete):
            return Categorical(outputs)
        if isinstance(space, spaces.Box):
            return Gaussian(outputs, self.actor.arrays[-1][None])
        return MultiCategorical(outputs, list(space.nvec)) if isinstance(space, spaces.MultiDiscrete) else Bernoulli(outputs)

    def act(self, observations: Any, annotate: bool) -> tuple[np.ndarray, th.Tensor | None, th.Tensor | None]:
        observations, masks = split(observations)
        features = self.features(observations)
        head = self._head(observations, features, masks)
        actions = head.sample(head.noise(TorchNoise(), len(features)))
        shaped = actions.reshape(-1, *(self.policy.action_space.shape or ()))
        if not annotate:
            return shaped, None, None
        return shaped, th.from_numpy(self.critic(features)), th.from_numpy(head.log_prob(actions[:, None])[:, 0])

    def distribution(self, observations: Any) -> Distribution:
        observations, masks = split(observations)
        return self._head(observations, self.features(observations), masks)

    def row_actor(self) -> RowActor | None:
        observed, taken, arrays = self.policy.observation_space, self.policy.action_space, self.actor.arrays
        if not all(isinstance(space, spaces.Box | spaces.Discrete) for space in (observed, taken)):
            return None
        layers = list(zip(arrays[::2], arrays[1::2], strict=False))
        std = np.exp(arrays[-1]) if isinstance(taken, spaces.Box) else None
        return RowActor(observed, taken, layers, self.actor.relu, next(iter(self.scaling), None), std)

    def log_probs(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        return self.distribution(observations).log_prob(actions)

    def values(self, observations: Any) -> np.ndarray:
        return self.critic(self.features(split(observations)[0]))[:, 0]

    @contextmanager
    def updating(self, settings: StepSettings) -> Iterator[None]:
        sides = ((self.actor, settings.actor_rate), (self.critic, settings.critic_rate))
        self._settings = settings
        self._adams = [
            FlatAdam(network, self.policy.optimizer, rate, settings.std_rate) for network, rate in sides if rate is not None
        ]
        if settings.action_unit is not None:
            self._adams[0].step_in(settings.action_unit)
        yield
        for adam in self._adams:
            adam.write_back()

    def forward(self, batch: Batch) -> Outputs:
        features = self.features(batch.observations)
        head = self._head(batch.observations, features, batch.action_masks)
        self._last = head, batch.actions
        values = None if batch.returns is None else self.critic(features)[:, 0]
        return Outputs(head.log_prob(batch.actions), head.entropy(), values, self._heads)

    def step(self, gradients: Gradients) -> None:
        head, actions = self._last
        into = self._adams[0].gradients
        by_heads = head.gradient(actions, gradients.log_probs, gradients.entropy)
        self.actor.backward(by_heads if gradients.heads is None else by_heads + gradients.heads, into)
        if isinstance(head, Gaussian):
            into[-1][:] = head.log_std_gradient(actions, gradients.log_probs, gradients.entropy)
            if gradients.log_std is not None:
                into[-1] += gradients.log_std.sum(axis=0)
            if self._settings.action_unit is not None:
                into[-3] *= self._settings.action_unit[:, None]
                into[-2] *= self._settings.action_unit
        if gradients.values is not None:
            self.critic.backward(gradients.values[:, None], self._adams[1].gradients)

        squares = [float(adam.gradient.dot(adam.gradient)) for adam in self._adams]
        for adam, square in zip(self._adams, squares, strict=True):
            norm = math.sqrt(square if self._settings.clip_separately else sum(squares))
            adam.step(min(1.0, self._settings.max_grad_norm / (norm + 1e-6)))
