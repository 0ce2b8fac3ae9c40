"""Where runs happen: in local processes, or on a Ray cluster. Each gives the outcomes as they come, failures included."""

import contextlib
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any

import cloudpickle
import loky
import psutil

from sb3_hybrid_grpo.compare.fingerprint import read_sources
from sb3_hybrid_grpo.compare.jobs import Job
from sb3_hybrid_grpo.compare.training import train
from sb3_hybrid_grpo.errors import OptionError, needs_extra

Outcomes = Generator[tuple[Job, dict[str, Any]], None, None]
# After its process has died, a run starts again this many times.
RETRIES = 2


def _attempt(pickled_job: bytes) -> dict[str, Any]:
    """Only plain data goes back, so that no error of the user's has to be unpickled."""
    try:
        return train(pickle.loads(pickled_job))
    except (Exception, SystemExit) as error:
        return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}


def _attempt_afresh(pickled_job: bytes, sources: dict[str, bytes]) -> dict[str, Any]:
    """Imports the user's modules anew, or a run would inherit their globals from the one before it."""
    packages = {path.removesuffix(".py").partition("/")[0] for path in sources}
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
    warnings.filterwarnings("ignore", ".*Overriding environment")
    return _attempt(pickled_job)


def _died(error: BaseException) -> dict[str, Any]:
    return {
        "error": f"Its process died, {RETRIES + 1} times over. It may have crashed or run out of memory.",
        "traceback": str(error),
    }


def _end_with(parent: int) -> None:
    """A comparison that is killed must not leave its workers training."""

    def watch(process: psutil.Process) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, args=(psutil.Process(parent),), daemon=True).start()


def run_locally(jobs: Sequence[Job], processes: int) -> Outcomes:
    waiting = [(job, RETRIES) for job in reversed(jobs)]
    # A pool for each process, since a process that dies takes its whole pool with it.
    idle: list[Any] = []
    busy: dict[Future, tuple[Any, Job, int]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < processes:
                pool = idle.pop() if idle else loky.ProcessPoolExecutor(1, initializer=_end_with, initargs=(os.getpid(),))
                job, retries = waiting.pop()
                busy[pool.submit(_attempt_afresh, cloudpickle.dumps(job), job.sources)] = pool, job, retries
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                pool, job, retries = busy.pop(future)
                if (error := future.exception()) is None:
                    idle.append(pool)
                    yield job, future.result()
                    continue
                pool.shutdown()
                if retries:
                    waiting.append((job, retries - 1))
                else:
                    yield job, _died(error)
    finally:
        for pool in [*idle, *(pool for pool, _, _ in busy.values())]:
            pool.shutdown(kill_workers=True)


def _attempt_elsewhere(pickled_job: bytes, sources: dict[str, bytes]) -> dict[str, Any]:
    """The node's own copy of the user's modules is better if it is the same, for it has their data files beside it."""
    with tempfile.TemporaryDirectory() as folder:
        if read_sources(path.removesuffix(".py").replace("/", ".") for path in sources) != sources:
            for path, text in sources.items():
                Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, path).write_bytes(text)
            sys.path.insert(0, folder)
        return _attempt(pickled_job)


def run_on_ray(jobs: Sequence[Job], address: str) -> Outcomes:
    with needs_extra("ray"):
        import ray

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(address)
            except (ConnectionError, ValueError) as error:
                raise OptionError(f"There is no Ray cluster at {address}: {error}") from error
            stack.callback(ray.shutdown)
        elif address not in ("auto", joined := ray.get_runtime_context().gcs_address):
            raise OptionError(f'This process has joined the Ray cluster at {joined}, not {address}. Pass "auto" to use it.')
        # A new process for each run, or it would keep the modules of an earlier one.
        # With any retries of its own, Ray would start a task that it killed for memory again without end.
        task = ray.remote(num_cpus=1, max_retries=0, max_calls=1)(_attempt_elsewhere)
        busy = {task.remote(cloudpickle.dumps(job), job.sources): (job, RETRIES) for job in jobs}
        stack.callback(lambda: [ray.cancel(reference, force=True) for reference in busy])
        while busy:
            (reference,), _ = ray.wait(list(busy))
            job, retries = busy.pop(reference)
            try:
                outcome = ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                outcome = {"error": f"The node could not start it: {error.cause}", "traceback": str(error)}
            except ray.exceptions.RayError as error:
                if retries:
                    busy[task.remote(cloudpickle.dumps(job), job.sources)] = job, retries - 1
                    continue
                outcome = _died(error)
            yield job, outcome
