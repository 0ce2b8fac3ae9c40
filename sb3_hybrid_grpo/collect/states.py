"""Keeping the states of the real trajectory, and dropping them when the env is changed from outside."""

from abc import abstractmethod

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.base import Host, Step
from sb3_hybrid_grpo.collect.evaluate import simulated_episodes
from sb3_hybrid_grpo.collect.pool import StatePool, Visit, visits_of
from sb3_hybrid_grpo.collect.real import RealCollector
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.data import Rollout, Scores
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.simulators.base import StartOver, Verdict
from sb3_hybrid_grpo.vec.observations import Observations
from sb3_hybrid_grpo.vec.view import FrameStack
from sb3_hybrid_grpo.vec.workers import vec_env_name

# What each branch may spend on being replayed to: so many steps, or so many times its own length.
REPLAY_STEPS, REPLAY_LENGTHS = 128, 4


class StateCollector(RealCollector):
    """The base of the collectors that simulate. ``visits`` has a list for each real step, with the state of each env."""

    ignored_locals = dict.fromkeys(
        ("rewards", "new_obs"), "branches call no callback, so nearly all of training goes without it"
    )

    def __init__(self, venv: VecEnv, options: HybridOptions, host: Host) -> None:
        super().__init__(venv, options, host)
        self.runner = runner = Runner(venv, options.simulator, bool(options.use_masking), self.signal_keys)
        self.simulator, self.view, self.turn, self.pool = runner.simulator, runner.view, runner.turn, StatePool()
        self._evaluated: list[Visit] = []
        self.stack = FrameStack(self.view)
        self._last_was_changed, self._counted = False, 0
        self._replay_credit = 0

    def verdict(self, observations: Observations) -> Verdict:
        if self.stack.frames is None:
            self._start(observations)
            self.stack.frames = None  # A callback may still change the env before the first step.
        return self.simulator.verdict

    def _start(self, observations: Observations) -> None:
        self.stack.push(self.view.raw(observations), starts=True)
        self._snapshot()

    def open(self, options: HybridOptions, will_reset: bool) -> None:
        self.simulator.attach(self.venv)
        super().open(options, will_reset)

    def close(self) -> None:
        self.simulator.detach()
        super().close()

    def can_take(self, options: HybridOptions) -> bool:
        return super().can_take(options) and options.simulator == self.options.simulator

    def recover(self, trouble: Exception, patient: bool) -> bool:
        if not isinstance(trouble, StartOver):
            self.forget()
            return False
        self.runner.explain(trouble, patient)
        self.stack.frames = None
        self._drop_states()
        return True

    def begin(self, observations: Observations) -> None:
        super().begin(observations)
        self.visits: list[list[Visit]] = []
        self.outdated_steps, self._evaluated = 0, []
        self.simulator.has_callback = self.has_callback
        if self.stack.frames is None:
            self._start(observations)
        elif self.simulator.changed(thorough=True):
            self.forget()

    def can_simulate_episodes(self, has_goal: bool) -> bool:
        """A goal is not left to a simulator that is taken on trust."""
        return self.simulator.can_restart and not (has_goal and self.simulator.exact is None)

    def simulate_episodes(self, learner: Learner, episodes: int, longest: int, rng: np.random.Generator) -> Scores | None:
        if self.stack.frames is None:
            return None
        if self.simulator.changed(thorough=True):  # The end of the episodes would undo what a callback has written.
            self.forget()
        # A second evaluation goes on where the first ended, for each reset may take the next day of some data.
        scores, self._evaluated = simulated_episodes(
            self.runner, self._evaluated or self._present(), learner, episodes, longest, tuple(self.options.limits or ()), rng
        )
        return scores

    def _keeps_every_state(self) -> bool:
        """Whether it takes a snapshot at each real step, and not only at the end of a rollout."""
        return True

    def _current_visits(self) -> list[Visit]:
        """This rollout's, since the env was last changed."""
        return [visit for step in self.visits[self.outdated_steps :] for visit in step]

    def before_step(self) -> None:
        self._notice_changes()
        if self._keeps_every_state():
            self.visits.append(self._present())

    def _present(self) -> list[Visit]:
        assert self.stack.frames is not None
        return visits_of(self.states, self.stack.frames._replace(masks=self._masks))

    def after_step(self, observations: Observations, dones: np.ndarray) -> None:
        self.stack.push(self.view.raw(observations), dones)
        if self._keeps_every_state() or len(self.steps) + 1 >= self.options.n_steps:
            self._snapshot()
        else:
            self._read_masks()
            self.simulator.after_real_step()

    def add(self, step: Step) -> None:
        super().add(step)
        if not self.full:
            return
        self._notice_changes()
        again, self._last_was_changed = self._last_was_changed, False
        if self.simulator.changed(thorough=True):
            self.forget()
            if again:
                self.notices.warn(
                    f"{self.simulator.method}: the env had changed by the end of two rollouts in a row. Such rollouts are "
                    "now used as they are, so some branches may start from states that are out of date."
                )
            else:
                # There is no telling which of this rollout's states it has spoilt, so collect others.
                self.begin(step.next_observations)
            self._last_was_changed = True

    def finish(self, learner: Learner, rng: np.random.Generator) -> Rollout:
        rollout = self._simulate(learner, rng)
        self.simulated_steps, self._counted = self.runner.steps_taken - self._counted, self.runner.steps_taken
        return rollout

    @abstractmethod
    def _simulate(self, learner: Learner, rng: np.random.Generator) -> Rollout: ...

    def _replay_allowance(self, branches: int) -> int:
        return branches * max(REPLAY_STEPS, REPLAY_LENGTHS * self.options.branch_steps)

    def _pay_for_replay(self, allowance: int, roots: list[Visit], group_size: int, returns: int = 1) -> bool:
        """Rollouts save up their allowances, and branch only if those cover the replay. So its cost is linear in the run.

        :param returns: how often the envs are brought back to their real states
        """
        steps_to = self.simulator.steps_to
        cost = group_size * sum(steps_to(root.state) for root in roots) + returns * sum(map(steps_to, self.states))
        self._replay_credit += allowance
        if cost > self._replay_credit:
            self.notices.warn(
                f"The episodes of {vec_env_name(self.venv)} are so long that replay cannot reach every state, so some "
                "rollouts learn from their real steps alone. Cut them with a TimeLimit, or give the env get_state and "
                "set_state."
            )
            return False
        self._replay_credit -= cost
        return True

    def _notice_changes(self) -> None:
        if self.has_callback and self.simulator.changed(thorough=False):
            self.outdated_steps = len(self.visits)
            self.forget()

    def _read_masks(self) -> None:
        """Before the state is taken, since an env may keep the mask that it has worked out."""
        read = self.runner.real_masks
        self._masks = None if read is None else read(f"At timestep {self.host.timesteps()}")

    def _snapshot(self) -> None:
        self._read_masks()
        assert self.stack.frames is not None
        with self.turn:
            self.states = self.simulator.snapshot(self.stack.frames.latest())
            self.simulator.after_real_step()

    def _drop_states(self) -> None:
        self.pool.clear()
        self._evaluated = []

    def forget(self) -> None:
        """The env was changed, by a curriculum perhaps. Earlier states would bring the old one back."""
        self._drop_states()
        self._snapshot()
