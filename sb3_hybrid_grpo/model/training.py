"""The training that the three algorithms share: ``learn``, the loop over real steps, and the one ``train()``."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import FloatSchedule, explained_variance, obs_as_tensor, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.collect.base import Collector, Step, require_finite_step
from sb3_hybrid_grpo.data import Estimate, Scores
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.autograd import AutogradLearner
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.choice import make_learner
from sb3_hybrid_grpo.learners.guards import limited_threads, std_within_range, undone_on_divergence
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.maths.steering import STD_SHARE, TARGET_KL, steered
from sb3_hybrid_grpo.model.adapters import train_adapters
from sb3_hybrid_grpo.model.base import Model
from sb3_hybrid_grpo.options import AnyOptions
from sb3_hybrid_grpo.policies import dropout_layers, env_actions
from sb3_hybrid_grpo.run.budget import Budget, BudgetBar
from sb3_hybrid_grpo.run.curve import Evaluate, plot_by_simulator_steps
from sb3_hybrid_grpo.run.run import Run, RunOptions
from sb3_hybrid_grpo.scaling import mark_of, normalized_head, was_trained_elsewhere
from sb3_hybrid_grpo.vec.masked_play import masked_evaluations
from sb3_hybrid_grpo.vec.masks import VecMasks, join, offers_masks, split
from sb3_hybrid_grpo.vec.observations import arrays, map_arrays, require_finite
from sb3_hybrid_grpo.vec.workers import vec_env_name

Self = TypeVar("Self", bound="GroupPPO")

# The default length of a run on text, in completions.
TEXT_TIMESTEPS = 10_000


class GroupPPO(Model[AnyOptions]):
    """The base of ``HybridGRPO`` and ``GRPO``. A subclass names its options, collector, estimator and objective."""

    #: What training changes, besides the weights and the optimizer. A checkpoint brings these back.
    _progress_attributes: ClassVar[tuple[str, ...]] = (
        "num_timesteps",
        "num_simulator_steps",
        "_n_updates",
        "_n_rollouts",
        "_episode_num",
        "_current_progress_remaining",
        "_rate_share",
        "_mark",
        "ep_info_buffer",
        "ep_success_buffer",
    )

    #: The weights as they were made, or as the last run left them. It is empty during a run.
    _mark: list[float] | None = None

    def _setup_model(self) -> None:
        super()._setup_model()
        if self._mark is None:
            self._mark = mark_of(self.policy)

    # What the algorithms differ in

    @classmethod
    def _default_timesteps(cls, group_size: int | None) -> int:
        raise NotImplementedError

    def _collector_class(self, options: AnyOptions) -> type[Collector]:
        raise NotImplementedError

    def _make_collector(self, env: VecEnv, options: AnyOptions, will_reset: bool) -> Collector:
        raise NotImplementedError

    def _estimate(self, record: Any, learner: Learner, options: AnyOptions) -> Estimate:
        """:param record: what the collector returned"""
        raise NotImplementedError

    def _plan_update(self) -> tuple[Objective, StepSettings, Moments | None]:
        """The loss, the optimizer's settings, and the statistics by which the critic's targets are normalised."""
        raise NotImplementedError

    def _steers(self) -> bool:
        """Whether the actor's rate is steered toward a KL. One that the user gave is used as it is."""
        return "learning_rate" in self._derived and not self._writes_text

    def _learner(self) -> Learner:
        return make_learner(self.policy, self._options.learner)

    def _now(self, schedule: Any) -> Any:
        """The present value of an option that is a number, a schedule or None."""
        return None if schedule is None else FloatSchedule(schedule)(self._current_progress_remaining)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        if self._budget is None:
            super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)
        else:
            self._current_progress_remaining = self._budget.remaining(self)

    # Learning

    def learn(  # type: ignore[override]
        self: Self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        seconds: float | None = None,
        simulator_steps: int | None = None,
        target_return: float | None = None,
        keep_best: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 60,
        use_masking: bool | None = None,
    ) -> Self:
        """Train, as ``PPO.learn`` does. The first budget to run out ends the run, and schedules follow the one most spent.

        :param total_timesteps: steps of the real trajectory. With no budget at all, it is the algorithm's default length.
        :param callback: called at each real step, and never in a branch
        :param log_interval: rollouts between logs
        :param tb_log_name: the name of the run in TensorBoard; by default that of the algorithm
        :param reset_num_timesteps: False goes on with the step counters and the curves
        :param progress_bar: show one
        :param seconds: of wall time, callbacks included. What is learned then depends on the machine's speed.
        :param simulator_steps: timesteps plus branch steps. As with timesteps, the last rollout is finished.
        :param target_return: stop once the deterministic policy earns this much on average, confirmed on fresh episodes.
            Where ``success`` or ``reward_funcs`` are set, it is the mean of those outcomes.
        :param keep_best: end on the policy that scored best
        :param checkpoint: a folder. The run is saved there, and the same call goes on from it to the same budget.
        :param checkpoint_seconds: between checkpoints. One is also written on Ctrl-C and on SIGTERM.
        :param use_masking: sets the model's option, as scripts for MaskablePPO expect
        """
        if use_masking is not None:
            self.use_masking = use_masking
        self._follow_options()
        given = total_timesteps, seconds, simulator_steps
        budget = self._default_budget() if given == (None, None, None) else Budget(*given)
        run_options = RunOptions(target_return, keep_best, checkpoint, checkpoint_seconds)
        return self._learn(budget, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar, run_options)

    def _default_budget(self) -> Budget:
        size = None if "group_size" in self._derived else self.group_size
        budget = Budget(TEXT_TIMESTEPS if self._writes_text else self._default_timesteps(size))
        budget.is_default = True
        return budget

    def _learn(
        self: Self,
        budget: Budget,
        callback: MaybeCallback,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        run_options: RunOptions = RunOptions(),  # noqa: B008
    ) -> Self:
        """SB3's loop, with its names for the locals that callbacks read."""
        if self.env is None:
            raise ValueError("This model has no env. Pass one to load(), or call set_env().")
        self._follow_options()
        train_adapters(self.policy, self._has_critic)
        self._learner()  # Refuse a wrong choice before any work.
        run, iteration = Run(self, budget, run_options.checked(), reset_num_timesteps), 0
        with self._running(run), run.guarded(), ExitStack() as stack:
            if run.finished:
                return self
            total_timesteps, callback = run.set_up(callback, tb_log_name or self._name, progress_bar)
            stack.enter_context(masked_evaluations(callback))
            callback.on_training_start(locals(), globals())
            while not run.curve.reached and self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps):
                iteration += 1
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                run.before_update()
                if log_interval is not None and iteration % log_interval == 0:
                    self.dump_logs(iteration)
                with run.updating():
                    self.train()
                run.after_update()
            run.end()
            callback.on_training_end()
        return self

    @contextmanager
    def _running(self, run: Run) -> Iterator[None]:
        # A callback may call learn too.
        outer, self._run, self._branch_seconds = self._run, run, 0.0
        try:
            with limited_threads(self.policy):
                yield
        finally:
            self._run, self._seconds_trained = outer, run.budget.seconds
            self._mark = self._mark or mark_of(self.policy)
            self._close()

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        # Before the reset, which a collector may have to see or to seed.
        self._take_up_changes(will_reset=reset_num_timesteps or self._last_obs is None)
        if reset_num_timesteps:
            self.num_simulator_steps = 0
        try:
            return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        finally:
            if self._run is None:
                self._close()

    def _evaluator(self, may_use_real_envs: bool) -> Evaluate | None:
        """A way to play episodes for the curve, if there is one."""
        return self._real_episodes if may_use_real_envs else None

    def _real_episodes(self, episodes: int, longest: int, rng: np.random.Generator) -> Scores:
        assert self.env is not None
        collector = self._collector or self._take_up_changes(will_reset=True)
        self._close()
        self._last_obs = None
        return collector.evaluate_on_real_envs(self._learner(), episodes, longest, rng)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        if not progress_bar or self._budget is None or self._budget.counts_timesteps_alone:
            return super()._init_callback(callback, progress_bar)
        return super()._init_callback([super()._init_callback(callback), BudgetBar(self._budget)])

    def _take_up_changes(self, will_reset: bool) -> Collector:
        """An open collector for the env and the options as they are now."""
        assert self.env is not None
        self._follow_options()
        options, collector = self._options, self._collector
        fits = (
            collector is not None
            and collector.venv is self.env
            and type(collector) is self._collector_class(options)
            and collector.can_take(options)
            and collector.options.use_masking == options.use_masking
            and not will_reset
        )
        if collector is None or not fits:
            self._close()
            if options.use_masking is None and offers_masks(self.env):
                self._notices.warn(
                    f"{vec_env_name(self.env)} has action_masks(), which this model ignores. To take legal actions only, pass "
                    "use_masking=True, and give predict its action_masks. use_masking=False silences this."
                )
            collector = self._collector = self._make_collector(self.env, options, will_reset)
        if not collector.is_open or collector.options is not options:
            self._close()
            collector.open(options, will_reset)
        return collector

    def _close(self) -> None:
        if self._collector is not None and self._collector.is_open:
            self._collector.close()
            if self._collector.venv is not self.env:
                self._last_obs = None  # A callback has set another env, and the rollout went on with the old one.

    def _ready_collector(self) -> Collector:
        """Take up what a callback has set. A new env is reset."""
        assert self.env is not None
        will_reset = self._last_obs is None or (self._collector is not None and self._collector.venv is not self.env)
        collector = self._take_up_changes(will_reset)
        if will_reset:
            self._reset_envs(self.env)
        return collector

    def _reset_envs(self, venv: VecEnv) -> None:
        self._last_obs, self._last_episode_starts = venv.reset(), np.ones(venv.num_envs, dtype=bool)  # type: ignore[assignment]

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Step the real envs until the collector has enough, and leave its batch in the buffer.

        :return: False if a callback stopped the training, or the budget is spent
        """
        if self._budget is not None:
            return self._budget.remaining(self) > 0 and self._collect(env, callback, rollout_buffer)
        if n_rollout_steps != self.n_steps:
            raise OptionError(f"n_rollout_steps={n_rollout_steps} must be the model's n_steps, {self.n_steps}. Set that.")
        try:
            return self._collect(env, callback, rollout_buffer)
        finally:
            self._close()

    def _collect(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any) -> bool:
        """Callbacks read this method's locals, so they have PPO's names."""
        budget, logged = self._budget, self._run is not None and self._run.has_log_output
        self.policy.set_training_mode(False)
        self._refit_scaling()
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        collector = self._ready_collector()
        env = collector.venv
        assert self._last_obs is not None
        n_rollout_steps, normalizer, env_name = self.n_steps, self._vec_normalize_env, partial(vec_env_name, env)
        has_callback = not (isinstance(callback, ConvertCallback) and callback.callback is None)
        learner, n_steps, real_rewards, real_starts = self._learner(), 0, [], []
        require_finite(self._last_obs, "an observation", env_name)
        read_masks = VecMasks(env) if collector.options.use_masking else None
        collector.returns.begin(self._last_episode_starts)
        collector.begin(self._last_obs)
        if budget is not None:
            budget.warn_if_long(self)

        while not collector.full:
            if self.use_sde:
                self._renew_noise(n_steps)
            observations = map_arrays(np.array, collector.present(self._last_obs))  # A VecEnv may reuse its arrays.
            action_masks = read_masks(f"At timestep {self.num_timesteps}") if read_masks else None
            actions, values, log_probs = collector.act(learner, join(observations, action_masks), has_callback)
            clipped_actions = env_actions(self.policy, actions)
            new_obs: Any
            with collector.turn:
                collector.before_step()
                new_obs, rewards, dones, infos = env.step(clipped_actions)
                rewards = rewards.reshape(env.num_envs)  # SubprocVecEnv stacks rewards that are arrays as they come.
                self.num_timesteps += env.num_envs
                self.num_simulator_steps += env.num_envs
                require_finite_step(new_obs, rewards, infos, normalizer, env_name)
                collector.after_step(new_obs, dones)
            if logged:
                collector.note(rewards, dones, infos)
            if has_callback:
                obs_tensor = None if self._writes_text else obs_as_tensor(observations, self.device)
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

        self._finish(collector, rollout_buffer)
        rollout_buffer.rewards, rollout_buffer.episode_starts = np.array(real_rewards), np.array(real_starts, np.float32)
        callback.update_locals(locals())
        callback.on_rollout_end()
        if has_callback and not np.array_equal(rollout_buffer.rewards, real_rewards):
            self._notices.warn(
                "A callback changed rollout_buffer.rewards after the advantages were computed, which has no effect. "
                "Write to rollout_buffer.advantages, or change the rewards in a wrapper of the env."
            )
        return True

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

    def _renew_noise(self, step: int) -> None:
        if self.sde_sample_freq > 0 and step % self.sde_sample_freq == 0:
            self.policy.reset_noise(self.n_envs)

    def _finish(self, collector: Collector, buffer: GroupRolloutBuffer) -> None:
        learner, started = self._learner(), time.perf_counter()
        record = collector.finish(learner, self._rng)
        if collector.simulated_steps:
            self._branch_seconds += time.perf_counter() - started
        self.num_simulator_steps += collector.simulated_steps
        self._n_rollouts += 1
        if self.policy.scaler and not self.policy.scaler.rollouts:
            self.policy.scaler.observe(split(record.seen)[0])
        batch, stats = self._estimate(record, learner, collector.options)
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

    def dump_logs(self, iteration: int = 0) -> None:
        self.logger.record("time/simulator_steps", self.num_simulator_steps)
        plot_by_simulator_steps(self.logger, self.num_simulator_steps)
        super().dump_logs(iteration)

    def train(self) -> None:
        """Update the policy from the batch in the buffer."""
        self._follow_options()
        objective, settings, targets = self._plan_update()
        self._update_learning_rate(self.policy.optimizer)
        if self._steers():
            rate = settings.actor_rate
            settings = settings._replace(actor_rate=rate * self._rate_share, std_rate=rate * STD_SHARE)
            update_learning_rate(self.policy.optimizer, settings.actor_rate)
            self.logger.record("train/learning_rate", settings.actor_rate)
        learner = self._learner()
        if type(learner) is AutogradLearner and any(layer.p > 0 for layer in dropout_layers(self.policy)):
            self._notices.warn(
                "Dropout stays off in updates, as in rollouts. Its noise would pass for a change of the policy."
            )
        with (
            undone_on_divergence(self.policy, max(settings.actor_rate, settings.critic_rate or 0)),
            std_within_range(self.policy) if self._limits_std() else nullcontext(),
            normalized_head(self.policy.value_net, targets) as value_affine,
            learner.updating(settings._replace(with_entropy=objective.ent_coef != 0)),
        ):
            history = self._run_epochs(
                learner, objective._replace(value_affine=value_affine, target_scale=targets.std if targets else 1.0)
            )
        self._log_update(history, objective)
        if self._steers():
            self._rate_share = steered(self._rate_share, float(np.mean(history["approx_kl"])), self._now(TARGET_KL))

    def _run_epochs(self, learner: Learner, objective: Objective) -> dict[str, list[float]]:
        history: dict[str, list[float]] = defaultdict(list)
        whole_episodes = objective.importance_sampling_level != "step" or self._writes_text
        for epoch in range(self.n_epochs):
            self._n_updates += 1
            history["approx_kl"] = []  # PPO reports that of the last epoch.
            for batch in self.rollout_buffer.get(self.batch_size, whole_episodes):
                stats, gradients = objective(learner.forward(batch), batch)
                if not math.isfinite(stats["loss"]):
                    raise FloatingPointError(f"The loss is {stats['loss']}")
                for key, value in stats.items():
                    history[key].append(value)
                if self.target_kl is not None and stats["approx_kl"] > 1.5 * self.target_kl:
                    if self.verbose >= 1:
                        print(f"Stopped the update in epoch {epoch}, at a KL of {stats['approx_kl']:.2f}")
                    return history
                learner.step(gradients)
        return history

    def _log_update(self, history: dict[str, list[float]], objective: Objective) -> None:
        history["loss"] = history["loss"][-1:]
        stats = {key: sum(values) / len(values) for key, values in history.items()}
        stats |= {"clip_range": objective.clip_range, "ent_coef": objective.ent_coef}
        if (batch := self.rollout_buffer.batch) and batch.values is not None and batch.returns is not None:
            stats["explained_variance"] = explained_variance(batch.values, batch.returns)
        if objective.clip_range_vf is not None:
            stats["clip_range_vf"] = objective.clip_range_vf
        if hasattr(self.policy, "log_std"):
            stats["std"] = self.policy.log_std.detach().exp().mean().item()
        for key, value in stats.items():
            self.logger.record(f"train/{key}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
