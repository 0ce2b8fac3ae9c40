"""Keeping the branches of one env from acting on the world outside it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import gymnasium as gym

from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.simulators.harm.effects import Watch, unwatched
from sb3_hybrid_grpo.simulators.harm.outlets import held_by_other_threads, is_outlet, reachable
from sb3_hybrid_grpo.simulators.harm.silence import gates
from sb3_hybrid_grpo.simulators.snapshots.env_state import EnvState
from sb3_hybrid_grpo.simulators.snapshots.own_state import keeps_own_state
from sb3_hybrid_grpo.vec.wrappers import is_observer, layers


class _Watched(gym.Wrapper):
    """What lies under an observer."""

    def __init__(self, env: gym.Env, watch: Watch) -> None:
        super().__init__(env)
        vars(self).update(step=partial(watch.noting, env.step), reset=partial(watch.noting, env.reset))


class Guard:
    """:param enforced: False, for a user who has named a simulator, stops nothing"""

    def __init__(self, state: EnvState, enforced: bool) -> None:
        self.state, self.watch = state, Watch(state.name) if enforced else None
        self._observers: list[Any] = [layer for layer in layers(state.layers[0]) if is_observer(layer)]
        self._own_state = any(map(keeps_own_state, state.layers))

    def outlet(self) -> str:
        """What the env holds that leads out of it, if anything, as words to follow "it"."""
        state, elsewhere = self.state, held_by_other_threads()
        roots = [*state.layers, *(value for _, value in state.outside.values() + state.outside.borrowed)]
        for item in reachable(roots, state.skip):
            if is_outlet(item, self._own_state):
                return f"could write to {state.describe(item)}"
            if elsewhere and id(item) in elsewhere:
                return f"shares {state.describe(item)} with another thread"
        return ""

    def refuse(self, effect: str) -> None:
        """:raises Harmful: for this effect, or for any that was seen before"""
        if self.watch is not None:
            self.watch.effect = self.watch.effect or effect
            self.watch.require_harmless()

    def real(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Take a real step or reset, and note what it does that a branch would do too."""
        if self.watch is None:
            return function(*args, **kwargs)
        with ExitStack() as stack:
            stack.enter_context(gates(muted=False))
            stack.enter_context(self.watch.ready(self.state.outside.writers, counting=self.state.core.render_mode != "human"))
            for layer in reversed(self._observers):
                methods = {name: partial(unwatched, getattr(layer, name)) for name in ("step", "reset")}
                stack.enter_context(overridden(layer, env=_Watched(layer.env, self.watch), **methods))
            return self.watch.noting(function, *args, **kwargs)

    def ready(self) -> AbstractContextManager[None]:
        """Around all calls of ``simulated``. It first looks at what the env holds now."""
        if self.watch is None:
            return nullcontext()
        self.refuse(self.outlet())
        return self.watch.ready(self.state.outside.writers)

    def simulated(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run the env away from its real trajectory."""
        return function(*args) if self.watch is None else self.watch.stopping(function, *args)
