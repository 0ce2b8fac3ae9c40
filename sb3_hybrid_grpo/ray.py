"""``RayVecEnv``: envs on a Ray cluster. It needs the extra "ray"."""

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
from sb3_hybrid_grpo.errors import WorkerError, needs_extra

with needs_extra("ray"):
    import ray

__all__ = ["RayVecEnv"]

# An env that is lost this often, with fewer calls than the second number in between each time, is given up.
MAX_LOSSES, STEADY_CALLS = 4, 200


class _Host:
    """The actor. It answers as a SubprocVecEnv's worker does, by running that worker's loop for one message at a time."""

    def __init__(self, make: bytes, is_restart: bool) -> None:
        self.make, self.is_restart, self.env = make, is_restart, None

    def _env(self) -> Any:
        """Not made in the constructor, where an error would pass for a crash."""
        if self.env is None:
            writer, kept = monitor.ResultsWriter, {"override_existing": False} if self.is_restart else {}
            with overridden(monitor, ResultsWriter=lambda *args, **kwargs: writer(*args, **kwargs | kept)):
                self.env = pickle.loads(self.make)()
        return self.env

    def serve(self, message: bytes) -> bytes:
        inbox, outbox = [pickle.loads(message)], [None]

        def recv() -> Any:
            if not inbox:
                raise EOFError
            return inbox.pop()

        pipe: Any = SimpleNamespace(recv=recv, send=outbox.append, close=lambda: None)
        _worker(pipe, pipe, SimpleNamespace(var=self._env))  # type: ignore[arg-type]
        return cloudpickle.dumps(outbox[-1])


class _Remote:
    """Stands for the pipe to a worker, and replaces an actor that is lost."""

    def __init__(self, index: int, actors: Any, make: Callable[[], gym.Env]) -> None:
        self.index, self.actors, self.make = index, actors, cloudpickle.dumps(make)
        self.actor = actors.remote(self.make, False)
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
        if self.is_cut and self.message[0] == "step":
            reply = reply[0], 0.0, True, {"TimeLimit.truncated": True, "terminal_observation": self.observation}, reply[1]
        if self.message[0] in ("step", "reset"):
            self.observation, self.is_cut = reply[0], False
        return reply

    def _restart(self, error: Exception) -> None:
        self.losses, self.calls = 1 + self.losses * (self.calls < STEADY_CALLS), 0
        if self.losses >= MAX_LOSSES:
            raise WorkerError(f"The actor of env {self.index} was lost {self.losses} times in a row. {error}") from error
        warnings.warn(
            f"The actor of env {self.index} was lost, so its episode is cut, and that env is made anew as it first was. "
            "HybridGRPO, GRPO and MaxRL drop the rollout.",
            stacklevel=2,
        )
        ray.kill(self.actor)
        self.actor, self.restarts, self.is_cut = self.actors.remote(self.make, True), self.restarts + 1, True
        if self.message[0] not in ("step", "reset"):  # Many envs answer nothing before their first reset.
            self.actor.serve.remote(cloudpickle.dumps(("reset", (None, {}))))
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
        if not ray.is_initialized():
            ray.init(include_dashboard=False)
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
