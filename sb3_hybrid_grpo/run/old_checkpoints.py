"""The jobs of checkpoint formats 1 and 2. They held the arguments of ``gym.make``, which are compared and then dropped."""

import json
import zlib
from typing import Any

from sb3_hybrid_grpo.common.tokens import without_tokens
from sb3_hybrid_grpo.run.arguments import TEMPORARY


def upgraded_job(header: dict[str, Any]) -> dict[str, Any]:
    job = dict(without_tokens(header["job"]))
    job["env"] = sorted({_without_arguments(each) for each in job["env"]})
    job["imitate"], job["controller"] = job.get("controller"), None  # An entry's controller was cloned.
    if header["format_version"] == 1:  # It took a default clip_range for a given one, and chose estimators by other options.
        del job["clip_range"]
        if job.get("learn_from", "") is None:
            del job["learn_from"]
    return job


def _without_arguments(env: str) -> str:
    return json.dumps([part for part in json.loads(env) if isinstance(part, str)]) if env.startswith("[") else env


def changed_arguments(header: dict[str, Any], arguments: dict[str, Any]) -> list[str]:
    """Of the numbers and the text that the first env was made with.

    :param arguments: from ``read_arguments``
    """
    envs = [json.loads(each) for each in header["job"]["env"] if each.startswith("[")]
    stored = [part for env in envs for part in env if isinstance(part, dict)]
    now = {path.rpartition(".")[2]: value for path, value in arguments.items()}  # The env's come after its wrappers'.
    changes = []
    for name, value in now.items():
        earlier = [each[name] for each in stored if isinstance(each.get(name), int | float | str)]
        if earlier and not any(_is_stored_as(value, each) for each in earlier):
            changes.append(f"the env was another (its argument {name} differs)")
    return changes


def _is_stored_as(value: Any, stored: Any) -> bool:
    if isinstance(value, str):  # Format 2 had a CRC of it.
        return TEMPORARY in value or stored in (value, f"#{zlib.crc32(value.encode()):08x}")
    return value == stored or not isinstance(value, int | float)
