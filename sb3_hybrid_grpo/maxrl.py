"""MaxRL: GRPO with an advantage that weighs a start by how rarely it succeeds."""

from typing import Any, ClassVar

from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_hybrid_grpo.collect.stream import StreamCollector
from sb3_hybrid_grpo.data import EpisodeGroups, Estimate
from sb3_hybrid_grpo.grpo import GRPO
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.guards import output_limits
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.maths.groups import Scale
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.options import TEXT_CRITIC_RATE, EpisodeOptions, MaxRLOptions
from sb3_hybrid_grpo.recipes import chances


class MaxRL(GRPO):
    """Maximum Likelihood Reinforcement Learning (https://arxiv.org/abs/2602.02710). It takes all of ``GRPO``'s arguments.

    :param group_size: G; None is 16, or 1 with a critic. On 0/1 outcomes and with no critic, the objective is the sum of
        pass@k / k for k up to G - 1.
    :param scale_rewards: "tail" is the paper's estimator on 0/1 outcomes, and stays sound on any returns
    :param critic: judge each step by a critic that predicts the chance of success. Outcomes must lie within 0 and 1.
        ``gamma``, ``gae_lambda``, ``vf_coef`` and ``normalize_advantage`` then take effect.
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

    @property
    def _has_critic(self) -> bool:  # type: ignore[override]
        return self.critic

    def _setup_model(self) -> None:
        super()._setup_model()
        self._start_at_even_chances()

    def _drop_what_does_not_apply(self, header: dict[str, Any]) -> None:
        super()._drop_what_does_not_apply(header)
        if not header.get("critic"):
            self._start_at_even_chances()

    def _start_at_even_chances(self) -> None:
        """A value head that has not learned chances says nothing of them."""
        for parameter in self.policy.value_net.parameters() if self.critic else ():
            parameter.detach().zero_()

    def _collector_class(self, options: EpisodeOptions) -> type[Any]:
        return StreamCollector if options.group_size == 1 and not self._writes_text else super()._collector_class(options)

    def _judge_steps(self, record: EpisodeGroups, learner: Learner, options: MaxRLOptions) -> Estimate:
        return (chances.estimate if options.critic else super()._judge_steps)(record, learner, options)

    def _plan_update(self) -> tuple[Objective, StepSettings, Moments | None]:
        objective, settings, _ = super()._plan_update()
        if self.critic:
            objective = objective._replace(vf_coef=self.vf_coef, logistic=True, limits=output_limits(self.policy))
            rate = TEXT_CRITIC_RATE if self._writes_text else settings.actor_rate
            settings = settings._replace(critic_rate=rate, clip_separately=True)
        return objective, settings, None
