"""What a job knows of its envs' settings: how they began, and which of them have turned out to be state."""

import warnings
from typing import Any

from sb3_hybrid_grpo.run.settings.reading import Reading


class SettingsRecord:
    """:param now: as the envs are when ``learn`` is called"""

    def __init__(self, now: Reading) -> None:
        self.now, self.begun, self.unused = now, now.values, now.unused
        self.moving, self.watched = set(now.running), False

    def watch(self, later: Reading) -> None:
        """Call it once the envs have run."""
        self.moving |= {path for path, value in self.now.values.items() if later.values.get(path) != value}
        self.unused, self.watched = self.unused and not later.unused, True

    def saved(self) -> dict[str, Any]:
        return {"begun": self.begun, "unused": self.unused, "moving": sorted(self.moving), "watched": self.watched}

    def take_up(self, saved: dict[str, Any]) -> list[str]:
        """:return: the differences that make it another job"""
        self.begun, self.watched, self.unused = saved["begun"], saved["watched"], saved["unused"]
        self.moving |= set(saved["moving"])
        changes = {
            path: f"{path} differs" if "#" in was + now else f"{path} was {was}, and is now {now}"
            for path, was in self.begun.items()
            if (now := self.now.values.get(path, was)) != was and self._counts(path, was)
        }
        if unsure := [changes.pop(path) for path in sorted(changes.keys() & self.now.unsure)]:
            warnings.warn(
                f"{unsure[0]}. The env's constructor can draw that value, so this is taken for the same job. "
                "If you passed another value, name another folder.",
                stacklevel=2,
            )
        return list(changes.values())

    def _counts(self, path: str, value: str) -> bool:
        # Anything but a number that an env holds itself may be shared with an earlier env, as a log is.
        own_number = path.count(".") == 1 and not value.startswith("#")
        if path in self.moving:
            return own_number and self.watched and self.unused and self.now.unused
        return own_number or self.watched
