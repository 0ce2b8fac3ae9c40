"""MaxRL: GRPO with an advantage that weighs a start by how rarely it succeeds."""

from typing import Any, ClassVar

from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_hybrid_grpo.estimators.success_critic import SUCCESS_CRITIC
from sb3_hybrid_grpo.grpo import GRPO
from sb3_hybrid_grpo.maths.groups import Scale
from sb3_hybrid_grpo.options import MaxRLOptions
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.recipe import Given, Recipe


class MaxRL(GRPO):
    """Maximum Likelihood Reinforcement Learning (https://arxiv.org/abs/2602.02710). It takes all of ``GRPO``'s arguments.

    :param group_size: G; None is 16, or 1 with a critic. On 0/1 outcomes and with no critic, the objective is the sum of
        pass@k / k for k up to G - 1.
    :param scale_rewards: "tail" is the paper's estimator on 0/1 outcomes, and stays sound on any returns
    :param critic: judge each step by a critic that predicts the chance of success. Outcomes must lie within 0 and 1.
        ``gamma``, ``gae_lambda``, ``vf_coef`` and ``normalize_advantage`` then apply.
    """

    _name: ClassVar[str] = "MaxRL"
    _options_class: type[Any] = MaxRLOptions

    critic: bool

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        *args: Any,
        group_size: int | None = None,
        scale_rewards: Scale = "tail",
        critic: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, *args, group_size=group_size, scale_rewards=scale_rewards, critic=critic, **kwargs)

    @classmethod
    def _choose_recipe(cls, given: Given, facts: Facts) -> tuple[Recipe, str]:
        return (SUCCESS_CRITIC, "critic=True was given") if given["critic"] else super()._choose_recipe(given, facts)
