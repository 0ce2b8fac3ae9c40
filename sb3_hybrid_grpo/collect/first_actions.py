"""Branches that judge their first actions: K from each real state, and from states of the pool."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.collect.playing import Move, beginning_with, play, policy_actor
from sb3_hybrid_grpo.collect.pool import Visit, frames_of
from sb3_hybrid_grpo.collect.proposals import propose
from sb3_hybrid_grpo.collect.states import StateCollector
from sb3_hybrid_grpo.data import FirstActions, FirstActionStep, Rollout
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.vec.observations import by_trajectory, concatenate

# Branches that are open at one time: enough to keep the networks busy, few enough for the cache and for memory.
MAX_BRANCHES = 2048
MAX_OPEN_BYTES = 128 * 2**20


def _needs_plain_draws(options: HybridOptions) -> bool:
    """Whether first actions must be independent draws, and not all actions or mirrored pairs."""
    return options.advantage == "paper" or options.scale_rewards is not None


class FirstActionCollector(StateCollector):
    @staticmethod
    def states_per_rollout(options: HybridOptions, n_envs: int) -> int:
        return options.n_steps * n_envs * (1 + options.revisits)

    def _group_size(self) -> int:
        space = self.venv.action_space
        if isinstance(space, spaces.Discrete) and not _needs_plain_draws(self.options):
            return min(self.options.group_size, int(space.n))
        return self.options.group_size

    def _simulate(self, learner: Learner, rng: np.random.Generator) -> Rollout:
        real, visits = self.real_experience(), self._visits_to_branch(rng)
        executed = by_trajectory(real.actions) if self.options.advantage == "paper" else None
        open_branches = min(MAX_BRANCHES, MAX_OPEN_BYTES // max(visit.nbytes for visit in visits))
        size = max(open_branches // self.options.group_size, 1)
        chunks = [slice(start, start + size) for start in range(0, len(visits), size)]
        allowance = self._replay_allowance(len(visits) * self._group_size())
        if not self._pay_for_replay(allowance, visits, self._group_size(), returns=len(chunks)):
            return Rollout(real)
        branches = [self._branch(learner, visits[rows], None if executed is None else executed[rows], rng) for rows in chunks]
        return Rollout(real, branches, approximate=self.simulator.exact is False)

    def _visits_to_branch(self, rng: np.random.Generator) -> list[Visit]:
        """This rollout's, env by env, and then the revisits."""
        visits = [visit for of_one_env in zip(*self.visits, strict=True) for visit in of_one_env]
        if self.options.revisits:
            self.pool.add(self._current_visits())
            visits += self.pool.sample(self.options.revisits * min(len(visits), len(self.pool.visits)), rng)
        return visits

    def _branch(
        self, learner: Learner, visits: list[Visit], executed: np.ndarray | None, rng: np.random.Generator
    ) -> FirstActions:
        options, observations = self.options, self.view.show(frames_of(visits))
        sampler = learner.distribution(observations)
        plain = _needs_plain_draws(options)
        proposal = propose(sampler, len(visits), options.group_size, options.sampling_temperature, plain, rng)
        if executed is not None:
            proposal.actions[:, 0] = executed
        return FirstActions(
            observations, proposal, self.runner.run(partial(self._follow, learner, visits, proposal.actions, rng))
        )

    def _follow(
        self, learner: Learner, visits: list[Visit], actions: np.ndarray, rng: np.random.Generator
    ) -> list[FirstActionStep]:
        """:param actions: the first ones, shape (states, K, action_dim)"""
        groups, size, _ = actions.shape
        self.simulator.start([visit.state for visit in visits], size, rng)
        firsts, drawn, horizon = actions.reshape(groups * size, -1), dict[int, np.ndarray](), self.options.branch_steps
        steps: dict[int, list[FirstActionStep]] = defaultdict(list)

        def noise(sampler: Any, depth: int, running: np.ndarray) -> np.ndarray:
            # One row for each group: its branches share the policy's random numbers as well as the env's.
            if depth not in drawn:
                drawn[depth] = sampler.noise(rng, groups)
            return drawn[depth].take(running // size, axis=0)

        def see(move: Move) -> np.ndarray:
            ended = move.ended | (move.depth == horizon - 1)
            cut = np.flatnonzero(ended & ~move.terminated)
            finals = self.view.show(move.reached.select(cut)) if len(cut) else None
            rewards = self.view.rewards(move.rewards)
            steps[move.depth].append(FirstActionStep(move.running, rewards, move.signals, move.running[cut], finals))
            return ~ended

        act = beginning_with(firsts, policy_actor(learner, noise), learner.policy)
        list(play(self.runner, act, frames_of(visits).select(np.arange(groups).repeat(size)), horizon, see))
        return [turns[0] if len(turns) == 1 else _joined(turns) for turns in steps.values()]


def _joined(steps: list[FirstActionStep]) -> FirstActionStep:
    *fields, finals = zip(*steps, strict=True)
    present = [each for each in finals if each is not None]
    return FirstActionStep(*map(concatenate, fields), concatenate(present) if present else None)  # type: ignore[arg-type, call-arg]
