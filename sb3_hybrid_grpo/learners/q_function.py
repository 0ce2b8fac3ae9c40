"""A critic of states and actions, Q(s, a). It is apart from the policy, and runs in NumPy on the CPU."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_hybrid_grpo.errors import DivergenceError
from sb3_hybrid_grpo.learners.fused import FlatAdam, Network, one_hot
from sb3_hybrid_grpo.learners.soap import SOAP
from sb3_hybrid_grpo.maths.action_range import action_range
from sb3_hybrid_grpo.maths.advantages import less_shared_noise
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.scaling import normalized_head

MAX_GRAD_NORM = 0.5
# Larger batches are cut into these, which stay in the processor's cache.
CHUNK = 512


class Lesson(NamedTuple):
    """What a critic is fitted to. Its steps come in pairs, so that siblings are in one minibatch."""

    inputs: np.ndarray  # (pairs, 2, features)
    targets: np.ndarray  # (pairs, 2)
    are_siblings: np.ndarray  # (pairs,)


def action_features(space: Any, actions: np.ndarray) -> np.ndarray:
    """:param actions: shape (N, A), as the policy drew them"""
    if isinstance(space, spaces.Box):
        center, unit, *_ = action_range(space.low, space.high)
        return (actions.clip(space.low.ravel(), space.high.ravel()) - center) / unit
    return actions if isinstance(space, spaces.MultiBinary) else one_hot(space, actions)


def departures(space: spaces.Box, actions: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Of actions from others, as far as the env sees them."""
    low, high = space.low.ravel(), space.high.ravel()
    return actions.clip(low, high) - others.clip(low, high)


def _mean_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Twice the mean for each row, since half of a layer's ReLU units are off."""
    return np.einsum("ij,ij->i", left, right)[:, None] * np.float32(2 / left.shape[1])


class NormalizedNetwork(Network):
    """The outputs of each ReLU layer are scaled to one size, so a value stays bounded far from the steps that were seen."""

    def _activate(self, layer: int, sums: np.ndarray) -> np.ndarray:
        outputs = super()._activate(layer, sums)
        self.factors[layer] = 1 / np.sqrt(_mean_products(outputs, outputs) + np.float32(1e-5))
        outputs *= self.factors[layer]
        return outputs

    def _through_activation(self, layer: int, gradient: np.ndarray) -> np.ndarray:
        outputs = self.inputs[layer]
        gradient -= outputs * _mean_products(gradient, outputs)
        gradient *= self.factors[layer]
        return super()._through_activation(layer, gradient)

    def bind(self) -> None:
        super().bind()
        self.factors: dict[int, np.ndarray] = {}


class Twin:
    """:param state: its "weights" and its "optimizer's" state. The layers and the optimizer write to them in place."""

    def __init__(self, state: dict[str, Any]) -> None:
        layers = _empty_layers(*state["weights"]["0.weight"].shape)
        layers.load_state_dict(state["weights"], assign=True)
        self.optimizer = SOAP(layers.parameters(), 0.0)
        self.optimizer.state.update(zip(layers.parameters(), state["optimizer"], strict=True))
        self.head = layers[-1]
        self.network = NormalizedNetwork(layers[:-1], self.head)  # type: ignore[arg-type]

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return np.concatenate([self.network(inputs[first : first + CHUNK])[:, 0] for first in range(0, len(inputs), CHUNK)])

    def fit(
        self, lesson: Lesson, moments: Moments, minibatch: int, rate: float, decay: float, rng: np.random.Generator
    ) -> float:
        """:return: the mean squared error, in units of the targets' variance. NaN if it has diverged."""
        (inputs, targets, are_siblings), squares = lesson, 0.0
        with np.errstate(all="ignore"), normalized_head(self.head, moments) as (scale, shift):
            adam = FlatAdam(self.network, self.optimizer, rate, None)
            minibatches = np.array_split(rng.permutation(len(targets)), max(targets.size // minibatch, 1))
            for pairs in minibatches:
                outputs = self.network(inputs[pairs].reshape(2 * len(pairs), -1)).reshape(-1, 2)
                errors = outputs - (targets[pairs] - shift) / scale
                gradient = less_shared_noise(errors, are_siblings[pairs]) / errors.size
                self.network.backward(gradient.reshape(-1, 1), adam.gradients)
                if not math.isfinite(norm := math.sqrt(adam.gradient.dot(adam.gradient))):
                    return math.nan
                adam.step(min(1.0, MAX_GRAD_NORM / (norm + 1e-6)))
                squares += float(np.vdot(errors, errors))
            adam.write_back()
        loss = squares / targets.size
        for weights in self.network.arrays[:-2:2]:
            weights *= math.exp(-decay * min(loss, 1) * rate * len(minibatches))
        return loss


class QFunction:
    """The lowest of its networks. The policy seeks out what a critic overrates, and two seldom overrate the same action.

    :param state: from ``new_q_function``. It is plain data, which any later release can read.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self.state, self.twins = state, [Twin(each) for each in state["twins"]]

    @property
    def targets(self) -> Moments:
        return Moments(*self.state["targets"])

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return np.min([twin(inputs) for twin in self.twins], axis=0)

    def fit(self, lesson: Lesson, minibatch: int, rate: float, decay: float, rng: np.random.Generator) -> float:
        """One pass of regression.

        :param minibatch: in steps
        :param decay: of the weights, as a multiple of the result. So noise is smoothed, and detail kept.
        :return: the mean squared error, in units of the targets' variance
        """
        self.state["targets"] = tuple(self.targets.updated(lesson.targets.ravel()))
        loss = float(np.mean([twin.fit(lesson, self.targets, minibatch, rate, decay, rng) for twin in self.twins]))
        if not math.isfinite(loss):
            self.state.clear()
            raise DivergenceError(f"The Q critic diverged at a learning rate of {rate:g}; try a lower one.")
        return loss


def _empty_layers(width: int, inputs: int) -> nn.Sequential:
    shapes = (inputs, width), (width, width), (width, 1)
    first, second, head = (nn.utils.skip_init(nn.Linear, *shape, device="cpu") for shape in shapes)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), head)


def _new_twin(width: int, inputs: int, generator: th.Generator) -> dict[str, Any]:
    layers = _empty_layers(width, inputs)
    first, second, head = (layer for layer in layers if isinstance(layer, nn.Linear))
    for layer, gain in ((first, math.sqrt(2)), (second, math.sqrt(2)), (head, 0.0)):
        nn.init.orthogonal_(layer.weight, gain, generator)
        nn.init.zeros_(layer.bias)
    nn.init.normal_(first.bias, std=0.3, generator=generator)  # So that the kinks do not all meet in one point.
    return {"weights": dict(layers.state_dict()), "optimizer": [{} for _ in layers.parameters()]}


def new_q_function(width: int, inputs: int, space: spaces.Space, rng: np.random.Generator) -> dict[str, Any]:
    """It starts at 0 everywhere, which suits rewards of any size.

    Discrete actions get one network. The lower of two would underrate those that are seldom tried, which then never are.
    """
    generator = th.Generator().manual_seed(int(rng.integers(2**63)))
    twins = [_new_twin(width, inputs, generator) for _ in range(2 if isinstance(space, spaces.Box) else 1)]
    return {"twins": twins, "targets": ()}
