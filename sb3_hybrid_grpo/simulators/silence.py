"""Dropping what an env prints and logs in branches."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sb3_hybrid_grpo.common.threads import TURN


class _Here(threading.local):
    muted = False


_here = _Here()


def _gated(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: None if _here.muted else function(*args)


class _Stream:
    def __init__(self, stream: Any) -> None:
        self.stream, self.write, self.flush = stream, _gated(stream.write), _gated(stream.flush)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def muted() -> Iterator[None]:
    """For this thread. Others print and log as ever."""
    with TURN:
        handle, was_muted = logging.Logger.handle, _here.muted
        streams = {name: _Stream(stream) for name in ("stdout", "stderr") if (stream := getattr(sys, name))}
        try:
            _here.muted, logging.Logger.handle = True, _gated(handle)  # type: ignore[method-assign]
            vars(sys).update(streams)
            yield
        finally:
            vars(sys).update({name: gate.stream for name, gate in streams.items() if getattr(sys, name) is gate})
            _here.muted, logging.Logger.handle = was_muted, handle  # type: ignore[method-assign]
