"""Branches that judge their first actions: K from each real state, and from states of the pool."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from sb3_hybrid_grpo.collect.pool import Visit, frames_of
from sb3_hybrid_grpo.collect.proposals import propose
from sb3_hybrid_grpo.collect.states import StateCollector
from sb3_hybrid_grpo.data import Branches, BranchStep, Rollout
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.policies import env_actions
from sb3_hybrid_grpo.vec.observations import by_lane, concatenate
from sb3_hybrid_grpo.vec.view import Frames

# Branches that are open at one time: enough to keep the networks busy, few enough for the cache and for memory.
MAX_BRANCHES = 2048
MAX_OPEN_BYTES = 128 * 2**20


class BranchCollector(StateCollector):
    def _simulate(self, learner: Learner, rng: np.random.Generator) -> Rollout:
        real, visits = self.real_experience(), self._visits_to_branch(rng)
        executed = by_lane(real.actions) if self.options.advantage == "paper" else None
        open_branches = min(MAX_BRANCHES, MAX_OPEN_BYTES // max(visit.nbytes for visit in visits))
        size = max(open_branches // self.options.group_size, 1)
        chunks = [slice(start, start + size) for start in range(0, len(visits), size)]
        branches = [self._branch(learner, visits[rows], None if executed is None else executed[rows], rng) for rows in chunks]
        return Rollout(real, branches, approximate=self.simulator.exact is False)

    def _visits_to_branch(self, rng: np.random.Generator) -> list[Visit]:
        """This rollout's, env by env, and then the revisits."""
        visits = [visit for of_one_env in zip(*self.visits, strict=True) for visit in of_one_env]
        if self.options.revisits:
            self.pool.add(visit for step in self.visits[self.outdated_steps :] for visit in step)
            visits += self.pool.sample(self.options.revisits * min(len(visits), len(self.pool.visits)), rng)
        return visits

    def _branch(
        self, learner: Learner, visits: list[Visit], executed: np.ndarray | None, rng: np.random.Generator
    ) -> Branches:
        options, observations = self.options, self.view.show(frames_of(visits))
        sampler = learner.distribution(observations)
        proposal = propose(sampler, len(visits), options.group_size, options.sampling_temperature, options.independent, rng)
        if executed is not None:
            proposal.actions[:, 0] = executed
        return Branches(observations, proposal, self.runner.run(partial(self._follow, learner, visits, proposal.actions, rng)))

    def _follow(
        self, learner: Learner, visits: list[Visit], actions: np.ndarray, rng: np.random.Generator
    ) -> list[BranchStep]:
        """:param actions: the first ones, shape (states, K, action_dim)"""
        groups, size, _ = actions.shape
        self.simulator.start([visit.state for visit in visits], size, rng)
        frames, actions = frames_of(visits).select(np.arange(groups).repeat(size)), actions.reshape(groups * size, -1)
        drawn: dict[int, np.ndarray] = {}

        def noise(sampler: Any, depth: int, running: np.ndarray) -> np.ndarray:
            # One row for each group: its branches share the policy's random numbers as well as the env's.
            if depth not in drawn:
                drawn[depth] = sampler.noise(rng, groups)
            return drawn[depth].take(running // size, axis=0)

        turns = [
            self._turn(learner, each, frames.select(each), actions[each], noise) for each in self.runner.turns(len(actions))
        ]
        if len(turns) == 1:
            return turns[0]
        return [_joined([step for step in at_depth if step is not None]) for at_depth in zip_longest(*turns)]

    def _turn(
        self, learner: Learner, running: np.ndarray, frames: Frames, actions: np.ndarray, noise: Callable[..., np.ndarray]
    ) -> list[BranchStep]:
        horizon, view, steps = self.options.branch_steps, self.view, []
        for depth in range(horizon):
            raw, rewards, terminated, truncated = self.runner.step(running, env_actions(learner.policy, actions))
            frames = view.next_frames(frames, raw)

            ended = terminated | truncated if depth < horizon - 1 else np.ones(len(running), dtype=bool)
            cut = np.flatnonzero(ended & ~terminated)
            finals = view.show(frames.select(cut)) if len(cut) else None
            steps.append(BranchStep(running, view.rewards(rewards), running[cut], finals))
            if ended.any():
                if not len(rows := np.flatnonzero(~ended)):
                    break
                running, frames = running[rows], frames.select(rows)

            sampler = learner.distribution(view.show(frames))
            actions = sampler.squash(sampler.sample(noise(sampler, depth, running)))
        return steps


def _joined(steps: list[BranchStep]) -> BranchStep:
    running, rewards, cut, finals = zip(*steps, strict=True)
    present = [each for each in finals if each is not None]
    return BranchStep(*map(np.concatenate, (running, rewards, cut)), concatenate(present) if present else None)  # type: ignore[call-arg]
