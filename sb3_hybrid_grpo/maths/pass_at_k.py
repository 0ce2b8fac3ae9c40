"""The chance that at least one of k tries succeeds."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def pass_at_k(n: int, successes: ArrayLike, k: int) -> Any:
    """The unbiased estimate 1 - C(n - c, k) / C(n, k), from c successes in n tries. https://arxiv.org/abs/2107.03374

    :param n: tries from each start
    :param successes: how many of them succeeded: one count, or an array with a count for each start
    :param k: from 1 to n
    :return: a float, or an array with the shape of ``successes``
    """
    counts = np.asarray(successes)
    if n != int(n) or k != int(k) or not 1 <= k <= n:
        raise ValueError(f"pass@k needs whole numbers with 1 <= k <= n, but k={k} and n={n}.")
    if np.any((counts < 0) | (counts > n) | (counts != np.round(counts))):
        raise ValueError(f"successes must be whole numbers from 0 to n={n}, not {counts}.")
    # As a product of k chances to draw one more failure, since the binomials overflow.
    left = n - np.arange(k)
    estimate = 1 - np.prod(np.maximum(left - counts[..., None], 0) / left, axis=-1)
    return estimate if counts.ndim else float(estimate)
