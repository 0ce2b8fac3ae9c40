"""All that it takes to open the files of earlier releases. Each step stays for good, and has a fixture in the tests."""

import importlib
import sys
from typing import Any

import numpy as np
import torch as th

# Modules that pickles may name, and where their contents are now.
MOVED = {
    "rollouts.buffer": "buffer",
    "rollouts.recorder": "data",
    "estimators.groups": "maths.groups",
    "estimators.pass_at_k": "maths.pass_at_k",
}


def alias_modules() -> None:
    for old, new in MOVED.items():
        sys.modules[f"{__package__}.{old}"] = importlib.import_module(f"{__package__}.{new}")


def estimator_of(header: dict[str, Any]) -> dict[str, Any]:
    """The attributes that keep a saved HybridGRPO to the estimator that it had."""
    if "learn_from" not in header:
        return {"learn_from": "first_action"}  # the only one of format 1
    chosen_by_shape = header["format_version"] == 2 and not {"branch_steps", "revisits"} <= set(header["_automatic"])
    return {"_trained_with": header["learn_from"]} if chosen_by_shape else {}


def options_of(header: dict[str, Any]) -> dict[str, Any]:
    """Up to format 3, a ``learning_rate`` of the user's was not adapted toward a KL."""
    is_given = header["format_version"] < 4 and "learning_rate" not in header.get("_automatic", ())
    return {"desired_kl": 0.0} if is_given else {}


def upgrade_state(attributes: dict[str, Any]) -> None:
    """Bring ``attributes["_state"]`` into the form that ``State`` reads."""
    state = attributes["_state"]
    attributes.pop("_why_unbranched", None)
    # Up to model format 2 and checkpoint format 1, each part of the state was an attribute of the model.
    for name in ("moments", "trained_with", "reference"):
        if attributes.get(f"_{name}") is not None:
            state[name] = attributes[f"_{name}"]
        attributes.pop(f"_{name}", None)
    state |= state.pop("moments", {})
    # The Q critic of checkpoint format 2 had other units of action and of value. It is fitted again, to the steps that it had.
    if "memory" in state:
        memory = state.pop("memory")
        ring = [*memory["ring"], np.zeros(len(memory["ring"][-1]), np.int32)]  # It knew no siblings.
        state["replay_buffer"] = {"ring": ring, "added": memory["added"], "as_shown": True}
        state |= {"q_critic": {}, "backlog": memory["added"], "first_log_std": memory.get("log_std")}


def upgrade_progress(progress: dict[str, Any]) -> None:
    """In checkpoint format 1, the best policy had only VecNormalize's statistics of observations."""
    if (best := progress["curve"]["best"]) is not None and "statistics" in best:
        best["normalizer"] = {"obs_rms": best.pop("statistics")}


def upgrade_scaler(state_dict: dict[str, Any], prefix: str) -> None:
    if f"{prefix}seen_low" in state_dict:
        # Format 1 scaled by the range seen, and clipped nothing. Weights that were trained on that keep it for good.
        seen, _, _ = (state_dict.pop(prefix + name) for name in ("seen_low", "seen_high", "min_span"))
        state_dict[f"{prefix}limit"] = th.full_like(seen, th.inf)
        state_dict[f"{prefix}spread"] = th.tensor(2.0)
        state_dict[f"{prefix}variance"] = th.zeros_like(seen)
        state_dict[f"{prefix}rollouts"] = th.tensor(0.0 if seen.isinf().any() else th.inf)
    if f"{prefix}center" in state_dict:
        state_dict.setdefault(f"{prefix}tail", th.zeros(()))  # Format 2 clipped, and its weights know nothing beyond.
