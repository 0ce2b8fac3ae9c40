"""What every estimator logs about its groups."""

import numpy as np

from sb3_hybrid_grpo.data import EpisodeGroups
from sb3_hybrid_grpo.maths.groups import has_signal


def spread_of(returns: np.ndarray) -> dict[str, float]:
    """:param returns: shape (groups, group_size)"""
    return {
        "groups/spread": float(returns.std(axis=1).mean()),
        "groups/no_signal_share": float(1 - has_signal(returns).mean()),
    }


def of_episodes(record: EpisodeGroups) -> dict[str, float]:
    stats = {"groups/outcome_mean": record.outcomes.mean()}
    if record.outcomes.shape[1] > 1:
        stats |= spread_of(record.outcomes)
    if (wins := record.wins) is not None:
        stats["groups/success_rate"] = wins.mean()
        stats["groups/all_fail_share"] = 1 - wins.any(axis=1).mean()
        stats["groups/all_succeed_share"] = wins.all(axis=1).mean()
    scores = [episode.scores for group in record.groups for episode in group]
    stats |= {f"rewards/{name}": np.mean([each[name] for each in scores]) for name in scores[0]}
    return {key: float(value) for key, value in stats.items()}
