"""What a comparison's files say of a run. What the user's envs, wrappers and functions hold may be secret, and stays out."""

import re
from typing import Any

from sb3_hybrid_grpo.common.keys import keyed_digest
from sb3_hybrid_grpo.common.tokens import without_tokens
from sb3_hybrid_grpo.compare.jobs import Job
from sb3_hybrid_grpo.run.job import plain

PUBLIC = ("algo", "eval_episodes", "curve_episodes", "stochastic", "versions", "other_versions")
# The keys of an entry that name classes, each perhaps with a dict of its arguments.
CLASSES = ("env_wrapper", "vec_env_wrapper", "callback")


def shown_settings(job: Job) -> dict[str, Any]:
    entry = {name: plain(value) for name, value in without_tokens(job.entry).items()}
    for name in entry.keys() & CLASSES:
        entry[name] = _class_names(entry[name])
    if entry.get("env_kwargs"):
        entry["env_kwargs"] = _hidden(job.settings["entry"]["env_kwargs"], job.key)
    return {"env": {"id": job.spec.id}, "entry": entry, **{name: job.settings[name] for name in PUBLIC}}


def shown_error(text: str) -> str:
    """Gymnasium lists an env's arguments in an error of its constructor."""
    return re.sub(r"(from the environment creator for \S+) with kwargs .*", r"\1", text)


def _class_names(value: Any) -> Any:
    if isinstance(value, list):
        return [_class_names(each) for each in value]
    return next(iter(value), None) if isinstance(value, dict) else value


def _hidden(arguments: dict[str, Any], key: bytes) -> dict[str, Any]:
    """One checksum for all values, by which a report tells whether its variants had the same env."""
    own = {name: value for name, value in arguments.items() if name != "max_episode_steps"}
    return arguments | dict.fromkeys(own, f"#{keyed_digest(key, own)[:6]}")
