"""What training keeps from one rollout to the next, besides the policy and its optimizer."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sb3_hybrid_grpo.maths.moments import Moments


@dataclass
class State:
    """Saved models and checkpoints hold it as plain data, which names no class of this package."""

    trained_with: str | None = None  # the name of HybridGRPO's estimator
    steps: float | None = None  # by which the horizon has grown
    first_log_std: Any = None  # from which σ's schedule starts

    # The critic of values
    rewards: Moments = field(default_factory=Moments)
    targets: Moments = field(default_factory=Moments)
    extremes: list[float] = field(default_factory=list)  # of the rewards
    first_head: list[float] | None = None  # its last layer, as it was made
    level: float | None = None  # that its values were last moved to, while they follow the mean reward
    level_rewards: Moments = field(default_factory=Moments)

    # The Q critic
    q_critic: dict[str, Any] | None = None  # see ``QFunction``
    replay_buffer: dict[str, Any] = field(default_factory=dict)  # see ``ReplayBuffer``
    backlog: int = 0  # the steps in there that it has yet to learn from

    # A start from a controller, or from other weights
    reference: dict[str, np.ndarray] | None = None  # the weights that the policy is held near
    steps_since_cloning: float | None = None
    imitation: dict[str, Any] | None = None
    fallback: dict[str, Any] | None = None  # see ``take_up``

    #: With a controller in the loop: the env's own "space", the constants' "start", and what ``Search`` keeps.
    control: dict[str, Any] = field(default_factory=dict)
    wrapping: list[dict[str, Any]] | None = None  # of the env that it last learned in; see ``Wrapping``

    limits: dict[str, Any] = field(default_factory=dict)  # see ``Limits``

    #: For an estimator that needs more: numbers, arrays and tensors, under names of its own.
    own: dict[str, Any] = field(default_factory=dict)

    def as_saved(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, Moments) else value for name, value in vars(self).items()}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "State":
        moments = {name: Moments(*saved[name]) for name in saved.keys() & {"rewards", "targets", "level_rewards"}}
        return cls(**saved | moments)  # type: ignore[arg-type]
