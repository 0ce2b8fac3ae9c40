"""What every estimator logs about its groups."""

import numpy as np

from sb3_hybrid_grpo.estimators.groups import has_signal


def spread_of(returns: np.ndarray) -> dict[str, float]:
    """:param returns: shape (groups, group_size)"""
    return {
        "groups/spread": float(returns.std(axis=1).mean()),
        "groups/no_signal_share": float(1 - has_signal(returns).mean()),
    }
