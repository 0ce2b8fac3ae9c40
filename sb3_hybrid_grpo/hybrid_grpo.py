"""Hybrid GRPO: several tries from each state, judged by one another and by the critic."""

import io
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.collect.base import Collector
from sb3_hybrid_grpo.collect.branches import BranchCollector
from sb3_hybrid_grpo.collect.lanes import LaneCollector
from sb3_hybrid_grpo.collect.real import RealCollector
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.collect.states import StateCollector
from sb3_hybrid_grpo.data import Estimate, Rollout, Scores
from sb3_hybrid_grpo.errors import BranchingError, Harmful
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.choice import LearnerName
from sb3_hybrid_grpo.learners.guards import limit_std, output_limits
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.maths.groups import Scale
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.maths.rewards import RewardTransform, saturates_tanh
from sb3_hybrid_grpo.model.training import GroupPPO
from sb3_hybrid_grpo.options import LANE_STEPS, Advantage, Estimator, Facts, HybridOptions, LearnFrom
from sb3_hybrid_grpo.recipes import every_step, first_action
from sb3_hybrid_grpo.recipes.gae import gae_batch
from sb3_hybrid_grpo.recipes.returns import Scales, transformed
from sb3_hybrid_grpo.run.curve import Evaluate
from sb3_hybrid_grpo.scaling import head_weights, shrink_first_guess
from sb3_hybrid_grpo.simulators.base import Disturbed, Simulator, StartOver
from sb3_hybrid_grpo.simulators.chooser import SimulatorName
from sb3_hybrid_grpo.simulators.factory import has_array_code
from sb3_hybrid_grpo.simulators.function import FunctionSimulator

# Any shorter, and sparse rewards are still being learnt when the rate has run down.
DEFAULT_TIMESTEPS = 20_000
# SOAP finds fine detail with narrower inputs than Adam needs.
LANE_SPREAD = 1.0


class HybridGRPO(GroupPPO[HybridOptions]):
    """Hybrid Group Relative Policy Optimization (https://arxiv.org/abs/2502.01652), for any env that PPO takes.

    The arguments up to ``device`` are PPO's, with other defaults. Each option that takes a schedule also takes
    ``"lin_START"`` or ``"lin_START_END"``. An option left at None gets the default of the estimator in use.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of ``ActorCriticPolicy``
    :param env: the env, a VecEnv, or the id of a registered env
    :param learning_rate: a number or a schedule; with None, ``"every_step"`` steers it toward a KL for each update
    :param n_steps: real steps of each env between updates
    :param batch_size: states in a minibatch, each with its whole group
    :param n_epochs: passes over each rollout
    :param gamma: the discount factor
    :param gae_lambda: λ of GAE, wherever steps are traced
    :param clip_range: a number or a schedule
    :param clip_range_vf: clips the change of the values, in the units of the returns; None does not
    :param normalize_advantage: scale the advantages of each rollout to about unit size
    :param ent_coef: a number or a schedule
    :param vf_coef: the weight of the value loss
    :param max_grad_norm: the gradient's norm is clipped to this
    :param use_sde: explore with gSDE
    :param sde_sample_freq: steps between new gSDE noise; -1 draws it once for each rollout
    :param rollout_buffer_class: a subclass of ``GroupRolloutBuffer``
    :param rollout_buffer_kwargs: its arguments
    :param target_kl: end an update early when the KL passes 1.5 times this
    :param stats_window_size: episodes in the logged means
    :param tensorboard_log: the folder for TensorBoard; None writes nothing
    :param policy_kwargs: the policy's arguments
    :param verbose: 0 is silent; 1 prints the logs and names the simulator
    :param seed: for all generators
    :param device: "cpu", "cuda", ..., or "auto": the CPU for the stock MlpPolicy unless it is very large, else any GPU
    :param learn_from: "every_step" of sibling lanes, or the "first_action" of each branch. "auto" takes the second for
        array code, for a simulator of your own, and where ``branch_steps``, ``revisits`` or an option of its own is set.
    :param group_size: K, the lanes or branches from each state. With 1 nothing is branched, and GAE judges the real steps.
        None becomes 1, with a warning, for an env whose branches are not proven exact and harmless.
    :param branch_steps: H, the length of a lane or a branch
    :param revisits: earlier states that are branched again for each new one
    :param advantage: "group" compares each action with its group, "value" with the critic alone, and "paper" traces the
        group mean along the real trajectory
    :param reward_transform: "tanh", "adaptive_tanh" (of the reward over its running RMS), or a function of an array of rewards
    :param squash_advantage: take tanh of the scaled advantage
    :param sampling_temperature: draw the first actions from the policy at this temperature, with importance weights
    :param simulator: "snapshot", "replay", or a ``Simulator``. "auto" takes the first of array code, snapshots and replay
        that applies. Naming one forces branches, whatever the env does outside itself.
    :param value_learning_rate: the critic's, a number or a schedule; None follows ``learning_rate``, unsteered
    :param scale_observations: standardise observations inside the policy
    :param normalize_value: let the critic learn normalised targets, and clip its gradient apart from the actor's
    :param scale_rewards: turn the returns of a group into advantages as ``group_advantages`` does, from independent draws
    :param learner: "fused" runs the stock MlpPolicy in NumPy, "autograd" runs any policy in torch, and "auto" takes
        the first where it computes the same
    :param use_masking: take only the actions that ``env.action_masks()`` allows. None is False, but warns of unused masks.
    """

    _name: ClassVar[str] = "HybridGRPO"
    _options_class = HybridOptions
    _has_critic = True
    _progress_attributes = (*GroupPPO._progress_attributes, "_moments", "_trained_with", "_why_unbranched")

    simulator: SimulatorName | Simulator
    #: The warning, once the env has turned out not to be branchable.
    _why_unbranched = ""

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | str | Schedule | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        n_epochs: int | None = None,
        gamma: float | None = None,
        gae_lambda: float | None = None,
        clip_range: float | str | Schedule | None = None,
        clip_range_vf: float | str | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float | str | Schedule | None = None,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[GroupRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        learn_from: LearnFrom = "auto",
        group_size: int | None = None,
        branch_steps: int | None = None,
        revisits: int | None = None,
        advantage: Advantage = "group",
        reward_transform: RewardTransform = None,
        squash_advantage: bool = False,
        sampling_temperature: float = 1.0,
        simulator: SimulatorName | Simulator = "auto",
        value_learning_rate: float | str | Schedule | None = None,
        scale_observations: bool = True,
        normalize_value: bool = True,
        scale_rewards: Scale | None = None,
        learner: LearnerName = "auto",
        use_masking: bool | None = None,
        **unknown: Any,
    ) -> None:
        self._moments = {"rewards": list(Moments()), "targets": list(Moments())}  # as plain numbers, to be saved
        self._lost_simulator: str | None = None
        self._trained_with: Estimator | None = None
        self._array_code = False
        super().__init__(locals())

    def _setup_model(self) -> None:
        super()._setup_model()
        policy, options = self.policy, self._options
        self._first_head = head_weights(policy.value_net)
        if options.learn_from == "every_step" and not self._writes_text:
            if policy.scaler:
                policy.scaler.set_spread(LANE_SPREAD)
            if "log_std_init" not in self.policy_kwargs:
                # Noise in many joints at once only makes a body thrash, while a single one needs all that it can get.
                limit_std(policy, share=spaces.flatdim(self.action_space) ** (-2 / 3))
            self._use_soap()

    def _facts(self) -> Facts:
        if self.env is not None:
            self._array_code = has_array_code(self.env)
        return Facts(self.action_space, self.n_envs, self._array_code, self._trained_with, not self._why_unbranched)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self._why_unbranched = ""
        super().set_env(env, force_reset)

    def _limits_std(self) -> bool:
        # With neither groups nor PopArt it must stay PPO, weight for weight.
        options = self._options
        return options.group_size > 1 or options.normalize_value or options.learn_from == "every_step"

    @classmethod
    def _default_timesteps(cls, group_size: int | None) -> int:
        return DEFAULT_TIMESTEPS * (LANE_STEPS if group_size == 1 else 1)

    def _collector_class(self, options: HybridOptions) -> type[Any]:
        if self._writes_text:
            return self.policy.lane_collector
        if options.group_size == 1:
            return RealCollector
        return LaneCollector if options.learn_from == "every_step" else BranchCollector

    def _make_collector(self, env: VecEnv, options: HybridOptions, will_reset: bool) -> RealCollector:
        kind = self._collector_class(options)
        if self._writes_text:
            return kind(env, self.policy, lambda: self._rng)
        if not issubclass(kind, StateCollector):
            return kind(env)
        if self._lost_simulator is not None and not isinstance(options.simulator, Simulator):
            raise BranchingError(
                f"This model was trained with a {self._lost_simulator}, which could not be saved with it. "
                'Pass it again, or choose another: load(path, env, simulator=...), where "auto" is allowed.'
            )
        self._lost_simulator = None
        runner, budget = Runner(env, options.simulator, bool(options.use_masking)), self._budget
        return kind(env, runner, lambda: self.num_timesteps, budget.timesteps if budget else self._total_timesteps)

    def _may_go_without_branches(self) -> bool:
        """Unless the user has asked for them."""
        asked = self.simulator != "auto" or self._lost_simulator is not None or self._options.scale_rewards is not None
        return "group_size" in self._derived and not asked

    def _go_without_branches(self, error: BranchingError) -> None:
        if not self._may_go_without_branches():
            raise error
        self._why_unbranched = error.with_the_outcome()
        self._close()
        self._collector = None
        self._follow_the_verdict()

    def _follow_the_verdict(self) -> None:
        if self._why_unbranched and self._may_go_without_branches():
            self._notices.warn(self._why_unbranched)
            if self.group_size > 1:
                self._read_options()
            if self._budget is not None and self._budget.is_default:
                self._budget.replace(simulator_steps=self._default_timesteps(1))

    def _take_up_changes(self, will_reset: bool) -> Collector:
        self._follow_options()
        self._follow_the_verdict()
        try:
            return super()._take_up_changes(will_reset)
        except BranchingError as error:
            self._go_without_branches(error)
            return super()._take_up_changes(will_reset)

    def _collect(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any) -> bool:
        """A rollout whose branches cannot be trusted is dropped, and another is collected."""
        while True:
            with self._recovering():
                return super()._collect(env, callback, rollout_buffer)

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            try:
                yield
            except (Disturbed, StartOver) as trouble:
                collector = self._collector
                assert isinstance(collector, StateCollector)
                if isinstance(trouble, Disturbed):
                    return collector.forget()
                collector.start_over(trouble, patient=not self._may_go_without_branches())
                self._reset_envs(collector.venv)
        except BranchingError as error:
            if not isinstance(error, Harmful):
                self._last_obs = None  # The env may be left anywhere.
            self._go_without_branches(error)

    def _evaluator(self, may_use_real_envs: bool) -> Evaluate | None:
        collector = self._collector
        if not (isinstance(collector, StateCollector) and collector.plays_episodes):
            return super()._evaluator(may_use_real_envs)

        def evaluate(episodes: int, longest: int, rng: np.random.Generator) -> Scores | None:
            with self._recovering():
                return collector.evaluate(self._learner(), episodes, longest, rng)
            return None

        return evaluate

    def _scales(self) -> Scales:
        return Scales(**{name: Moments._make(numbers) for name, numbers in self._moments.items()})

    def _estimate(self, record: Rollout, learner: Learner, options: HybridOptions) -> Estimate:
        rewards, scales = record.played.rewards, self._scales()
        scales = scales._replace(rewards=scales.rewards.updated(rewards))
        if options.reward_transform == "tanh" and saturates_tanh(rewards):
            self._notices.warn(
                'reward_transform="tanh" maps most rewards to nearly ±1, '
                'so they cannot be told apart. Try "adaptive_tanh", or no transform.',
            )
        if options.normalize_value and scales.targets.updates == 0:
            size = float(np.abs(transformed(rewards, options, scales)).mean())
            shrink_first_guess(self.policy.value_net, self._first_head, size)
        if options.learn_from == "every_step":
            estimate = every_step.estimate(record, learner, options, scales)
        elif record.branches is None:
            estimate = Estimate(gae_batch(record.played, learner, options, scales), {})
        else:
            estimate = first_action.estimate(record, learner, options, scales)
        assert estimate.batch.returns is not None
        self._trained_with = options.learn_from
        self._moments = {"rewards": list(scales.rewards), "targets": list(scales.targets.updated(estimate.batch.returns))}
        return estimate

    def _plan_update(self) -> tuple[Objective, StepSettings, Moments | None]:
        options = self._options
        clip_range, rate = self._now(options.clip_range), self._now(self.lr_schedule)
        as_ppo = options.learn_from == "first_action" and (options.group_size == 1 or options.advantage == "paper")
        objective = Objective(
            clip_range=clip_range,
            clip_range_high=clip_range,
            ent_coef=self._now(options.ent_coef),
            vf_coef=options.vf_coef,
            clip_range_vf=self._now(options.clip_range_vf),
            # Where only the executed actions enter the loss, they are normalised as PPO's are.
            standardize=options.normalize_advantage and as_ppo,
            squash=options.squash_advantage,
            limits=output_limits(self.policy) if self._limits_std() else None,
        )
        critic_rate = rate if options.value_learning_rate is None else self._now(options.value_learning_rate)
        settings = StepSettings(rate, critic_rate, options.max_grad_norm, clip_separately=options.normalize_value)
        return objective, settings, self._scales().targets if options.normalize_value else None

    def _steers(self) -> bool:
        return self._options.learn_from == "every_step" and super()._steers()

    def dump_logs(self, iteration: int = 0) -> None:
        self.logger.record("time/branching_share", self._branch_seconds / max((time.time_ns() - self.start_time) / 1e9, 1e-9))
        super().dump_logs(iteration)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_first_head", "_why_unbranched"]

    def save(
        self, path: str | Path | io.BufferedIOBase, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save, as ``PPO.save`` does. If it fails, an earlier file at ``path`` stays whole."""
        # A simulator may hold an env or a connection. Only a function is worth pickling, as SB3 does with schedules.
        lost_at_load = self._lost_simulator
        if isinstance(self.simulator, Simulator):
            self._lost_simulator = None if _can_be_saved(self.simulator) else type(self.simulator).__name__
        try:
            super().save(path, [*(exclude or ()), *(["simulator"] if self._lost_simulator else [])], include)
        finally:
            self._lost_simulator = lost_at_load


def _can_be_saved(simulator: Simulator) -> bool:
    try:
        return type(simulator) is FunctionSimulator and bool(cloudpickle.dumps(simulator))
    except Exception:
        return False
