"""Looking ahead in the env at each decision."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.playing import Move, beginning_with, play, policy_actor
from sb3_hybrid_grpo.collect.pool import Visit, frames_of, visits_of
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.common.notices import Notices
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.errors import BranchingError, Harmful, WayOut
from sb3_hybrid_grpo.estimators.base import Appraisal
from sb3_hybrid_grpo.guidance.search import Search, Tried, candidates
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.threads import limited_threads
from sb3_hybrid_grpo.policies import env_actions
from sb3_hybrid_grpo.simulators.base import Disturbed, StartOver
from sb3_hybrid_grpo.vec.observations import as_batch
from sb3_hybrid_grpo.vec.view import FrameStack, VecView
from sb3_hybrid_grpo.vec.workers import vec_env_name

RESET = "reset the env inside the planner's block"


@contextmanager
def _ways_out() -> Iterator[None]:
    """Those of training, such as branching nothing, are none for a planner."""
    try:
        yield
    except BranchingError as error:
        force = ['pass simulator="snapshot" or "replay" to planner, if that does no harm'] * isinstance(error, Harmful)
        raise error.offering(*force or [WayOut.STATE], WayOut.MODEL) from error.__cause__


class Planner:
    """What ``model.planner`` returns. Use it in a ``with`` block, and reset the env inside that.

    :ivar num_simulator_steps: those of all its branches so far
    :ivar num_decisions: how many actions it has returned
    :ivar num_overruled: how many of them were not the policy's own
    """

    def __init__(
        self, env: Any, make_runner: Callable[[], Runner], learner: Learner, appraisal: Appraisal, steps: int, seed: Any
    ) -> None:
        self._env, self._make_runner, self._learner, self._appraisal = env, make_runner, learner, appraisal
        self._search, self._rng = Search(steps, appraisal.values is not None), np.random.default_rng(seed)
        self._hooks: ExitStack | None = None
        self._notices = Notices()
        self.num_simulator_steps = self.num_decisions = self.num_overruled = 0

    def __enter__(self) -> "Planner":
        with _ways_out(), ExitStack() as hooks:
            self._runner = self._make_runner()
            self._stack = FrameStack(self._runner.view)
            self._runner.simulator.attach(self._runner.venv)
            hooks.callback(self._runner.simulator.detach)
            self._first_reset = hooks.enter_context(ExitStack())
            if isinstance(self._env, VecEnv):
                hooks.enter_context(overridden(self._env, reset=partial(self._reset, self._env.reset)))
                hooks.enter_context(overridden(self._env, step_wait=partial(self._step_wait, self._env.step_wait)))
            else:  # Only for one call, since branches reset this env too.
                self._first_reset.enter_context(overridden(self._env, reset=self._reset_once))
            self._hooks = hooks.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        hooks, self._hooks = self._hooks, None
        assert hooks is not None
        hooks.close()

    # Following the real env

    def _reset_once(self, **arguments: Any) -> Any:
        self._first_reset.close()
        return self._reset(partial(self._env.reset, **arguments))

    def _reset(self, reset: Callable[[], Any]) -> Any:
        """The start-up check may spoil an episode, so it gets one that the user has not seen yet."""
        while True:
            result = reset()
            self._follow(result if isinstance(self._env, VecEnv) else result[0], starts=True)
            try:
                with _ways_out():
                    self._present()
                return result
            except StartOver:
                pass

    def _step_wait(self, step_wait: Callable[[], Any]) -> Any:
        observations, _, dones, _ = result = step_wait()
        self._follow(observations, dones)
        return result

    def _follow(self, observation: Any, starts: Any) -> None:
        if isinstance(self._env, VecEnv):
            raw = VecView(self._env).raw(observation)
        else:
            raw = as_batch([observation], self._env.observation_space)
        self._stack.push(raw, starts)

    def _present(self) -> list[Visit]:
        runner, frames = self._runner, self._stack.frames
        assert frames is not None
        if runner.real_masks is not None:
            frames = frames._replace(masks=runner.real_masks("At a decision of the planner"))
        with runner.turn:
            return visits_of(runner.simulator.snapshot(frames.latest()), frames)

    # Deciding

    def act(self, observation: Any) -> Any:
        """As ``predict(observation, deterministic=True)[0]``, unless looking ahead shows another action to be better.

        :param observation: the env's latest. For a VecEnv it is the batch, and so is the answer.
        """
        if self._hooks is None:
            raise RuntimeError("A planner acts only within its block: with model.planner(env) as planner: ...")
        self._first_reset.close()
        if self._stack.frames is None and self._runner.view.depth > 1:
            raise BranchingError("The planner has not seen the frames of this stack.").offering(RESET)
        before = self._runner.steps_taken
        if self._stack.frames is None or not isinstance(self._env, VecEnv):
            self._follow(observation, starts=False)
        try:
            with _ways_out(), limited_threads(self._learner.policy):
                actions = env_actions(self._learner.policy, self._decide_all())
        except StartOver as trouble:
            raise BranchingError(
                f"The present episode of {vec_env_name(self._runner.venv)} cannot be branched: "
                f"{str(trouble) or 'it began before the planner did'}."
            ).offering(RESET, WayOut.STATE, WayOut.MODEL) from trouble
        finally:
            self.num_simulator_steps += self._runner.steps_taken - before
        return actions if isinstance(self._env, VecEnv) else actions[0]

    def _decide_all(self) -> np.ndarray:
        try:
            return np.array([self._decide(visit) for visit in self._present()])
        except Disturbed:  # What the branches wrote to is part of the state from now on.
            return self._decide_all()

    def _decide(self, visit: Visit) -> np.ndarray:
        actions = candidates(self._learner.distribution(self._runner.view.show(frames_of([visit]))), self._rng)
        # Continuous ones may be clipped to the same.
        firsts = np.unique(env_actions(self._learner.policy, actions), axis=0, return_index=True)[1]
        actions = actions[np.sort(firsts)]
        place = self._search.choose(actions, lambda *asked: self._runner.run(partial(self._try, visit, *asked)))
        self.num_decisions, self.num_overruled = self.num_decisions + 1, self.num_overruled + (place > 0)
        return actions[place]

    def _try(self, visit: Visit, actions: np.ndarray, trials: int, horizon: int) -> Tried:
        """Each action, and then the policy's likeliest."""
        runner, appraisal, firsts = self._runner, self._appraisal, np.tile(actions, (trials, 1))
        act = beginning_with(firsts, policy_actor(self._learner), self._learner.policy)
        worths, lengths = np.zeros(len(firsts)), np.zeros(len(firsts), int)

        def see(move: Move) -> np.ndarray:
            worths[move.running] += appraisal.gamma**move.depth * appraisal.rewards(runner.view.rewards(move.rewards))
            lengths[move.running] += 1
            if (cut := (move.ended | (move.depth == horizon - 1)) & ~move.terminated).any():
                worths[move.running[cut]] += appraisal.gamma ** (move.depth + 1) * self._values(move, cut)
            return ~move.ended

        runner.simulator.start([visit.state] * trials, len(actions), self._rng)
        list(play(runner, act, frames_of([visit] * len(firsts)), horizon, see))
        return Tried(worths.reshape(trials, len(actions)), int(lengths.sum()))

    def _values(self, move: Move, cut: np.ndarray) -> np.ndarray:
        if self._appraisal.values is not None:
            return self._appraisal.values(self._runner.view.show(move.reached.select(cut)))
        if not move.ended[cut].all():
            self._notices.warn(
                "The model has no trained critic, so the planner only counts branches that reach the end of the episode, "
                "and some did not. Give it more simulator_steps, or train HybridGRPO."
            )
        return np.where(move.ended[cut], 0, np.nan)
