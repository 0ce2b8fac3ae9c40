"""``sb3-hybrid-grpo evaluate``."""

import argparse
import ast
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import gymnasium as gym

from sb3_hybrid_grpo.errors import OptionError, import_module

DESCRIPTION = """Play a saved model, and any controller that it keeps, on the same episodes, and say what came of it. The exit
status is 1 if a limit is broken. Loading a model runs its code, so give it only files that you trust."""


def main(program: str, arguments: Sequence[str], load: Callable[[str], Any]) -> None:
    """:param load: opens a saved model"""
    # Flags that are left out stay out, so that evaluate() has the only defaults.
    parser = argparse.ArgumentParser(program, description=DESCRIPTION, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("model", help="a file that save() or train wrote")
    add("--env", required=True, metavar="ID", help="the id of a registered env; module:Id imports the module first")
    add("--env-kwargs", nargs="+", type=_keyword, default=[], metavar="KEY:VALUE", help="for the env, such as g:12.5")
    add("--episodes", metavar="N", help="(default: 30)")
    add("--seed", metavar="N", help="that of the first episode (default: 1000000)")
    add("--out", default=None, metavar="DIR", help="write the page, the plots and the table there")
    add("--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules to import, which register envs")
    options = parser.parse_args(arguments)
    own_module, _, env_id = options.env.rpartition(":")
    for module in filter(None, [own_module, *options.gym_packages]):
        import_module(module)
    model = load(options.model)
    try:
        env = gym.make(env_id, **dict(options.env_kwargs))
    except TypeError as error:
        raise OptionError(f"{env_id} cannot be made: {str(error).partition(' was raised from')[0]}") from error
    with closing(env):
        report = model.evaluate(env, **{name: value for name, value in vars(options).items() if name in ("episodes", "seed")})
    print(report)
    if options.out is not None:
        try:
            print(f"The report is {report.save(options.out)}")
        except OSError as error:
            raise OptionError(f"{options.out} cannot be written to: {error.strerror}.") from error
    if not report.limits_met:
        sys.exit(1)


def _keyword(word: str) -> tuple[str, Any]:
    """A value that is no Python literal is text."""
    key, colon, value = word.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError(f"{word!r} is not KEY:VALUE")
    try:
        return key, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return key, value
