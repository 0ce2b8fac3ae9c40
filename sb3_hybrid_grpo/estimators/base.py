"""What the model asks of an estimator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.base import Collector, RolloutSettings
from sb3_hybrid_grpo.collect.evaluate import Scoring, real_episodes
from sb3_hybrid_grpo.data import Batch, Estimate, Scores
from sb3_hybrid_grpo.estimators.limits import Limits
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.soap import SOAP, is_sb3s_adam
from sb3_hybrid_grpo.options import AnyOptions
from sb3_hybrid_grpo.plan.plan import Now, Plan
from sb3_hybrid_grpo.state import State
from sb3_hybrid_grpo.vec.observations import Observations


class Appraisal(NamedTuple):
    """What a planner makes of a branch."""

    gamma: float
    rewards: Callable[[np.ndarray], np.ndarray]  # into the critic's units
    values: Callable[[Observations], np.ndarray] | None  # of the states where branches are cut


class Estimator(ABC, Generic[AnyOptions]):
    """Turns what its collector has recorded into advantages. Each rollout goes through ``fit``, ``estimate`` and ``count``.

    A new one is made for each plan, so all that it keeps is in ``state``.
    """

    has_critic: ClassVar[bool] = True
    #: Whether a new policy already knows something.
    is_pretrained: ClassVar[bool] = False
    #: Whether it keeps the steps in the replay buffer, and so needs the statistics that they were normalised with.
    remembers: ClassVar[bool] = False
    #: Takes real steps alone, whoever chooses the actions.
    plain_collector: ClassVar[type[Collector]]

    def __init__(self, plan: Plan[AnyOptions], state: State) -> None:
        self.plan, self.options, self.state = plan, plan.options, state
        self.limits = Limits(plan.options.limits, state.limits)

    @property
    @abstractmethod
    def collector(self) -> type[Collector]: ...

    @property
    def signals(self) -> tuple[str, ...]:
        """The keys of ``info`` that it needs. Each step of a ``Rollout`` and of the replay buffer then has them."""
        return tuple(self.limits.limits)

    @property
    def uses_action_range(self) -> bool:
        """Whether the policy learns in standard units of action, with σ and its means kept within their range."""
        return True

    # The policy

    def prepare(self, policy: Any) -> None:
        """Set up a policy that has just been built. Any saved weights come afterwards."""

    def adopt(self, policy: Any, saved: Mapping[str, Any]) -> None:
        """Take over the weights of a file. :param saved: its options, which may be another estimator's"""

    def use_soap(self, policy: Any) -> None:
        """Unless the user has chosen an optimizer."""
        if is_sb3s_adam(policy.optimizer) and not self.options.policy_kwargs.keys() & {"optimizer_class", "optimizer_kwargs"}:
            group = policy.optimizer.param_groups[0]
            policy.optimizer = SOAP(group["params"], group["lr"])

    # A rollout

    def next_rollout(self, policy: Any, now: Now) -> RolloutSettings:
        return RolloutSettings(self.options.n_steps)

    def chores(self, collector: Any, learner: Learner, now: Now, rng: np.random.Generator) -> Iterator[None]:
        """Work that need not wait for the rollout's end. It goes on to its next ``yield`` while the envs take each step."""
        yield from ()

    def penalized(self, record: Any) -> Any:
        """Under limits, with the costs taken off its rewards. ``fit`` and ``estimate`` get this."""
        return self.limits.penalized(record)

    def fit(self, record: Any, learner: Learner, now: Now, rng: np.random.Generator) -> dict[str, float]:
        """Bring its statistics and any networks of its own up to date. :return: what to log"""
        return {}

    @abstractmethod
    def estimate(self, record: Any, learner: Learner, rng: np.random.Generator) -> Estimate:
        """The advantages and the value targets. It changes nothing."""

    def count(self, record: Any, batch: Batch, policy: Any) -> int:
        """Note that the batch will be learned from. :return: the new steps that it stands for"""
        return len(batch.actions)

    def warnings(self, record: Any) -> Iterable[str]:
        """The model gives each one once."""
        return ()

    def scoring(self, venv: VecEnv) -> Scoring:
        """How an evaluation scores an episode."""
        return Scoring(costs=tuple(self.options.limits or ()))

    def evaluate(self, collector: Any, learner: Learner, episodes: int, longest: int, rng: np.random.Generator) -> Scores:
        """On the real envs, from seeds that follow ``rng``. Call it while the collector is closed."""
        venv = collector.venv
        venv.seed(int(rng.integers(2**30)))
        return real_episodes(venv, learner, episodes, longest, bool(self.options.use_masking), self.scoring(venv))

    # For imitate and the planner

    def begin_imitation(self, policy: Any) -> None:
        pass

    def remember(self, record: Any) -> None:
        """Keep what is of use in a rollout of the ``plain_collector``."""

    def value_targets(self, record: Any, learner: Learner) -> Batch:
        """For such a rollout, where it has a critic."""
        raise NotImplementedError

    @abstractmethod
    def appraisal(self, learner: Learner) -> Appraisal: ...
