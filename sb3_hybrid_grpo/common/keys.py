"""Checksums that give nothing away. A plain or a salted one confirms a guess of a password or a PIN; these need a key."""

import hmac
import json
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any


def key_in(folder: Path) -> bytes:
    """The random key that a folder keeps, in a file that only its owner can read. The first call makes it."""
    path = folder / ".key"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".key", delete=False) as file:
            file.write(secrets.token_bytes(32))
        try:
            with suppress(FileExistsError):  # Of jobs that start together, all take the key of the first.
                os.link(file.name, path)
            os.unlink(file.name)
        except OSError:  # The file system has no links.
            os.replace(file.name, path)
    return path.read_bytes()


def users_key() -> bytes:
    """One that lies apart from all results. Where the user has no folder for it, it is new each time."""
    try:
        return key_in(Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "sb3_hybrid_grpo"))
    except (OSError, RuntimeError):
        return secrets.token_bytes(32)


def keyed_digest(key: bytes, value: Any) -> str:
    """:param value: anything that JSON can hold"""
    return hmac.new(key, json.dumps(value, sort_keys=True).encode(), "sha256").hexdigest()[:20]
