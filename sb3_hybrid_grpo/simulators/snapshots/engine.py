"""What the kinds of MuJoCo, ale-py and PyBullet share."""

from collections.abc import Iterable
from typing import Any

from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.simulators.snapshots.kinds import MISSING, Kind


class Engine(Kind):
    """An object of a library that is saved through that library's own calls, which some of its versions lack.

    A subclass makes those calls in the methods below. If one is missing or fails, the object counts as hidden state.
    """

    may_hide = True
    _tried = False

    def read(self, item: Any) -> Any:
        raise NotImplementedError

    def write(self, item: Any, state: Any) -> None:
        raise NotImplementedError

    def holds(self, item: Any, state: Any) -> bool:
        return bool(self.read(item) == state)

    def is_complete(self, item: Any) -> bool:
        return True

    def parts(self, item: Any) -> Iterable[Any]:
        return ()

    def save(self, item: Any) -> Any:
        try:
            state = self.read(item)
            if not self._tried:  # After a branch, it would be too late to find that there is no way back.
                self.write(item, state)
                self.holds(item, state), self.is_complete(item), self.parts(item)
                self._tried = True
        except Exception:
            return MISSING
        return state

    def restore(self, item: Any, saved: Any) -> None:
        try:
            if saved is not MISSING:
                self.write(item, saved)
        except Exception as error:
            raise BranchingError(f"The state of its {type(item).__name__} cannot be restored: {error!r:.200}.") from error

    def is_whole(self, item: Any, saved: Any) -> bool:
        return saved is not MISSING and self.is_complete(item)

    def matches(self, item: Any, saved: Any) -> bool:
        try:
            return saved is MISSING or self.holds(item, saved)
        except Exception:
            return False

    def children(self, item: Any) -> Iterable[Any]:
        try:
            return self.parts(item)
        except Exception:  # Then so did ``save``.
            return ()
