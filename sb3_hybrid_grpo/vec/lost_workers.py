"""The pipes to a SubprocVecEnv's workers. A death becomes an error that names it, where SB3 gives an EOFError or waits."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.errors import WorkerError
from sb3_hybrid_grpo.vec.observations import as_number


def plain_step(reply: tuple[Any, ...]) -> tuple[Any, ...]:
    """SubprocVecEnv stacks rewards and flags as they come, and an env may give them as arrays of one element."""
    observation, reward, done, *infos = reply
    if not isinstance(reward, np.generic):
        with suppress(ValueError):  # To raise here would leave the other workers' replies in their pipes.
            reward = as_number(reward)
    return observation, reward, bool(done), *infos


class _Pipe:
    def __init__(self, venv: Any, index: int) -> None:
        self.venv, self.index, self.remotes, self.process = venv, index, venv.remotes, venv.processes[index]
        self.remote, self.command = venv.remotes[index], None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.remote, name)

    def send(self, message: Any) -> None:
        self.command = message[0]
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
            reply = self.remote.recv()
            return plain_step(reply) if self.command == "step" else reply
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
    if not vars(base).keys() >= {"processes", "remotes"}:
        yield
        return
    inner = base.step_wait

    def step_wait() -> Any:
        result = inner()
        as_number(result[1][0])  # It refuses a reward of several numbers.
        return result

    with overridden(base, remotes=[_Pipe(base, index) for index in range(base.num_envs)], step_wait=step_wait):
        yield
