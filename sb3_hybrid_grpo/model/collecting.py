"""A rollout: the loop over real steps, and the way from its record to the batch."""

import math
import time
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.collect.base import Collector, Step, require_finite_step
from sb3_hybrid_grpo.control.env import ControlledEnv
from sb3_hybrid_grpo.data import Estimate
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.estimators.base import Estimator
from sb3_hybrid_grpo.estimators.limits import LEAST_RUN
from sb3_hybrid_grpo.estimators.reference import kl_coef, with_reference
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.model.preparing import Preparing
from sb3_hybrid_grpo.options import AnyOptions
from sb3_hybrid_grpo.policies import env_actions, renew_noise
from sb3_hybrid_grpo.scaling import was_trained_elsewhere
from sb3_hybrid_grpo.vec.infos import StepInfos
from sb3_hybrid_grpo.vec.masks import VecMasks, join, split
from sb3_hybrid_grpo.vec.observations import arrays, map_arrays, require_finite
from sb3_hybrid_grpo.vec.workers import step_during, vec_env_name


def _with_ending(info: dict[str, Any]) -> dict[str, Any]:
    return info | {"episode": {**info["episode"], "terminated": not info.get("TimeLimit.truncated", False)}}


class Collecting(Preparing[AnyOptions]):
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
                self._check_env()
                with self._recovering():
                    return self._collect(env, callback, rollout_buffer)
        finally:
            self._holder.follow(self._trained_env)
            if self._run is None:
                self._holder.close()

    def _collect(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any) -> bool:
        """Callbacks read this method's locals, so they have PPO's names."""
        budget, logged = self._budget, self._run is not None and self._run.has_log_output
        self.policy.set_training_mode(False)
        self._refit_scaling()
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        self._holder.follow(self._trained_env)
        collector = self._open_collector()
        env, estimator = collector.venv, self._estimator
        self._announce_plan()
        self._schedule_std()
        collector.settings = estimator.next_rollout(self.policy, self._now())
        assert self._last_obs is not None
        n_rollout_steps, normalizer, env_name = (
            collector.settings.n_steps,
            unwrap_vec_normalize(env),
            partial(vec_env_name, env),
        )
        collector.has_callback = has_callback = not (isinstance(callback, ConvertCallback) and callback.callback is None)
        learner, n_steps, real_rewards, real_starts = self._learner(), 0, [], []
        require_finite(self._last_obs, "an observation", env_name)
        read_masks = VecMasks(env) if collector.options.use_masking else None
        collector.returns.begin(self._last_episode_starts)
        collector.begin(self._last_obs)
        if budget is not None:
            budget.warn_if_long(self)
        chores = estimator.chores(collector, learner, self._now(), self._rng)
        may_stop = "n_steps" in self._plan.defaults and self._run is not None and self._run.has_updated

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
                new_obs, rewards, dones, infos = step_during(env, clipped_actions, chores)
                rewards = rewards.reshape(env.num_envs)  # SubprocVecEnv stacks rewards that are arrays as they come.
                self.num_timesteps += env.num_envs
                self.num_simulator_steps += env.num_envs
                collector.require_same_envs()
                require_finite_step(new_obs, rewards, infos, normalizer, env_name)
                collector.after_step(new_obs, dones)
            if logged:
                collector.note(rewards, dones, infos)
            if collector.options.limits:
                estimator.limits.note_keys(infos, dones)
                collector.add_costs(self._last_episode_starts, dones, infos)
            if has_callback:
                obs_tensor = learner.as_tensors(observations)
                callback.update_locals(locals() | (env.as_played if isinstance(env, ControlledEnv) else {}))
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
            if budget is not None and may_stop and not collector.full and budget.is_overdrawn(self):
                return False

        self._finish(collector, estimator, rollout_buffer, n_steps * env.num_envs)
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
        every = collector.options.sde_sample_freq
        if every > 0 and step % every == 0:
            self.policy.reset_noise(self.n_envs)
        if collector.wants_noise_by_episode:
            renew_noise(self.policy, np.asarray(self._last_episode_starts))

    def _finish(self, collector: Collector, estimator: Estimator, buffer: GroupRolloutBuffer, real_steps: int) -> None:
        learner, started = self._learner(), time.perf_counter()
        record = collector.finish(learner, self._rng)
        if collector.simulated_steps:
            self._branch_seconds += time.perf_counter() - started
        self.num_simulator_steps += collector.simulated_steps
        self._n_rollouts += 1
        if self.policy.scaler and not self.policy.scaler.rollouts:
            self.policy.scaler.observe(split(record.seen)[0])
        if collector.options.limits:
            record = self._under_limits(collector, estimator, record, real_steps + collector.simulated_steps)
        batch, stats = self._estimate(estimator, record, learner)
        self._seen, action_masks = split(batch.observations)
        episodes = learner.episodes_of(self._seen) if batch.episodes is None else batch.episodes
        buffer.batch = batch._replace(observations=self._seen, action_masks=action_masks, episodes=episodes)
        for key, value in (stats | collector.statistics()).items():
            self.logger.record(key, value, exclude=("stdout", "log", "csv") if isinstance(value, str) else None)

    def _under_limits(self, collector: Collector, estimator: Estimator, record: Any, steps: int) -> Any:
        """:param steps: the simulator steps of the rollout"""
        run_steps = self.num_simulator_steps if self._budget is None else self._budget.expected_steps(self)
        ended, collector.episode_costs = collector.episode_costs, []
        for key, value in estimator.limits.follow(record, ended, steps / max(run_steps, LEAST_RUN)).items():
            self.logger.record(key, value)
        return estimator.penalized(record)

    def _estimate(self, estimator: Estimator, record: Any, learner: Learner) -> Estimate:
        for message in estimator.warnings(record):
            self._notices.warn(message)
        fitted = estimator.fit(record, learner, self._now(), self._rng)
        batch, stats = estimator.estimate(record, learner, self._rng)
        steps, state = estimator.count(record, batch, self.policy), self._state
        if state.steps_since_cloning is not None:
            state.steps_since_cloning += steps
        # From the first rollout on, even where a schedule of beta begins at 0.
        if kl_coef(state.steps_since_cloning) or getattr(estimator.options, "beta", 0) != 0:
            batch = with_reference(batch, learner, state)
        return Estimate(batch, fitted | stats)

    def _schedule_std(self) -> None:
        """Before a rollout, so that its actions are drawn and judged under one σ."""
        ratio, now, state = self._plan.options.final_std_ratio, self._now(), self._state
        log_std = getattr(self.policy, "log_std", None)
        if ratio == "learned":
            state.first_log_std = None
        elif log_std is not None and log_std.requires_grad and now.learning_rate > 0:
            if state.first_log_std is None:
                state.first_log_std = log_std.detach().cpu().clone()
            log_std.detach().copy_(state.first_log_std + now.spent * math.log(ratio))

    def _refit_scaling(self) -> None:
        """Before a rollout, so that no batch straddles a change. Weights that stand still keep their inputs."""
        mark, self._mark = self._mark, []
        if self.policy.scaler and mark and was_trained_elsewhere(self.policy, mark):
            self.policy.scaler.keep()
            self._notices.warn(
                "The policy's weights were changed outside learn(), so its observation scaling stays as they know it. "
                "If they are only another random start, pass it through policy_kwargs or a policy class, to have it fitted."
            )
        learning = self._now().learning_rate > 0 and all(each.requires_grad for each in self.policy.parameters())
        if self.policy.scaler and self._seen is not None and learning:
            self.policy.scaler.observe(self._seen)
        self._seen = None
