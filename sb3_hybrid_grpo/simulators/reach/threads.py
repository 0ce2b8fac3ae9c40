"""What the user's code in other threads holds. A restore would wipe what they add to it, and they would see branches."""

import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from sb3_hybrid_grpo.common.installed import is_librarys, is_users
from sb3_hybrid_grpo.common.threads import overlapping
from sb3_hybrid_grpo.simulators.reach.objects import is_variable, reachable
from sb3_hybrid_grpo.simulators.snapshots.catalog import module_of

# The main thread, in one of these, starts or waits for the one that trains.
WAITING = {"join", "result", "as_completed", "shutdown", "start", "submit"}
# Their frames hold the user's code that is to run next.
SCHEDULERS = ("threading", "sched", "asyncio", "concurrent")


def _is_a_librarys(item: Any) -> bool:
    """Through these, a notebook's own threads would reach everything."""
    module = module_of(item if isinstance(item, FunctionType) else type(item))
    return module.split(".")[0] not in sys.stdlib_module_names and is_librarys(module)


@overlapping
@contextmanager
def _without_collections() -> Iterator[None]:
    """Before Python 3.12 a collection may start while a frame is read, and let its thread run on and overwrite it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def held_by_other_threads() -> dict[int, Any]:
    """By id. Runs of this package take turns, and do not count."""
    with _without_collections():
        running, scheduled = _variables_of_other_threads()
    held = reachable(tuple(running), ()) + reachable(tuple(scheduled), (), barred=_is_a_librarys)
    return {id(item): item for item in held if is_variable(item)}


def _variables_of_other_threads() -> tuple[list[Any], list[Any]]:
    """:return: those of the user's code, and those of schedulers"""
    running, scheduled, frames = list[Any](), list[Any](), sys._current_frames()
    for thread in threading.enumerate():
        stack = [frame for frame, _ in traceback.walk_stack(frames[thread.ident])] if thread.ident in frames else []
        places = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in stack]
        waits = any(module.startswith(("threading", "concurrent")) and name in WAITING for module, name in places)
        if (waits and thread is threading.main_thread()) or any(module.startswith("sb3_hybrid_grpo.") for module, _ in places):
            continue
        for frame, (module, _) in zip(stack, places, strict=True):
            if is_users(module):
                running += [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
            elif module.startswith(SCHEDULERS):
                scheduled += frame.f_locals.values()
    return running, scheduled
