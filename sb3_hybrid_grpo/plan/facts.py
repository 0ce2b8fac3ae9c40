"""All that a plan follows besides the user's options. It is plain data, so that a saved model can hold it."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from gymnasium import spaces

from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.maths import sizes
from sb3_hybrid_grpo.simulators.base import Verdict
from sb3_hybrid_grpo.simulators.factory import describe


@dataclass(frozen=True)
class EnvFacts:
    n_envs: int = 1
    is_vector_env: bool = False  # whose slots take the place of branches
    has_get_state: bool = False  # of a vector env
    has_array_code: bool = False
    method: str = ""  # by which it is branched, once that has been checked
    finding: str = ""  # of that check, as a sentence
    needs_replay: bool = False
    cannot_branch: bool = False
    episode_steps: float | None = None  # of a controller, once it has played, if they are cut and do not terminate
    step_seconds: float | None = None  # once it has been timed, for a budget in seconds


def with_verdict(env: EnvFacts, verdict: Verdict, name: str) -> EnvFacts:
    finding = describe(name, verdict.method, verdict.exact, verdict.reason)
    return replace(env, method=verdict.method, finding=finding, needs_replay=verdict.replays, cannot_branch=False)


def without_branches(env: EnvFacts, error: BranchingError) -> EnvFacts:
    return replace(env, method="", finding=error.args[0], needs_replay=False, cannot_branch=True)


@dataclass(frozen=True)
class PolicyFacts:
    trained_with: str | None = None
    takes_vectors: bool = True  # see ``policies.takes_vectors``
    suits_a_q_critic: bool = True  # it is new, or a new clone, or has such a critic. A new one would lead others astray.


@dataclass(frozen=True)
class Length:
    """Of a run. With no limit, it has the default length."""

    timesteps: float = math.inf
    simulator_steps: float = math.inf
    seconds: float = math.inf
    affordable_steps: float = math.inf  # in those seconds, at the env's pace
    short_of_time: bool = False  # and not of steps: it is the seconds that end the run, and steps are quick
    steps_before: int = 0  # the simulator steps of the runs that it continues

    @property
    def has_limit(self) -> bool:
        return min(self.timesteps, self.simulator_steps, self.seconds) < math.inf

    def steps(self, per_timestep: int) -> float:
        """The simulator steps of the run."""
        return min(self.timesteps * per_timestep, self.simulator_steps, self.affordable_steps)

    def total(self, per_timestep: int) -> float:
        """With those of the runs that it continues."""
        return self.steps_before + self.steps(per_timestep)

    def is_short(self, steps: float, per_timestep: int) -> bool:
        """Whether it has fewer simulator steps, with the runs that it continues, and is not rather short of time."""
        return self.total(per_timestep) < steps and not self.short_of_time

    @property
    def has_dear_steps(self) -> bool:
        return self.steps(1) < math.inf and not self.short_of_time

    def pays_for_branches(self, per_timestep: int) -> bool:
        """A budget of timesteps leaves their steps free."""
        return self.steps(per_timestep) == self.steps(1)

    def rollout_steps(self, longest: int, per_timestep: int = 1, shrinks: bool = True) -> float:
        """Shorter rollouts save steps and cost time, so a run that is short of time keeps long ones."""
        before = self.steps_before if shrinks and not self.short_of_time else sizes.FEW_STEPS
        return sizes.rollout_steps(longest, self.steps(per_timestep), before)

    def __str__(self) -> str:
        limits = {"timesteps": self.timesteps, "simulator steps": self.simulator_steps, "seconds": self.seconds}
        return " or ".join(f"{limit:,.10g} {unit}" for unit, limit in limits.items() if limit < math.inf)


@dataclass(frozen=True)
class Facts:
    action_space: spaces.Space
    env: EnvFacts = field(default_factory=EnvFacts)
    policy: PolicyFacts = field(default_factory=PolicyFacts)
    length: Length = field(default_factory=Length)

    def as_saved(self) -> dict[str, Any]:
        return {"env": asdict(self.env), "policy": asdict(self.policy), "length": asdict(self.length)}

    @classmethod
    def from_saved(cls, action_space: spaces.Space, saved: dict[str, Any]) -> "Facts":
        return cls(action_space, EnvFacts(**saved["env"]), PolicyFacts(**saved["policy"]), Length(**saved["length"]))
