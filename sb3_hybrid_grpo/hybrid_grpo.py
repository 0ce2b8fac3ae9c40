"""Hybrid GRPO: several actions from each state, each judged by a short branch and then by the critic."""

import io
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_hybrid_grpo import config
from sb3_hybrid_grpo.base import GroupPPO
from sb3_hybrid_grpo.errors import BranchingError, OptionError
from sb3_hybrid_grpo.estimators.groups import Scale
from sb3_hybrid_grpo.estimators.moments import Moments
from sb3_hybrid_grpo.estimators.rewards import RewardTransform
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.choice import LearnerName
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.rollouts.base import Collector, Rollout
from sb3_hybrid_grpo.rollouts.branches import BranchRunner
from sb3_hybrid_grpo.rollouts.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.rollouts.state_groups import Advantage, Branching, StateGroupCollector
from sb3_hybrid_grpo.rollouts.trajectory import ReturnRule, TrajectoryCollector
from sb3_hybrid_grpo.simulators.base import Simulator
from sb3_hybrid_grpo.simulators.choice import SimulatorName, describe_exactness, make_simulator
from sb3_hybrid_grpo.simulators.function import FunctionSimulator
from sb3_hybrid_grpo.simulators.vec_view import VecView
from sb3_hybrid_grpo.workers import vec_env_name

NEW_STATES = 64


class HybridGRPO(GroupPPO):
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
    # Any shorter, and sparse rewards are still being learnt when the rate has run down.
    _default_timesteps: ClassVar[int] = 20_000
    _has_critic: ClassVar[bool] = True

    branch_steps: int
    revisits: int
    advantage: Advantage
    reward_transform: RewardTransform
    squash_advantage: bool
    sampling_temperature: float
    simulator: SimulatorName | Simulator
    value_learning_rate: float | Schedule | None
    normalize_value: bool
    scale_rewards: Scale | None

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
        super().__init__(locals())

    def _learns_from_real_steps(self) -> bool:
        """Whether only the executed actions enter the loss, as in PPO."""
        return self.group_size == 1 or self.advantage == "paper"

    def _automatic_options(self) -> dict[str, Any]:
        space = self.action_space
        size = (
            min(max(int(space.n), 2), 4) if isinstance(space, spaces.Discrete) else 2 if isinstance(space, spaces.Box) else 4
        )
        return {
            "n_steps": -(-NEW_STATES // self.n_envs),
            "ent_coef": config.parse_option("ent_coef", "lin_0.05"),
            "group_size": size,
            "branch_steps": 1 if self.advantage == "paper" else 32,
            "revisits": 0 if self._learns_from_real_steps() else 3,
        }

    def _check_combination(self) -> None:
        if self.scale_rewards is not None:
            if self.group_size == 1:
                raise OptionError("scale_rewards needs a group_size of at least 2: with 1 there is nothing to compare.")
            self._require("scale_rewards", "it compares plain draws within a group", advantage="group", sampling_temperature=1)
        if self.advantage == "paper" and self.group_size > 1:
            reason = "it traces one-step returns along the real trajectory"
            self._require('advantage="paper"', reason, branch_steps=1, sampling_temperature=1, revisits=0)

    def _require(self, who: str, reason: str, **values: Any) -> None:
        for name, value in values.items():
            if getattr(self, name) != value:
                raise OptionError(f"{who} needs {name}={value!r}, not {getattr(self, name)!r}: {reason}.")

    def _states_per_rollout(self) -> int:
        return self.n_steps * self.n_envs * (1 + self.revisits * (self.group_size > 1))

    def _limits_std(self) -> bool:
        # With neither groups nor PopArt it must stay PPO, weight for weight.
        return self.group_size > 1 or self.normalize_value

    def _open_collector(self, will_reset: bool) -> Collector:
        collector, options = self._collector, self._options_as(Branching)
        moments = self._running("rewards"), self._running("targets")
        rule = ReturnRule(self.gamma, self.gae_lambda, self.reward_transform, *moments)
        rule.warned = isinstance(collector, TrajectoryCollector) and collector.rule.warned
        if self.group_size == 1:
            return TrajectoryCollector(rule)
        if not will_reset and isinstance(collector, StateGroupCollector) and collector.options.simulator == self.simulator:
            collector.rule, collector.options = rule, options
            return collector
        return self._start_branching(rule, options, will_reset)

    def _start_branching(self, rule: ReturnRule, options: Branching, will_reset: bool) -> StateGroupCollector:
        assert self.env is not None
        if self._lost_simulator is not None and not isinstance(self.simulator, Simulator):
            raise BranchingError(
                f"This model was trained with a {self._lost_simulator}, which could not be saved with it. "
                'Pass it again, or choose another: load(path, env, simulator=...), where "auto" is allowed.'
            )
        self._lost_simulator = None
        view, simulator = VecView(self.env), make_simulator(self.env, self.simulator, may_reset=will_reset)
        if self.verbose >= 1:
            print(
                f"Branching {vec_env_name(self.env)} through {simulator.method} ({describe_exactness(simulator.exact)}). "
                f"A timestep costs up to {options.most_steps(self.action_space)} simulator steps."
            )
        return StateGroupCollector(rule, BranchRunner(simulator, view, partial(vec_env_name, self.env)), options)

    def _running(self, name: str) -> Moments:
        return Moments._make(self._moments[name])

    def _finish(self, collector: Collector, learner: Learner) -> Rollout:
        assert isinstance(collector, TrajectoryCollector)
        rollout = super()._finish(collector, learner)
        self._moments = {"rewards": list(collector.rule.rewards), "targets": list(collector.rule.targets)}
        return rollout

    def _plan_update(self) -> tuple[Objective, StepSettings, Moments | None]:
        targets = self._running("targets") if self.normalize_value else None
        clip_range, rate = self._now(self.clip_range), self._now(self.lr_schedule)
        objective = Objective(
            clip_range=clip_range,
            clip_range_high=clip_range,
            ent_coef=self._now(self.ent_coef),
            vf_coef=self.vf_coef,
            clip_range_vf=self._now(self.clip_range_vf),
            standardize=self.normalize_advantage and self._learns_from_real_steps(),
            squash=self.squash_advantage,
        )
        critic_rate = rate if self.value_learning_rate is None else self._now(self.value_learning_rate)
        return objective, StepSettings(rate, critic_rate, self.max_grad_norm, clip_separately=self.normalize_value), targets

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
