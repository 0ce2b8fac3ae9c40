"""Turning the death of a SubprocVecEnv's worker into an error that names it. SB3 gives a bare EOFError, or waits for ever."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.errors import WorkerError


class _Pipe:
    def __init__(self, venv: Any, index: int) -> None:
        self.venv, self.index, self.remotes, self.process = venv, index, venv.remotes, venv.processes[index]
        self.remote = venv.remotes[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.remote, name)

    def send(self, message: Any) -> None:
        try:
            self.remote.send(message)
        except ConnectionError as error:
            raise self._lost() from error

    def recv(self) -> Any:
        with suppress(EOFError, ConnectionError):
            # Another process may hold the pipe's far end open.
            while not self.remote.poll(1):
                if not self.process.is_alive():
                    raise EOFError
            return self.remote.recv()
        raise self._lost()

    def _lost(self) -> WorkerError:
        """The others are told to close their envs, which the VecEnv's ``close`` could no longer do."""
        self.venv.closed = True
        for remote in self.remotes:
            with suppress(OSError):
                remote.send(("close", None))
        self.process.join(1)
        code = self.process.exitcode or 0
        how = (
            f"was killed by signal {-code}, as after a crash or for lack of memory" if code < 0 else f"ended with code {code}"
        )
        return WorkerError(
            f"Worker {self.index} (process {self.process.pid}) {how}. Any error of its own is printed above. "
            "The last checkpoint is whole, and goes on with a new VecEnv."
        )


@contextmanager
def watching_workers(venv: VecEnv) -> Iterator[None]:
    base = venv.unwrapped
    watched = vars(base).keys() >= {"processes", "remotes"}
    with overridden(base, **{"remotes": [_Pipe(base, index) for index in range(base.num_envs)]} if watched else {}):
        yield
