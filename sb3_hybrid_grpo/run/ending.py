"""The policy that a run ends on, where there is an incumbent: a clone, or the best so far."""

import warnings
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger

from sb3_hybrid_grpo.control.verdict import Verdict
from sb3_hybrid_grpo.maths.evidence import excess
from sb3_hybrid_grpo.run.normalizers import layout_of, read_statistics, write_statistics
from sb3_hybrid_grpo.run.trainee import Trainee


def keep(model: Trainee) -> dict[str, Any]:
    """The policy's weights, and the statistics by which the env normalises its observations."""
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in model.policy.state_dict().items()}
    return {"weights": weights, **read_statistics(model.env)}


def put_back(model: Trainee, kept: dict[str, Any]) -> None:
    model.policy.load_state_dict(kept["weights"])
    write_statistics(model.env, kept)


def have_equal_weights(kept: dict[str, Any], other: dict[str, Any]) -> bool:
    first, second = kept["weights"], other["weights"]
    return first.keys() == second.keys() and all(th.equal(first[name], second[name]) for name in first)


def take_up(model: Trainee, fallback: dict[str, Any]) -> None:
    """Training goes on from what it had learned, unless the user has put other weights in.

    :param fallback: the "clone" or what has beaten it, the steps of an "episode", and any policy that lost, "set_aside"
    """
    present = read_statistics(model.env)
    for kept in filter(None, (fallback["clone"], fallback.get("set_aside"))):
        if layout_of(kept) != layout_of(present):  # The model has been given an env with other wrappers.
            kept.update(present)
    trained = fallback.pop("set_aside", None)
    if trained is not None and have_equal_weights(keep(model), fallback["clone"]):
        put_back(model, trained)


def log_verdict(logger: Logger, verdict: Verdict) -> None:
    if verdict.episodes and np.isfinite(verdict.gains).all():
        logger.record("verdict/gain", float(verdict.gains.mean()))
        logger.record("verdict/episodes", verdict.episodes)


def warn_of_limits(limits: dict[str, float], costs: dict[str, float], closest: str = "the one that") -> None:
    """:param costs: the means of the policy that a run ends on. Empty if they are not known.
    :param closest: the words for it
    """
    if limits and not costs:
        warnings.warn("The run was too short to test the limits on whole episodes, so they may not hold.", stacklevel=2)
    broken = [name for name, cost in costs.items() if excess(np.array([cost]), np.array([limits[name]]))]
    if broken:
        figures = ", and ".join(f"{name} is {costs[name]:.4g} for a limit of {limits[name]:g}" for name in broken)
        warnings.warn(
            f"No policy met the limits, so the run ends on {closest} came closest. On average, its {figures}. "
            "That is from a few episodes; evaluate plays more.",
            stacklevel=2,
        )
