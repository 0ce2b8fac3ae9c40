"""The loss term that holds a policy near a reference: its clone of a controller, or under ``beta`` its first weights."""

from typing import Any

import numpy as np
import torch as th

from sb3_hybrid_grpo.data import Batch
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.state import State

# The weight of a new clone's KL to itself, against advantages of unit size. It halves in this many steps, and then is dropped.
FIRST_KL_COEF, HALF_LIFE, LAST_KL_COEF = 2.5, 1200, 0.01


def kl_coef(steps_since_cloning: float | None) -> float:
    if steps_since_cloning is None:
        return 0.0
    weight = FIRST_KL_COEF * 0.5 ** (steps_since_cloning / HALF_LIFE)
    return weight if weight >= LAST_KL_COEF else 0.0


def weights_of(policy: Any) -> dict[str, np.ndarray]:
    """As arrays: one more state dict would keep PPO from opening the file."""
    return {name: tensor.numpy(force=True).copy() for name, tensor in policy.state_dict().items()}


def with_reference(batch: Batch, learner: Learner, state: State) -> Batch:
    """A policy with no reference yet becomes its own."""
    log_probs = learner.reference_log_probs(batch)
    if log_probs is None:
        state.reference = state.reference or weights_of(learner.policy)
        log_probs = _log_probs_under(state.reference, batch, learner)
    # The loss has KL(reference ‖ π). This is the reverse, which bars actions that the clone and the critic never saw.
    penalty = kl_coef(state.steps_since_cloning) * (batch.log_probs - log_probs)
    penalty -= np.vdot(batch.weights, penalty) / batch.weights.sum()
    return batch._replace(reference_log_probs=log_probs, advantages=batch.advantages - penalty)


def _log_probs_under(reference: dict[str, np.ndarray], batch: Batch, learner: Learner) -> np.ndarray:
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
