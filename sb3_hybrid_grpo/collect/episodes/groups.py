"""The rollout of GRPO and MaxRL: groups of whole episodes from one reset seed.

Each env plays its own groups, one episode after another, so any number of envs will do, and they may differ.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_hybrid_grpo.buffer import require_memory
from sb3_hybrid_grpo.collect.base import Collector, Host, Step
from sb3_hybrid_grpo.collect.episodes.judge import Judge
from sb3_hybrid_grpo.collect.recorder import EpisodeRecorder, raw_endings
from sb3_hybrid_grpo.collect.starts import Starter, require_reachable
from sb3_hybrid_grpo.control.env import ControlledEnv
from sb3_hybrid_grpo.data import Episode, EpisodeGroups, Played
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.maths.groups import has_signal
from sb3_hybrid_grpo.options import EpisodeOptions
from sb3_hybrid_grpo.policies import env_actions
from sb3_hybrid_grpo.vec.infos import signal_of
from sb3_hybrid_grpo.vec.observations import Observations
from sb3_hybrid_grpo.vec.workers import PerEnv, is_reachable, vec_env_name

# Groups in a row without signal, after which the user hears of it.
PATIENCE = 25


def _steps(group: list[Played]) -> int:
    return sum(len(episode.actions) for episode in group)


@dataclass
class Progress:
    """What one env has played."""

    stale: bool  # the episode under way began before this rollout, and will be left out
    group: list[Played] = field(default_factory=list)
    useful_steps: int = 0
    round_steps: int = 0
    rounds: int = 0


class EpisodeCollector(Collector[EpisodeOptions, EpisodeGroups]):
    # With the same noise, the episodes of a group would be the same too.
    wants_noise_by_episode = True

    def __init__(self, venv: VecEnv, options: EpisodeOptions, host: Host) -> None:
        super().__init__(venv, options, host)
        self.under_way = [True] * venv.num_envs  # whether each env is past the start of a group
        self.groups_without_signal, self.had_signal = 0, False
        self.hooks = ExitStack()

    @cached_property
    def starters(self) -> PerEnv:
        """Only for a VecEnv that ``is_reachable``."""
        return PerEnv(self.venv, Starter)

    @staticmethod
    def states_per_rollout(options: EpisodeOptions, n_envs: int) -> int:
        """Episodes may be far shorter than their limit, but each has a step."""
        return n_envs * max(options.n_steps, options.group_size) * (1 + options.dynamic_sampling * options.max_resamples)

    def open(self, options: EpisodeOptions, will_reset: bool) -> None:
        super().open(options, will_reset)
        self.judge = Judge(options)
        self.ignored_locals = {}
        if unwrap_vec_normalize(self.venv) is not None:
            self.ignored_locals = {"rewards": "episodes are judged by the rewards from before VecNormalize"}
        elif isinstance(options.success, str) and not options.reward_funcs:
            self.ignored_locals = {"rewards": "episodes are judged by success"}
        self.hooks.enter_context(raw_endings(self.venv))
        try:
            self.max_length = self._take_over_starts(will_reset)
            if will_reset:
                self.under_way = [False] * self.venv.num_envs
        except BaseException:
            self.close()
            raise

    def _take_over_starts(self, will_reset: bool) -> int:
        """:return: the length at which episodes are cut"""
        require_reachable(self.venv)
        self.hooks.callback(self.starters.clean_up, "remove")
        longest = max(self.starters.call("install", self.options.max_episode_steps))
        if will_reset:
            for env in range(self.venv.num_envs):
                self._new_seed(env)
        return longest

    def close(self) -> None:
        super().close()
        self.hooks.close()

    def _new_seed(self, env: int) -> None:
        self.starters.call_each("set_seed", {env: (int(self.host.rng().integers(2**31)),)})

    def _start_counts(self) -> tuple[int, int, int]:
        """See ``Starter.counts``."""
        return np.sum(self.starters.call("counts"), axis=0) if is_reachable(self.venv) else (0, 0, 0)

    @property
    def quota(self) -> int:
        """The steps that each ``Progress`` has to reach."""
        return self.options.n_steps

    def begin(self, observations: Observations) -> None:
        self.full, self.n_steps = False, 0
        self.groups: list[list[Played]] = []
        self.recorder = EpisodeRecorder(self.venv)
        # While the other envs ended their groups, some began another, under a policy that is gone.
        self.progress = [Progress(stale) for stale in self.under_way]
        for env in np.flatnonzero(self.under_way).tolist():
            self._new_seed(env)

    def before_step(self) -> None:
        self.under_way = [True] * self.venv.num_envs

    def _count_step(self) -> None:
        """Now and then it checks the memory: a group is held whole, and only its episodes tell how long they are."""
        self.n_steps += 1
        if self.n_steps < 16 or self.n_steps.bit_count() > 1:
            return
        under_way = int(self.recorder.lengths.max())
        lengths = [len(episode.actions) for progress in self.progress for episode in progress.group]
        size = self.options.group_size * int(np.mean(lengths) if lengths else under_way)
        require_memory(self.venv.num_envs * max(size, under_way), 1, self.venv.observation_space, self.venv.action_space)

    def add(self, step: Step) -> None:
        self._count_step()
        for env, episode, observations in self.recorder.add(step):
            progress = self.progress[env]
            waiting = self._has_enough(progress)
            # Of the groups that an env plays while it waits for the others, only those with short episodes would end.
            if not (progress.stale or waiting):
                progress.group.append(self._judged(episode, observations))
            if len(progress.group) == self.options.group_size - 1:
                self._new_seed(env)  # The last episode has just begun, and the reset that ends it opens the next group.
            elif len(progress.group) == self.options.group_size:
                self._end_group(progress)
                self.full = all(map(self._has_enough, self.progress))
            progress.stale, self.under_way[env] = False, bool(progress.group) or waiting

    def _judged(self, episode: Episode, observations: Observations) -> Played:
        actions = episode.actions
        shown: dict[str, Any] = {"observations": episode.observations, "actions": env_actions(self.host.policy(), actions)}
        if isinstance(self.venv, ControlledEnv) and self.options.is_judged:
            shown["observations"], shown["actions"] = self.venv.control.correction.as_played(*shown.values())
        verdict = self.judge(replace(episode, **shown))
        costs = {key: sum(signal_of(info, key) for info in episode.infos) for key in self.signal_keys}
        return Played(observations, actions.reshape(len(actions), 1, -1), *verdict, costs=costs)

    def _end_group(self, progress: Progress) -> None:
        group, progress.group = progress.group, []
        self.groups.append(group)
        signal = bool(has_signal(np.array([episode.outcome for episode in group])))
        self.groups_without_signal = 0 if signal else self.groups_without_signal + 1
        self.had_signal |= signal
        if signal or not self.options.dynamic_sampling:
            progress.useful_steps += _steps(group)
        progress.round_steps += _steps(group)
        if progress.round_steps >= self.quota:
            progress.rounds, progress.round_steps = progress.rounds + 1, 0

    def _has_enough(self, progress: Progress) -> bool:
        return progress.useful_steps >= self.quota or progress.rounds > self.options.max_resamples

    def finish(self, learner: Learner, rng: np.random.Generator) -> EpisodeGroups:
        record = EpisodeGroups(self.groups, self.max_length)
        self._warn_of_trouble(record.wins)
        return record

    def sampled_scores(self) -> list[tuple[float, float]]:
        returns, played = super().sampled_scores(), [episode for group in self.groups for episode in group]
        return [(each.outcome, len(each.actions)) for each in played] if self.options.is_judged else returns

    def _warn_of_trouble(self, wins: np.ndarray | None) -> None:
        repeats, mismatches, cuts = self._start_counts()
        if cuts and self.options.max_episode_steps is None:
            self.notices.warn(
                f"The env has no TimeLimit, so episodes are cut after {self.max_length} steps. "
                "Pass max_episode_steps to choose the length.",
            )
        # Not at the first mismatch: a curriculum may change the env in the middle of a group.
        if 2 * mismatches > repeats:
            self.notices.warn(
                f"{vec_env_name(self.venv)} gives different starts for the same reset seed, so the episodes of a group "
                "share no start and are compared unfairly. Call super().reset(seed=seed), and draw from self.np_random.",
            )
        # Equal returns after unequal ones may just mean that the task is solved.
        stuck = not self.had_signal if wins is None else not wins.any()
        if stuck and self.groups_without_signal >= PATIENCE:
            self.notices.warn(
                f"In the last {self.groups_without_signal} groups no episode has succeeded or done better than the others, so "
                "there is nothing to learn from. Try a larger group_size, a larger ent_coef, easier starts, "
                "a shaped reward in reward_funcs, fine-tuning a policy that sometimes succeeds, or HybridGRPO.",
                topic="signal",
            )
