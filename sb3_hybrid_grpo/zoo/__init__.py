"""rl-zoo with the algorithms ``hybrid_grpo``, ``grpo`` and ``maxrl`` added. Importing this module does not import the zoo."""

import argparse
import importlib
import re
import runpy
import sys
from collections.abc import Sequence
from itertools import pairwise

from sb3_hybrid_grpo.errors import OptionError, import_module, needs_extra
from sb3_hybrid_grpo.options import OPTIONS
from sb3_hybrid_grpo.run.checkpoint import saved_seed
from sb3_hybrid_grpo.run.run import RUN_OPTIONS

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
    arguments = _take_own_flags(command, _split_env_module(command, arguments))
    sys.argv = [f"sb3-hybrid-grpo {command}", *quote_bare_words(arguments)]
    from sb3_hybrid_grpo.zoo.registration import noting_the_test_env

    with noting_the_test_env():
        if (module := COMMANDS[command]) is None:
            runpy.run_module("rl_zoo3.record_video", run_name="__main__")
            return
        with needs_extra("zoo"):
            function = getattr(importlib.import_module(module), command)
        function()


def _split_env_module(command: str, arguments: Sequence[str]) -> list[str]:
    """The zoo takes ``--env module:Env-v0`` only as an id and one of its ``--gym-packages``, where it has those."""
    parser = argparse.ArgumentParser("sb3-hybrid-grpo", add_help=False, allow_abbrev=False)
    parser.add_argument("--env", default="")
    parser.add_argument("--gym-packages", nargs="+", default=[])
    if not any(each.startswith("--env=") or before == "--env" for before, each in pairwise(["", *arguments]) if ":" in each):
        return list(arguments)
    options, others = parser.parse_known_args(arguments)
    module, _, env_id = options.env.rpartition(":")
    import_module(module)
    packages = ["--gym-packages", module, *options.gym_packages] if command in ("train", "enjoy") else []
    return [*others, "--env", env_id, *packages]


def _take_own_flags(command: str, arguments: list[str]) -> list[str]:
    from sb3_hybrid_grpo.zoo.registration import checkpointing, workers

    checkpointing.clear()
    workers.clear()
    if command != "train":
        return arguments
    parser = argparse.ArgumentParser(f"sb3-hybrid-grpo {command}", add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    add = parser.add_argument_group("flags that this package adds").add_argument
    add("--checkpoint", metavar="DIR", help="save the run there as it goes; the same command goes on from it")
    add("--checkpoint-seconds", metavar="S", default=60, help="between checkpoints (default: 60)")
    add("--vec-env", choices=["dummy", "subproc", "ray"], default="dummy", help="ray puts each env into a Ray actor")
    options, others = parser.parse_known_args(arguments)
    if (kind := vars(options).pop("vec_env")) == "ray":
        from sb3_hybrid_grpo.ray import RayVecEnv

        workers["vec_env_class"] = RayVecEnv
    others += ["--vec-env", "subproc"] * (kind != "dummy")
    if {"-h", "--help"} & {*others}:
        parser.print_help()
    if options.checkpoint is None:
        return others
    if {"-optimize", "--optimize-hyperparameters"} & {*others}:
        raise OptionError("-optimize takes no --checkpoint. Its --storage keeps a study that has been stopped.")
    checkpointing.update(vars(options))
    # With no --seed the zoo draws one, which would make it another job.
    seed = saved_seed(options.checkpoint)
    return others if seed is None else ["--seed", str(seed), *others]


def quote_bare_words(arguments: Sequence[str]) -> list[str]:
    """The zoo evaluates each value of ``-params`` as Python. Quote those such as ``lin_0.01``, which it could not."""
    quoted, flag = [], ""
    for argument in arguments:
        flag = argument if argument.startswith("-") else flag
        name, _, value = argument.partition(":")
        bare = re.fullmatch(r"[A-Za-z_][\w.,+-]*|\d+,\d+", value) and value not in ("True", "False", "None")
        ours = flag in ("-params", "--hyperparams") and name in {*OPTIONS, *RUN_OPTIONS, "policy"}
        quoted.append(f"{name}:{value!r}" if bare and ours else argument)
    return quoted
