"""Finished runs, kept so that a benchmark can be stopped and resumed."""

import hashlib
import json
from functools import cache, wraps
from pathlib import Path
from threading import Lock

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.common.files import atomic_write
from sb3_hybrid_grpo.compare.fingerprint import fingerprint

FOLDER = Path("runs/bench")
# A fingerprint parses code, and Python 3.11 can fail when two threads do that at once.
PARSING = Lock()


def cached(function):
    """For arguments and results that JSON can hold. The key has the code too, since many settings are constants in it."""
    code = cache(lambda: fingerprint({"module": function.__globals__["__spec__"].name}, HybridGRPO)[0])

    @wraps(function)
    def lookup(*args, **kwargs):
        with PARSING:
            key = json.dumps([code(), function.__qualname__, args, kwargs], sort_keys=True)
        if not (path := FOLDER / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.json").exists():
            record = json.dumps({"arguments": [args, kwargs], "result": function(*args, **kwargs)})
            with atomic_write(path) as file:
                file.write(record.encode())
        return json.loads(path.read_bytes())["result"]

    return lookup
