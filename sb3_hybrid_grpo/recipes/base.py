"""What the model asks of a way of learning."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Generic, NamedTuple

from gymnasium import spaces

from sb3_hybrid_grpo.collect.base import Collector
from sb3_hybrid_grpo.common.notices import Notices
from sb3_hybrid_grpo.data import Estimate
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.learners.soap import SOAP, is_sb3s_adam
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.options import AnyOptions

# The steps that an update learns from.
ROLLOUT_STEPS = 1024


class Update(NamedTuple):
    objective: Objective
    settings: StepSettings
    targets: Moments | None = None  # by which the critic's are normalised
    steered: bool = False  # whether the actor's rate is steered toward a KL, under the one in the settings
    whole_episodes: bool = False  # in each minibatch


class Recipe(ABC, Generic[AnyOptions]):
    """One way of learning, for one set of options, which it checks as it is made.

    :param derived: the options that the user left to ``defaults``
    :param state: what it keeps from one rollout to the next, as plain data. Saved models and checkpoints hold it.
    """

    has_critic: ClassVar[bool] = True
    #: Whether a new policy already knows something.
    is_pretrained: ClassVar[bool] = False

    def __init__(self, options: AnyOptions, derived: Collection[str], state: dict[str, Any], notices: Notices) -> None:
        self.options, self.derived, self.state, self.notices = options, derived, state, notices
        self.check()

    @classmethod
    @abstractmethod
    def defaults(cls, given: Mapping[str, Any], action_space: spaces.Space, n_envs: int) -> dict[str, Any]:
        """The values of the options that may be left at None."""

    @classmethod
    @abstractmethod
    def default_timesteps(cls, group_size: int | None) -> int: ...

    def check(self) -> None:
        """Refuse options that it has no use for, or that do not go together."""

    def require(self, who: str, reason: str, **values: Any) -> None:
        for name, value in values.items():
            if (given := getattr(self.options, name, value)) != value:
                raise OptionError(f"{who} needs {name}={value!r}, not {given!r}: {reason}.")

    @property
    @abstractmethod
    def collector(self) -> type[Collector]: ...

    @property
    def limits_std(self) -> bool:
        """Whether σ is kept within the range of the actions."""
        return True

    @property
    def may_go_without_branches(self) -> bool:
        return False

    def prepare(self, policy: Any) -> None:
        """Set up a policy that has just been built. Any saved weights come afterwards."""

    def adopt(self, policy: Any, saved: Mapping[str, Any]) -> None:
        """Take over the weights of a file. :param saved: its options, which may be another recipe's"""

    def use_soap(self, policy: Any) -> None:
        """Unless the user has chosen an optimizer."""
        if is_sb3s_adam(policy.optimizer) and not self.options.policy_kwargs.keys() & {"optimizer_class", "optimizer_kwargs"}:
            group = policy.optimizer.param_groups[0]
            policy.optimizer = SOAP(group["params"], group["lr"])

    @abstractmethod
    def estimate(self, record: Any, learner: Learner) -> Estimate:
        """From what the collector returned to advantages and value targets."""

    @abstractmethod
    def update(self, policy: Any, rate: float, now: Callable[[Any], Any]) -> Update:
        """:param now: gives the present value of an option that is a number, a schedule or None"""
