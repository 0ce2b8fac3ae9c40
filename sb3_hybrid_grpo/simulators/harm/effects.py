"""Seeing an env act on the world outside it: by Python's audit events, and by the system's count of a thread's writes."""

import ctypes
import gc
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from sb3_hybrid_grpo.errors import Harmful

WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# They fire before the deed, so a branch can be stopped in time.
EVENTS = {
    event: deed
    for deed, events in {
        "opens {} for writing": "open",
        "opens the database {}": "sqlite3.connect",
        "changes {}": "os.mkdir os.remove os.rename os.rmdir os.truncate os.link os.symlink os.chmod os.utime",
        "starts or signals a process": "subprocess.Popen os.system os.exec os.fork os.posix_spawn os.spawn os.kill",
        "starts a thread": "Thread.start",
        "changes the process's folder or variables": "os.chdir os.putenv os.unsetenv",
        "sends a message": "socket.connect socket.bind socket.sendto socket.sendmsg http.client.send syslog.syslog",
    }.items()
    for event in events.split()
}
# Linux alone has it. It sees what compiled code writes, but only afterwards.
COUNTERS = "/proc/thread-self/io"


class _Here(threading.local):
    watch: "Watch | None" = None
    collected: "Watch | None" = None


_here = _Here()


class Stopped(BaseException):
    """Raised inside the env's code, where no ``except Exception`` may swallow it."""


class Watch:
    """Watches one env. Within ``ready``, call its code through ``noting`` or ``stopping``."""

    def __init__(self, name: str) -> None:
        self.name = name
        #: The first that was seen, as words to follow "it".
        self.effect = ""
        self._counters: int | None = None
        self._writes: bytes | None = None
        self._stops = False
        _listen()

    def require_harmless(self) -> None:
        if self.effect:
            raise Harmful(f"{self.name} is not branched, because it {self.effect}, and no branch could take that back.")

    @contextmanager
    def ready(self, writers: Iterable[tuple[dict[str, Any], str]], counting: bool = True) -> Iterator[None]:
        """:param writers: functions of libraries that may write from compiled code, which raises no event"""
        with ExitStack() as stack:
            stack.callback(setattr, threading.Thread, "start", start := threading.Thread.start)
            threading.Thread.start = lambda self: _announce("Thread.start") or start(self)  # type: ignore[method-assign]
            for namespace, name in writers:
                stack.callback(namespace.__setitem__, name, namespace[name])
                namespace[name] = _Writer(namespace[name])
            if counting and os.path.exists(COUNTERS):
                self._counters = os.open(COUNTERS, os.O_RDONLY)
                stack.callback(setattr, self, "_counters", None)
                stack.callback(os.close, self._counters)
            yield

    def noting(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For real steps, which do what they will."""
        outer = _turn_to(self)
        try:
            return function(*args, **kwargs)
        finally:
            _turn_to(outer)

    def stopping(self, function: Callable[..., Any], *args: Any) -> Any:
        """For all others. :raises Harmful: if the env had an effect, or was about to"""
        known, self._stops = self.effect, True
        try:
            result = self.noting(function, *args)
        except Stopped:
            result, known = None, ""
        finally:
            self._stops = False
        if not known:
            self.require_harmless()
        return result

    def _count(self) -> bytes | None:
        if self._counters is None:
            return None
        _libc().fflush(None)  # Or C's buffers would put the write off.
        return os.pread(self._counters, 200, 0).split()[7]

    def _pause(self) -> None:
        if self._writes is not None and self._count() != self._writes and not self.effect:
            self.effect = "writes to a file or a pipe" + self._stops * ", as it has just done in a branch"

    def _hear(self, event: str, subject: Any = None, mode: Any = None, flags: Any = 0, *_: Any) -> None:
        if event == "open" and (not flags & WRITES or subject == os.devnull):
            return
        if "__pycache__" in str(subject) or _is_pythons_own():
            self._writes = None
            return
        path = os.fsdecode(subject) if isinstance(subject, str | bytes | os.PathLike) else "a file or a pipe"
        self.effect = self.effect or EVENTS[event].format(path)
        if self._stops:
            raise Stopped


def _turn_to(watch: Watch | None) -> Watch | None:
    """:return: the watch that was on"""
    if (earlier := _here.watch) is not None:
        earlier._pause()
    if watch is not None:
        watch._writes = watch._count()
    _here.watch = watch
    return earlier


def _announce(event: str, arguments: tuple[Any, ...] = ()) -> Any:
    if event in EVENTS and _here.watch is not None:
        _here.watch._hear(event, *arguments)


def _is_path(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(re.search(r"[/\\]|\.[a-zA-Z]\w*$", value)))


class _Writer:
    """Stands for a library's function or class, and announces the path that it is called with."""

    def __init__(self, writer: Any) -> None:
        self.__wrapped__ = writer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if path := next(filter(_is_path, [*args, *kwargs.values()]), None):
            _announce("open", (path, "w", WRITES))
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __instancecheck__(self, item: Any) -> bool:
        return isinstance(item, self.__wrapped__)


def stop_if_written() -> None:
    """Call it now and then within ``stopping``, so that compiled code does not write on and on."""
    if (watch := _here.watch) is not None:
        _turn_to(watch)
        if watch.effect:
            raise Stopped


def unwatched(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call what no branch will, such as a Monitor or a log handler."""
    watch = _turn_to(None)
    try:
        return function(*args, **kwargs)
    finally:
        _turn_to(watch)


def _is_pythons_own() -> bool:
    """Whether an import or a signal handler is under way. Neither is the env's doing."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    frame: Any = sys._getframe()
    while frame.f_code is not Watch.noting.__code__:
        if frame.f_code in handlers or frame.f_code.co_name == "_find_and_load":
            return True
        frame = frame.f_back
    return False


@cache
def _libc() -> Any:
    return ctypes.PyDLL(None)


@cache
def _listen() -> None:
    def collecting(phase: str, info: Any) -> None:
        """The collector closes and deletes other people's files."""
        if phase == "start":
            _here.collected = _turn_to(None)
        else:
            _turn_to(_here.collected)

    sys.addaudithook(_announce)
    gc.callbacks.append(collecting)
