"""What a run may ask of the model that it trains."""

from collections.abc import Callable
from typing import Any, Protocol

from sb3_hybrid_grpo.data import Scores

#: From a number of episodes, their greatest length and a seed, to the scores of the deterministic policy.
#: None if they came to nothing.
Evaluate = Callable[[int, int, int], Scores | None]


class Trainee(Protocol):
    env: Any
    policy: Any
    device: Any
    num_timesteps: int
    num_simulator_steps: int
    seed: int | None
    use_masking: bool | None
    ep_info_buffer: Any
    _last_obs: Any
    _cloned_states: Any

    @property
    def imitation(self) -> dict[str, Any] | None: ...

    @property
    def logger(self) -> Any: ...

    @property
    def plan(self) -> Any: ...

    @property
    def n_updates(self) -> int: ...

    def predict(self, observation: Any, *, episode_start: Any, deterministic: bool, action_masks: Any) -> tuple[Any, Any]: ...

    def save(self, path: Any) -> None: ...

    def set_parameters(self, parameters: Any, /, *, device: Any) -> None: ...

    def describe(self) -> dict[str, Any]:
        """The algorithm, the policy class and the options, with None for those that are left to their defaults."""

    def describe_controller(self) -> dict[str, Any]:
        """The numbers and the code of one that is in the loop. They may be secret, so never store them."""

    def progress(self) -> dict[str, Any]:
        """What training has changed, besides the weights, the optimizer and the state, which ``save`` writes."""

    def resume(self, progress: dict[str, Any]) -> None: ...

    def evaluator(self, has_goal: bool) -> Evaluate | None:
        """A way to play episodes, if there is one. Only a goal is worth using the real envs for.

        Under a goal, the steps that the user's envs take are added to ``num_simulator_steps``.
        """

    def sampled_scores(self) -> list[tuple[float, float]]:
        """The score and the length of each real episode that has ended since the last call."""
