"""GRPO: learning with no critic, from groups of whole episodes that share a start."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.collect.episodes import EpisodeCollector
from sb3_hybrid_grpo.data import Batch, Episode, EpisodeGroups, Estimate
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.choice import LearnerName
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.maths.groups import Scale
from sb3_hybrid_grpo.maths.losses import LossType, RatioLevel
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.model.training import GroupPPO
from sb3_hybrid_grpo.options import EpisodeOptions, Success
from sb3_hybrid_grpo.policies import env_actions, renew_noise
from sb3_hybrid_grpo.recipes import outcomes


class GRPO(GroupPPO[EpisodeOptions]):
    """Group Relative Policy Optimization (https://arxiv.org/abs/2402.03300), for any env whose seed fixes its start.

    The arguments up to ``device`` are PPO's, with other defaults; see ``HybridGRPO``. With no critic and no discount,
    ``gamma``, ``gae_lambda``, ``clip_range_vf``, ``vf_coef`` and ``normalize_advantage`` have no effect.

    :param n_steps: a rollout holds at least this many steps from each env, in whole groups; None makes it 1,024 over all envs
    :param batch_size: steps in a minibatch, rounded up to whole episodes where the ratio is per episode
    :param group_size: G, the episodes from each start
    :param scale_rewards: how outcomes become advantages; see ``group_advantages``. True is "group", and False "none".
    :param success: makes the outcome 0 or 1. It is "terminated", a key of the last step's info such as "is_success",
        a threshold on the return, or a function of the ``Episode``. With None the outcome is the raw return.
    :param reward_funcs: functions of the ``Episode``, or names that can be imported. Their weighted sum is the outcome,
        and ``success`` is then only logged.
    :param reward_weights: one for each function; by default all 1
    :param leave_one_out: leave each episode out of its own baseline (RLOO)
    :param loss_type: the mean over all steps ("dapo"), over episodes ("grpo"), or over a fixed length ("dr_grpo")
    :param importance_sampling_level: a ratio for each "step", for each "episode" (GSPO), or "episode_step" (GSPO-token)
    :param clip_range_high: the upper clip, a number or a schedule; None follows ``clip_range``
    :param dynamic_sampling: drop groups whose outcomes are all equal, and collect others in their place
    :param max_resamples: how many times ``n_steps`` more may be collected for that
    :param beta: the weight of the KL to a frozen copy of the policy, taken when training with it first starts
    :param max_episode_steps: episodes are cut here; None takes the env's ``TimeLimit``, or 1,000 if it has none
    :param scale_observations: standardise observations inside the policy
    :param learner: "auto", "autograd" or "fused"; see ``HybridGRPO``
    :param use_masking: take only the actions that ``env.action_masks()`` allows. None is False, but warns of unused masks.
    """

    _name: ClassVar[str] = "GRPO"
    _options_class: type[Any] = EpisodeOptions
    _has_critic = False
    _progress_attributes = (*GroupPPO._progress_attributes, "_reference")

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
        group_size: int | None = None,
        scale_rewards: Scale | bool = "group",
        success: Success | None = None,
        reward_funcs: Sequence[Callable[[Episode], float] | str] | None = None,
        reward_weights: Sequence[float] | None = None,
        leave_one_out: bool = False,
        loss_type: LossType = "dr_grpo",
        importance_sampling_level: RatioLevel = "step",
        clip_range_high: float | str | Schedule | None = None,
        dynamic_sampling: bool = False,
        max_resamples: int = 3,
        beta: float | str | Schedule = 0.0,
        max_episode_steps: int | None = None,
        scale_observations: bool = True,
        learner: LearnerName = "auto",
        use_masking: bool | None = None,
        **unknown: Any,
    ) -> None:
        # As arrays among the attributes: one more state dict would keep PPO from opening the file.
        self._reference: dict[str, np.ndarray] | None = None
        super().__init__(locals())

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.use_sde and self.policy.scaler:
            # The noise is a function of the features. If they span only what early episodes saw, it leads no further.
            self.policy.scaler.try_bounds(self.observation_space)
        if self._steers() or self._has_critic:  # A rate that was chosen for the paper's form was chosen with Adam.
            self._use_soap()
        optimizer = self.policy.optimizer
        if type(optimizer) is th.optim.Adam and "optimizer_kwargs" not in self.policy_kwargs:
            # "dr_grpo" divides by the longest possible episode, so the gradient of short ones may fall below SB3's 1e-5.
            optimizer.defaults["eps"] = optimizer.param_groups[0]["eps"] = 1e-8

    @classmethod
    def _default_timesteps(cls, group_size: int | None) -> int:
        return 150_000

    def _collector_class(self, options: EpisodeOptions) -> type[Any]:
        return self.policy.episode_collector if self._writes_text else EpisodeCollector

    def _make_collector(self, env: VecEnv, options: EpisodeOptions, will_reset: bool) -> EpisodeCollector:
        return self._collector_class(options)(env, self.policy if self._writes_text else self._env_actions, lambda: self._rng)

    def _env_actions(self, actions: np.ndarray) -> np.ndarray:
        return env_actions(self.policy, actions)

    def _renew_noise(self, step: int) -> None:
        super()._renew_noise(step)
        # With the same noise, the episodes of a group would be the same too.
        renew_noise(self.policy, np.asarray(self._last_episode_starts))

    def _judge_steps(self, record: EpisodeGroups, learner: Learner, options: Any) -> Estimate:
        return outcomes.estimate(record, learner, options)

    def _estimate(self, record: EpisodeGroups, learner: Learner, options: EpisodeOptions) -> Estimate:
        batch, stats = self._judge_steps(record, learner, options)
        if options.beta != 0:
            source = learner.reference_log_probs if self._writes_text else self._reference_log_probs  # type: ignore[attr-defined]
            batch = batch._replace(reference_log_probs=source(batch))
        return Estimate(batch, stats)

    def _reference_log_probs(self, batch: Batch) -> np.ndarray:
        """The policy wears the reference's weights for a moment, since a gSDE policy cannot be copied."""
        current = {name: tensor.clone() for name, tensor in self.policy.state_dict().items()}
        if self._reference is None:
            self._reference = {name: tensor.numpy(force=True) for name, tensor in current.items()}
        if {name for name in self._reference.keys() ^ current.keys() if "scaler." not in name}:
            raise ValueError(
                "The policy has other layers than the reference that beta holds it to. Add adapters before training."
            )
        try:
            self.policy.load_state_dict({name: th.as_tensor(array) for name, array in self._reference.items()})
            return self._learner().log_probs(batch.observations, batch.actions)
        finally:
            self.policy.load_state_dict(current)

    def _plan_update(self) -> tuple[Objective, StepSettings, Moments | None]:
        options = self._options
        if options.importance_sampling_level != "step" and options.loss_type != "grpo":
            self._notices.warn(
                f'With loss_type="{options.loss_type}", an episode\'s ratio is weighted by its length, '
                'which is not GSPO\'s objective. For that, pass loss_type="grpo".'
            )
        objective = Objective(
            clip_range=self._now(options.clip_range),
            clip_range_high=self._now(options.clip_range if options.clip_range_high is None else options.clip_range_high),
            ent_coef=self._now(options.ent_coef),
            beta=self._now(options.beta),
            importance_sampling_level=options.importance_sampling_level,
        )
        return objective, StepSettings(self._now(self.lr_schedule), None, options.max_grad_norm, clip_separately=False), None
