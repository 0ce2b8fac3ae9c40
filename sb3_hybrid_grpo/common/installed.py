"""Telling installed libraries, and their classes, from the user's own code."""

import importlib.metadata
import site
import sys
import sysconfig
from functools import cache
from pathlib import Path

# Wherever these lie, a clone on PYTHONPATH included.
LIBRARIES = ("sb3_hybrid_grpo", "stable_baselines3", "rl_zoo3", "gymnasium", "torch", "numpy")


@cache
def _installed_into(folder: Path) -> set[str]:
    """What ``pip install --target`` has put there. The egg-info of a project under development has no RECORD."""
    found = [each for each in importlib.metadata.distributions(path=[str(folder)]) if each.read_text("RECORD")]
    return {file.parts[0] for each in found for file in each.files or ()}


@cache
def is_installed(top_level: Path) -> bool:
    """:param top_level: the folder of a top-level package, or the file of a top-level module"""
    usual = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    if top_level.stem in LIBRARIES or any(top_level.is_relative_to(folder) for folder in usual):
        return True
    return top_level.name in _installed_into(top_level.parent)


def _place_of(package: str) -> str | None:
    top = sys.modules.get(package)
    return next(iter(getattr(top, "__path__", ())), getattr(top, "__file__", None))


def is_users(module: str) -> bool:
    package = module.split(".")[0]
    place = _place_of(package)
    return package == "__main__" or (place is not None and not is_installed(Path(place)))


def is_librarys(module: str) -> bool:
    """A module with no file is neither a library's nor the user's."""
    return _place_of(module.split(".")[0]) is not None and not is_users(module)


def is_instance_named(value: object, name: str) -> bool:
    """``isinstance`` for a class that we do not import, since its package may be missing or fail to load."""
    return any(cls.__name__ == name for cls in type(value).__mro__)
