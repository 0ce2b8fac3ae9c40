"""Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def handled(number: signal.Signals, handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread gets signals, and a handler that was set from C could not be put back."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(number) is None:
        yield
        return
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


@contextmanager
def deferred() -> Iterator[None]:
    """Either signal takes effect at the end."""
    caught: list[int] = []
    try:
        with ExitStack() as stack:
            for each in (signal.SIGINT, signal.SIGTERM):
                stack.enter_context(handled(each, lambda number, frame: caught.append(number)))
            yield
    finally:
        if caught:
            signal.raise_signal(caught[0])
