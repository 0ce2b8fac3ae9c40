"""Branching an env through its own ``step``: from snapshots, or by replay."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.common.signals import deferred
from sb3_hybrid_grpo.simulators.base import Disturbed, Simulator, StartOver, Transitions, Verdict
from sb3_hybrid_grpo.simulators.brancher import Brancher, BranchSteps, Kept
from sb3_hybrid_grpo.simulators.chooser import SimulatorName
from sb3_hybrid_grpo.vec.infos import Signals
from sb3_hybrid_grpo.vec.observations import Observations, concatenate, map_arrays, take
from sb3_hybrid_grpo.vec.workers import PerEnv, vec_env_name


class Handle:
    """Stands for a state that stays beside its env, and releases it when dropped."""

    __slots__ = ("env_index", "key", "nbytes", "prefix", "released")

    def __init__(self, env_index: int, kept: Kept, released: list[int]) -> None:
        self.env_index, self.released = env_index, released
        self.key, self.nbytes, self.prefix = kept

    def __del__(self) -> None:
        self.released.append(self.key)


class EnvSimulator(Simulator):
    """Attach it before the envs are reset. The first ``snapshot`` tries each env out, and chooses its backend."""

    uses_the_envs = True

    def __init__(
        self, venv: VecEnv, requested: SimulatorName, masked: bool = False, signal_keys: tuple[str, ...] = ()
    ) -> None:
        self._name = vec_env_name(venv)
        self._envs = PerEnv(venv, partial(Brancher, requested=requested, masked=masked, signal_keys=signal_keys))
        self._released: list[list[int]] = [[] for _ in range(venv.num_envs)]
        self._verdicts: list[Verdict] = []
        self._settled, self._requested, self._is_inspected = False, requested, False
        self._real_steps, self._is_marked = 0, False
        for cause in dict.fromkeys(filter(None, self._envs.call("inspect", False))):
            warnings.warn(f'Under simulator="{requested}", {self._name} is branched although {cause}.', stacklevel=2)

    @property
    def method(self) -> str:
        return " and ".join(dict.fromkeys(verdict.method for verdict in self._verdicts))

    @property
    def can_restart(self) -> bool:
        return not any(verdict.obstacle for verdict in self._verdicts)

    @property
    def verdict(self) -> Verdict:
        return super().verdict._replace(obstacle=max(verdict.obstacle for verdict in self._verdicts))

    def attach(self, venv: VecEnv) -> None:
        self._envs.call("open")

    def detach(self) -> None:
        self._envs.clean_up("close")

    def _inspect_again(self) -> None:
        """The user may have given an env a file since. All envs are read before any of them takes a step."""
        if self._requested == "auto" and not self._is_inspected:
            self._envs.call("inspect", True)
        self._is_inspected = True

    def _choose(self) -> None:
        self._inspect_again()
        verdicts, self._is_inspected = self._envs.call("choose"), False
        if None in verdicts:
            raise StartOver
        self._settled, known, self._verdicts = True, self._verdicts, verdicts
        # The least sure of the envs speaks for all.
        least = min(verdicts, key=lambda verdict: [None, False, True].index(verdict.exact))
        self.exact, self.reason = least.exact, least.reason
        self.one_at_a_time = any(verdict.replays for verdict in verdicts)
        if self.one_at_a_time and known and not any(verdict.replays for verdict in known):
            warnings.warn(f"A rollout was dropped, and {self._name} is now replayed, because {least.reason}.", stacklevel=2)
        if least.exact is None and least not in known:
            warnings.warn(f"Branches of {self._name} may be wrong: {least.reason}.", stacklevel=2)
        if least.obstacle and least not in known:
            warnings.warn(
                f"Branches cannot restart {self._name}, because {least.obstacle}. They start from real states "
                "and stop at the end of the episode, so a run sees fewer episodes.",
                stacklevel=2,
            )

    def snapshot(self, observations: Observations) -> Sequence[Any]:
        self._is_inspected = False
        if not self._settled:
            self._choose()
        released = {index: ([keys.pop() for _ in range(len(keys))],) for index, keys in enumerate(self._released)}
        replies, self._is_marked = self._envs.call_each("snapshot", released), True
        return [Handle(index, kept, self._released[index]) for index, kept in enumerate(replies)]

    def steps_to(self, state: Handle) -> int:
        return state.prefix

    def after_real_step(self) -> None:
        if self.has_callback and not self._is_marked:  # Each call is a round trip to every worker.
            self._envs.call("mark_unchanged")
        self._real_steps, self._is_marked = self._real_steps + 1, False

    def changed(self, thorough: bool) -> bool:
        self._is_inspected = False
        return any(self._envs.call("changed", thorough))

    def start(self, states: Sequence[Any], group_size: int, rng: np.random.Generator) -> None:
        self._inspect_again()
        self._owners = np.repeat([state.env_index for state in states], group_size)
        keys = np.repeat([state.key for state in states], group_size).tolist()
        seeds = rng.integers(2**62, size=len(states)).repeat(group_size).tolist()
        work = {}
        for index in range(len(self._released)):
            own = np.flatnonzero(self._owners == index).tolist()
            roots, own_seeds = {each: keys[each] for each in own}, {each: seeds[each] for each in own}
            work[index] = roots, own_seeds, int(rng.integers(2**63)), self._real_steps
        self._envs.call_each("start", work)

    def _spread(self, method: str, branches: np.ndarray, *columns: np.ndarray, common: tuple[Any, ...] = ()) -> list[Any]:
        """Call the owners of these branches, each with its own rows of ``columns``, and then the ``common`` arguments."""
        owners = self._owners[branches]
        rows = {index: np.flatnonzero(owners == index) for index in sorted(set(owners.tolist()))}
        work = {
            index: (branches[each].tolist(), *(column[each] for column in columns), *common) for index, each in rows.items()
        }
        return self._envs.call_each(method, work)

    def _gathered(self, branches: np.ndarray, parts: Sequence[Any]) -> Any:
        """From a list or a batch for each owner to one with a row for each of the branches."""
        if len(parts) == 1:
            return parts[0]
        order = self._owners[branches].argsort(kind="stable").argsort()
        if isinstance(parts[0], list):
            rows = [row for part in parts for row in part]
            return [rows[place] for place in order]
        return take(concatenate(parts), order)

    def step(self, branches: np.ndarray, actions: np.ndarray) -> Transitions:
        replies = self._spread("step", branches, actions)
        *transitions, self._signals = [self._gathered(branches, parts) for parts in zip(*replies, strict=True)]
        return Transitions(*transitions)

    def last_signals(self) -> Signals:
        return self._signals

    def restart(self, branches: np.ndarray) -> Observations:
        return self._gathered(branches, self._spread("restart", branches))

    def monitor_infos(self, branches: np.ndarray) -> Sequence[dict[str, Any] | None]:
        return self._gathered(branches, self._spread("monitor_infos", branches))

    def tips(self, branches: np.ndarray) -> Sequence[Any]:
        return self._handles(branches, self._spread("tips", branches))

    def _handles(self, branches: np.ndarray, replies: Sequence[list[Kept]]) -> list[Handle]:
        """:param replies: owner by owner"""
        owners, kept = self._owners[branches].tolist(), self._gathered(branches, replies)
        return [Handle(owner, each, self._released[owner]) for owner, each in zip(owners, kept, strict=True)]

    def unroll(
        self, actor: Any, starts: np.ndarray, masks: np.ndarray, noise: np.ndarray, end_states: np.ndarray
    ) -> tuple[BranchSteps, Sequence[Any]]:
        """One restore for each branch, in place of a restore and a save for each step. See ``Brancher.unroll``.

        :param noise: shape (H, branches, ...)
        """
        everyone = np.arange(len(starts))
        replies = self._spread("unroll", everyone, starts, masks, noise.swapaxes(0, 1), common=(actor, end_states.tolist()))
        played, kept = zip(*replies, strict=True)
        fields = [self._gathered(everyone, parts) for parts in zip(*played, strict=True)]
        played = BranchSteps(*[map_arrays(lambda array: array.swapaxes(0, 1), field) for field in fields])
        return played, self._handles(end_states, kept)

    def stop(self) -> None:
        with deferred():
            replies = self._envs.clean_up("stop")
        self.replayed_steps += sum(steps for steps, *_ in replies)
        self._settled = all(settled for _, settled, _ in replies)
        if troubles := [trouble for *_, trouble in replies if trouble is not None]:
            # This one leaves its env intact, so it must not hide another env's trouble.
            raise min(troubles, key=lambda trouble: type(trouble) is Disturbed)
