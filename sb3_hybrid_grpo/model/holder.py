"""The life of a model's collector: made for an env, opened for some options, closed, and replaced."""

from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.base import Collector, Host
from sb3_hybrid_grpo.options import Options


class CollectorHolder:
    def __init__(self) -> None:
        self.collector: Collector | None = None
        #: Whether the envs have been used for something else, so that the next rollout must begin with a reset.
        self.must_reset = False

    def open(self, kind: type[Collector], venv: VecEnv, options: Options, host: Host, will_reset: bool) -> Collector:
        """The collector that it has, with all its states, if that still fits. Otherwise a new one.

        :param will_reset: whether the caller resets the envs next
        """
        collector = self.collector
        if type(collector) is not kind or collector.venv is not venv or not collector.can_take(options) or will_reset:
            self.clear()
            collector = self.collector = kind(venv, options, host)
        if not collector.is_open or collector.options != options:
            self.close()
            collector.open(options, will_reset)
        self.must_reset = self.must_reset and not will_reset
        return collector

    def follow(self, venv: VecEnv | None) -> None:
        """A callback may have set another env, while the rollout went on with the old one."""
        self.must_reset |= self.collector is not None and self.collector.venv is not venv

    def close(self) -> None:
        """Undo what the collector did to the env."""
        if self.collector is not None and self.collector.is_open:
            self.collector.close()

    def start_over(self) -> None:
        self.clear()
        self.must_reset = True

    def clear(self) -> None:
        self.close()
        self.collector = None
