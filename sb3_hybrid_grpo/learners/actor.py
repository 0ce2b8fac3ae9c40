"""The stock actor for one observation at a time, in a few microseconds. It can be sent to a worker."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.maths.moments import scaled


class RowActor:
    """For Box or Discrete spaces.

    :param layers: the weight and the bias of each
    :param scaling: the center, scale, limit and tail of the features, if they are scaled
    :param std: σ, for a Box
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: Any,
        layers: list[tuple[np.ndarray, np.ndarray]],
        relu: bool,
        scaling: tuple[np.ndarray, ...] | None,
        std: np.ndarray | None,
    ) -> None:
        self.relu, self.std, self.shape = relu, std, action_space.shape
        self.first_state = int(observation_space.start) if isinstance(observation_space, spaces.Discrete) else None
        self.high: Any
        self.low, self.high = (
            (action_space.start, None) if std is None else (action_space.low.ravel(), action_space.high.ravel())
        )
        # Each input ends in a constant 1, which folds the bias into the product.
        self.weights = [np.column_stack(layer) for layer in layers]
        self.scaling = scaling

    def start(self, noise: np.ndarray) -> np.ndarray:
        """:return: the distribution's noise as the calls take it"""
        # The buffers are views of one another, which a pickle would not keep.
        self.inputs = [np.ones(weight.shape[1], np.float32) for weight in self.weights]
        self.features = self.inputs[0][:-1]
        self.hidden = [
            (weight, each, after[:-1]) for weight, each, after in zip(self.weights, self.inputs, self.inputs[1:], strict=False)
        ]
        return noise if self.std is None else noise * self.std

    def __call__(self, observation: Any, noise: np.ndarray, drawn: np.ndarray) -> Any:
        """:param drawn: receives the action as the policy drew it
        :return: the action as the env takes it, or None if the observation holds NaN
        """
        features = self.features
        if self.first_state is not None:
            features.fill(0)
            features[observation - self.first_state] = 1
        elif self.scaling is None:
            features[:] = observation
        else:
            scaled(observation, *self.scaling, features)  # type: ignore[call-arg]
        for weight, inputs, outputs in self.hidden:
            weight.dot(inputs, outputs)
            np.maximum(outputs, 0, out=outputs) if self.relu else np.tanh(outputs, outputs)
        outputs = self.weights[-1].dot(self.inputs[-1])
        if outputs[0] != outputs[0]:
            return None
        if self.std is None:
            drawn[0] = choice = (outputs - noise).argmax()
            return choice + self.low
        np.add(outputs, noise, out=drawn)
        return np.minimum(np.maximum(drawn, self.low), self.high).reshape(self.shape)
