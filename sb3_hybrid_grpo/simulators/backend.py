"""What a backend that takes one env back to earlier states must offer."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from sb3_hybrid_grpo.simulators.snapshots.env_state import EnvState
from sb3_hybrid_grpo.simulators.snapshots.graph import Snapshot


class Backend(ABC):
    """A state has ``nbytes``. The methods from ``enter`` on are called within ``away``."""

    method: str
    exact: bool | None = True
    #: Why a branch must not reset this env, if it must not.
    obstacle = ""
    #: The steps that it took to reach states, in the last ``away``.
    replayed_steps = 0
    #: Whether branches wrote to shared data, in the last ``away``.
    disturbed = False

    def __init__(self, state: EnvState) -> None:
        self.state, self.env = state, state.env

    @abstractmethod
    def present(self) -> Any:
        """The state of the real env."""

    @abstractmethod
    def fingerprint(self) -> Snapshot:
        """Only for noticing changes from outside."""

    @abstractmethod
    def away(self) -> AbstractContextManager[None]:
        """Whatever is done to the env in here is undone at the end."""

    @abstractmethod
    def enter(self, root: Any, seed: int) -> None:
        """Begin a branch, with new random numbers."""

    @abstractmethod
    def step(self, action: Any, seed: int) -> Any:
        """As the env's."""

    @abstractmethod
    def reset(self, seed: int) -> Any:
        """:return: the first observation"""

    @abstractmethod
    def rewind(self, root: Any) -> None:
        """Go back, as cheaply as will do for a reset that follows."""

    @abstractmethod
    def generators(self) -> list[Any]:
        """Those that the env holds now."""

    @abstractmethod
    def end_state(self) -> Any:
        """The state of the branch, for ``enter``."""

    @abstractmethod
    def pause(self) -> Any:
        """The state of the branch, for one ``resume``."""

    @abstractmethod
    def resume(self, paused: Any) -> None: ...
