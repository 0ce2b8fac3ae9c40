"""The one loop that plays an actor on a simulator: for branches, for first actions, for evaluations and for the check."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.policies import BasePolicy

from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.distributions import Sampler
from sb3_hybrid_grpo.policies import env_actions
from sb3_hybrid_grpo.vec.infos import Signals
from sb3_hybrid_grpo.vec.observations import Observations, assign, map_arrays
from sb3_hybrid_grpo.vec.view import Frames

#: From the depth, the branches that are running and their inputs, to actions: as drawn, and as the env takes them.
Actor = Callable[[int, np.ndarray, Observations], tuple[np.ndarray, np.ndarray]]


class Move(NamedTuple):
    """One step of the branches that are running, a row each."""

    depth: int
    running: np.ndarray
    inputs: Observations  # as the policy saw them
    actions: np.ndarray  # as it drew them
    rewards: np.ndarray  # before VecNormalize
    signals: Signals
    terminated: np.ndarray
    ended: np.ndarray  # terminated or truncated
    reached: Frames  # before any restart


def policy_actor(learner: Learner, noise: Callable[[Sampler, int, np.ndarray], np.ndarray] | None = None) -> Actor:
    """:param noise: gives the policy's at a depth, for some branches. With None it takes the likeliest actions."""

    def act(depth: int, running: np.ndarray, inputs: Observations) -> tuple[np.ndarray, np.ndarray]:
        sampler = learner.distribution(inputs)
        actions = sampler.squash(sampler.mode() if noise is None else sampler.sample(noise(sampler, depth, running)))
        return actions, env_actions(learner.policy, actions)

    return act


def beginning_with(firsts: np.ndarray, later: Actor, policy: BasePolicy) -> Actor:
    """:param firsts: the first action of each branch, as the policy draws them"""

    def act(depth: int, running: np.ndarray, inputs: Observations) -> tuple[np.ndarray, np.ndarray]:
        return later(depth, running, inputs) if depth else (firsts[running], env_actions(policy, firsts[running]))

    return act


def play(
    runner: Runner, actor: Actor, starts: Frames, steps: int, see: Callable[[Move], np.ndarray], fresh: bool = False
) -> Iterator[tuple[np.ndarray, Frames]]:
    """Call it after the simulator's ``start``. Branches step together, unless the simulator has them go one by one.

    :param starts: a row for each branch
    :param see: takes each step, and says which branches go on. One whose episode has ended then begins a new one.
    :param fresh: begin with new episodes
    :return: after each turn, the branches that went on to the last step, and where they are. Nothing runs until it is read.
    """
    view, branches = runner.view, len(starts.age)
    for running in np.split(np.arange(branches), branches if runner.simulator.one_at_a_time else 1):
        frames = starts.select(running)
        if fresh:
            frames = view.next_frames(frames, runner.restart(running), restarted=True)
        for depth in range(steps):
            actions, for_env = actor(depth, running, inputs := view.show(frames))
            raw, rewards, terminated, truncated = runner.step(running, for_env)
            signals = runner.simulator.last_signals()
            ended, reached = np.logical_or(terminated, truncated), view.next_frames(frames, raw)
            going_on = see(Move(depth, running, inputs, actions, rewards, signals, terminated, ended, reached))
            if (restarts := ended & going_on).any():
                assign(raw := map_arrays(np.array, raw), restarts, runner.restart(running[restarts]))
                reached = view.next_frames(frames, raw, restarted=restarts)
            if not going_on.all():
                if not going_on.any():
                    break
                running, reached = running[going_on], reached.select(going_on)
            frames = reached
        else:
            yield running, frames
