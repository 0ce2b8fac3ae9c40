"""What a job starts from: an env, and perhaps the clone of a controller. A checkpoint holds none of their arguments."""

import ast
import hashlib
import inspect
import platform
import sys
import uuid
import warnings
import weakref
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_hybrid_grpo.common.config import import_object
from sb3_hybrid_grpo.common.keys import keyed_digest, users_key
from sb3_hybrid_grpo.maths.imitation import distance
from sb3_hybrid_grpo.run import probe
from sb3_hybrid_grpo.run.arguments import read_arguments
from sb3_hybrid_grpo.run.trainee import Trainee
from sb3_hybrid_grpo.text_spaces import is_text

# Two clones are of different controllers if their actions differ by more than this share of their spread, or so often.
MOST_DISTANCE, MOST_DISAGREEMENT = 0.6, 0.4
LEAVE_IT_OUT = "to go on with the job's own, leave out imitate"


class _Visit(NamedTuple):
    """How a job left a model in this process."""

    job: str
    env: weakref.ref
    weights: str


_visits: weakref.WeakKeyDictionary[Any, _Visit] = weakref.WeakKeyDictionary()


class Origin:
    """:param timesteps: of the run
    :param controller: of an entry, which the run itself will imitate
    """

    def __init__(self, model: Trainee, timesteps: int, controller: Any) -> None:
        self.model, self.timesteps, self.key = model, timesteps, users_key()
        self.arguments = read_arguments(model.env)
        if controller is not None:
            self.arguments["the controller's module"] = _code_behind(controller)
        self.arguments |= model.describe_controller()
        #: Plain data, for the checkpoint.
        self.saved: dict[str, Any] = {}

    def begin(self, knows_start: bool = True) -> None:
        """:param knows_start: False for a job that an earlier release began"""
        model, job = self.model, uuid.uuid4().hex
        kind = "trained" if model.num_timesteps else "clone" if model.imitation else "new"
        self.saved = {"id": job, "key": keyed_digest(self.key, job), "arguments": sorted(self._digests(job))}
        self.saved["start"] = kind if knows_start else None
        if kind != "new":
            self.saved |= {"weights": _digest(model.policy.state_dict()), "machine": self._machine(job)}
        if kind == "clone" or (probe.can_probe(model.env) and not is_text(model.env.action_space)):
            self.saved["trace"] = probe.record(model, self.timesteps)
        if kind == "clone" and model.imitation and (states := model._cloned_states) is not None:
            actions = probe.act(model, states, deterministic=True)
            self.saved["clone"] = {"states": states, "actions": actions, "match": model.imitation["match"]}

    def take_up(self, saved: dict[str, Any], saved_weights: Any) -> list[str]:
        """:return: the differences that make it another job"""
        self.saved, weights = saved, _digest(self.model.policy.state_dict())
        visit = _visits.get(self.model)
        if visit is not None and visit.job != saved["id"]:
            visit = None
        # An env that this model has run the job in may have been changed by it, as in a curriculum.
        if visit is None or visit.env() is not self.model.env:
            changes = self._changed_arguments() or self._changed_behaviour()
            if changes:
                return changes
        if weights in (saved.get("weights"), _digest(saved_weights)) or (visit is not None and visit.weights == weights):
            return []
        return self._changed_start()

    def leave(self) -> None:
        if self.saved:
            _visits[self.model] = _Visit(
                self.saved["id"], weakref.ref(self.model.env), _digest(self.model.policy.state_dict())
            )

    # The env

    def _digests(self, job: str) -> dict[str, str]:
        """The name of each argument, by a checksum of its name and value."""
        return {keyed_digest(self.key, [job, name, value]): name for name, value in self.arguments.items()}

    def _changed_arguments(self) -> list[str]:
        earlier, now = set(self.saved["arguments"]), self._digests(self.saved["id"])
        if self.saved["key"] != keyed_digest(self.key, self.saved["id"]):
            if earlier or now:
                warnings.warn(
                    "This job was begun on another machine or by another user, so the arguments of its env cannot be "
                    "compared. If you have changed any, name another folder.",
                    stacklevel=2,
                )
            self.saved |= {"key": keyed_digest(self.key, self.saved["id"]), "arguments": sorted(now)}
            return []
        changes = [_what_differs(name) for digest, name in now.items() if digest not in earlier]
        if not changes and earlier != now.keys():
            return ["the env was another (it had more arguments)"]
        return changes

    def _changed_behaviour(self) -> list[str]:
        if "trace" not in self.saved or not probe.can_probe(self.model.env):
            return []
        if not self.saved["trace"]["repeats"]:
            warnings.warn(
                "The env does not repeat from a seed, so the checkpoint cannot tell it from another by how it behaves. "
                "If you have changed it, name another folder.",
                stacklevel=2,
            )
            return []
        step = probe.departure(self.model, self.saved["trace"])
        if step is None:
            return []
        return [
            f"the env was another (from the same seed and actions, it differs after {step} steps; "
            "if its constructor draws random numbers, seed those)"
        ]

    # The policy

    def _machine(self, job: str) -> str:
        """Where all of this is equal, a seeded script repeats to the last bit."""
        own = resources.files("sb3_hybrid_grpo").joinpath("version.txt").read_text()
        versions = [own, th.__version__, np.__version__]
        return keyed_digest(self.key, [job, platform.node(), th.get_num_threads(), versions])

    def _changed_start(self) -> list[str]:
        """The model has other weights than the job began with, or has now."""
        model, start = self.model, self.saved["start"]
        if model.imitation and start == "new":
            return [f"it began with no controller ({LEAVE_IT_OUT})"]
        if model.imitation and start == "clone" and (self._would_repeat() or self._acts_otherwise(model.imitation["match"])):
            return [f"it began with the clone of another controller ({LEAVE_IT_OUT})"]
        is_unchecked_clone = model.imitation and "clone" not in self.saved
        if start is not None and (model.num_timesteps or is_unchecked_clone):
            warnings.warn("The job began from other weights than this model's, and goes on from its own.", stacklevel=2)
        return []

    def _would_repeat(self) -> bool:
        """Whether the same controller would have given the very same clone."""
        model, saved = self.model, self.saved
        if model.seed is None or model.num_timesteps or model.device.type != "cpu":
            return False
        return saved["machine"] == self._machine(saved["id"]) and probe.follows_its_seed_alone(model, saved["trace"])

    def _acts_otherwise(self, match: float) -> bool:
        """In the states that the job's clone has learned. A short trace may stay at the setpoint, where all act alike."""
        if (clone := self.saved.get("clone")) is None:
            return False
        miss = 1 - min(match, clone["match"])  # Poor clones of one controller differ more.
        before, now = clone["actions"], probe.act(self.model, clone["states"], deterministic=True)
        if not isinstance(space := self.model.env.action_space, spaces.Box):
            return bool(np.mean(now != before) > MOST_DISAGREEMENT + miss)
        return bool(distance(now, before, space.low, space.high) > MOST_DISTANCE + np.sqrt(miss))


def _what_differs(name: str) -> str:
    return f"{name} differs" if name.startswith("the controller") else f"the env was another ({name} differs)"


def _digest(weights: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(weights.items()):
        if isinstance(tensor, th.Tensor):
            digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(th.uint8).numpy().data)
    return digest.hexdigest()


def _code_behind(controller: Any) -> str | None:
    """That of its module, without comments and layout."""
    found = import_object(controller) if isinstance(controller, str) else controller
    try:
        return ast.unparse(ast.parse(inspect.getsource(sys.modules[found.__module__])))
    except (AttributeError, KeyError, TypeError, OSError):  # It has no source.
        return None
