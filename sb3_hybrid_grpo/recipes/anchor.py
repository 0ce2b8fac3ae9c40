"""Holding a policy near a reference: the weights that it had at some time."""

from typing import Any

import numpy as np
import torch as th

from sb3_hybrid_grpo.data import Batch
from sb3_hybrid_grpo.learners.base import Learner

# The weight of a new clone's KL to itself, against advantages of unit size. It halves in this many steps, and then is dropped.
FIRST_PULL, HALF_LIFE, LAST_PULL = 2.5, 1200, 0.01


def pull(steps: float) -> float:
    """:param steps: of training since the cloning"""
    weight = FIRST_PULL * 0.5 ** (steps / HALF_LIFE)
    return weight if weight >= LAST_PULL else 0.0


def weights_of(policy: Any) -> dict[str, np.ndarray]:
    """As arrays: one more state dict would keep PPO from opening the file."""
    return {name: tensor.numpy(force=True).copy() for name, tensor in policy.state_dict().items()}


def log_probs_under(reference: dict[str, np.ndarray], batch: Batch, learner: Learner) -> np.ndarray:
    """The policy wears the reference's weights for a moment, since a gSDE policy cannot be copied."""
    policy = learner.policy
    current = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
    if {name for name in reference.keys() ^ current.keys() if "scaler." not in name}:
        raise ValueError("The policy has other layers than the reference that it is held to. Add adapters before training.")
    try:
        policy.load_state_dict({name: th.from_numpy(array) for name, array in reference.items()})
        return learner.log_probs(batch.observations, batch.actions)
    finally:
        policy.load_state_dict(current)
