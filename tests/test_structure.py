"""Imports run one way, folders stay small, and what saved files may name stays importable."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import sb3_hybrid_grpo

ROOT = Path(sb3_hybrid_grpo.__file__).parent.parent


def test_every_module_has_a_layer_and_imports_only_those_below():
    """pyproject.toml lists them."""
    linter = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"], cwd=ROOT, capture_output=True, text=True
    )
    assert linter.returncode == 0, linter.stdout


def test_no_folder_has_over_20_modules():
    folders = [path.parent for top in ("sb3_hybrid_grpo", "tests", "benchmarks") for path in (ROOT / top).rglob("[!_]*.py")]
    assert max(map(folders.count, folders)) <= 20


@pytest.mark.parametrize(
    "module, name",
    [("rollouts.buffer", "GroupRolloutBuffer"), ("rollouts.recorder", "Episode"), ("estimators.pass_at_k", "pass_at_k")],
)
def test_old_pickles_find_their_classes(module, name):
    assert pickle.loads(f"csb3_hybrid_grpo.{module}\n{name}\n.".encode()) is getattr(sb3_hybrid_grpo, name)
