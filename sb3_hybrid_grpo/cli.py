"""The ``sb3-hybrid-grpo`` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, get_args

import gymnasium as gym

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL, __version__, zoo
from sb3_hybrid_grpo.check import check_branching
from sb3_hybrid_grpo.errors import BranchingError, DivergenceError, MissingExtraError, OptionError, WorkerError, import_module
from sb3_hybrid_grpo.export import command as export_command
from sb3_hybrid_grpo.model.storage import read_header
from sb3_hybrid_grpo.simulators.chooser import SimulatorName

PROGRAM = "sb3-hybrid-grpo"
DESCRIPTION = f"""\
rl-zoo with the algorithms hybrid_grpo, grpo and maxrl added.

commands:
  check         say how an env would be branched, or why it cannot be
  compare       run several algorithms and seeds, and write a report
  evaluate      play a saved model beside its controller, and report
  export        write a saved model as ONNX, C or NumPy code
  train         train or tune an agent     (rl-zoo's, with its flags)
  enjoy         watch a trained agent      (rl-zoo's)
  record_video  film a trained agent       (rl-zoo's)
  plot_train    plot training returns      (rl-zoo's)
  all_plots     plot evaluation returns    (rl-zoo's)

`{PROGRAM} COMMAND --help` lists a command's flags."""


def check(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"{PROGRAM} check", description="Say how an env would be branched, or why it cannot be.")
    parser.add_argument("env", help="the id of a registered env")
    parser.add_argument(
        "--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules to import, which register envs"
    )
    parser.add_argument("--simulator", choices=get_args(SimulatorName), default="auto")
    parser.add_argument("--simulator-steps", type=int, help="show the plan for this budget")
    parser.add_argument("--seconds", type=float, help="or for this one")
    options = parser.parse_args(arguments)
    try:
        for module in options.gym_packages:
            import_module(module)
        print(
            check_branching(options.env, options.simulator, seconds=options.seconds, simulator_steps=options.simulator_steps)
        )
    except (ModuleNotFoundError, NotImplementedError) as error:
        raise OptionError(str(error)) from error


def load_model(path: str) -> Any:
    """As the algorithm that saved it."""
    try:
        algorithm: Any = {"GRPO": GRPO, "MaxRL": MaxRL}.get(read_header(path).get("algorithm", ""), HybridGRPO)
    except (OSError, ValueError) as error:
        raise OptionError(str(error)) from error
    return algorithm.load(path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(PROGRAM, description=DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=["check", "compare", "evaluate", "export", *zoo.COMMANDS], metavar="COMMAND")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    # As under `python -m`, so that a user's env or wrapper in the working folder can be imported.
    sys.path.append("")
    try:
        if options.command == "check":
            check(options.arguments)
        elif options.command == "compare":
            from sb3_hybrid_grpo.compare import command

            command.main(f"{PROGRAM} compare", options.arguments)
        elif options.command == "evaluate":
            from sb3_hybrid_grpo.evidence.command import main as evaluate

            evaluate(f"{PROGRAM} evaluate", options.arguments, load_model)
        elif options.command == "export":
            export_command.main(f"{PROGRAM} export", options.arguments, load_model)
        else:
            zoo.run_command(options.command, options.arguments)
    except (OptionError, BranchingError, DivergenceError, MissingExtraError, WorkerError, gym.error.Error) as error:
        sys.exit(f"{PROGRAM}: {error}")
