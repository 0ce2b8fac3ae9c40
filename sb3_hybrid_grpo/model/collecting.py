"""The loop over real steps, and the collector that it feeds."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.collect.base import Collector, Step, require_finite_step
from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.errors import BranchingError, Harmful, OptionError, Restarted
from sb3_hybrid_grpo.learners.action_units import is_untrained
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.choice import make_learner
from sb3_hybrid_grpo.model.base import Model
from sb3_hybrid_grpo.options import AnyOptions
from sb3_hybrid_grpo.policies import env_actions, renew_noise
from sb3_hybrid_grpo.recipes.base import Recipe
from sb3_hybrid_grpo.run.budget import Budget
from sb3_hybrid_grpo.run.trainee import Evaluate
from sb3_hybrid_grpo.scaling import was_trained_elsewhere
from sb3_hybrid_grpo.simulators.base import Disturbed, StartOver
from sb3_hybrid_grpo.vec.infos import StepInfos
from sb3_hybrid_grpo.vec.masks import VecMasks, join, offers_masks, split
from sb3_hybrid_grpo.vec.observations import arrays, map_arrays, require_finite
from sb3_hybrid_grpo.vec.workers import vec_env_name


def _with_ending(info: dict[str, Any]) -> dict[str, Any]:
    return info | {"episode": {**info["episode"], "terminated": not info.get("TimeLimit.truncated", False)}}


class Collecting(Model[AnyOptions]):
    def _learner(self) -> Learner:
        return make_learner(self.policy, self._options.learner)

    def _fit_to(self, budget: Budget, replays: bool = False) -> bool:
        """Derive the defaults for a run of this length. :return: whether a rollout is now another"""
        kind, before = type(self._recipe), (self.n_steps, self.group_size)
        self._length = budget.length() | {"replays": replays}
        self._read_options()
        if type(self._recipe) is not kind and is_untrained(self.policy):
            self._recipe.prepare(self.policy)
        return (type(self._recipe), (self.n_steps, self.group_size)) != (kind, before)

    @property
    def _steps_of_cloning(self) -> int:
        """Those before any training, which a run that resets the counters still counts."""
        return 0 if self.num_timesteps else self.num_simulator_steps

    # The collector

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        # Before SB3's reset, which a collector may have to see or to seed.
        self._open_collector(reset_follows=reset_num_timesteps or self._last_obs is None)
        if reset_num_timesteps:
            self.num_simulator_steps = self._steps_of_cloning
        try:
            return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        finally:
            if self._run is None:
                self._holder.close()

    def _open_collector(self, reset_follows: bool = False) -> Collector:
        """One for the env and the options as they are now. The envs are reset if they need it."""
        assert self.env is not None
        self._follow_options()
        if self._options.use_masking is None and self._holder.collector is None and offers_masks(self.env):
            self._notices.warn(
                f"{vec_env_name(self.env)} has action_masks(), which this model ignores. To take legal actions only, pass "
                "use_masking=True, and give predict its action_masks. use_masking=False silences this."
            )
        if self._why_unbranched and self._recipe.may_go_without_branches:
            self._notices.warn(self._why_unbranched)
        if self._budget is not None and self._budget.is_default and (steps := self._recipe.default_steps()):
            self._budget.replace(simulator_steps=round(steps))
        will_reset = reset_follows or self._holder.must_reset or self._last_obs is None  # SB3 drops it to ask for a reset.
        try:
            collector = self._holder.open(self._recipe.collector, self.env, self._options, self._host(), will_reset)
        except BranchingError as error:
            self._go_without_branches(error)
            return self._open_collector(reset_follows)
        except Restarted:
            self._holder.start_over()
            return self._open_collector(reset_follows)
        if will_reset and not reset_follows:
            self._reset_envs(self.env)
        return collector

    def _reset_envs(self, venv: VecEnv) -> None:
        self._last_obs, self._last_episode_starts = venv.reset(), np.ones(venv.num_envs, dtype=bool)  # type: ignore[assignment]

    def _go_without_branches(self, error: BranchingError) -> None:
        if not self._recipe.may_go_without_branches:
            raise error
        self._why_unbranched = error.with_the_outcome()
        self._holder.clear()
        self._read_options()

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """Work whose branches cannot be trusted is dropped, and the run goes on."""
        try:
            try:
                yield
            except (Disturbed, StartOver) as trouble:
                collector = self._holder.collector
                assert collector is not None
                if collector.recover(trouble, patient=not self._recipe.may_go_without_branches):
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

        def evaluate(episodes: int, longest: int, call: int) -> Scores | None:
            rng, player = np.random.default_rng([self._entropy, self._n_rollouts, call]), collector or self._open_collector()
            with self._recovering():
                if simulated:
                    scores = player.simulate_episodes(self._learner(), episodes, longest, rng)
                else:
                    self._holder.close()
                    self._holder.must_reset = True
                    scores = player.evaluate_on_real_envs(self._learner(), episodes, longest, rng)
                if has_goal and scores is not None and (not simulated or player.simulator.uses_the_envs):  # type: ignore[attr-defined]
                    self.num_simulator_steps += scores.steps
                return scores
            return None

        return evaluate if simulated or has_goal else None

    def sampled_scores(self) -> list[tuple[float, float]]:
        """:meta private:"""
        return self._holder.collector.sampled_scores() if self._holder.collector else []

    # A rollout

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Step the real envs until the collector has enough, and leave its batch in the buffer.

        :return: False if a callback stopped the training, or the budget is spent
        """
        if self._budget is None and n_rollout_steps != self.n_steps:
            raise OptionError(f"n_rollout_steps={n_rollout_steps} must be the model's n_steps, {self.n_steps}. Set that.")
        if self._budget is not None and self._budget.remaining(self) == 0:
            return False
        try:
            while True:
                with self._recovering():
                    if (going_on := self._collect(env, callback, rollout_buffer)) is not None:
                        return going_on
        finally:
            self._holder.follow(self.env)
            if self._run is None:
                self._holder.close()

    def _collect(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any) -> bool | None:
        """Callbacks read this method's locals, so they have PPO's names. :return: None if it must begin again"""
        budget, logged = self._budget, self._run is not None and self._run.has_log_output
        self.policy.set_training_mode(False)
        self._refit_scaling()
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        self._holder.follow(self.env)
        collector = self._open_collector()
        env, recipe = collector.venv, self._recipe
        recipe.before_rollout(self.policy)
        collector.length, collector.noise_hold = recipe.n_steps, recipe.noise_hold
        assert self._last_obs is not None
        n_rollout_steps, normalizer, env_name = recipe.n_steps, self._vec_normalize_env, partial(vec_env_name, env)
        collector.has_callback = has_callback = not (isinstance(callback, ConvertCallback) and callback.callback is None)
        learner, n_steps, real_rewards, real_starts = self._learner(), 0, [], []
        require_finite(self._last_obs, "an observation", env_name)
        read_masks = VecMasks(env) if collector.options.use_masking else None
        collector.returns.begin(self._last_episode_starts)
        collector.begin(self._last_obs)
        if budget is not None:
            budget.warn_if_long(self)
        may_stop = "n_steps" in self._derived and self._run is not None and self._run.has_updated

        while not collector.full:
            if self.use_sde:
                self._renew_noise(n_steps, collector)
            observations = map_arrays(np.array, collector.present(self._last_obs))  # A VecEnv may reuse its arrays.
            action_masks = read_masks(f"At timestep {self.num_timesteps}") if read_masks else None
            actions, values, log_probs = collector.act(learner, join(observations, action_masks), has_callback)
            clipped_actions = env_actions(self.policy, actions)
            new_obs: Any
            with collector.turn:
                collector.before_step()
                started = time.perf_counter()
                new_obs, rewards, dones, infos = env.step(clipped_actions)
                seconds = (time.perf_counter() - started) / env.num_envs
                paced = budget is not None and budget.note_step(seconds, collector.own_share)
                rewards = rewards.reshape(env.num_envs)  # SubprocVecEnv stacks rewards that are arrays as they come.
                self.num_timesteps += env.num_envs
                self.num_simulator_steps += env.num_envs
                collector.require_same_envs()
                require_finite_step(new_obs, rewards, infos, normalizer, env_name)
                collector.after_step(new_obs, dones)
            if logged:
                collector.note(rewards, dones, infos)
            if has_callback:
                obs_tensor = learner.as_tensors(observations)
                callback.update_locals(locals())
            going_on = self._on_step(callback, collector, rewards, new_obs) if has_callback else callback.on_step()
            real_rewards.append(rewards.copy())
            real_starts.append(self._last_episode_starts)
            # Also when stopped, so that a later learn() goes on from the env's true state.
            self._last_obs, self._last_episode_starts = new_obs, dones
            if not going_on or (budget is not None and budget.out_of_time()):
                return False
            self._update_info_buffer(infos, dones)
            collector.add(Step(observations, actions, real_rewards[-1], dones.copy(), infos, new_obs, action_masks))
            n_steps += 1
            if budget is not None:
                replays = self._length["replays"]
                if (paced or collector.replays > replays) and self._fit_to(budget, replays or collector.replays):
                    return None
                if may_stop and not collector.full and budget.is_overdrawn(self):
                    return False

        self._finish(collector, recipe, rollout_buffer)
        rollout_buffer.rewards, rollout_buffer.episode_starts = np.array(real_rewards), np.array(real_starts, np.float32)
        callback.update_locals(locals())
        callback.on_rollout_end()
        if has_callback and not np.array_equal(rollout_buffer.rewards, real_rewards):
            self._notices.warn(
                "A callback changed rollout_buffer.rewards after the advantages were computed, which has no effect. "
                "Write to rollout_buffer.advantages, or change the rewards in a wrapper of the env."
            )
        return True

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: Any = None) -> None:
        """With each episode, whether it terminated."""
        if isinstance(infos, StepInfos):
            ended = np.flatnonzero(dones)[-self._stats_window_size :]
            infos, dones = [infos[slot] for slot in ended], np.ones(len(ended), bool)
        super()._update_info_buffer([_with_ending(info) if info.get("episode") else info for info in infos], dones)

    def _on_step(self, callback: BaseCallback, collector: Collector, rewards: np.ndarray, observations: Any) -> bool:
        """Call the callback, and warn if it edits in place what training will not use."""
        exposed = {"rewards": rewards, "new_obs": observations}
        before = {name: map_arrays(np.array, exposed[name]) for name in collector.ignored_locals}
        going_on = callback.on_step()
        for name, values in before.items():
            if not all(map(np.array_equal, arrays(values), arrays(exposed[name]))):
                self._notices.warn(
                    f"A callback changed locals[{name!r}], but {collector.ignored_locals[name]}. "
                    "Make that change in a Gymnasium wrapper of the env, where it counts everywhere."
                )
        return going_on

    def _renew_noise(self, step: int, collector: Collector) -> None:
        if self.sde_sample_freq > 0 and step % self.sde_sample_freq == 0:
            self.policy.reset_noise(self.n_envs)
        if collector.wants_noise_by_episode:
            renew_noise(self.policy, np.asarray(self._last_episode_starts))

    def _finish(self, collector: Collector, recipe: Recipe, buffer: GroupRolloutBuffer) -> None:
        learner, started = self._learner(), time.perf_counter()
        record = collector.finish(learner, self._rng)
        if collector.simulated_steps:
            self._branch_seconds += time.perf_counter() - started
        self.num_simulator_steps += collector.simulated_steps
        self._n_rollouts += 1
        if self.policy.scaler and not self.policy.scaler.rollouts:
            self.policy.scaler.observe(split(record.seen)[0])
        batch, stats = recipe.estimate(record, learner)
        self._seen, action_masks = split(batch.observations)
        episodes = learner.episodes_of(self._seen) if batch.episodes is None else batch.episodes
        buffer.batch = batch._replace(observations=self._seen, action_masks=action_masks, episodes=episodes)
        for key, value in (stats | collector.statistics()).items():
            self.logger.record(key, value, exclude=("stdout", "log", "csv") if isinstance(value, str) else None)

    def _refit_scaling(self) -> None:
        """Before a rollout, so that no batch straddles a change. Weights that stand still keep their inputs."""
        mark, self._mark = self._mark, []
        if self.policy.scaler and mark and was_trained_elsewhere(self.policy, mark):
            self.policy.scaler.keep()
            self._notices.warn(
                "The policy's weights were changed outside learn(), so its observation scaling stays as they know it. "
                "If they are only another random start, pass it through policy_kwargs or a policy class, to have it fitted."
            )
        learning = self._now(self.lr_schedule) > 0 and all(each.requires_grad for each in self.policy.parameters())
        if self.policy.scaler and self._seen is not None and learning:
            self.policy.scaler.observe(self._seen)
        self._seen = None
