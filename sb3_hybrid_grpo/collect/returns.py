"""Adding steps up to episodes, as ``evaluate_policy`` does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize

from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.workers import is_reachable


class Returns:
    """A Monitor's report counts, since wrappers above it may change rewards and endings. Without one, raw rewards do."""

    def __init__(self, venv: VecEnv) -> None:
        self.normalizer = unwrap_vec_normalize(venv)
        knows = is_reachable(venv) or batched_of(venv) is not None
        self.monitored = is_vecenv_wrapped(venv, VecMonitor) or (knows and all(venv.env_is_wrapped(Monitor)))
        #: The return and the length so far, for each env. NaN where the episode's start was not seen.
        self.sums = np.full((venv.num_envs, 2), np.nan)

    def begin(self, starts: Any) -> None:
        self.sums[starts] = 0

    def add(self, rewards: np.ndarray, dones: np.ndarray, infos: Sequence[Any]) -> dict[int, tuple[float, float]]:
        """:return: the return and the length of the episodes that this step ends, by env"""
        if not self.monitored:
            self.sums[:, 0] += rewards if self.normalizer is None else self.normalizer.old_reward
            self.sums[:, 1] += 1
        ended = {}
        for env in dones.nonzero()[0].tolist():
            report = infos[env].get("episode") if self.monitored else dict(zip("rl", self.sums[env], strict=True))
            if report is not None and not np.isnan(report["l"]):
                ended[env] = float(report["r"]), float(report["l"])
            self.sums[env] = 0
        return ended
