"""One budget for tuning, correcting and the verdict. Tuning keeps the steps for as long as it gains."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypedDict

import numpy as np

from sb3_hybrid_grpo.control.loop import Control, Values
from sb3_hybrid_grpo.control.tuning import Replay, Tuner, new_tuning
from sb3_hybrid_grpo.control.verdict import CHALLENGER, SHARE_FOR_ENOUGH, Verdict, new_verdict, verdict_steps
from sb3_hybrid_grpo.maths.evidence import excess, likely_excess
from sb3_hybrid_grpo.maths.limits import aims

TUNING, CORRECTING = "tuning", "correcting"
# A stint ends in a look at what it has made. Correcting's has this share of the run, and tuning's a group for each constant.
CORRECTING_SHARE, LEAST_GROUPS = 0.25, 3
# CMA-ES wanders before it gains, so it has so many stints. It goes on while the latest makes this share of all its gain.
LEAST_STINTS, STILL_GAINING = 2, 0.25
# But after those, and this share of the run, the correction has more to gain.
TUNING_SHARE = 0.3
# All looks play the same seeds. They take this share of the run each, within these numbers of episodes.
LOOK_SHARE, LEAST_LOOK, MOST_LOOK = 0.02, 2, 10
# Plainly better is better in this share of the episodes, or by this share of a limit.
PLAIN_SHARE, PLAIN_EXCESS = 0.7, 0.2
# The weight of the latest episode in the usual length.
LENGTH_RATE = 0.25
# Those that confirm a target.
CONFIRMING_EPISODES = 20


class Candidate(TypedDict):
    values: Values
    weights: dict[str, np.ndarray] | None  # of the correction, if there is one


UNCHANGED = Candidate(values={}, weights=None)


class OutOfSteps(Exception):
    """The budget has ended in an episode."""


class Host(Protocol):
    """What the search asks of the model. Results have a row for each env, with its episode's return and costs."""

    control: Control
    n_envs: int
    limits: dict[str, float]

    @property
    def rng(self) -> np.random.Generator: ...

    @property
    def steps(self) -> int:
        """All simulator steps so far."""

    def steps_left(self, with_overdraft: bool = False) -> float: ...

    def play(self, candidate: Candidate, seed: int) -> np.ndarray:
        """Each env has another seed."""

    def play_group(self, members: list[Values], seed: int) -> np.ndarray:
        """Each env has other constants."""

    def replay(self) -> Replay: ...

    def rollout_steps(self, episode: float) -> float: ...

    def correct(self, values: Values, remaining: float) -> None:
        """Train on one rollout. :param remaining: from 1 to 0, for the schedules"""

    def weights(self) -> dict[str, np.ndarray]: ...

    def report(self, scalars: dict[str, float]) -> None:
        """Log these. It is a good moment for a checkpoint too."""

    def announce(self, verdict: Verdict) -> None:
        """Before its winner becomes the incumbent."""


@dataclass
class Progress:
    """Plain data."""

    look_seed: int
    judged_at: int  # the step of the last verdict
    look_episodes: int = 0
    #: The usual length of the incumbent's episodes, and that of the latest ones if those are longer.
    first_episode: float = 0.0
    episode: float = 0.0
    #: The best candidate of all looks, and its results there. The first look is at the incumbent.
    leader: Candidate | None = None
    best: np.ndarray | None = None
    baseline: np.ndarray | None = None
    method: str = ""
    stint_from: int = 0
    #: By how much each stint of tuning has moved the leader's return. It falls only where a limit is better kept.
    gains: list[float] = field(default_factory=list)
    tuning: dict[str, Any] | None = None
    correcting_from: int | None = None  # in this call of learn
    #: One that is under way, with its "challenger" and the steps that it has "left".
    verdict: dict[str, Any] | None = None


class Search:
    """:param state: plain data: the "incumbent" and its "costs", what a run is "trying", and the search's "progress"
    :param steps_before: those of the runs that this one continues
    """

    def __init__(self, host: Host, state: dict[str, Any], steps_before: int, target_return: float | None) -> None:
        self.host, self.state, self.steps_before, self.target_return = host, state, steps_before, target_return
        self.limits = np.array([*host.limits.values()])
        self.progress = Progress(**state.get("progress") or {"look_seed": int(host.rng.integers(2**30)), "judged_at": 0})
        state["progress"] = vars(self.progress)
        self.methods = [TUNING] * bool(host.control.start) + [CORRECTING] * bool(host.control.correction.size)
        self.has_reached_target = self.had_no_challenger = False
        #: The last one of this run.
        self.verdict: Verdict | None = None

    def run(self) -> None:
        with suppress(OutOfSteps):
            if self.progress.leader is None:
                self._begin()
            if self.progress.verdict is not None:
                self._judge()
            self._learn()
            steps = self._reserved()
            if steps:
                self._open_verdict(steps)
            if self.progress.verdict is not None:
                self._judge()

    # The budget

    def _run_steps(self) -> float:
        return self.host.steps + self.host.steps_left()

    @contextmanager
    def _timing_episodes(self) -> Iterator[None]:
        """Where a better controller lasts longer, its verdict needs more steps."""
        progress, before = self.progress, self.host.steps
        yield
        length = (self.host.steps - before) / self.host.n_envs
        progress.episode = max(progress.episode + LENGTH_RATE * (length - progress.episode), progress.first_episode)

    def _reserved(self) -> int:
        """For the verdict. Once a run in pieces has a result, it waits until the next verdict costs little."""
        span = self._run_steps() - self.progress.judged_at
        steps = verdict_steps(span, self.progress.episode, self.host.n_envs)
        can_wait = self.steps_before and not is_same(self.state["incumbent"], UNCHANGED)
        return 0 if can_wait and steps > SHARE_FOR_ENOUGH * span else steps

    def _look_steps(self) -> float:
        return self.progress.look_episodes * self.progress.episode

    def _free(self) -> float:
        """The steps that are left for learning."""
        reserved = self._reserved()
        return self.host.steps_left() - (reserved + self._look_steps() if reserved else 0)

    def _stint_steps(self) -> float:
        progress = self.progress
        if progress.method == CORRECTING:
            steps = CORRECTING_SHARE * self._run_steps()
        else:
            steps = max(len(self.tuner.bounds), LEAST_GROUPS) * self.tuner.size * progress.episode
        return max(steps, 4 * self._look_steps())

    # Learning

    def _begin(self) -> None:
        progress, host, incumbent = self.progress, self.host, self.state["incumbent"]
        progress.judged_at = before = host.steps
        first = host.play(incumbent, progress.look_seed)
        progress.episode = (host.steps - before) / host.n_envs
        affordable = np.clip(LOOK_SHARE * self._run_steps() / progress.episode, LEAST_LOOK, MOST_LOOK)
        progress.look_episodes = host.n_envs * math.ceil(int(affordable) / host.n_envs)
        progress.best = progress.baseline = self._play(incumbent, progress.look_seed, progress.look_episodes, first)
        progress.episode = progress.first_episode = (host.steps - before) / progress.look_episodes
        progress.leader, progress.method, progress.stint_from = incumbent, self.methods[0], host.steps
        self.state["costs"] = dict(zip(host.limits, progress.best[:, 1:].mean(axis=0).tolist(), strict=True))
        self._report_look(progress.best)

    def _learn(self) -> None:
        progress, host = self.progress, self.host
        while not self.has_reached_target:
            is_due = host.steps - progress.stint_from >= self._stint_steps()
            # A run in pieces will go on, however little of this piece is left.
            if is_due and self._free() >= self._look_steps() + (0 if self.steps_before else self._stint_steps() / 2):
                self._look()
                if progress.method != self.methods[-1] and tuning_is_done(progress.gains, host.steps / self._run_steps()):
                    self._turn_to_correcting()
            elif progress.method == TUNING and self._free() >= progress.episode * host.n_envs:
                self._tune()
            elif progress.method == CORRECTING and self._free() >= host.rollout_steps(progress.episode):
                self._correct()
            else:
                return

    @cached_property
    def tuner(self) -> Tuner:
        progress, host = self.progress, self.host
        if progress.tuning is None:
            progress.tuning = new_tuning(host.control, self.state["incumbent"]["values"], host.replay())
        return Tuner(progress.tuning, host.control, host.n_envs, self.limits)

    def _tune(self) -> None:
        members, seed = self.tuner.next_members(self.host.rng)
        with self._timing_episodes():
            results = self.host.play_group(members, seed)
        if self.tuner.add(results):
            values = self.tuner.result() or {}
            self.state["trying"] = {"values": values, "is_corrected": False}
            self.host.report({f"tune/{name}": numbers[0] for name, numbers in values.items() if len(numbers) == 1})

    def _correct(self) -> None:
        progress, host, free = self.progress, self.host, self._free()
        assert progress.leader is not None
        if progress.correcting_from is None:
            progress.correcting_from = host.steps
        self.state["trying"] = {"values": progress.leader["values"], "is_corrected": True}
        host.correct(progress.leader["values"], free / (free + host.steps - progress.correcting_from))

    # Looks

    def _latest(self) -> Candidate | None:
        """What the present stint has made, if anything."""
        progress = self.progress
        assert progress.leader is not None
        if self.host.steps == progress.stint_from:
            return None
        if progress.method == CORRECTING:
            return Candidate(values=progress.leader["values"], weights=self.host.weights())
        values = self.tuner.result()
        return None if values is None else Candidate(values=values, weights=None)

    def _play(self, candidate: Candidate, seed: int, episodes: int, played: np.ndarray | None = None) -> np.ndarray:
        rows = [] if played is None else list(played)
        while len(rows) < episodes:
            with self._timing_episodes():
                rows += list(self.host.play(candidate, seed + len(rows)))
        return np.array(rows[:episodes])

    def _standing(self, results: np.ndarray) -> tuple[float, float]:
        """The higher the better: by the limits first, and by the return second."""
        mean = float(results[:, 0].mean())
        return -likely_excess(results[:, 1:], self.limits) if math.isfinite(mean) else -math.inf, mean

    def _look(self) -> None:
        progress, latest = self.progress, self._latest()
        assert progress.best is not None
        before = self._standing(progress.best)
        if latest is not None:
            results = self._play(latest, progress.look_seed, progress.look_episodes)
            if self._standing(results) > before:
                progress.leader, progress.best = latest, results
            self._report_look(results)
            self._check_target(latest, results)
        if progress.method == TUNING:
            progress.gains.append(abs(self._standing(progress.best)[1] - before[1]))
        progress.stint_from = self.host.steps

    def _report_look(self, results: np.ndarray) -> None:
        assert self.progress.baseline is not None
        means = results.mean(axis=0)
        scalars = {"eval/policy_mean_reward": means[0], "eval/controller_mean_reward": self.progress.baseline[:, 0].mean()}
        self.host.report(
            scalars | {f"limits/{name}/policy_cost": cost for name, cost in zip(self.host.limits, means[1:], strict=True)}
        )

    def _check_target(self, candidate: Candidate, results: np.ndarray) -> None:
        if self.target_return is None or self._standing(results) < (0, self.target_return):
            return
        if self._free() >= CONFIRMING_EPISODES * self.progress.episode:
            fresh = self._play(candidate, int(self.host.rng.integers(2**30)), CONFIRMING_EPISODES)
            if self._standing(fresh) >= (0, self.target_return):
                self.progress.leader, self.progress.best, self.has_reached_target = candidate, results, True

    # The verdict

    def _turn_to_correcting(self) -> None:
        """The constants have a verdict of their own first. So a correction has to beat them, and cannot lose them."""
        progress, host = self.progress, self.host
        assert progress.leader is not None
        progress.method, steps = CORRECTING, verdict_steps(host.steps - progress.judged_at, progress.episode, host.n_envs)
        if 0 < steps <= self._free() and not is_same(progress.leader, self.state["incumbent"]):
            self._challenge(progress.leader, steps)
            self._judge()

    def _challenge(self, challenger: Candidate, steps: float) -> None:
        self.progress.verdict = new_verdict(int(self.host.rng.integers(2**30))) | {"challenger": challenger, "left": steps}

    def _open_verdict(self, steps: int) -> None:
        progress, incumbent = self.progress, self.state["incumbent"]
        assert progress.leader is not None and progress.best is not None
        challenger, has_leader = self._latest(), not is_same(progress.leader, incumbent)
        if challenger is None:
            challenger = progress.leader
        elif has_leader and self.host.steps_left(with_overdraft=True) >= steps + self._look_steps():
            results = self._play(challenger, progress.look_seed, progress.look_episodes)
            self._report_look(results)
            adds_network = progress.leader["weights"] is None and challenger["weights"] is not None
            is_needless = adds_network and self._standing(results) <= self._standing(progress.best)
            if is_needless or gives_way(results, progress.best, self.limits):
                challenger = progress.leader
        self.had_no_challenger = is_same(challenger, incumbent)
        if not self.had_no_challenger:
            self._challenge(challenger, max(steps, 0 if self.has_reached_target else self.host.steps_left()))

    def _judge(self) -> None:
        progress, host = self.progress, self.host
        assert progress.verdict is not None
        state, wave = progress.verdict, progress.episode * host.n_envs
        sides, verdict = (self.state["incumbent"], state["challenger"]), Verdict(state, host.limits)
        while not verdict.is_settled and not (verdict.is_even and state["left"] < 2 * wave and verdict.can_tell):
            if verdict.can_tell and host.steps_left() < wave:
                break
            if host.steps_left(with_overdraft=True) < progress.first_episode * host.n_envs:
                raise OutOfSteps  # The next call of learn goes on with it.
            before = host.steps
            try:
                verdict.play_next(lambda side, seed: host.play(sides[side], seed))
            except OutOfSteps:
                if not verdict.can_tell:
                    raise
                break
            state["left"] -= host.steps - before
        host.announce(verdict)
        if verdict.winner == CHALLENGER:
            self.state["incumbent"] = state["challenger"]
        self.state["costs"] = verdict.winners_costs()
        self.verdict, progress.verdict, progress.judged_at = verdict, None, host.steps


def is_same(one: Candidate, other: Candidate) -> bool:
    weights, others = one["weights"] or {}, other["weights"] or {}
    if one["values"] != other["values"] or weights.keys() != others.keys():
        return False
    return all(np.array_equal(weights[name], others[name]) for name in weights)


def gives_way(latest: np.ndarray, leader: np.ndarray, limits: np.ndarray) -> bool:
    """Whether the leader goes into the verdict. The latest has learned for longer, so the leader must be plainly better.

    It was picked on these very episodes, which flatter its costs too. So those must be well inside the limits.
    """
    if not np.isfinite(latest).all():
        return True
    if likely_excess(leader[:, 1:], aims(leader[:, 1:], limits)):
        return bool(excess(latest[:, 1:].mean(axis=0), limits) > PLAIN_EXCESS + excess(leader[:, 1:].mean(axis=0), limits))
    return bool(
        excess(latest[:, 1:].mean(axis=0), limits) > PLAIN_EXCESS or (latest[:, 0] < leader[:, 0]).mean() > PLAIN_SHARE
    )


def tuning_is_done(gains: list[float], spent: float) -> bool:
    """:param gains: those of its stints
    :param spent: the share of the run
    """
    return len(gains) >= LEAST_STINTS and (gains[-1] <= STILL_GAINING * sum(gains) or spent >= TUNING_SHARE)
