"""Playing lanes under the current policy, in either of two orders that give the same steps."""

from typing import Any, NamedTuple

import numpy as np

from sb3_hybrid_grpo.collect.pool import Visit, frames_of, visits_of
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.data import Experience
from sb3_hybrid_grpo.learners.actor import RowActor
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.observations import assign, concatenate, map_arrays, stack, take
from sb3_hybrid_grpo.policies import env_actions
from sb3_hybrid_grpo.simulators.snapshot import SnapshotSimulator


class Plan(NamedTuple):
    roots: list[Visit]
    group_size: int
    noise: np.ndarray  # (H, lanes, ...), the policy's
    tips: int | None  # how many groups, from the first on, leave a tip. None: lanes stop where their episodes end.


def play(runner: Runner, learner: Learner, plan: Plan, rng: np.random.Generator) -> tuple[Experience, list[Visit]]:
    """:return: the steps, and the tips. A group's tip is that of its first lane, whatever that lane has earned."""
    simulator = runner.simulator
    simulator.start([root.state for root in plan.roots], plan.group_size, rng)
    if isinstance(simulator, SnapshotSimulator) and plan.tips is not None and not runner.view.wrappers:
        if (actor := learner.row_actor()) is not None:
            return _lane_by_lane(runner, simulator, actor, plan)
    return _step_by_step(runner, learner, plan)


def _lane_by_lane(runner: Runner, simulator: SnapshotSimulator, actor: RowActor, plan: Plan) -> tuple[Experience, list[Visit]]:
    """One restore for each lane, in place of a restore and a save for each step."""
    firsts = np.arange(plan.tips or 0) * plan.group_size
    starts = np.repeat(frames_of(plan.roots).latest(), plan.group_size, axis=0)  # type: ignore[arg-type]
    played, states = simulator.play(actor, starts, plan.noise, firsts)
    runner.count(played.rewards, played.following)
    observations, truncated = played.observations, played.truncated & ~played.terminated
    runner.require_finite(observations)
    dones, last = played.terminated | truncated, observations[-1]
    experience = Experience(
        observations[:-1], played.actions, played.rewards, dones, truncated, played.following[truncated], last
    )
    return experience, visits_of(states, runner.view.first_frames(last[firsts], len(firsts)))


def _step_by_step(runner: Runner, learner: Learner, plan: Plan) -> tuple[Experience, list[Visit]]:
    """All lanes at once, so the policy runs on batches."""
    view, shape = runner.view, plan.noise.shape[:2]
    simulator: Any = runner.simulator
    running = np.arange(shape[1])
    frames = frames_of(plan.roots).select(running // plan.group_size)
    rewards, (dones, truncated, taken) = np.zeros(shape), np.zeros((3, *shape), dtype=bool)
    shown, actions, finals = [view.show(frames)], [], []
    for depth, noise in enumerate(plan.noise):
        sampler = learner.distribution(shown[-1])
        actions.append(sampler.squash(sampler.sample(noise)))
        step = runner.step(running, env_actions(learner.policy, actions[-1][running]))
        rewards[depth, running], taken[depth, running] = view.rewards(step.rewards), True
        dones[depth, running] = ended = np.logical_or(step.terminated, step.truncated)
        raw = map_arrays(np.array, frames.latest())
        assign(raw, running, step.observations)
        if ended.any():
            truncated[depth, running] = ended & np.logical_not(step.terminated)
            finals.append(take(view.show(view.next_frames(frames, raw)), truncated[depth]))
            if plan.tips is None:
                running = running[~ended]
            else:
                assign(raw, running[ended], runner.require_finite(simulator.restart(running[ended])))
        frames = view.next_frames(frames, raw, restarted=dones[depth])
        shown.append(view.show(frames))
        if not len(running):
            break

    steps, firsts = len(actions), np.arange(plan.tips or 0) * plan.group_size
    experience = Experience(
        *(stack(shown[:-1]), np.array(actions), rewards[:steps], dones[:steps], truncated[:steps]),
        final_observations=concatenate([take(shown[0], slice(0)), *finals]),
        last_observations=shown[-1],
        taken=None if plan.tips is not None else taken[:steps],
    )
    return experience, visits_of(simulator.tips(firsts), frames.select(firsts)) if len(firsts) else []
