"""The errors that this package raises on its own account."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager


class WayOut:
    """What an error may offer, each only where it works."""

    STATE = "give the env get_state() and set_state(state) methods that cover all of its state"
    SLOT_STATE = "give the vector env get_state() and set_state(state), with a row for each slot in each array of the state"
    SLOT_NOISE = 'pass simulator="snapshot", if all that the state lacks is random numbers'
    MODEL = "pass simulator=FunctionSimulator(fn), with a batched model of the env"
    REAL_STEPS = "pass group_size=1, which branches nothing"
    EPISODES = "use GRPO or MaxRL, which only need reset(seed=...) to be repeatable"
    SUCCESS_CRITIC = "use MaxRL(critic=True), if each episode succeeds or fails"


def _listed(*ways: str) -> str:
    return "Ways out:\n" + ";\n".join(f"  - {way}" for way in ways) + "."


# Not a ValueError: Optuna would take that for a bad trial, and prune a whole study without a word.
class BranchingError(RuntimeError):
    """The env cannot be branched. The message gives the cause and the ways out."""

    ways_out = _listed(WayOut.STATE, WayOut.MODEL, WayOut.REAL_STEPS, WayOut.EPISODES)

    def offering(self, *ways: str) -> "BranchingError":
        self.ways_out = _listed(*ways)
        return self

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.ways_out}"

    def with_the_outcome(self) -> str:
        return f"{self.args[0]} By default, HybridGRPO trains on its real steps alone, as with group_size=1.\n{self.ways_out}"


class Harmful(BranchingError):
    """Branches would act on the world outside the env. The env itself is as it was."""

    ways_out = (
        'If that does no harm, force branches with simulator="snapshot", or with "replay" where snapshots are refused. '
        "Or do the recording in a callback, which sees real steps alone. group_size=1 branches nothing."
    )


class OptionError(ValueError, TypeError):
    """An option has a wrong name, which Python reports as a ``TypeError``, or a wrong value."""


class DivergenceError(ValueError):
    """An update blew up, and was undone."""


class WorkerError(ConnectionError):
    """The process of an env has died."""


class Restarted(Exception):
    """An env has been made anew, and all that was kept beside it is gone."""


class MissingExtraError(ImportError):
    """An optional part of the package is used without its dependencies."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into advice on what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'This needs {error.name}, which comes with the extra "{extra}". '
            f'In a clone of sb3_hybrid_grpo, run: pip install ".[{extra}]"'
        ) from error


def import_module(name: str) -> None:
    """Import a module that the user named."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise OptionError(f"{name} cannot be imported: {error}.") from error
