"""What the model asks of a way of learning."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.collect.base import Collector, Host
from sb3_hybrid_grpo.data import Batch, Estimate
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.base import Learner, StepSettings
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.learners.soap import SOAP, is_sb3s_adam
from sb3_hybrid_grpo.maths import sizes
from sb3_hybrid_grpo.maths.moments import Moments
from sb3_hybrid_grpo.maths.steering import TARGET_KL
from sb3_hybrid_grpo.options import AnyOptions
from sb3_hybrid_grpo.recipes import anchor
from sb3_hybrid_grpo.scaling import normalized_head
from sb3_hybrid_grpo.vec.observations import Observations

# The steps that an update learns from.
ROLLOUT_STEPS = 1024


class Task(NamedTuple):
    """What defaults follow. Before a run, and in one of the default length, there is no end to the steps."""

    action_space: spaces.Space
    n_envs: int
    batched: bool = False  # whether the env is a vector env, whose slots are the lanes
    timesteps: float = math.inf
    simulator_steps: float = math.inf
    affordable_steps: float = math.inf  # in the run's seconds, at the env's pace
    steps_before: int = 0  # the simulator steps of the runs that it continues
    short_of_time: bool = False  # and not of steps: it is the seconds that end the run, and steps are quick
    replays: bool = False  # whether the env's branches have turned out to need replay

    def steps(self, per_timestep: int) -> float:
        """The simulator steps of the run."""
        return min(self.timesteps * per_timestep, self.simulator_steps, self.affordable_steps)

    def rollout_steps(self, longest: int, per_timestep: int = 1, shrinks: bool = True) -> float:
        """Shorter rollouts save steps and cost time, so a run that is short of time keeps long ones."""
        before = self.steps_before if shrinks and not self.short_of_time else sizes.FEW_STEPS
        return sizes.rollout_steps(longest, self.steps(per_timestep), before)

    def pays_for(self, per_timestep: int) -> bool:
        """Whether every simulator step comes out of the budget. One of timesteps leaves those of branches free."""
        return self.steps(per_timestep) == self.steps(1)


class Update(NamedTuple):
    objective: Objective
    settings: StepSettings
    targets: Moments | None = None  # by which the critic's are normalised
    target_kl: float | None = None  # toward which the actor's rate is steered, under the one in the settings
    whole_episodes: bool = False  # in each minibatch

    @contextmanager
    def objective_for(self, policy: Any) -> Iterator[Objective]:
        """In here the policy's value head predicts normalised targets, and the objective knows their units."""
        with normalized_head(policy.value_net, self.targets) as affine:
            yield self.objective._replace(value_affine=affine, target_scale=self.targets.std if self.targets else 1.0)


class Appraisal(NamedTuple):
    """What a planner makes of a branch."""

    gamma: float
    rewards: Callable[[np.ndarray], np.ndarray]  # into the critic's units
    values: Callable[[Observations], np.ndarray] | None  # of the states where branches are cut


class Recipe(ABC, Generic[AnyOptions]):
    """One way of learning, for one set of options, which it checks as it is made.

    :param derived: the options that the user left to ``defaults``
    :param state: what it keeps from one rollout to the next, as plain data. Checkpoints and saved models hold it.
    """

    has_critic: ClassVar[bool] = True
    #: Whether a new policy already knows something.
    is_pretrained: ClassVar[bool] = False

    def __init__(self, options: AnyOptions, derived: Collection[str], task: Task, state: dict[str, Any], host: Host) -> None:
        self.options, self.derived, self.task, self.state, self.host = options, derived, task, state, host
        self.now, self.notices = host.now, host.notices
        self.check()

    @classmethod
    @abstractmethod
    def defaults(cls, given: Mapping[str, Any], task: Task) -> dict[str, Any]:
        """The values of the options that may be left at None."""

    @classmethod
    @abstractmethod
    def default_timesteps(cls, group_size: int | None) -> int: ...

    def default_steps(self) -> float | None:
        """The simulator steps of a run that was given no length, where ``default_timesteps`` does not fit its envs."""
        return None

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
    def uses_action_range(self) -> bool:
        """Whether the policy learns in standard units of action, with σ and its means kept within their range."""
        return True

    @property
    def n_steps(self) -> int:
        """Those of the next rollout."""
        return self.options.n_steps

    @property
    def noise_hold(self) -> float:
        """See ``Collector``. Above 0, the steps are not the policy's own."""
        return 0.0

    @property
    def may_go_without_branches(self) -> bool:
        return False

    def prepare(self, policy: Any) -> None:
        """Set up a policy that has just been built. Any saved weights come afterwards."""

    def before_rollout(self, policy: Any) -> None:
        pass

    def adopt(self, policy: Any, saved: Mapping[str, Any]) -> None:
        """Take over the weights of a file. :param saved: its options, which may be another recipe's"""

    @abstractmethod
    def appraisal(self, learner: Learner) -> Appraisal: ...

    # A start from a controller

    #: Takes real steps alone, whoever chooses the actions.
    plain_collector: ClassVar[type[Collector]]

    def begin_imitation(self) -> None:
        """The policy is about to be cloned."""

    def remember(self, record: Any) -> None:
        """Keep what is of use in a rollout of the ``plain_collector``."""

    def value_targets(self, record: Any, learner: Learner) -> Batch:
        """For such a rollout, where it has a critic."""
        raise NotImplementedError

    def hold_to(self, policy: Any) -> None:
        """Keep the policy near its present weights, until training has gathered evidence against them."""
        self.state.update(reference=anchor.weights_of(policy), steps_since_cloning=0)

    @property
    def steps_since_cloning(self) -> float:
        """Infinite for a policy that is no clone."""
        return self.state.get("steps_since_cloning", math.inf)

    @property
    def pull(self) -> float:
        return anchor.pull(self.steps_since_cloning)

    @property
    def beta(self) -> float:
        """The weight of the KL to the reference."""
        return self.pull

    @property
    def has_reference(self) -> bool:
        return self.pull > 0

    def with_reference(self, batch: Batch, learner: Learner, steps: int) -> Batch:
        """:param steps: the new ones in the batch"""
        if "steps_since_cloning" in self.state:
            self.state["steps_since_cloning"] += steps
        if not self.has_reference:
            return batch
        reference = self.reference_log_probs(batch, learner)
        # The loss has KL(reference ‖ π). This is the reverse, which bars actions that the clone and the critic never saw.
        penalty = self.pull * (batch.log_probs - reference)
        penalty -= np.vdot(batch.weights, penalty) / batch.weights.sum()
        return batch._replace(reference_log_probs=reference, advantages=batch.advantages - penalty)

    def reference_log_probs(self, batch: Batch, learner: Learner) -> np.ndarray:
        if "reference" not in self.state:
            self.state["reference"] = anchor.weights_of(learner.policy)
        return anchor.log_probs_under(self.state["reference"], batch, learner)

    def use_soap(self, policy: Any) -> None:
        """Unless the user has chosen an optimizer."""
        if is_sb3s_adam(policy.optimizer) and not self.options.policy_kwargs.keys() & {"optimizer_class", "optimizer_kwargs"}:
            group = policy.optimizer.param_groups[0]
            policy.optimizer = SOAP(group["params"], group["lr"])

    @abstractmethod
    def estimate(self, record: Any, learner: Learner) -> Estimate:
        """From what the collector returned to advantages and value targets."""

    @abstractmethod
    def update(self, policy: Any, rate: float) -> Update:
        """:param rate: the present value of ``learning_rate``"""

    def target_kl(self) -> float | None:
        """A rate that the user has given is used as it is."""
        return self.now(TARGET_KL) if "learning_rate" in self.derived else None
