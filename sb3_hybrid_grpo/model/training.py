"""The training that the three algorithms share: ``learn``, and the one ``train()``."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger, configure
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import explained_variance, update_learning_rate

from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.estimators.losses import Loss
from sb3_hybrid_grpo.estimators.reference import kl_coef
from sb3_hybrid_grpo.learners.action_units import range_of
from sb3_hybrid_grpo.learners.autograd import AutogradLearner
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.guards import std_within_range, undone_on_divergence
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.learners.soap import keep_adam
from sb3_hybrid_grpo.learners.threads import limited_threads
from sb3_hybrid_grpo.maths.adaptive_rate import STD_SHARE, adapted
from sb3_hybrid_grpo.model.adapters import train_adapters
from sb3_hybrid_grpo.model.guided import Guided
from sb3_hybrid_grpo.model.searching import SearchHost
from sb3_hybrid_grpo.options import AnyOptions, attribute_of
from sb3_hybrid_grpo.plan.plan import Now
from sb3_hybrid_grpo.policies import dropout_layers
from sb3_hybrid_grpo.run.budget import Budget, BudgetBar
from sb3_hybrid_grpo.run.curve import plot_by_simulator_steps
from sb3_hybrid_grpo.run.run import Run, RunOptions
from sb3_hybrid_grpo.scaling import mark_of
from sb3_hybrid_grpo.vec.lost_workers import watching_workers
from sb3_hybrid_grpo.vec.masked_play import masked_evaluations

Self = TypeVar("Self", bound="GroupPPO")

# The attributes that training changes. A checkpoint brings them back, and the ``State`` of its saved model.
PROGRESS = (
    *("num_timesteps", "num_simulator_steps", "_n_updates", "_n_rollouts", "_episode_num", "_n_calls"),
    *("_current_progress_remaining", "_this_call_remaining", "_rate_share", "_mark", "ep_info_buffer", "ep_success_buffer"),
)


class GroupPPO(Guided[AnyOptions]):
    """The base of ``HybridGRPO`` and ``GRPO``. A subclass names its options, and chooses its recipe."""

    # What a run asks for; see ``Trainee``

    @property
    def n_updates(self) -> int:
        return self._n_updates

    def describe(self) -> dict[str, Any]:
        options = {name: None if name in self.plan.defaults else getattr(self, attribute_of(name)) for name in self._given()}
        return {"algorithm": self._name, "policy": self.policy_class, **options}

    def progress(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PROGRESS}

    def resume(self, progress: dict[str, Any]) -> None:
        vars(self).update(progress)
        self._read_state()
        self._replan()
        keep_adam(self.policy)
        self._holder.must_reset = True
        self._draw_new_seed()
        if not hasattr(self, "_logger"):  # A finished job sets up no other.
            self._logger = Logger(None, [])

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        if self._budget is None:
            super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)
            self._this_call_remaining = self._current_progress_remaining
        else:
            self._current_progress_remaining = self._budget.remaining(self)
            self._this_call_remaining = self._budget.remaining_of_call(self, self._n_calls)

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

        Options that were left at None are fitted to the budget, which the run then passes by at most 5%. ``plan`` shows them.

        :param total_timesteps: steps of the real trajectory. With no budget at all, it is the algorithm's default length.
            With a controller it counts as ``simulator_steps``.
        :param callback: called at each real step, and never in a branch
        :param log_interval: rollouts between logs
        :param tb_log_name: the name of the run in TensorBoard; by default that of the algorithm
        :param reset_num_timesteps: False goes on with the step counters and the curves
        :param progress_bar: show one
        :param seconds: of wall time, callbacks included. What is learned then depends on the machine's speed.
        :param simulator_steps: timesteps plus branch steps
        :param target_return: stop once the deterministic policy earns this much on average, confirmed on fresh episodes.
            Where ``success`` or ``reward_funcs`` are set, it is the mean of those outcomes.
        :param keep_best: end on the policy that has proved best. With a controller or limits, every run does.
        :param checkpoint: a folder. The run is saved there, and the same call goes on from it to the same budget.
        :param checkpoint_seconds: between checkpoints. One is also written on Ctrl-C and on SIGTERM.
        :param use_masking: sets the model's option, as scripts for MaskablePPO expect
        """
        if use_masking is not None:
            self.use_masking = use_masking
        budget = Budget(total_timesteps, seconds, simulator_steps)
        run_options = RunOptions(target_return, keep_best, checkpoint, checkpoint_seconds)
        return self._learn(budget, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar, run_options)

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
        if self._controller is not None:
            budget.count_every_step()
        before = (
            (0, 0.0, self._steps_of_cloning)
            if reset_num_timesteps
            else (self.num_timesteps, self._seconds_trained, self.num_simulator_steps)
        )
        budget.start(*before)
        self._n_calls = max(self._n_calls, 1) + 1 if before[0] else 1
        self._leave_file(reset_num_timesteps)
        self._plan_for(budget)
        if self._plan.options.correction == 0 and not self._plan.options.tune:
            raise OptionError("With correction=0 and nothing in tune, there is nothing to learn.")
        self._this_call_remaining = budget.remaining_at_start(self._n_calls)
        train_adapters(self.policy, self._estimator.has_critic)
        self._learner()  # Refuse a wrong choice before any work.
        is_pretrained = self._estimator.is_pretrained or bool(self.imitation) or run_options.imitate is not None
        run = Run(self, budget, run_options.checked(), before, is_pretrained)
        with watching_workers(self.env), self._running(run), run.guarded(), ExitStack() as stack:
            if run.finished:
                return self
            self._time_env(budget)
            self._start_from_clone(run, run_options)
            total_timesteps, callback = self._set_up(
                run, callback, reset_num_timesteps, tb_log_name or self._name, progress_bar
            )
            stack.enter_context(masked_evaluations(callback))
            callback.on_training_start(locals(), globals())
            train_once = partial(self._train_once, run, callback, log_interval, total_timesteps)
            if self._controller is not None:
                is_spent = SearchHost(self, run, callback, train_once).search()
            else:
                while not run.curve.reached and train_once():
                    pass
                is_spent = budget.remaining(self) == 0
            run.end(is_spent)
            callback.on_training_end()
            if is_spent:
                self._estimator.limits.require_keys()
        return self

    def _train_once(
        self, run: Run, callback: BaseCallback, log_interval: int | None, total_timesteps: int, remaining: float | None = None
    ) -> bool:
        """A rollout, and the update from it. :param remaining: for the default schedules, in place of the call's progress

        :return: False if a callback stopped it, or the budget is spent
        """
        assert self.env is not None
        if remaining is not None:
            self._this_call_remaining = remaining = remaining * run.budget.remaining_at_start(self._n_calls)
        if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps):
            return False
        run.iteration += 1
        self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
        if remaining is not None:
            self._this_call_remaining = remaining
        run.before_update()
        if log_interval is not None and run.iteration % log_interval == 0:
            self.dump_logs(run.iteration)
        with run.updating():
            self.train()
        run.after_update()
        return True

    @contextmanager
    def _running(self, run: Run) -> Iterator[None]:
        # A callback may call learn too.
        outer, self._run, self._branch_seconds = self._run, run, 0.0
        try:
            with limited_threads(self.policy):
                yield
        except BaseException:
            self._holder.clear()  # It may have been stopped anywhere.
            raise
        finally:
            self._run, self._seconds_trained = outer, run.budget.seconds
            self._state.wrapping = self._wrapping()
            self._mark = self._mark or mark_of(self.policy)
            self._holder.close()

    def _set_up(self, run: Run, callback: MaybeCallback, reset_counters: bool, *others: Any) -> tuple[int, BaseCallback]:
        """SB3's set-up, but a job goes on in its own TensorBoard run, where SB3 would take the newest of that name."""
        custom, root = self._custom_logger, self.tensorboard_log
        if not custom and root and run.log_folder and Path(run.log_folder).is_relative_to(os.path.abspath(root)):
            self.set_logger(configure(run.log_folder, ["stdout"] * (self.verbose >= 1) + ["tensorboard"]))
        timesteps = run.budget.timesteps - (self.num_timesteps - run.before[0] if run.resumed else 0)
        try:
            result = self._setup_learn(timesteps, callback, reset_counters and not run.resumed, *others)
        finally:
            self._custom_logger = custom
        run.begin(os.path.abspath(self.logger.dir) if root and not custom else run.log_folder, self._state.fallback)  # type: ignore[type-var]
        return result

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        if not progress_bar or self._budget is None or self._budget.counts_timesteps_alone:
            return super()._init_callback(callback, progress_bar)
        return super()._init_callback([super()._init_callback(callback), BudgetBar(self._budget)])

    def dump_logs(self, iteration: int = 0) -> None:
        self.logger.record("time/simulator_steps", self.num_simulator_steps)
        if endings := [each["terminated"] for each in self.ep_info_buffer or () if "terminated" in each]:
            self.logger.record("rollout/terminated_share", float(np.mean(endings)))
        plot_by_simulator_steps(self.logger, self.num_simulator_steps)
        super().dump_logs(iteration)

    def train(self) -> None:
        """Update the policy from the batch in the buffer."""
        self._follow_options()
        now = self._now()
        now = now._replace(beta=now.beta + kl_coef(self._state.steps_since_cloning))
        loss = self._plan.recipe.loss(self._plan.options, now)
        settings = self._step_settings(loss, now)
        self._update_learning_rate(self.policy.optimizer)
        if settings.actor_rate != self.lr_schedule(self._current_progress_remaining):
            update_learning_rate(self.policy.optimizer, settings.actor_rate)
            self.logger.record("train/learning_rate", settings.actor_rate)
        learner = self._learner()
        if type(learner) is AutogradLearner and any(layer.p > 0 for layer in dropout_layers(self.policy)):
            self._notices.warn(
                "Dropout stays off in updates, as in rollouts. Its noise would pass for a change of the policy."
            )
        with (
            undone_on_divergence(self.policy, max(settings.actor_rate, settings.critic_rate or 0)),
            std_within_range(self.policy) if self._estimator.uses_action_range else nullcontext(),
            loss.objective_for(self.policy, self._state.targets) as objective,
            learner.updating(settings._replace(with_entropy=objective.ent_coef != 0)),
            overridden(self.rollout_buffer, batch=learner.on_device(self.rollout_buffer.batch)),
        ):
            history = self._run_epochs(learner, objective, loss.whole_episodes)
        self._log_update(history, objective)
        if now.desired_kl:
            self._rate_share = adapted(self._rate_share, float(np.mean(history["approx_kl"])), now.desired_kl)

    def _step_settings(self, loss: Loss, now: Now) -> StepSettings:
        options, actions = self._plan.options, range_of(self.policy)
        settings = StepSettings(now.learning_rate, loss.critic_rate, options.max_grad_norm, loss.clips_separately)
        if now.desired_kl:
            settings = settings._replace(
                actor_rate=now.learning_rate * self._rate_share, std_rate=now.learning_rate * STD_SHARE
            )
        if options.final_std_ratio != "learned":
            settings = settings._replace(std_rate=0.0)
        if actions is not None and self._estimator.uses_action_range:
            settings = settings._replace(action_unit=actions.unit)
        return settings

    def _run_epochs(self, learner: Learner, objective: Objective, whole_episodes: bool) -> dict[str, list[float]]:
        history: dict[str, list[float]] = defaultdict(list)
        options = self._plan.options
        for epoch in range(options.n_epochs):
            self._n_updates += 1
            history["approx_kl"] = []  # PPO reports that of the last epoch.
            for batch in self.rollout_buffer.get(options.batch_size, whole_episodes):
                stats, gradients = objective(learner.forward(batch), batch)
                if not math.isfinite(stats["loss"]):
                    raise FloatingPointError(f"The loss is {stats['loss']}")
                for key, value in stats.items():
                    history[key].append(value)
                if options.target_kl is not None and stats["approx_kl"] > 1.5 * options.target_kl:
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
