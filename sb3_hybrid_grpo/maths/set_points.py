"""How far each observation is from its set point, on a scale that shows small errors as plainly as large ones.

A controller's last errors are a thousandth of an observation's spread, and a network given only the observation misses them.
"""

import numpy as np

# Errors count by their logarithm from this share of their mean size on.
LINEAR_SHARE = 0.2
# Each observation is compared with each other, so a wide one is judged by fewer steps.
MOST_COMPARISONS = 10**8

SetPoints = tuple[np.ndarray, np.ndarray]


def _with_zero(observations: np.ndarray) -> np.ndarray:
    return np.concatenate([observations, np.zeros_like(observations[:, :1])], axis=1)


def find_set_points(observations: np.ndarray) -> SetPoints:
    """An observation's set point is whatever the controller keeps it nearest to: another observation, or 0.

    :param observations: shape (steps, n), under the controller
    :return: the place of each one's set point, with n for 0, and the factor of its error
    """
    candidates, places = _with_zero(observations), []
    sample = candidates[:: 1 + observations.size * observations.shape[1] // MOST_COMPARISONS]
    for place in range(observations.shape[1]):
        distances = np.median(abs(sample - sample[:, [place]]), axis=0)
        distances[place] = np.inf
        places.append(distances.argmin())
    sizes = LINEAR_SHARE * abs(observations - candidates[:, places]).mean(axis=0)
    return np.array(places), np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 1e-30)


def log_errors(observations: np.ndarray, places: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """asinh(factor · (observation − set point)), in the shape of the observations, (N, n)."""
    return np.arcsinh(factors * (observations - _with_zero(observations)[:, places]))
