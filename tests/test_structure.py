"""Imports run one way, and what saved files may name stays importable."""

import pickle
import re
from pathlib import Path

import pytest

import sb3_hybrid_grpo

# Each may import only those before it.
LAYERS = ["estimators", "learners", "collect targets", "model", "base", "hybrid_grpo grpo maxrl", "zoo", "compare"]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}
ROOT = Path(sb3_hybrid_grpo.__file__).parent


@pytest.mark.parametrize("part", ["estimators", "simulators", "learners", "collect", "targets"])
def test_a_part_imports_only_what_lies_below_it(part):
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / part).glob("*.py"))
    imported = set(re.findall(r"from sb3_hybrid_grpo\.(\w+)", sources)) - {part}
    assert sources and not {name for name in imported if RANKS.get(name, -1) >= RANKS.get(part, 1)}


@pytest.mark.parametrize("module, name", [("buffer", "GroupRolloutBuffer"), ("recorder", "Episode")])
def test_pickles_of_format_1_find_their_classes(module, name):
    assert pickle.loads(f"csb3_hybrid_grpo.rollouts.{module}\n{name}\n.".encode()) is getattr(sb3_hybrid_grpo, name)
