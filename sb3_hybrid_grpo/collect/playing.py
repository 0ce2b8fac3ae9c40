"""Playing lanes under the current policy, in either of two orders that give the same steps."""

from typing import Any, NamedTuple

import numpy as np

from sb3_hybrid_grpo.collect.pool import Visit, frames_of, visits_of
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.data import Experience
from sb3_hybrid_grpo.learners.actor import RowActor
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.policies import env_actions
from sb3_hybrid_grpo.simulators.on_env import EnvSimulator
from sb3_hybrid_grpo.vec.masks import join
from sb3_hybrid_grpo.vec.observations import Observations, assign, concatenate, map_arrays, take
from sb3_hybrid_grpo.vec.view import Frames


class Plan(NamedTuple):
    roots: list[Visit]
    group_size: int
    noise: np.ndarray  # (H, lanes, ...), the policy's
    continued: int | None  # how many groups, from the first on, leave a tip. None: lanes stop where their episodes end.

    @property
    def starts(self) -> Frames:
        return frames_of(self.roots).select(np.arange(self.noise.shape[1]) // self.group_size)

    @property
    def tip_lanes(self) -> np.ndarray:
        """A group's tip is that of its first lane, whatever that lane has earned."""
        return np.arange(self.continued or 0) * self.group_size


def play(runner: Runner, learner: Learner, plan: Plan, rng: np.random.Generator) -> tuple[Experience, list[Visit]]:
    """:return: the steps, and the tips"""
    simulator = runner.simulator
    simulator.start([root.state for root in plan.roots], plan.group_size, rng)
    if isinstance(simulator, EnvSimulator) and plan.continued is not None and not runner.view.wrappers:
        if (actor := learner.row_actor()) is not None:
            return _lane_by_lane(runner, simulator, actor, plan)
    return _StepByStep(runner, learner, plan).play()


def _lane_by_lane(runner: Runner, simulator: EnvSimulator, actor: RowActor, plan: Plan) -> tuple[Experience, list[Visit]]:
    """One restore for each lane, in place of a restore and a save for each step."""
    firsts, starts = plan.tip_lanes, plan.starts
    masks = np.ones((len(starts.age), 0), bool) if starts.masks is None else starts.masks
    played, states = simulator.play(actor, starts.latest(), masks, plan.noise, firsts)  # type: ignore[arg-type]
    runner.count(played.rewards, played.following)
    observations = join(runner.require_finite(played.observations), None if starts.masks is None else played.masks)
    truncated, last = played.truncated & ~played.terminated, take(observations, -1)
    shown, dones = take(observations, slice(-1)), played.terminated | truncated
    experience = Experience(shown, played.actions, played.rewards, dones, truncated, played.following[truncated], last)
    return experience, visits_of(states, runner.view.first_frames(take(last, firsts), len(firsts)))


class _StepByStep:
    """All lanes at once, so that the policy runs on batches, unless the simulator has them take turns."""

    def __init__(self, runner: Runner, learner: Learner, plan: Plan) -> None:
        self.runner, self.learner, self.plan, shape = runner, learner, plan, plan.noise.shape[:2]
        self.starts = plan.starts
        self.shown = map_arrays(lambda array: array[None].repeat(shape[0] + 1, axis=0), runner.view.show(self.starts))
        self.rewards, (self.dones, self.truncated, self.taken) = np.zeros(shape), np.zeros((3, *shape), dtype=bool)
        self.actions: Any = None
        self.finals: dict[tuple[int, int], Observations] = {}  # by depth and lane

    def play(self) -> tuple[Experience, list[Visit]]:
        tips = [tip for running in self.runner.turns(len(self.starts.age)) for tip in self._turn(running)]
        steps = int(self.taken.any(axis=1).sum())
        experience = Experience(
            take(self.shown, slice(steps)),
            self.actions[:steps],
            self.rewards[:steps],
            self.dones[:steps],
            self.truncated[:steps],
            final_observations=concatenate(
                [take(self.shown, (0, slice(0))), *map(self.finals.__getitem__, sorted(self.finals))]
            ),
            last_observations=take(self.shown, steps),
            taken=None if self.plan.continued is not None else self.taken[:steps],
        )
        return experience, tips

    def _turn(self, running: np.ndarray) -> list[Visit]:
        view, frames = self.runner.view, self.starts.select(running)
        simulator: Any = self.runner.simulator
        for depth in range(len(self.rewards)):
            raw, ended = self._step(depth, running, frames)
            if ended.any() and self.plan.continued is None:
                if ended.all():
                    break
                running, frames, raw, ended = running[~ended], frames.select(~ended), take(raw, ~ended), ended[~ended]
            elif ended.any():
                assign(raw := map_arrays(np.array, raw), ended, self.runner.require_finite(simulator.restart(running[ended])))
            frames = view.next_frames(frames, raw, restarted=ended)
            assign(take(self.shown, depth + 1), running, view.show(frames))
        wanted = np.isin(running, self.plan.tip_lanes)
        return visits_of(simulator.tips(running[wanted]), frames.select(wanted)) if wanted.any() else []

    def _step(self, depth: int, running: np.ndarray, frames: Frames) -> tuple[Observations, np.ndarray]:
        """:return: the raw observations, and which episodes have ended"""
        view, at = self.runner.view, (depth, running)
        sampler = self.learner.distribution(take(self.shown, at))
        actions = sampler.squash(sampler.sample(self.plan.noise[at]))
        if self.actions is None:
            self.actions = np.zeros((*self.rewards.shape, *actions.shape[1:]), actions.dtype)
        raw, rewards, terminated, truncated = self.runner.step(running, env_actions(self.learner.policy, actions))
        self.actions[at], self.rewards[at], self.taken[at] = actions, view.rewards(rewards), True
        self.dones[at] = ended = np.logical_or(terminated, truncated)
        self.truncated[at] = cut = ended & np.logical_not(terminated)
        if cut.any():
            shown = view.show(view.next_frames(frames, raw))
            self.finals |= {(depth, running[row]): take(shown, [row]) for row in np.flatnonzero(cut)}
        return raw, ended
