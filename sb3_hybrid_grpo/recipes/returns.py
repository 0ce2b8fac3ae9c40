"""How rewards add up to returns."""

from typing import NamedTuple

import numpy as np

from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.maths.rewards import transform_rewards
from sb3_hybrid_grpo.options import HybridOptions


class Scales(NamedTuple):
    """The running statistics of the real rewards, and of the critic's targets."""

    rewards: Moments
    targets: Moments


def transformed(rewards: np.ndarray, options: HybridOptions, scales: Scales) -> np.ndarray:
    return transform_rewards(rewards.ravel(), options.reward_transform, scales.rewards.rms).reshape(rewards.shape)
