"""Keeping what branches do from showing: in logs, on the screen and in files."""

import io
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any


@contextmanager
def _muted(file: Any) -> Iterator[None]:
    """By its descriptor, since a ``csv.writer`` or a library holds on to the file's own ``write``."""
    descriptor = file.fileno()
    file.flush()
    original = os.dup(descriptor)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        if not file.closed:
            file.flush()
            os.dup2(original, descriptor)
        os.close(original)


@contextmanager
def silence(held: Iterable[Any]) -> Iterator[None]:
    """Drop log records, prints, and what is written to those of the ``held`` objects that are write-only files."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        stack.enter_context(redirect_stdout(io.StringIO()))
        for file in held:
            if isinstance(file, io.IOBase) and not file.closed and not file.readable():
                with suppress(io.UnsupportedOperation):  # A notebook's output has no descriptor.
                    stack.enter_context(_muted(file))
        yield
