"""Timing things, and printing what was found."""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch as th

from sb3_hybrid_grpo.common.plain_text import markdown_table
from sb3_hybrid_grpo.compare.training import processor
from sb3_hybrid_grpo.zoo.entries import zoo_file
from sb3_hybrid_grpo.zoo.yaml_files import read_yaml


def zoo_entry(algo, env_id):
    """The zoo has entries for version 4 of the MuJoCo tasks. An env that it does not know gets SB3's defaults."""
    return read_yaml(zoo_file(algo)).get(env_id.replace("-v5", "-v4"), {})


def print_table(header, rows):
    print("\n" + markdown_table(header, rows), flush=True)


def hardware():
    return f"{processor()}, Python {platform.python_version()}, torch {th.__version__}"


def run_parts(*parts):
    """The command line of a script with several tables."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    named = {part.__name__: part for part in parts}
    parser.add_argument("--only", nargs="+", choices=named, default=named)
    chosen = parser.parse_args().only
    print(hardware())
    for name in chosen:
        named[name]()


def in_subprocess(function, *arguments):
    """On one thread. Not through multiprocessing, which would import the running script, and torch with it."""
    code = f"from {function.__globals__['__spec__'].name} import {function.__name__} as f"
    code += "; import json, sys; print(json.dumps(f(*json.loads(sys.argv[1]))))"
    env = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    return json.loads(subprocess.check_output([sys.executable, "-c", code, json.dumps(arguments)], env=env).splitlines()[-1])


def fastest(measurements, rounds):
    """The lowest result of each function, which is the least disturbed. They take turns, so a slow spell falls on all."""
    results = [{name: measure() for name, measure in measurements.items()} for _ in range(rounds)]
    return {name: np.min([result[name] for result in results], axis=0) for name in measurements}


@contextmanager
def timing(*methods):
    """Adds up the seconds in each (class, name of a method), by class."""
    spent = Counter()

    def timed(owner, original):
        def wrapper(*arguments):
            spent[owner] -= time.perf_counter()
            result = original(*arguments)
            spent[owner] += time.perf_counter()
            return result

        return wrapper

    with ExitStack() as stack:
        for owner, name in methods:
            stack.enter_context(mock.patch.object(owner, name, timed(owner, getattr(owner, name))))
        yield spent
