"""Files that are whole or not there, and folders that one process has to itself."""

import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sb3_hybrid_grpo.errors import OptionError


@contextmanager
def atomic_write(path: Path) -> Iterator[io.BufferedWriter]:
    """Write beside ``path`` and rename at the end, so that a failure leaves the earlier file as it was."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, what: str) -> Iterator[None]:
    """Keep other processes out of a folder. The system frees the lock if this one dies.

    :param what: the kind of work that is done there, for the message
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise OptionError(f"Another {what} is running in {folder}. Wait for it to end, or name another folder.") from None
    except OSError as error:
        raise OptionError(f"{folder} cannot be written to: {error.strerror}.") from error
    with held:
        yield
