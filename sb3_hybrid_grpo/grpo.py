"""GRPO: learning with no critic, from groups of whole episodes that share a start."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.data import Episode
from sb3_hybrid_grpo.estimators.outcomes import OUTCOMES
from sb3_hybrid_grpo.learners.choice import LearnerName
from sb3_hybrid_grpo.maths.groups import Scale
from sb3_hybrid_grpo.maths.losses import LossType, RatioLevel
from sb3_hybrid_grpo.model.training import GroupPPO
from sb3_hybrid_grpo.options import EpisodeOptions, Success
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.recipe import Given, Recipe


class GRPO(GroupPPO[EpisodeOptions]):
    """Group Relative Policy Optimization (https://arxiv.org/abs/2402.03300), for any env whose seed fixes its start.

    The arguments up to ``device`` are PPO's, with other defaults; see ``HybridGRPO``. With no critic and no discount,
    it refuses ``gamma``, ``gae_lambda``, ``clip_range_vf``, ``vf_coef`` and ``normalize_advantage``.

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
    :param desired_kl: as for ``HybridGRPO``; None is ``"lin_0.05_0.005"``, or 0 for a language model
    :param final_std_ratio: as for ``HybridGRPO``; None is "learned"
    :param scale_observations: standardise observations inside the policy
    :param learner: "auto", "autograd" or "fused"; see ``HybridGRPO``
    :param use_masking: take only the actions that ``env.action_masks()`` allows. None is False, but warns of unused masks.
    :param controller: as for ``HybridGRPO``, and so are ``tune``, ``correction`` and ``limits``
    """

    _name: ClassVar[str] = "GRPO"
    _options_class: type[Any] = EpisodeOptions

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
        desired_kl: float | str | Schedule | None = None,
        final_std_ratio: float | Literal["learned"] | None = None,
        scale_observations: bool = True,
        learner: LearnerName = "auto",
        use_masking: bool | None = None,
        controller: Any = None,
        tune: Sequence[str] | Mapping[str, tuple[float, float] | None] | None = None,
        correction: float | None = None,
        limits: Mapping[str, float] | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(locals())

    @classmethod
    def _choose_recipe(cls, given: Given, facts: Facts) -> tuple[Recipe, str]:
        return OUTCOMES, "each episode is compared with the others of its group"
