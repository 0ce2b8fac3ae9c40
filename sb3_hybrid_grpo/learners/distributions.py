"""Action distributions in NumPy.

Drawing is split into ``noise`` and ``sample``, so that branches can share their noise. Actions are flat, of shape
(states, action_dim), or (states, group_size, action_dim) where a state has several.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Protocol

import numpy as np

from sb3_hybrid_grpo.vec.masks import FAR

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class NoiseSource(Protocol):
    """The part of ``np.random.Generator`` that distributions use."""

    def standard_exponential(self, size: tuple[int, int], /) -> np.ndarray: ...
    def standard_normal(self, size: tuple[int, int], /) -> np.ndarray: ...
    def random(self, size: tuple[int, int], /) -> np.ndarray: ...


def held(noise: np.ndarray, chance: float, rng: np.random.Generator) -> np.ndarray:
    """With this chance, a step keeps the noise of the one before. Each step's noise is distributed as it was.

    :param noise: shape (steps, branches, ...), which is written to
    """
    for step in range(1, len(noise) if chance else 0):
        kept = rng.random(noise.shape[1]) < chance
        noise[step, kept] = noise[step - 1, kept]
    return noise


class Sampler(ABC):
    """The policy in a batch of states, as far as branches need it."""

    @abstractmethod
    def noise(self, source: NoiseSource, count: int) -> np.ndarray:
        """The randomness for ``count`` actions, one row each."""

    @abstractmethod
    def sample(self, noise: np.ndarray) -> np.ndarray:
        """One action for each state."""

    @abstractmethod
    def mode(self) -> np.ndarray:
        """The likeliest sample in each state."""

    def squash(self, actions: np.ndarray) -> np.ndarray:
        """The policy's action for a sample, where it squashes them."""
        return actions


class Distribution(Sampler):
    """A sampler with known densities."""

    @abstractmethod
    def tempered(self, temperature: float) -> "Distribution":
        """The distribution with a density proportional to π^(1 / temperature)."""

    @abstractmethod
    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        """Shape (states, group_size)."""

    @abstractmethod
    def entropy(self) -> np.ndarray:
        """Shape (states,)."""

    @abstractmethod
    def gradient(self, actions: np.ndarray, by_log_prob: np.ndarray, by_entropy: np.ndarray) -> np.ndarray:
        """The chain rule: from derivatives by ``log_prob(actions)`` and ``entropy()`` to that by the network's output."""


class Categorical(Distribution):
    def __init__(self, logits: np.ndarray) -> None:
        self.logits = logits

    @cached_property
    def log_probs(self) -> np.ndarray:
        # NumPy reduces slowly over a short last axis, so make it the first.
        columns = self.logits.T.copy()
        columns -= columns.max(axis=0)
        columns -= np.log(np.exp(columns).sum(axis=0))
        return columns.T

    @cached_property
    def probs(self) -> np.ndarray:
        return np.exp(self.log_probs)

    @property
    def legal(self) -> np.ndarray:
        return self.logits > -FAR / 2

    @cached_property
    def _entropy(self) -> np.ndarray:
        return -(self.probs * self.log_probs).sum(axis=1)

    def noise(self, source: NoiseSource, count: int) -> np.ndarray:
        return np.log(source.standard_exponential((count, self.logits.shape[1])))

    def sample(self, noise: np.ndarray) -> np.ndarray:
        return (self.logits - noise).argmax(axis=1, keepdims=True)  # the Gumbel-max trick

    def mode(self) -> np.ndarray:
        return self.logits.argmax(axis=1, keepdims=True)

    def tempered(self, temperature: float) -> "Categorical":
        return Categorical(self.logits / temperature)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        return self.log_probs[np.arange(len(actions))[:, None], actions[..., 0]]

    def entropy(self) -> np.ndarray:
        return self._entropy

    def gradient(self, actions: np.ndarray, by_log_prob: np.ndarray, by_entropy: np.ndarray) -> np.ndarray:
        states, size = self.logits.shape
        cells = np.arange(0, states * size, size)[:, None] + actions[..., 0]
        chosen = np.bincount(cells.ravel(), by_log_prob.ravel(), states * size).reshape(states, size)
        shared = by_log_prob.sum(axis=1) + by_entropy * self._entropy
        return chosen - self.probs * (shared[:, None] + by_entropy[:, None] * self.log_probs)


class MultiCategorical(Distribution):
    def __init__(self, logits: np.ndarray, sizes: list[int]) -> None:
        self.logits, self.sizes, self.cuts = logits, sizes, np.cumsum(sizes)[:-1]
        self.parts = [Categorical(part) for part in np.split(logits, self.cuts, axis=1)]

    def noise(self, source: NoiseSource, count: int) -> np.ndarray:
        return np.hstack([part.noise(source, count) for part in self.parts])

    def sample(self, noise: np.ndarray) -> np.ndarray:
        return np.hstack(list(map(Categorical.sample, self.parts, np.split(noise, self.cuts, axis=1))))

    def mode(self) -> np.ndarray:
        return np.hstack([part.mode() for part in self.parts])

    def tempered(self, temperature: float) -> "MultiCategorical":
        return MultiCategorical(self.logits / temperature, self.sizes)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        return np.sum([part.log_prob(actions[..., [index]]) for index, part in enumerate(self.parts)], axis=0)

    def entropy(self) -> np.ndarray:
        return np.sum([part.entropy() for part in self.parts], axis=0)

    def gradient(self, actions: np.ndarray, by_log_prob: np.ndarray, by_entropy: np.ndarray) -> np.ndarray:
        return np.hstack(
            [part.gradient(actions[..., [index]], by_log_prob, by_entropy) for index, part in enumerate(self.parts)]
        )


class Bernoulli(Distribution):
    def __init__(self, logits: np.ndarray) -> None:
        self.logits = logits
        self.log_normalizer = np.logaddexp(0, logits)
        self.probs = np.exp(logits - self.log_normalizer)

    def noise(self, source: NoiseSource, count: int) -> np.ndarray:
        return source.random((count, self.logits.shape[1]))

    def sample(self, noise: np.ndarray) -> np.ndarray:
        return (noise < self.probs).astype(np.float32)

    def mode(self) -> np.ndarray:
        return (self.logits > 0).astype(np.float32)

    def tempered(self, temperature: float) -> "Bernoulli":
        return Bernoulli(self.logits / temperature)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        return (actions * self.logits[:, None] - self.log_normalizer[:, None]).sum(axis=2)

    def entropy(self) -> np.ndarray:
        return (self.log_normalizer - self.probs * self.logits).sum(axis=1)

    def gradient(self, actions: np.ndarray, by_log_prob: np.ndarray, by_entropy: np.ndarray) -> np.ndarray:
        chosen = (by_log_prob[..., None] * (actions - self.probs[:, None])).sum(axis=1)
        return chosen - by_entropy[:, None] * self.logits * self.probs * (1 - self.probs)


class Gaussian(Distribution):
    """:param log_std: shape (1, action_dim), or (states, action_dim) under gSDE"""

    def __init__(self, mean: np.ndarray, log_std: np.ndarray, squashed: bool = False) -> None:
        self.mean, self.log_std, self.std, self.squashed = mean, log_std, np.exp(log_std), squashed

    def noise(self, source: NoiseSource, count: int) -> np.ndarray:
        return source.standard_normal((count, self.mean.shape[1])).astype(np.float32, copy=False)

    def sample(self, noise: np.ndarray) -> np.ndarray:
        return self.mean + self.std * noise

    def mode(self) -> np.ndarray:
        return self.mean

    def squash(self, actions: np.ndarray) -> np.ndarray:
        return np.tanh(actions) if self.squashed else actions

    def tempered(self, temperature: float) -> "Gaussian":
        return Gaussian(self.mean, self.log_std + 0.5 * math.log(temperature), self.squashed)

    def _noise_of(self, actions: np.ndarray) -> np.ndarray:
        return (actions - self.mean[:, None]) / self.std[:, None]

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        return -(0.5 * self._noise_of(actions) ** 2 + (self.log_std[:, None] + LOG_SQRT_2PI)).sum(axis=2)

    def entropy(self) -> np.ndarray:
        return np.zeros(len(self.mean), np.float32) + (self.log_std + (0.5 + LOG_SQRT_2PI)).sum(axis=1)

    def gradient(self, actions: np.ndarray, by_log_prob: np.ndarray, by_entropy: np.ndarray) -> np.ndarray:
        return (by_log_prob[..., None] * self._noise_of(actions)).sum(axis=1) / self.std

    def log_std_gradient(self, actions: np.ndarray, by_log_prob: np.ndarray, by_entropy: np.ndarray) -> np.ndarray:
        """As ``gradient``, for a log σ that all states share."""
        return (by_log_prob[..., None] * (self._noise_of(actions) ** 2 - 1)).sum(axis=(0, 1)) + by_entropy.sum()
