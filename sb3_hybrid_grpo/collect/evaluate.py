"""Whole episodes of the deterministic policy, to be scored and not learned from.

As in ``evaluate_policy``, each env plays its share one after another. An episode that does not end leaves no score at all.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize, unwrap_vec_wrapper

from sb3_hybrid_grpo.collect.base import Step
from sb3_hybrid_grpo.collect.pool import Visit, frames_of, visits_of
from sb3_hybrid_grpo.collect.recorder import EpisodeRecorder, raw_endings
from sb3_hybrid_grpo.collect.returns import Returns
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.collect.starts import Starter
from sb3_hybrid_grpo.data import Episode, Scores
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.policies import env_actions
from sb3_hybrid_grpo.simulators.on_env import EnvSimulator
from sb3_hybrid_grpo.vec.masks import VecMasks, join
from sb3_hybrid_grpo.vec.observations import assign, map_arrays, take
from sb3_hybrid_grpo.vec.workers import PerEnv, is_reachable
from sb3_hybrid_grpo.vec.wrappers import Tally, is_time_limit, layers, monitor_of, observers_bypassed, overridden

# Array code takes no longer for this many episodes than for a few.
ARRAY_EPISODES = 100


class _Beside(ExitStack):
    """Keeps an evaluation out of what one env's wrappers record."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__()
        self.env = env

    def time_limit(self) -> int:
        return max([vars(layer)["_max_episode_steps"] for layer in layers(self.env) if is_time_limit(layer)], default=0)

    def open(self, cut: int | None) -> None:
        self.enter_context(observers_bypassed(self.env, (monitor := monitor_of(self.env)) and Tally(monitor)))
        if cut is not None:
            (starter := Starter(self.env)).install(cut)
            self.callback(starter.remove)


class _Sheet:
    """The scores so far, and how many more each player owes."""

    def __init__(self, venv: VecEnv, episodes: int, players: int, longest: int) -> None:
        self.owed, self.waited = (episodes + np.arange(players)[::-1]) // players, np.zeros(players, int)
        self.longest = max(longest, *PerEnv(venv, _Beside).call("time_limit") if is_reachable(venv) else [0])
        self.rows: list[tuple[float, float]] = []

    def add(self, player: int, score: float, length: float) -> None:
        if self.owed[player]:
            self.rows.append((score, length))
            self.owed[player] -= 1
            self.waited[player] = 0

    def goes_on(self) -> bool:
        return bool(self.owed.any() and self.waited[self.owed > 0].max() < self.longest)

    def scores(self, steps: int) -> Scores:
        return Scores(*np.reshape([] if self.owed.any() else self.rows, (-1, 2)).T, steps)  # type: ignore[call-arg]


def _act(learner: Learner, observations: Any) -> np.ndarray:
    sampler = learner.distribution(observations)
    return env_actions(learner.policy, sampler.squash(sampler.mode()))


def simulated_episodes(
    runner: Runner, starts: list[Visit], learner: Learner, episodes: int, longest: int, rng: np.random.Generator
) -> tuple[Scores, list[Visit]]:
    """In branches that begin with a reset, so the real envs go on as if nothing had happened.

    :return: the scores, and the states in which the branches ended
    """
    simulator, view = runner.episodic, runner.view
    assert simulator is not None
    on_env, by_sums = isinstance(simulator, EnvSimulator), is_vecenv_wrapped(runner.venv, VecMonitor)
    episodes = episodes if on_env else max(episodes, ARRAY_EPISODES)
    first, players = int(rng.integers(len(starts))), min(len(starts), episodes) if on_env else episodes
    roots = [starts[(first + place) % len(starts)] for place in range(players)]
    sheet, sums, replayed = _Sheet(runner.venv, episodes, players, longest), np.zeros((players, 2)), simulator.replayed_steps

    def play(running: np.ndarray) -> int:
        frames, steps = view.next_frames(frames_of(roots).select(running), simulator.restart(running), restarted=True), 0
        while len(running) and sheet.goes_on():
            raw, rewards, terminated, truncated = simulator.step(running, _act(learner, view.show(frames)))
            steps += len(running) if on_env else players
            sheet.waited[running] += 1
            sums[running, 0] += rewards
            sums[running, 1] += 1
            if (ended := terminated | truncated).any():
                for player, info in zip(running[ended], simulator.infos(running[ended]), strict=True):
                    if info is None or by_sums:
                        sheet.add(player, *sums[player])
                    elif info["episode"] is not None:
                        sheet.add(player, info["episode"]["r"], info["episode"]["l"])
                sums[running[ended]], owing = 0, sheet.owed[running] > 0
                running, frames, raw, ended = running[owing], frames.select(owing), take(raw, owing), ended[owing]
                if ended.any():
                    assign(raw := map_arrays(np.array, raw), ended, simulator.restart(running[ended]))
            frames = view.next_frames(frames, raw, restarted=ended)
        return steps

    def play_all() -> tuple[int, list[Visit]]:
        simulator.start([root.state for root in roots], 1, rng)
        return sum(map(play, runner.turns(players))), visits_of(simulator.tips(np.arange(players)), frames_of(roots))

    steps, tips = runner.run(play_all)
    steps += simulator.replayed_steps - replayed
    simulator.replayed_steps = replayed  # No budget pays for an evaluation.
    return sheet.scores(steps), tips


def real_episodes(
    venv: VecEnv,
    learner: Learner,
    episodes: int,
    longest: int,
    masked: bool,
    cut: int | None = None,
    judge: Callable[[Episode], float] | None = None,
) -> Scores:
    """On the training envs, which must be reset afterwards.

    :param cut: the length at which an episode counts as ended
    :param judge: gives an episode's score, in place of its return
    """
    sheet, returns, steps = _Sheet(venv, episodes, venv.num_envs, max(longest, cut or 0)), Returns(venv), 0
    read_masks = VecMasks(venv) if masked else None
    with ExitStack() as stack:
        if is_reachable(venv):
            stack.callback((helpers := PerEnv(venv, _Beside)).clean_up, "close")
            helpers.call("open", cut)
        for wrapper, quiet in (
            (unwrap_vec_normalize(venv), {"training": False}),
            (unwrap_vec_wrapper(venv, VecMonitor), {"results_writer": None}),
        ):
            stack.enter_context(overridden(wrapper, **quiet)) if wrapper is not None else None
        stack.enter_context(raw_endings(venv))
        observations: Any = venv.reset()
        recorder = EpisodeRecorder(venv)
        returns.begin(slice(None))
        while sheet.goes_on():
            masks = read_masks and read_masks(f"At step {steps // venv.num_envs} of an evaluation")
            before, actions = map_arrays(np.array, observations), _act(learner, join(observations, masks))  # type: ignore[arg-type]
            observations, rewards, dones, infos = venv.step(actions)
            rewards, steps = rewards.reshape(venv.num_envs), steps + venv.num_envs
            sheet.waited += 1
            if judge is None:
                ended = returns.add(rewards, dones, infos)
            else:
                played = recorder.add(Step(before, actions, rewards, dones, infos, observations))
                ended = {env: (judge(episode), len(episode.rewards)) for env, episode, _ in played}
            for env, row in ended.items():
                sheet.add(env, *row)
    return sheet.scores(steps)
