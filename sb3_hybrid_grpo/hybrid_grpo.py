"""Hybrid GRPO: several tries from each state, judged by one another and by the critic."""

import io
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import cloudpickle
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.learners.choice import LearnerName
from sb3_hybrid_grpo.maths.groups import Scale
from sb3_hybrid_grpo.maths.rewards import RewardTransform
from sb3_hybrid_grpo.model.planned import PlannedOption
from sb3_hybrid_grpo.model.training import GroupPPO
from sb3_hybrid_grpo.options import ESTIMATORS, Advantage, HybridOptions
from sb3_hybrid_grpo.plan.choice import choose_estimator
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.plan import GIVEN
from sb3_hybrid_grpo.plan.recipe import Given, Recipe
from sb3_hybrid_grpo.simulators.base import Simulator
from sb3_hybrid_grpo.simulators.chooser import SimulatorName
from sb3_hybrid_grpo.simulators.function import FunctionSimulator


class HybridGRPO(GroupPPO[HybridOptions]):
    """Hybrid Group Relative Policy Optimization (https://arxiv.org/abs/2502.01652), for any env that PPO takes.

    The arguments up to ``device`` are PPO's, with other defaults. Each option that takes a schedule also takes
    ``"lin_START"`` or ``"lin_START_END"``. An option left at None gets a default that fits the estimator and
    the budget, and ``plan`` shows which. One that would have no effect is refused.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of ``ActorCriticPolicy``
    :param env: the env, a VecEnv, a Gymnasium vector env, or the id of a registered env
    :param learning_rate: a number or a schedule. Under ``desired_kl`` it is the ceiling of the actor's.
    :param n_steps: real steps of each env between updates
    :param batch_size: states in a minibatch, each with its whole group
    :param n_epochs: passes over each rollout
    :param gamma: the discount factor; with None, the horizon of a new policy grows as it trains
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
    :param learn_from: "every_step" of sibling branches, the "first_action" of each branch, or a "q_critic" that remembers all
        steps. "auto" chooses by the env, the budget and the other options.
    :param group_size: K, the branches from each state. With 1 nothing is branched, and GAE judges the real steps.
        None becomes 1, with a warning, for an env whose branches are not proven exact and harmless, and
        without one in a short run.
    :param branch_steps: H, the length of a branch
    :param revisits: earlier states that are branched again for each new one
    :param advantage: "group" compares each action with its group, "value" with the critic alone, and "paper" traces the
        group mean along the real trajectory
    :param reward_transform: "tanh", "adaptive_tanh" (of the reward over its running RMS), or a function of an array of rewards
    :param squash_advantage: take tanh of the scaled advantage
    :param sampling_temperature: draw the first actions from the policy at this temperature, with importance weights
    :param simulator: "snapshot", "replay", or a ``Simulator``. "auto" takes the first of array code, snapshots and replay
        that applies. Naming one forces branches, whatever the env does outside itself.
    :param value_learning_rate: the critic's, a number or a schedule; None follows ``learning_rate``
    :param desired_kl: the actor's rate adapts toward this KL for each update, a number or a schedule; 0 does not adapt it.
        None is ``"lin_0.05_0.005"``, or 0 under ``"first_action"``.
    :param final_std_ratio: σ falls geometrically to this share of its first value, or is "learned".
        None is 0.2 under ``"q_critic"`` with no ``ent_coef``, and otherwise "learned".
    :param scale_observations: standardise observations inside the policy
    :param normalize_value: let the critic learn normalised targets, and clip its gradient apart from the actor's
    :param scale_rewards: turn the returns of a group into advantages as ``group_advantages`` does, from independent draws
    :param learner: "fused" runs the stock MlpPolicy in NumPy, "autograd" runs any policy in torch, and "auto" takes
        the first where it computes the same
    :param use_masking: take only the actions that ``env.action_masks()`` allows. None is False, but warns of unused masks.
    :param controller: yours, which stays in the loop: a function of one observation, an object with memory and ``reset()``,
        an SB3 model, or the dotted name of any. It is copied, and never changed.
    :param tune: constants of the controller to learn, such as ``["kp", "inner.ki"]``, or ``{"kp": (0, 10), "inner.ki": None}``
    :param correction: the largest learned addition to the controller's action, as a share of half the range; 0 learns none,
        and None is 0.6. For discrete actions it is the share of steps in which a new policy tries another, and None is 0.15.
    :param limits: for keys of ``info``, the most that an episode's sum may be on average, such as ``{"overheat": 3}``
    """

    _name: ClassVar[str] = "HybridGRPO"
    _options_class = HybridOptions

    simulator: SimulatorName | Simulator
    learn_from: Any = PlannedOption()
    branch_steps: Any = PlannedOption()
    revisits: Any = PlannedOption()
    value_learning_rate: Any = PlannedOption()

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
        learn_from: str = "auto",
        group_size: int | None = None,
        branch_steps: int | None = None,
        revisits: int | None = None,
        advantage: Advantage = "group",
        reward_transform: RewardTransform = None,
        squash_advantage: bool = False,
        sampling_temperature: float = 1.0,
        simulator: SimulatorName | Simulator = "auto",
        value_learning_rate: float | str | Schedule | None = None,
        desired_kl: float | str | Schedule | None = None,
        final_std_ratio: float | Literal["learned"] | None = None,
        scale_observations: bool = True,
        normalize_value: bool = True,
        scale_rewards: Scale | None = None,
        learner: LearnerName = "auto",
        use_masking: bool | None = None,
        controller: Any = None,
        tune: Sequence[str] | Mapping[str, tuple[float, float] | None] | None = None,
        correction: float | None = None,
        limits: Mapping[str, float] | None = None,
        **unknown: Any,
    ) -> None:
        self._lost_simulator: str | None = None
        super().__init__(locals())

    @classmethod
    def _choose_recipe(cls, given: Given, facts: Facts) -> tuple[Recipe, str]:
        name, reason = (given["learn_from"], GIVEN) if given["learn_from"] else choose_estimator(given, facts)
        return ESTIMATORS[name], reason

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if self._lost_simulator is not None and self.group_size > 1 and not isinstance(self.simulator, Simulator):
            raise BranchingError(
                f"This model was trained with a {self._lost_simulator}, which could not be saved with it. "
                'Pass it again, or choose another: load(path, env, simulator=...), where "auto" is allowed.'
            )
        return super()._setup_learn(*args, **kwargs)

    def dump_logs(self, iteration: int = 0) -> None:
        self.logger.record("time/branching_share", self._branch_seconds / max((time.time_ns() - self.start_time) / 1e9, 1e-9))
        super().dump_logs(iteration)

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
