"""The errors that this package raises on its own account."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

WAYS_OUT = (
    "Ways out:\n"
    "  - give the env get_state() and set_state(state) methods that cover all of its state;\n"
    "  - pass simulator=FunctionSimulator(fn), with a batched model of the env;\n"
    "  - pass group_size=1, which branches nothing;\n"
    "  - use GRPO or MaxRL, which only need reset(seed=...) to be repeatable."
)


# Not a ValueError: Optuna would take that for a bad trial, and prune a whole study without a word.
class BranchingError(RuntimeError):
    """The env cannot be branched. The message gives the cause and the ways out."""

    ways_out = WAYS_OUT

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
