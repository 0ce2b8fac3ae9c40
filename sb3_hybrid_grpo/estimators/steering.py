"""Steering the learning rate toward a KL for each update."""

# The share of its schedule that the rate cannot fall below.
MIN_SHARE = 1e-3


def steered(share: float, kl: float, target: float) -> float:
    """The share of the scheduled rate for the next update.

    The KL grows with the square of the rate, so a fourth root goes half of the way, and averages out the KL's noise.
    """
    change = min(max((target / max(kl, 1e-12)) ** 0.25, 0.7), 1.2)
    return min(max(share * change, MIN_SHARE), 1.0)
