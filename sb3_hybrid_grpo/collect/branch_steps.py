"""Playing branches under the current policy and recording their steps, in either of two orders that give the same."""

from typing import NamedTuple

import numpy as np

from sb3_hybrid_grpo.collect.playing import Move, play, policy_actor
from sb3_hybrid_grpo.collect.pool import Visit, frames_of, visits_of
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.data import Experience
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.vec.masks import join
from sb3_hybrid_grpo.vec.observations import Observations, assign, concatenate, map_arrays, take
from sb3_hybrid_grpo.vec.view import Frames


class GroupLayout(NamedTuple):
    roots: list[Visit]
    group_size: int
    noise: np.ndarray  # (H, branches, ...), the policy's
    continued: (
        int | None
    )  # how many groups, from the first on, leave an end state. None: branches stop where their episodes end.

    @property
    def continuing(self) -> np.ndarray:
        """A group's end state is that of its first branch, whatever that branch has earned."""
        return np.arange(self.continued or 0) * self.group_size


def play_branches(
    runner: Runner, learner: Learner, layout: GroupLayout, rng: np.random.Generator
) -> tuple[Experience, list[Visit]]:
    """:return: the steps, and the end states"""
    runner.simulator.start([root.state for root in layout.roots], layout.group_size, rng)
    starts = frames_of(layout.roots).select(np.arange(layout.noise.shape[1]) // layout.group_size)
    return _branch_by_branch(runner, learner, layout, starts) or _step_by_step(runner, learner, layout, starts)


def _branch_by_branch(
    runner: Runner, learner: Learner, layout: GroupLayout, starts: Frames
) -> tuple[Experience, list[Visit]] | None:
    if layout.continued is None or runner.view.wrappers or (actor := learner.row_actor()) is None:
        return None
    firsts, masks = layout.continuing, np.ones((len(starts.age), 0), bool) if starts.masks is None else starts.masks
    if (unrolled := runner.simulator.unroll(actor, starts.latest(), masks, layout.noise, firsts)) is None:
        return None
    played, states = unrolled
    runner.count(played.rewards, played.following)
    observations = join(runner.require_finite(played.observations), None if starts.masks is None else played.masks)
    truncated, last = played.truncated & ~played.terminated, take(observations, -1)
    shown, dones = take(observations, slice(-1)), played.terminated | truncated
    finals = played.following[truncated]
    experience = Experience(shown, played.actions, played.rewards, dones, truncated, finals, last, signals=played.signals)
    return experience, visits_of(states, runner.view.first_frames(take(last, firsts), len(firsts)))


def _step_by_step(runner: Runner, learner: Learner, layout: GroupLayout, starts: Frames) -> tuple[Experience, list[Visit]]:
    """So that the policy runs on batches."""
    view, shape, drawn, end_states = runner.view, layout.noise.shape[:2], [], list[Visit]()
    shown = map_arrays(lambda array: array[None].repeat(shape[0] + 1, axis=0), view.show(starts))
    rewards, (dones, truncated, taken) = np.zeros(shape), np.zeros((3, *shape), dtype=bool)
    signals = {key: np.zeros(shape) for key in runner.signal_keys}
    finals: dict[tuple[int, int], Observations] = {}  # by depth and branch

    def see(move: Move) -> np.ndarray:
        at, cut = (move.depth, move.running), move.ended & np.logical_not(move.terminated)
        assign(take(shown, move.depth), move.running, move.inputs)
        rewards[at], dones[at], truncated[at], taken[at] = view.rewards(move.rewards), move.ended, cut, True
        assign(signals, at, move.signals)
        drawn.append((at, move.actions))
        if cut.any():
            last = view.show(move.reached)
            finals.update({(move.depth, move.running[row]): take(last, [row]) for row in np.flatnonzero(cut)})
        return ~move.ended | (layout.continued is not None)

    actor = policy_actor(learner, lambda sampler, depth, running: layout.noise[depth, running])
    for running, frames in play(runner, actor, starts, shape[0], see):
        assign(take(shown, -1), running, view.show(frames))
        if (wanted := np.isin(running, layout.continuing)).any():
            end_states += visits_of(runner.simulator.tips(running[wanted]), frames.select(wanted))
    steps = int(taken.any(axis=1).sum())
    actions = np.zeros((steps, shape[1], *drawn[0][1].shape[1:]), drawn[0][1].dtype)
    for at, each in drawn:
        actions[at] = each
    experience = Experience(
        take(shown, slice(steps)),
        actions,
        rewards[:steps],
        dones[:steps],
        truncated[:steps],
        final_observations=concatenate([take(shown, (0, slice(0))), *map(finals.__getitem__, sorted(finals))]),
        last_observations=take(shown, steps),
        taken=None if layout.continued is not None else taken[:steps],
        signals={key: values[:steps] for key, values in signals.items()},
    )
    return experience, end_states
