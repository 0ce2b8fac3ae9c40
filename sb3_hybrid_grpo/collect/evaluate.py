"""Whole episodes, to be scored and not learned from.

As in ``evaluate_policy``, each env plays its share one after another. An episode that does not end leaves no score at all.
"""

import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize, unwrap_vec_wrapper

from sb3_hybrid_grpo.collect.base import read_signal
from sb3_hybrid_grpo.collect.playing import Move, play, policy_actor
from sb3_hybrid_grpo.collect.pool import Visit, frames_of, visits_of
from sb3_hybrid_grpo.collect.recorder import EpisodeRecorder, raw_endings
from sb3_hybrid_grpo.collect.returns import Returns
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.collect.starts import Starter
from sb3_hybrid_grpo.collect.stepping import RealEnvs
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.data import Episode, Scores
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.workers import PerEnv, is_reachable, time_limit_of
from sb3_hybrid_grpo.vec.wrappers import Tally, monitor_of, observers_bypassed

# Array code takes no longer for this many episodes than for a few.
ARRAY_EPISODES = 100

#: Chooses actions for what the envs show, as they take them.
Player = Callable[[RealEnvs], np.ndarray]


class Scoring(NamedTuple):
    """What counts of an episode."""

    cut: int | None = None  # the length at which it counts as ended
    judge: Callable[[Episode], float] | None = None  # gives its score, in place of its return
    costs: tuple[str, ...] = ()  # the keys of ``info`` that are summed


class _Unrecorded(ExitStack):
    """Keeps an evaluation out of what one env's wrappers record."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__()
        self.env = env

    def open(self, cut: int | None) -> None:
        self.enter_context(observers_bypassed(self.env, (monitor := monitor_of(self.env)) and Tally(monitor)))
        if cut is not None:
            (starter := Starter(self.env)).install(cut)
            self.callback(starter.remove)


class _Sheet:
    """The score, the length and the costs of each episode so far, and how many more each player owes."""

    def __init__(self, venv: VecEnv, episodes: int, players: int, longest: int, costs: int) -> None:
        self.width = 2 + costs
        self.owed, self.waited = (episodes + np.arange(players)[::-1]) // players, np.zeros(players, int)
        self.longest = max(longest, time_limit_of(venv))
        self.rows: list[list[tuple[float, ...]]] = [[] for _ in range(players)]

    def add(self, player: int, *row: float) -> None:
        if self.owed[player]:
            self.rows[player].append(row)
            self.owed[player] -= 1
            self.waited[player] = 0

    def goes_on(self) -> bool:
        return bool(self.owed.any() and self.waited[self.owed > 0].max() < self.longest)

    def scores(self, steps: int) -> Scores:
        rows = [] if self.owed.any() else [row for own in self.rows for row in own]
        table = np.reshape(rows, (-1, self.width))
        return Scores(table[:, 0], table[:, 1], steps, table[:, 2:])


def simulated_episodes(
    runner: Runner,
    starts: list[Visit],
    learner: Learner,
    episodes: int,
    longest: int,
    costs: tuple[str, ...],
    rng: np.random.Generator,
) -> tuple[Scores, list[Visit]]:
    """In branches that begin with a reset, so the real envs go on as if nothing had happened.

    :return: the scores, and the states in which the branches ended
    """
    simulator, by_sums = runner.simulator, is_vecenv_wrapped(runner.venv, VecMonitor)
    episodes = episodes if simulator.uses_the_envs else max(episodes, ARRAY_EPISODES)
    first, players = int(rng.integers(len(starts))), min(len(starts), episodes) if simulator.uses_the_envs else episodes
    roots = [starts[(first + place) % len(starts)] for place in range(players)]
    sheet, before = _Sheet(runner.venv, episodes, players, longest, len(costs)), runner.steps_taken
    sums = np.zeros((players, sheet.width))

    def see(move: Move) -> np.ndarray:
        sheet.waited[move.running] += 1
        columns = [move.rewards, np.ones(len(move.running)), *(move.signals[key] for key in costs)]
        sums[move.running] += np.column_stack(columns)
        if len(ended := move.running[move.ended]):
            for player, info in zip(ended, simulator.monitor_infos(ended), strict=True):
                if info is None or by_sums:
                    sheet.add(player, *sums[player])
                elif info["episode"] is not None:
                    sheet.add(player, info["episode"]["r"], info["episode"]["l"], *sums[player, 2:])
            sums[ended] = 0
        return (sheet.owed[move.running] > 0) & sheet.goes_on()

    def play_all() -> list[Visit]:
        simulator.start([root.state for root in roots], 1, rng)
        list(play(runner, policy_actor(learner), frames_of(roots), sys.maxsize, see, fresh=True))
        return visits_of(simulator.tips(np.arange(players)), frames_of(roots))

    try:
        end_states, steps = runner.run(play_all), runner.steps_taken - before
    finally:
        runner.uncounted += runner.steps_taken - before  # They are no part of a rollout.
    if not simulator.uses_the_envs:  # An array takes as long as its longest episode.
        steps = players * int(max([sheet.waited.max(), *(length for own in sheet.rows for _, length, *_ in own)]))
    return sheet.scores(steps), end_states


@contextmanager
def unrecorded(venv: VecEnv, cut: int | None = None) -> Iterator[None]:
    """In here, steps reach no Monitor's file and none of VecNormalize's statistics."""
    with ExitStack() as stack:
        batched, normalizer, monitor = batched_of(venv), unwrap_vec_normalize(venv), unwrap_vec_wrapper(venv, VecMonitor)
        if is_reachable(venv):
            helpers = PerEnv(venv, _Unrecorded)
            stack.callback(helpers.clean_up, "close")
            helpers.call("open", cut)
        elif batched and cut:
            stack.enter_context(overridden(batched, waves=(cut, lambda: batched.reset_all(batched._seeds[0]))))
        if normalizer is not None:
            stack.enter_context(overridden(normalizer, training=False))
        if monitor is not None:
            stack.enter_context(overridden(monitor, results_writer=None))
        yield


def seed_alike(venv: VecEnv, seed: int) -> None:
    """At the next reset all envs take this one seed, if they can be seeded one by one."""
    batched = batched_of(venv)
    if batched is not None and batched.has_own_envs:
        batched._seeds[0] = [seed] * venv.num_envs  # type: ignore[call-overload]
    elif is_reachable(venv):
        venv.unwrapped._seeds = [seed] * venv.num_envs
    else:
        venv.seed(seed)


def _fill(sheet: _Sheet, envs: RealEnvs, player: Player, scoring: Scoring) -> None:
    venv, judge = envs.venv, scoring.judge
    returns, recorder, costs = Returns(venv), EpisodeRecorder(venv), np.zeros((venv.num_envs, len(scoring.costs)))
    returns.begin(slice(None))
    with raw_endings(venv):
        while sheet.goes_on():
            step = envs.step(player(envs))
            sheet.waited += 1
            for column, key in enumerate(scoring.costs):
                costs[:, column] += read_signal(venv, step.infos, key)
            if judge is None:
                ended = returns.add(step.rewards, step.dones, step.infos)
            else:
                ended = {env: (judge(episode), len(episode.rewards)) for env, episode, _ in recorder.add(step)}
            for env, row in ended.items():
                sheet.add(env, *row, *costs[env])
                costs[env] = 0


def whole_episodes(envs: RealEnvs, player: Player, episodes: int, longest: int, scoring: Scoring = Scoring()) -> Scores:  # noqa: B008
    """The scores of the first env come first, and so on.

    :param envs: just reset
    :param longest: the steps after which an episode is given up
    """
    sheet = _Sheet(envs.venv, episodes, envs.venv.num_envs, max(longest, scoring.cut or 0), len(scoring.costs))
    _fill(sheet, envs, player, scoring)
    return sheet.scores(envs.steps * envs.venv.num_envs)


def one_episode_each(
    envs: RealEnvs, player: Player, longest: int, scoring: Scoring, *giving_up: type[Exception]
) -> np.ndarray:
    """A row for each env, with its score and its costs. The score of an episode that does not end is −inf.

    :param giving_up: what the player may raise to end it
    """
    size, costs = envs.venv.num_envs, len(scoring.costs)
    sheet = _Sheet(envs.venv, size, size, max(longest, scoring.cut or 0), costs)
    with suppress(*giving_up):
        _fill(sheet, envs, player, scoring)
    return np.delete([rows[0] if rows else (-np.inf, *[0] * (1 + costs)) for rows in sheet.rows], 1, axis=1)


def likeliest_actions(learner: Learner, envs: RealEnvs) -> np.ndarray:
    _, actions = policy_actor(learner)(envs.steps, np.arange(envs.venv.num_envs), envs.inputs)
    return actions


def timed_steps(venv: VecEnv, learner: Learner, masked: bool) -> Generator[float, None, None]:
    """The seconds of each step of the training envs, for one env and without the policy. They must be reset afterwards."""
    with unrecorded(venv):
        envs = RealEnvs(venv, masked, "timing the env")
        while True:
            actions = likeliest_actions(learner, envs)
            started = time.perf_counter()
            envs.step(actions)
            yield (time.perf_counter() - started) / venv.num_envs


def real_episodes(venv: VecEnv, learner: Learner, episodes: int, longest: int, masked: bool, scoring: Scoring) -> Scores:
    """Of the deterministic policy, on the training envs, which must be reset afterwards."""
    with unrecorded(venv, scoring.cut):
        envs = RealEnvs(venv, masked, "an evaluation")
        return whole_episodes(envs, partial(likeliest_actions, learner), episodes, longest, scoring)
