"""Telling the user of something once, though it may hold in every rollout."""

import warnings


class Notices:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def is_new(self, topic: str) -> bool:
        new = topic not in self._given
        self._given.add(topic)
        return new

    def warn(self, message: str, topic: str | None = None) -> None:
        """:param topic: for a message whose figures change from one time to the next"""
        if self.is_new(topic or message):
            warnings.warn(message, stacklevel=3)
