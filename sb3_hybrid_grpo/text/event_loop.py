"""One event loop for all async reward functions of a process."""

import asyncio
import functools
import inspect
import os
import threading
from contextlib import suppress
from typing import Any


def awaited(result: Any) -> Any:
    """A function's result, which is waited for if the function was async."""
    if not inspect.isawaitable(result):
        return result

    async def wait() -> Any:
        return await result

    future = asyncio.run_coroutine_threadsafe(wait(), _loop_of(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C it would run on.


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """It lasts, since semaphores and HTTP sessions belong to one loop. It has its own thread, since a notebook's has a loop.

    :param process: a forked worker has lost its parent's thread, and needs another
    """
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # These stop a loop before it has told the caller of them.
                loop.run_forever()

    threading.Thread(target=run, name="async rewards", daemon=True).start()
    return loop
