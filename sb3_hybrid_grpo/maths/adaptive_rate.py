"""Adapting the actor's learning rate toward a KL for each update."""

DESIRED_KL = "lin_0.05_0.005"
# The share of ``learning_rate`` that the actor's starts at, and that it cannot fall below.
FIRST_SHARE, MIN_SHARE = 1 / 3, 1e-3
# σ has a fixed share: adapted upward, it would shrink before a sparse reward is found.
STD_SHARE = 1 / 3


def adapted(share: float, kl: float, desired: float) -> float:
    """The share of the scheduled rate for the next update.

    The KL grows with the square of the rate, so a fourth root goes half of the way, and averages out the KL's noise.
    """
    change = min(max((desired / max(kl, 1e-12)) ** 0.25, 0.7), 1.2)
    return min(max(share * change, MIN_SHARE), 1.0)
