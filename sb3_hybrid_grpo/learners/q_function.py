"""A critic of states and actions, Q(s, a). It is apart from the policy, and runs in NumPy on the CPU."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_hybrid_grpo.errors import DivergenceError
from sb3_hybrid_grpo.learners.fused import FlatAdam, Network, one_hot
from sb3_hybrid_grpo.learners.soap import SOAP
from sb3_hybrid_grpo.maths.action_range import action_range
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.scaling import normalized_head

WIDTH, MINIBATCH, MAX_GRAD_NORM = 128, 128, 0.5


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


class QFunction:
    """:param state: from ``new_q_function``: its weights, its optimizer and the moments of its targets"""

    def __init__(self, state: dict[str, Any]) -> None:
        layers = _empty_layers(state["weights"]["0.weight"].shape[1])
        # The state is plain data, which any later release can read. The layers and the optimizer write to it in place.
        layers.load_state_dict(state["weights"], assign=True)
        self.optimizer = SOAP(layers.parameters(), 0.0)
        self.optimizer.state.update(zip(layers.parameters(), state["optimizer"], strict=True))
        self.state, self.head = state, layers[-1]
        self.network = Network(layers[:-1], self.head)  # type: ignore[arg-type]

    @property
    def targets(self) -> Moments:
        return Moments(*self.state["targets"])

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.network(inputs)[:, 0]

    def fit(self, inputs: np.ndarray, targets: np.ndarray, rate: float, rng: np.random.Generator) -> float:
        """One pass of regression. :return: the mean squared error, in units of the targets' variance"""
        self.state["targets"], squares = tuple(self.targets.updated(targets)), 0.0
        with np.errstate(all="ignore"), normalized_head(self.head, self.targets) as (scale, shift):
            adam = FlatAdam(self.network, self.optimizer, rate, None)
            for rows in np.array_split(rng.permutation(len(inputs)), max(len(inputs) // MINIBATCH, 1)):
                errors = self(inputs[rows]) - (targets[rows] - shift) / scale
                self.network.backward(errors[:, None] / len(rows), adam.gradients)
                if not math.isfinite(norm := math.sqrt(adam.gradient.dot(adam.gradient))):
                    self.state.clear()
                    raise DivergenceError(f"The Q critic diverged at a learning rate of {rate:g}; try a lower one.")
                adam.step(min(1.0, MAX_GRAD_NORM / (norm + 1e-6)))
                squares += float(errors.dot(errors))
            adam.write_back()
        return squares / len(inputs)


def _empty_layers(inputs: int) -> nn.Sequential:
    shapes = (inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)
    first, second, head = (nn.utils.skip_init(nn.Linear, *shape, device="cpu") for shape in shapes)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), head)


def new_q_function(inputs: int, rng: np.random.Generator) -> dict[str, Any]:
    """It starts at 0 everywhere, which suits rewards of any size."""
    layers = _empty_layers(inputs)
    generator = th.Generator().manual_seed(int(rng.integers(2**63)))
    first, second, head = (layer for layer in layers if isinstance(layer, nn.Linear))
    for layer, gain in ((first, math.sqrt(2)), (second, math.sqrt(2)), (head, 0.0)):
        nn.init.orthogonal_(layer.weight, gain, generator)
        nn.init.zeros_(layer.bias)
    nn.init.normal_(first.bias, std=0.3, generator=generator)  # So that the kinks do not all meet in one point.
    return {"weights": dict(layers.state_dict()), "optimizer": [{} for _ in layers.parameters()], "targets": ()}
