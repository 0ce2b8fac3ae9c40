"""Changing an object for a while, where it offers no hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overridden(target: Any, **attributes: Any) -> Iterator[None]:
    """Give one object other attributes or methods, and then its own again."""
    earlier = {name: vars(target)[name] for name in attributes if name in vars(target)}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(target)[name]
        vars(target).update(earlier)
