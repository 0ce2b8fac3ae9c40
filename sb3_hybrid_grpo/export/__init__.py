"""``model.export``: ``decision.py`` describes the computation once, and each writer renders that."""

import os
import sys
from pathlib import Path
from typing import Any

from sb3_hybrid_grpo.common.files import atomic_write
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.export import to_c, to_onnx, to_python
from sb3_hybrid_grpo.export.decision import Decision
from sb3_hybrid_grpo.export.header import MARK

WRITERS = {".onnx": to_onnx.render, ".c": to_c.render, ".py": to_python.render}


def _is_users_code(path: Path) -> bool:
    """The script that trains a pump, or the module of its env, may well be called pump.py too."""
    if not path.is_file() or MARK.encode() in path.read_bytes().partition(b"\n")[0]:
        return False
    files = (str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    return path.resolve() in (Path(file).resolve() for file in files if file.endswith(path.name))


def export(model: Any, path: str | os.PathLike[str]) -> None:
    path = Path(path)
    if path.suffix not in WRITERS:
        raise OptionError(f"The suffix says what to export, and {path.name!r} has none of {', '.join(WRITERS)}.")
    if _is_users_code(path):
        raise OptionError(
            f"{path} is a part of the program that is running, and an export would replace it. Name another file."
        )
    content = WRITERS[path.suffix](Decision(model), path.stem)
    with atomic_write(path) as file:
        file.write(content)
