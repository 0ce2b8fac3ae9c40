"""Groups of sibling lanes, of which every step is kept. Most go on from where an earlier lane stopped."""

import math
from collections import deque
from functools import partial

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.base import Host
from sb3_hybrid_grpo.collect.lane_steps import Plan, play_lanes
from sb3_hybrid_grpo.collect.pool import Visit, frames_of
from sb3_hybrid_grpo.collect.states import StateCollector
from sb3_hybrid_grpo.data import Rollout
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.distributions import held
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.vec.workers import vec_env_name

# The lane steps that go with each timestep.
LANE_STEPS = 32
# One group in this many starts from a new real state, where the others can go on from tips.
REAL_EVERY = 8
# In lengths of a lane.
LONG_PREFIX = 8


def _groups(options: HybridOptions, n_envs: int) -> int:
    """In each rollout."""
    return max(round(LANE_STEPS * options.n_steps * n_envs / (options.group_size * options.branch_steps)), 1)


class LaneCollector(StateCollector):
    def __init__(self, venv: VecEnv, options: HybridOptions, host: Host) -> None:
        super().__init__(venv, options, host)
        self.tips: deque[Visit] = deque()
        self.groups_played = 0

    @staticmethod
    def states_per_rollout(options: HybridOptions, n_envs: int) -> int:
        return options.n_steps * n_envs + _groups(options, n_envs) * options.group_size * options.branch_steps

    def _keeps_every_state(self) -> bool:
        """Only where lanes have no tips to go on from."""
        return not self.simulator.can_restart

    def _drop_states(self) -> None:
        self.tips.clear()
        super()._drop_states()

    def _simulate(self, learner: Learner, rng: np.random.Generator) -> Rollout:
        size, (groups, horizon) = self.options.group_size, self._layout()
        roots, tips = self._real_roots(groups, rng) if self._keeps_every_state() else self._roots_from_tips(groups, rng)
        sampler = learner.distribution(self.view.show(frames_of(roots[:1])))
        shape = horizon, len(roots) * size
        noise = held(sampler.noise(rng, math.prod(shape)).reshape(*shape, -1), self.noise_hold, rng)
        plan = Plan(roots, size, noise, tips)
        lanes, reached = self.runner.run(partial(play_lanes, self.runner, learner, plan, rng))
        self.tips.extend(reached)
        return Rollout(self.real_experience(), lanes=lanes)

    def _layout(self) -> tuple[int, int]:
        """The groups and their steps. Replay has fewer and longer ones, so that reaching a lane costs at most half of it."""
        groups, horizon = _groups(self.options, self.venv.num_envs), self.options.branch_steps
        prefix = np.mean([self.simulator.steps_to(visit.state) for visit in self.tips or self._present()])
        while horizon < 2 * prefix and groups > 1:
            groups, horizon = groups // 2, horizon * groups // (groups // 2)
        if prefix > LONG_PREFIX * horizon:
            self.notices.warn(
                f"The episodes of {vec_env_name(self.venv)} are so long that most steps go into replaying them. "
                "Cut them with a TimeLimit, give the env get_state and set_state, or pass group_size=1."
            )
        return groups, horizon

    def _roots_from_tips(self, groups: int, rng: np.random.Generator) -> tuple[list[Visit], int]:
        """:return: the roots, and how many of them, from the first on, are tips"""
        present, first = self._present(), self.groups_played // REAL_EVERY
        self.groups_played += groups
        # The envs take turns, for they may differ, and workers should all be busy.
        new = [present[place % len(present)] for place in range(first, self.groups_played // REAL_EVERY)]
        going_on = max(groups - len(new) * (1 + self.options.revisits), 1)
        self.tips.extend(present[place % len(present)] for place in range(len(self.tips), max(going_on, len(present))))
        roots = [self.tips.popleft() for _ in range(going_on)] + new
        return roots + self._revisit(present, max(groups - len(roots), 0), rng), going_on

    def _real_roots(self, groups: int, rng: np.random.Generator) -> tuple[list[Visit], None]:
        visits = [visit for step in self.visits[self.outdated_steps :] for visit in step] or self._present()
        new = math.ceil(groups / (1 + self.options.revisits))
        roots = [visits[place] for place in rng.choice(len(visits), new, replace=new > len(visits))]
        return roots + self._revisit(visits, groups - new, rng), None

    def _revisit(self, new: list[Visit], size: int, rng: np.random.Generator) -> list[Visit]:
        if self.options.revisits:
            self.pool.add(new)
        return self.pool.sample(size, rng)
