import numpy as np


def lower_bounds(gains: np.ndarray, errors: float) -> float:
    return float(gains.mean() - errors * gains.std(ddof=1) / np.sqrt(len(gains)))
