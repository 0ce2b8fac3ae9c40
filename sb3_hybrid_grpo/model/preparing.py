"""Between rollouts: timing and checking the env for the plan, and keeping a collector that fits the plan."""

import math
import statistics
import textwrap
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.base import Collector
from sb3_hybrid_grpo.collect.evaluate import timed_steps
from sb3_hybrid_grpo.control.env import ControlledEnv
from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.errors import BranchingError, Harmful, Restarted
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.choice import make_learner
from sb3_hybrid_grpo.model.base import Model
from sb3_hybrid_grpo.options import AnyOptions
from sb3_hybrid_grpo.plan.facts import with_verdict, without_branches
from sb3_hybrid_grpo.run.budget import PACED_STEPS, SLOW_STEP, Budget
from sb3_hybrid_grpo.run.curve import plot_costs_beside_limits
from sb3_hybrid_grpo.run.trainee import Evaluate
from sb3_hybrid_grpo.simulators.base import Disturbed, StartOver
from sb3_hybrid_grpo.text_spaces import is_text
from sb3_hybrid_grpo.vec.masks import offers_masks
from sb3_hybrid_grpo.vec.workers import vec_env_name


class Preparing(Model[AnyOptions]):
    def _learner(self) -> Learner:
        return make_learner(self.policy, self._plan.options.learner)

    def _plan_for(self, budget: Budget) -> None:
        env = self._plan.facts.env
        self._replan(length=budget.length(env.step_seconds))
        budget.follow(self._plan.length)

    def _time_env(self, budget: Budget) -> None:
        """Before training, so that a plan can tell how many steps a budget in seconds affords."""
        assert self.env is not None
        facts = self._plan.facts.env
        if budget.limits.seconds == math.inf or facts.step_seconds is not None or is_text(self.action_space):
            return
        if self._controller is not None:  # Its owner has few steps, however quick they are.
            self._replan(env=replace(facts, step_seconds=SLOW_STEP))
            return self._plan_for(budget)
        self._holder.start_over()
        seconds: list[float] = []
        with closing(timed_steps(self.env, self._learner(), bool(self.use_masking))) as steps:
            while len(seconds) < PACED_STEPS and not budget.out_of_time():
                seconds.append(next(steps))
        self.num_simulator_steps += len(seconds) * self.n_envs
        if seconds:
            self._replan(env=replace(facts, step_seconds=statistics.median(seconds)))
            self._plan_for(budget)

    def _check_env(self) -> None:
        """Between rollouts. If the env is branched in another way than the plan says, a new plan starts."""
        assert self.env is not None
        while True:
            self._holder.follow(self._trained_env)
            with self._recovering():
                collector = self._open_collector()
                assert self._last_obs is not None
                verdict, facts = collector.verdict(self._last_obs), self._plan.facts.env
                if verdict is None or (verdict.method, verdict.replays) == (facts.method, facts.needs_replay):
                    return
                self._replan(env=with_verdict(facts, verdict, vec_env_name(self.env)))

    def _announce_plan(self) -> None:
        if self._plan == self._announced:
            return
        self._announced = self._plan
        if self.verbose >= 1:
            print(self._plan)
        plot_costs_beside_limits(self.logger, self._plan.options.limits or {})
        if self.logger.output_formats:
            # Indented, so that TensorBoard shows it as it is and not as Markdown.
            self.logger.record(
                "train/plan", textwrap.indent(str(self._plan), "    "), exclude=("stdout", "log", "json", "csv")
            )

    @property
    def _steps_of_cloning(self) -> int:
        """Those before any training, which a run that resets the counters still counts."""
        return 0 if self.num_timesteps else self.num_simulator_steps

    # The collector

    @property
    def _trained_env(self) -> VecEnv:
        """The env as the policy sees it."""
        assert self.env is not None
        if self._controller is None:
            return self.env
        wanted = self.env, self._control, self._state.control.get("corrected", {}), bool(self.use_masking)
        made = self._controlled_env
        if made is None or (made.venv, made.control, made.values, made.masked) != wanted:
            self._holder.start_over()
            self._controlled_env = ControlledEnv(*wanted)
        return self._controlled_env

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        self._leave_file(reset_num_timesteps)
        # Before SB3's reset, which a collector may have to see or to seed.
        if self._controller is None:
            self._open_collector(reset_follows=reset_num_timesteps or self._last_obs is None)
        if reset_num_timesteps:
            self.num_simulator_steps = self._steps_of_cloning
        try:
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
            if self._controller is None:
                self._check_env()
            else:
                self._holder.start_over()
            return result
        finally:
            if self._run is None:
                self._holder.close()

    def _leave_file(self, is_new_run: bool) -> None:
        """What a loaded model knows of the env that it was saved with may not hold for the present one."""
        if self._was_loaded:
            self._was_loaded = False
            self._replan(env=self._env_facts())
            if is_new_run:
                self._state.replay_buffer = {}

    def _open_collector(self, reset_follows: bool = False) -> Collector:
        """One for the env and the options as they are now. The envs are reset if they need it."""
        assert self.env is not None
        self._follow_options()
        if self._plan.options.use_masking is None and self._holder.collector is None and offers_masks(self.env):
            self._notices.warn(
                f"{vec_env_name(self.env)} has action_masks(), which this model ignores. To take legal actions only, pass "
                "use_masking=True, and give predict its action_masks. use_masking=False silences this."
            )
        if self._budget is not None:
            self._budget.follow(self._plan.length)
        venv = self._trained_env
        will_reset = reset_follows or self._holder.must_reset or self._last_obs is None  # SB3 drops it to ask for a reset.
        try:
            collector = self._holder.open(self._estimator.collector, venv, self._plan.options, self._host(), will_reset)
        except BranchingError as error:
            self._go_without_branches(error)
            return self._open_collector(reset_follows)
        except Restarted:
            self._holder.start_over()
            return self._open_collector(reset_follows)
        if will_reset and not reset_follows:
            self._reset_envs(venv)
        return collector

    def _reset_envs(self, venv: VecEnv) -> None:
        self._last_obs, self._last_episode_starts = venv.reset(), np.ones(venv.num_envs, dtype=bool)  # type: ignore[assignment]

    def _go_without_branches(self, error: BranchingError) -> None:
        if self._plan.insists_on_branches:
            raise error
        self._notices.warn(error.with_the_outcome())
        self._holder.clear()
        self._replan(env=without_branches(self._plan.facts.env, error))

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """Work whose branches cannot be trusted is dropped, and the run goes on."""
        try:
            try:
                yield
            except (Disturbed, StartOver) as trouble:
                collector = self._holder.collector
                assert collector is not None
                if collector.recover(trouble, patient=self._plan.insists_on_branches):
                    self._reset_envs(collector.venv)
        except BranchingError as error:
            self._holder.must_reset |= not isinstance(error, Harmful)
            self._go_without_branches(error)
        except Restarted:
            self._holder.start_over()

    # Scores, for a run's curve

    def evaluator(self, has_goal: bool) -> Evaluate | None:
        """:meta private:"""
        collector = self._holder.collector
        simulated = collector is not None and collector.can_simulate_episodes(has_goal)

        def evaluate(episodes: int, longest: int, seed: int) -> Scores | None:
            rng, player = np.random.default_rng([self._entropy, self._n_rollouts, seed]), collector or self._open_collector()
            with self._recovering():
                if simulated:
                    scores = player.simulate_episodes(self._learner(), episodes, longest, rng)
                else:
                    self._holder.close()
                    self._holder.must_reset = True
                    scores = self._estimator.evaluate(player, self._learner(), episodes, longest, rng)
                if has_goal and scores is not None and (not simulated or player.simulator.uses_the_envs):  # type: ignore[attr-defined]
                    self.num_simulator_steps += scores.steps
                return scores
            return None

        return evaluate if simulated or has_goal else None

    def sampled_scores(self) -> list[tuple[float, float]]:
        """:meta private:"""
        return self._holder.collector.sampled_scores() if self._holder.collector else []
