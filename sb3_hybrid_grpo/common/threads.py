"""What runs in several threads of one process must agree on."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

#: Held while an env of this process is away from its real state. It shares globals, generators and streams with all others.
TURN = threading.RLock()
if hasattr(os, "register_at_fork"):  # A worker may be forked while another thread holds it.
    os.register_at_fork(after_in_child=TURN._at_fork_reinit)  # type: ignore[attr-defined]


def overlapping(setting: Callable[[], AbstractContextManager[object]]) -> Callable[[], AbstractContextManager[None]]:
    """For a setting of the whole process: the first thread to enter makes it, and the last to leave undoes it."""
    lock, stack, inside = threading.Lock(), ExitStack(), [0]

    @contextmanager
    def shared() -> Iterator[None]:
        with lock:
            if not inside[0]:
                stack.enter_context(setting())
            inside[0] += 1
        try:
            yield
        finally:
            with lock:
                inside[0] -= 1
                if not inside[0]:
                    stack.close()

    return shared
