"""Groups of sibling lanes, of which every step is kept. Most go on from where an earlier lane stopped."""

import math
import warnings
from collections import deque
from functools import partial

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.playing import Plan, play
from sb3_hybrid_grpo.collect.pool import Visit, frames_of, visits_of
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.collect.states import StateCollector
from sb3_hybrid_grpo.data import Rollout
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.simulators.base import EpisodeSimulator
from sb3_hybrid_grpo.workers import vec_env_name

# One group in this many starts from a new real state, where the others can go on from tips.
REAL_EVERY = 8


class LaneCollector(StateCollector):
    def __init__(self, venv: VecEnv, runner: Runner) -> None:
        super().__init__(venv, runner)
        self.tips: deque[Visit] = deque()
        #: The simulator, if its lanes can play whole episodes.
        self.player: EpisodeSimulator | None = None
        self.checked, self.groups_played = False, 0

    def open(self, options: HybridOptions, will_reset: bool) -> None:
        if not self.checked and isinstance(self.simulator, EpisodeSimulator):
            if (obstacle := self.simulator.obstacle_to_restarts(will_reset)) is None:
                self.player = self.simulator
            else:
                warnings.warn(
                    f"Lanes cannot restart {vec_env_name(self.venv)}, because {obstacle}. They start from real states "
                    "and stop at the end of the episode, so a run sees fewer episodes.",
                    stacklevel=2,
                )
        self.checked = True
        super().open(options, will_reset)

    def _after_real_step(self) -> None:
        if self.player is None or len(self.steps) + 1 >= self.options.n_steps:
            self._snapshot()
        if self.player is not None:
            self.player.watch()

    def _forget(self) -> None:
        self.tips.clear()
        super()._forget()

    def finish(self, learner: Learner, rng: np.random.Generator) -> Rollout:
        options, before = self.options, self.runner.steps_taken
        groups = options.lane_groups(self.venv.num_envs)
        roots, tips = self._real_roots(groups, rng) if self.player is None else self._roots_from_tips(groups, rng)
        sampler = learner.distribution(self.view.show(frames_of(roots[:1])))
        shape = options.branch_steps, len(roots) * options.group_size
        plan = Plan(roots, options.group_size, sampler.noise(rng, math.prod(shape)).reshape(*shape, -1), tips)
        lanes, reached = self.runner.run(partial(play, self.runner, learner, plan, rng))
        self.tips.extend(reached)
        self.simulated_steps = self.runner.steps_taken - before
        return Rollout(self.real_experience(), lanes=lanes)

    def _roots_from_tips(self, groups: int, rng: np.random.Generator) -> tuple[list[Visit], int]:
        """:return: the roots, and how many of them, from the first on, are tips"""
        assert self.frames is not None
        present, first = visits_of(self.states, self.frames), self.groups_played // REAL_EVERY
        self.groups_played += groups
        # The envs take turns, for they may differ, and workers should all be busy.
        new = [present[place % len(present)] for place in range(first, self.groups_played // REAL_EVERY)]
        going_on = max(groups - len(new) * (1 + self.options.revisits), 1)
        self.tips.extend(present[place % len(present)] for place in range(len(self.tips), max(going_on, len(present))))
        roots = [self.tips.popleft() for _ in range(going_on)] + new
        return roots + self._revisit(present, max(groups - len(roots), 0), rng), going_on

    def _real_roots(self, groups: int, rng: np.random.Generator) -> tuple[list[Visit], None]:
        assert self.frames is not None
        visits = [visit for step in self.visits[self.outdated_steps :] for visit in step] or visits_of(
            self.states, self.frames
        )
        new = -(-groups // (1 + self.options.revisits))
        roots = [visits[place] for place in rng.choice(len(visits), new, replace=new > len(visits))]
        return roots + self._revisit(visits, groups - new, rng), None

    def _revisit(self, new: list[Visit], size: int, rng: np.random.Generator) -> list[Visit]:
        if self.options.revisits:
            self.pool.add(new)
        return self.pool.sample(size, rng)
