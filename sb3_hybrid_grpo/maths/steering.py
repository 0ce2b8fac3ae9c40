"""Steering the learning rate toward a KL for each update."""

from stable_baselines3.common.utils import LinearSchedule

# The share of its schedule that the rate starts at, and that it cannot fall below.
FIRST_SHARE, MIN_SHARE = 1 / 3, 1e-3
# σ has a fixed share: steered up, it would shrink before a sparse reward is found.
STD_SHARE = 1 / 3
TARGET_KL = LinearSchedule(0.05, 0.005, end_fraction=1.0)
SPENT = LinearSchedule(0.0, 1.0, end_fraction=1.0)


def steered(share: float, kl: float, target: float) -> float:
    """The share of the scheduled rate for the next update.

    The KL grows with the square of the rate, so a fourth root goes half of the way, and averages out the KL's noise.
    """
    change = min(max((target / max(kl, 1e-12)) ** 0.25, 0.7), 1.2)
    return min(max(share * change, MIN_SHARE), 1.0)
