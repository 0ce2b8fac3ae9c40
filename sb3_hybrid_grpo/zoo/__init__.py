"""rl-zoo with the algorithms ``hybrid_grpo``, ``grpo`` and ``maxrl`` added. Importing this module does not import the zoo."""

import importlib
import re
import runpy
import sys
from collections.abc import Sequence

from sb3_hybrid_grpo.errors import needs_extra
from sb3_hybrid_grpo.options import OPTIONS

__all__ = ["register"]

# The module of each command, which has a function of the same name. record_video is only a script.
COMMANDS = {
    "train": "rl_zoo3.train",
    "enjoy": "rl_zoo3.enjoy",
    "record_video": None,
    "plot_train": "rl_zoo3.plots.plot_train",
    "all_plots": "rl_zoo3.plots.all_plots",
}


def register() -> None:
    """Add the three algorithms to rl-zoo, with their hyperparameter files and Optuna spaces.

    Call it in your own script before the zoo parses its flags. The zoo's own algorithms are left as they are.
    """
    with needs_extra("zoo"):
        importlib.import_module("rl_zoo3")
        from sb3_hybrid_grpo.zoo import registration
    registration.install()


def run_command(command: str, arguments: Sequence[str]) -> None:
    register()
    sys.argv = [f"sb3-hybrid-grpo {command}", *quote_bare_words(arguments)]
    if (module := COMMANDS[command]) is None:
        runpy.run_module("rl_zoo3.record_video", run_name="__main__")
        return
    with needs_extra("zoo"):
        function = getattr(importlib.import_module(module), command)
    function()


def quote_bare_words(arguments: Sequence[str]) -> list[str]:
    """The zoo evaluates each value of ``-params`` as Python. Quote those such as ``lin_0.01``, which it could not."""
    quoted, flag = [], ""
    for argument in arguments:
        flag = argument if argument.startswith("-") else flag
        name, _, value = argument.partition(":")
        bare = re.fullmatch(r"[A-Za-z_][\w.,+-]*|\d+,\d+", value) and value not in ("True", "False", "None")
        ours = flag in ("-params", "--hyperparams") and (name in OPTIONS or name == "policy")
        quoted.append(f"{name}:{value!r}" if bare and ours else argument)
    return quoted
