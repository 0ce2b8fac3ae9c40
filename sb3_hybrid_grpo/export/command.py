"""``sb3-hybrid-grpo export``."""

import argparse
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecNormalize

from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.vec.wrapping import Wrapping, wrapping_of

DESCRIPTION = "Write a saved model's deterministic policy as one file that runs without this package."


def _statistics(path: Path) -> Wrapping:
    try:
        normalizer = pickle.loads(path.read_bytes())
    except (pickle.UnpicklingError, EOFError):
        normalizer = None
    if not isinstance(normalizer, VecNormalize):
        raise OptionError(f"{path} is not a file that VecNormalize.save wrote.")
    return wrapping_of([normalizer])


def main(program: str, arguments: Sequence[str], load: Callable[[str], Any]) -> None:
    """:param load: opens the model of any algorithm"""
    parser = argparse.ArgumentParser(program, description=DESCRIPTION)
    parser.add_argument("model", help="the .zip file that save or train wrote")
    parser.add_argument("out", help="the file to write: .onnx, .c or .py")
    parser.add_argument(
        "--vecnormalize", type=Path, metavar="FILE", help="vecnormalize.pkl, for a model of PPO or of release 0.3 or older"
    )
    options = parser.parse_args(arguments)
    try:
        model = load(options.model)
        if options.vecnormalize is not None:
            if model._state.wrapping is not None:
                raise OptionError(f"{options.model} holds any statistics itself. Leave --vecnormalize out.")
            model._state.wrapping = _statistics(options.vecnormalize)
        model.export(options.out)
    except (OSError, ValueError, ImportError) as error:
        raise OptionError(str(error)) from error
