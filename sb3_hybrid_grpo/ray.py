"""``RayVecEnv``: envs on a Ray cluster. It needs the extra "ray"."""

import os
import pickle
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cloudpickle
import gymnasium as gym
from stable_baselines3.common import monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.subproc_vec_env import _worker

from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.errors import OptionError, WorkerError, needs_extra
from sb3_hybrid_grpo.vec.lost_workers import plain_step
from sb3_hybrid_grpo.vec.workers import ENTRY_POINT

with needs_extra("ray"):
    import ray

__all__ = ["RayVecEnv"]

# An env that is lost this often, with fewer calls than the second number in between each time, is given up.
MAX_LOSSES, STEADY_CALLS = 4, 200
# Calls of an env's methods that leave nothing to restore.
PASSING = (ENTRY_POINT, "action_masks", "render", "score_ahead")
MAX_HISTORY_BYTES = 2**24


def _answer(env: Any, message: bytes) -> Any:
    """As a SubprocVecEnv's worker does, by running that worker's loop for one message."""
    inbox, outbox = [pickle.loads(message)], [None]

    def recv() -> Any:
        if not inbox:
            raise EOFError
        return inbox.pop()

    pipe: Any = SimpleNamespace(recv=recv, send=outbox.append, close=lambda: None)
    _worker(pipe, pipe, SimpleNamespace(var=lambda: env))  # type: ignore[arg-type]
    return outbox[-1]


class _Host:
    """The actor. :param history: what the one before it was told, if it replaces one"""

    def __init__(self, make: bytes, history: list[bytes] | None) -> None:
        self.make, self.history, self.env = make, history, None

    def serve(self, message: bytes) -> bytes:
        if self.env is None:  # Not made in the constructor, where an error would pass for a crash.
            writer, kept = monitor.ResultsWriter, {} if self.history is None else {"override_existing": False}
            with overridden(monitor, ResultsWriter=lambda *args, **kwargs: writer(*args, **kwargs | kept)):
                env = pickle.loads(self.make)()
            for earlier in self.history or ():
                _answer(env, earlier)
            self.env = env
        return cloudpickle.dumps(_answer(self.env, message))


class _History:
    """What an env has been told, so that a new one can be told the same."""

    def __init__(self) -> None:
        self.messages: list[bytes] = []
        self.size, self.was_reset = 0, False
        self.gap = ""  # why a new env cannot be made the same

    def note(self, message: tuple[str, Any], reply: Any) -> None:
        command, data = message
        if command == "set_attr":
            self._keep(message)
        elif command == "reset" and (data[1] or not self.was_reset):  # Many envs answer nothing before their first reset.
            self.was_reset = True
            self._keep(("reset", (None, data[1])))
        elif command == "env_method" and data[0] not in PASSING:
            name, args, kwargs = data
            # A question is asked again, in case it counts. A command may do more than set something, such as save a file.
            if name in ("get_wrapper_attr", "has_wrapper_attr", "set_wrapper_attr") or not (args or kwargs or reply is None):
                self._keep(message)
            else:
                self.gap = f'env_method("{name}") was called on it, which may not be safe to repeat'

    def _keep(self, message: tuple[str, Any]) -> None:
        if not self.gap:
            self.messages.append(cloudpickle.dumps(message))
            self.size += len(self.messages[-1])
        if self.size > MAX_HISTORY_BYTES:
            self.messages, self.gap = [], f"over {MAX_HISTORY_BYTES >> 20} MB of calls were made to it, too many to keep"


class _Remote:
    """Stands for the pipe to a worker, and replaces an actor that is lost."""

    def __init__(self, index: int, actors: Any, make: Callable[[], gym.Env]) -> None:
        self.index, self.actors, self.make = index, actors, cloudpickle.dumps(make)
        self.actor, self.history = actors.remote(self.make, None), _History()
        self.restarts = self.losses = self.calls = 0
        self.observation: Any = None  # the latest
        self.is_cut = False  # whether the caller has yet to hear that its episode is gone

    def send(self, message: tuple[str, Any]) -> None:
        self.message = message
        sent: Any = ("reset", (None, {})) if self.is_cut and message[0] == "step" else message
        self.pending = self.actor.serve.remote(cloudpickle.dumps(sent))

    def recv(self) -> Any:
        try:
            reply = pickle.loads(ray.get(self.pending))
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError) as error:
            self._restart(error)
            return self.recv()
        self.calls += 1
        self.history.note(self.message, reply)
        if self.is_cut and self.message[0] == "step":
            reply = reply[0], 0.0, True, {"TimeLimit.truncated": True, "terminal_observation": self.observation}, reply[1]
        if self.message[0] in ("step", "reset"):
            self.observation, self.is_cut = reply[0], False
        return plain_step(reply) if self.message[0] == "step" else reply

    def _restart(self, error: Exception) -> None:
        self.losses, self.calls = 1 + self.losses * (self.calls < STEADY_CALLS), 0
        if self.losses >= MAX_LOSSES:
            raise WorkerError(f"The actor of env {self.index} was lost {self.losses} times in a row. {error}") from error
        if self.history.gap:
            raise WorkerError(
                f"The actor of env {self.index} was lost, and cannot be made again as it was: {self.history.gap}. "
                'What set_attr or env_method("set_wrapper_attr", name, value) has set would be restored. '
                "The last checkpoint is whole, and goes on with a new VecEnv."
            ) from error
        warnings.warn(
            f"The actor of env {self.index} was lost, so its episode is cut, and that env is made anew with what was set "
            "on it. HybridGRPO, GRPO and MaxRL drop the rollout.",
            stacklevel=2,
        )
        ray.kill(self.actor)
        self.actor, self.restarts, self.is_cut = self.actors.remote(self.make, self.history.messages), self.restarts + 1, True
        self.send(self.message)


class RayVecEnv(SubprocVecEnv):
    """A VecEnv with each env in a Ray actor, for any SB3 algorithm: ``make_vec_env(make, 64, vec_env_cls=RayVecEnv)``.

    It takes the Ray that this process has joined, else the cluster at ``RAY_ADDRESS``, and else starts a local one.
    Each node needs this package and the env's modules. An actor that is lost is made anew, with a warning.

    :param env_fns: each makes one env
    :param actor_options: Ray's, such as ``num_cpus=1``, for which actors wait until the cluster has room.
        By default they reserve nothing, and are spread over the nodes.
    """

    def __init__(self, env_fns: list[Callable[[], gym.Env]], **actor_options: Any) -> None:
        for option in ("max_restarts", "max_task_retries", "get_if_exists"):
            if actor_options.get(option):
                raise OptionError(f"Leave out {option}. RayVecEnv makes an actor for each env, and replaces one that is lost.")
        if not ray.is_initialized():
            # With no address, Ray would join the cluster that was last started on this machine, whoever owns it.
            ray.init(os.environ.get("RAY_ADDRESS") or "local", include_dashboard=False)
        actors = ray.remote(_Host).options(**{"num_cpus": 0, "scheduling_strategy": "SPREAD"} | actor_options)
        self.remotes: Any = [_Remote(index, actors, make) for index, make in enumerate(env_fns)]
        self.waiting = self.closed = False
        self.remotes[0].send(("get_spaces", None))
        VecEnv.__init__(self, len(env_fns), *self.remotes[0].recv())

    def close(self) -> None:
        if not self.closed and ray.is_initialized():
            closing = [remote.actor.serve.remote(cloudpickle.dumps(("close", None))) for remote in self.remotes]
            ray.wait(closing, num_returns=len(closing))
            for remote in self.remotes:
                ray.kill(remote.actor)
        self.closed = True
