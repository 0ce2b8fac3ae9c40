"""What collectors and ``train()`` ask of the networks."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_hybrid_grpo.data import Batch
from sb3_hybrid_grpo.learners.actor import RowActor
from sb3_hybrid_grpo.learners.distributions import Sampler
from sb3_hybrid_grpo.policies import MlpPolicy
from sb3_hybrid_grpo.vec.observations import Observations, arrays, map_arrays


class Outputs(NamedTuple):
    """What the networks say of a minibatch."""

    log_probs: np.ndarray  # (N, K)
    entropy: np.ndarray | None  # (N,), if it has a closed form
    values: np.ndarray | None  # (N,), if the batch has targets for them
    heads: np.ndarray | None  # (N, outputs): the means or logits


class Gradients(NamedTuple):
    """The derivatives of the loss by the outputs, and by log σ directly."""

    log_probs: np.ndarray
    entropy: np.ndarray
    values: np.ndarray | None
    heads: np.ndarray | None
    log_std: np.ndarray | None  # (N, A)


class StepSettings(NamedTuple):
    actor_rate: float
    critic_rate: float | None  # None: the critic takes no part
    max_grad_norm: float
    clip_separately: bool
    std_rate: float | None = None  # of log σ, if it is not the actor's
    with_entropy: bool = True  # whether the loss has an entropy term
    action_unit: np.ndarray | None = None  # in which the actor's last layer takes its steps, if not in the env's


class Learner(ABC):
    """Runs a policy on NumPy batches, and takes its gradient steps. It keeps no copy of the weights between calls."""

    def __init__(self, policy: MlpPolicy) -> None:
        self.policy = policy

    @abstractmethod
    def act(self, observations: Observations, annotate: bool) -> tuple[np.ndarray, th.Tensor | None, th.Tensor | None]:
        """As ``policy(observations)``, with the same draws from torch's generator.

        :param annotate: whether anyone will read the values and log-probabilities
        """

    @abstractmethod
    def distribution(self, observations: Observations) -> Sampler: ...

    def row_actor(self) -> RowActor | None:
        """A copy of the actor that is quick on single observations, if there can be one."""
        return None

    @abstractmethod
    def log_probs(self, observations: Observations, actions: np.ndarray) -> np.ndarray:
        """Shape (N, K), for actions of shape (N, K, A)."""

    @abstractmethod
    def values(self, observations: Observations) -> np.ndarray: ...

    @abstractmethod
    def features(self, observations: Observations) -> np.ndarray:
        """What the critic's layers get, shape (N, features)."""

    def reference_log_probs(self, batch: Batch) -> np.ndarray | None:
        """For a policy that keeps a reference of its own, as a language model does."""
        return None

    def as_tensors(self, batch: Observations) -> Any:
        """On the policy's device. An array of objects, such as prompts, gives None."""
        device = self.policy.device
        return map_arrays(lambda array: None if array.dtype == object else th.as_tensor(array, device=device), batch)

    def on_device(self, batch: Batch | None) -> Batch | None:
        """With its observations on a GPU that has room, so that minibatches are cut there and not sent one by one."""
        device = self.policy.device
        if batch is None or device.type != "cuda" or any(array.dtype == object for array in arrays(batch.observations)):
            return batch
        fits = sum(array.nbytes for array in arrays(batch.observations)) < th.cuda.mem_get_info(device)[0] / 4
        return batch._replace(observations=self.as_tensors(batch.observations)) if fits else batch

    def episodes_of(self, observations: Observations) -> np.ndarray | None:
        """The episode of each state, where the networks can only take those whole."""
        return None

    @abstractmethod
    def updating(self, settings: StepSettings) -> AbstractContextManager[None]:
        """The span of one update. When it ends, the policy and its optimizer hold the result."""

    @abstractmethod
    def forward(self, batch: Batch) -> Outputs: ...

    @abstractmethod
    def step(self, gradients: Gradients) -> None:
        """Propagate back through the last ``forward``, clip, and take an optimizer step."""
