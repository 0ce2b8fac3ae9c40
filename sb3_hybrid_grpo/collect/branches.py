"""Groups of sibling branches, of which every step is kept. Most go on from where an earlier branch stopped."""

import math
from collections import Counter, deque
from functools import partial
from itertools import chain, cycle, islice

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.base import Host
from sb3_hybrid_grpo.collect.branch_steps import GroupLayout, play_branches
from sb3_hybrid_grpo.collect.pool import Visit, frames_of
from sb3_hybrid_grpo.collect.states import StateCollector
from sb3_hybrid_grpo.data import Experience, Rollout
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.distributions import held
from sb3_hybrid_grpo.maths.sizes import BRANCH_STEPS_PER_TIMESTEP
from sb3_hybrid_grpo.options import HybridOptions

# One group in this many starts from a new real state, where the others can go on from end states.
REAL_EVERY = 8


def _groups(options: HybridOptions, n_envs: int) -> int:
    """In each rollout. Every env has as many, so that no worker waits for another."""
    return n_envs * max(round(BRANCH_STEPS_PER_TIMESTEP * options.n_steps / (options.group_size * options.branch_steps)), 1)


class BranchCollector(StateCollector):
    def __init__(self, venv: VecEnv, options: HybridOptions, host: Host) -> None:
        super().__init__(venv, options, host)
        self.end_states = [deque[Visit]() for _ in range(venv.num_envs)]
        # The counts start apart, so that the envs do not all turn to real states at once.
        self.groups_played, self.turns = list(range(venv.num_envs)), cycle(range(venv.num_envs))

    @staticmethod
    def states_per_rollout(options: HybridOptions, n_envs: int) -> int:
        return options.n_steps * n_envs + _groups(options, n_envs) * options.group_size * options.branch_steps

    def _keeps_every_state(self) -> bool:
        return not self.simulator.can_restart  # Its branches then have no end states to go on from.

    def _drop_states(self) -> None:
        for end_states in self.end_states:
            end_states.clear()
        super()._drop_states()

    def _simulate(self, learner: Learner, rng: np.random.Generator) -> Rollout:
        size = self.options.group_size
        allowance = self._replay_allowance(_groups(self.options, self.venv.num_envs) * size)
        self._drop_end_states_beyond(allowance // (size + 1))
        groups, horizon = self._layout()
        roots, owners = (
            self._real_roots(groups, rng) if self._keeps_every_state() else self._roots_from_end_states(groups, rng)
        )
        if not self._pay_for_replay(allowance, roots, size):
            return Rollout(self.real_experience())
        sampler = learner.distribution(self.view.show(frames_of(roots[:1])))
        shape = horizon, len(roots) * size
        noise = held(sampler.noise(rng, math.prod(shape)).reshape(*shape, -1), self.settings.noise_hold, rng)
        layout = GroupLayout(roots, size, noise, None if owners is None else len(owners))
        branches, reached = self.runner.run(partial(play_branches, self.runner, learner, layout, rng))
        for env, root, branch, end_state in zip(owners or (), roots, layout.continuing, reached, strict=False):
            self.end_states[env].append(end_state._replace(costs=self._follow_costs(root.costs, branches, branch)))
        return Rollout(self.real_experience(), branches=branches, normalizations=self.normalizations)

    def _follow_costs(self, costs: np.ndarray | float, branches: Experience, branch: int) -> np.ndarray | float:
        """Branches that go on from one another play most of a run's episodes. :return: the costs of the one under way"""
        for step, is_done in enumerate(branches.dones[:, branch] if self.signal_keys else ()):
            costs = costs + np.array([branches.signals[key][step, branch] for key in self.signal_keys])
            if is_done:
                self._note_costs(costs[None])
                costs = 0.0
        return costs

    def _drop_end_states_beyond(self, steps: int) -> None:
        """In an endless episode, branches would run ahead of the real env for ever."""
        self.end_states = [
            deque(end_state for end_state in end_states if self.simulator.steps_to(end_state.state) <= steps)
            for end_states in self.end_states
        ]

    def _layout(self) -> tuple[int, int]:
        """The groups and their steps. Replay has fewer and longer ones, so that reaching a branch costs at most half of it."""
        groups, horizon = _groups(self.options, self.venv.num_envs), self.options.branch_steps
        prefix = np.mean([self.simulator.steps_to(visit.state) for visit in [*chain(*self.end_states)] or self._present()])
        while horizon < 2 * prefix and groups > 1:
            groups, horizon = groups // 2, horizon * groups // (groups // 2)
        return groups, horizon

    def _roots_from_end_states(self, groups: int, rng: np.random.Generator) -> tuple[list[Visit], list[int]]:
        """:return: the roots, and the envs of the first ones, which leave end states"""
        present, shares = self._present(), Counter(islice(self.turns, groups))
        owners, new = list[int](), list[Visit]()
        for env, share in shares.items():
            before, self.groups_played[env] = self.groups_played[env], self.groups_played[env] + share
            new += [present[env]] * (real := self.groups_played[env] // REAL_EVERY - before // REAL_EVERY)
            owners += [env] * (share - real)
        owners = owners[: max(len(owners) - len(new) * self.options.revisits, 1)] or [*shares][:1]
        roots = [self.end_states[env].popleft() if self.end_states[env] else present[env] for env in owners] + new
        return roots + self._revisit(present, max(groups - len(roots), 0), rng), owners

    def _real_roots(self, groups: int, rng: np.random.Generator) -> tuple[list[Visit], None]:
        visits = self._current_visits() or self._present()
        new = math.ceil(groups / (1 + self.options.revisits))
        roots = [visits[place] for place in rng.choice(len(visits), new, replace=new > len(visits))]
        return roots + self._revisit(visits, groups - new, rng), None

    def _revisit(self, new: list[Visit], size: int, rng: np.random.Generator) -> list[Visit]:
        if self.options.revisits:
            self.pool.add(new)
        return self.pool.sample(size, rng)
