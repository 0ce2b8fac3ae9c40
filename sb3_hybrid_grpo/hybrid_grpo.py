"""Hybrid GRPO: several actions from each state, each judged by a short branch and then by the critic."""

import io
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.base import GroupPPO
from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.collect.branches import BranchCollector
from sb3_hybrid_grpo.collect.real import RealCollector
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.collect.states import StateCollector
from sb3_hybrid_grpo.data import Estimate, Rollout
from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.estimators.groups import Scale
from sb3_hybrid_grpo.estimators.moments import Moments
from sb3_hybrid_grpo.estimators.rewards import RewardTransform, saturates_tanh
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.choice import LearnerName
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.options import Advantage, HybridOptions
from sb3_hybrid_grpo.simulators.base import Simulator
from sb3_hybrid_grpo.simulators.choice import SimulatorName, describe_exactness
from sb3_hybrid_grpo.simulators.function import FunctionSimulator
from sb3_hybrid_grpo.targets import first_action
from sb3_hybrid_grpo.targets.gae import gae_batch
from sb3_hybrid_grpo.targets.returns import Scales
from sb3_hybrid_grpo.workers import vec_env_name


class HybridGRPO(GroupPPO[HybridOptions]):
    """Hybrid Group Relative Policy Optimization (https://arxiv.org/abs/2502.01652), for envs that can be branched.

    The arguments up to ``device`` are PPO's, with other defaults. Each option that takes a schedule also takes
    ``"lin_START"`` or ``"lin_START_END"``.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of ``ActorCriticPolicy``
    :param env: the env, a VecEnv, or the id of a registered env
    :param learning_rate: a number or a schedule
    :param n_steps: real steps of each env between updates; None makes them about 64 over all envs
    :param batch_size: states in a minibatch, each with its whole group
    :param n_epochs: passes over each rollout
    :param gamma: the discount factor
    :param gae_lambda: λ of GAE, for ``"paper"``, for ``group_size=1`` and for approximate simulators
    :param clip_range: a number or a schedule
    :param clip_range_vf: clips the change of the values, in the units of the returns; None does not
    :param normalize_advantage: scale the advantages of each rollout to about unit size
    :param ent_coef: a number or a schedule; None is "lin_0.05"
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
    :param device: "auto", "cpu", "cuda", ...
    :param group_size: K, the actions tried in each state. None takes a Discrete space of up to 4 whole, one mirrored pair
        for a Box, and otherwise 4. With 1 nothing is branched, and GAE judges the real steps.
    :param branch_steps: H, the length of a branch; None is 32, or 1 under ``"paper"``
    :param revisits: earlier states that are branched again for each new one; None is 3, or 0 where there can be none
    :param advantage: "group" compares each action with its group, "value" with the critic, and "paper" traces the group
        mean along the real trajectory
    :param reward_transform: "tanh", "adaptive_tanh" (of the reward over its running RMS), or a function of an array of rewards
    :param squash_advantage: take tanh of the scaled advantage
    :param sampling_temperature: draw the first actions from the policy at this temperature, with importance weights
    :param simulator: "auto", "snapshot" (never the array code), or a ``Simulator``
    :param value_learning_rate: the critic's, a number or a schedule; None follows ``learning_rate``
    :param scale_observations: map observations to [-6, 6] inside the policy
    :param normalize_value: let the critic learn normalised targets, and clip its gradient apart from the actor's
    :param scale_rewards: turn the returns of a group into advantages as ``group_advantages`` does, from independent draws
    :param learner: "fused" runs the stock MlpPolicy in NumPy, "autograd" runs any policy in torch, and "auto" takes
        the first where it computes the same
    """

    _name: ClassVar[str] = "HybridGRPO"
    _options_class = HybridOptions
    # Any shorter, and sparse rewards are still being learnt when the rate has run down.
    _default_timesteps: ClassVar[int] = 20_000
    _has_critic: ClassVar[bool] = True

    simulator: SimulatorName | Simulator

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | str | Schedule = "lin_0.0025_0.0001",
        n_steps: int | None = None,
        batch_size: int = 64,
        n_epochs: int = 4,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | str | Schedule = 0.2,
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
        **unknown: Any,
    ) -> None:
        self._moments = {"rewards": list(Moments()), "targets": list(Moments())}  # as plain numbers, to be saved
        self._lost_simulator: str | None = None
        self._warned_of_tanh = False
        super().__init__(locals())

    def _limits_std(self) -> bool:
        # With neither groups nor PopArt it must stay PPO, weight for weight.
        return self._options.group_size > 1 or self._options.normalize_value

    def _collector_class(self, options: HybridOptions) -> type[RealCollector]:
        return RealCollector if options.group_size == 1 else BranchCollector

    def _make_collector(self, env: VecEnv, options: HybridOptions, will_reset: bool) -> RealCollector:
        kind = self._collector_class(options)
        if not issubclass(kind, StateCollector):
            return kind(env)
        if self._lost_simulator is not None and not isinstance(options.simulator, Simulator):
            raise BranchingError(
                f"This model was trained with a {self._lost_simulator}, which could not be saved with it. "
                'Pass it again, or choose another: load(path, env, simulator=...), where "auto" is allowed.'
            )
        self._lost_simulator = None
        runner = Runner(env, options.simulator, may_reset=will_reset)
        if self.verbose >= 1:
            method, exactness = runner.simulator.method, describe_exactness(runner.simulator.exact)
            print(
                f"Branching {vec_env_name(env)} through {method} ({exactness}). "
                f"A timestep costs up to {options.most_steps(self.action_space)} simulator steps."
            )
        return kind(env, runner)

    def _scales(self) -> Scales:
        return Scales(**{name: Moments._make(numbers) for name, numbers in self._moments.items()})

    def _estimate(self, record: Rollout, learner: Learner, options: HybridOptions) -> Estimate:
        rewards, scales = record.real.rewards, self._scales()
        scales = scales._replace(rewards=scales.rewards.updated(rewards))
        if options.reward_transform == "tanh" and not self._warned_of_tanh and saturates_tanh(rewards):
            self._warned_of_tanh = True
            warnings.warn(
                f'reward_transform="tanh" maps most rewards (up to {abs(rewards).max():.3g} in size) to nearly ±1, '
                'so they cannot be told apart. Try "adaptive_tanh", or no transform.',
                stacklevel=2,
            )
        if record.branches is None:
            estimate = Estimate(gae_batch(record.real, learner, options, scales), {})
        else:
            estimate = first_action.estimate(record, learner, options, scales)
        assert estimate.batch.returns is not None
        self._moments = {"rewards": list(scales.rewards), "targets": list(scales.targets.updated(estimate.batch.returns))}
        return estimate

    def _plan_update(self) -> tuple[Objective, StepSettings, Moments | None]:
        options = self._options
        clip_range, rate = self._now(options.clip_range), self._now(self.lr_schedule)
        objective = Objective(
            clip_range=clip_range,
            clip_range_high=clip_range,
            ent_coef=self._now(options.ent_coef),
            vf_coef=options.vf_coef,
            clip_range_vf=self._now(options.clip_range_vf),
            # Where only the executed actions enter the loss, they are normalised as PPO's are.
            standardize=options.normalize_advantage and (options.group_size == 1 or options.advantage == "paper"),
            squash=options.squash_advantage,
        )
        critic_rate = rate if options.value_learning_rate is None else self._now(options.value_learning_rate)
        settings = StepSettings(rate, critic_rate, options.max_grad_norm, clip_separately=options.normalize_value)
        return objective, settings, self._scales().targets if options.normalize_value else None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_warned_of_tanh"]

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
