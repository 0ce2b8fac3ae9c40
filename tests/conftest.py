import gc
import os
import shutil
import signal
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch as th

from sb3_hybrid_grpo.common import randomness
from tests.vec.ray_cluster import cluster  # noqa: F401

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ.setdefault("MUJOCO_GL", "disable")
os.environ.setdefault("MPLBACKEND", "agg")
# Tests run side by side, one to a core.
th.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A background job inherits an ignored SIGINT, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.version_info < (3, 11):  # Which Transformers, PEFT and Ray need.
    collect_ignore_glob = ["text", "model/test_tokens.py", "model/test_fine_tuning.py", "*/test_ray*.py"]


def pytest_collection_finish():
    """The libraries' millions of objects would be searched for garbage again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_key(tmp_path_factory):
    """Checkpoints keep a key among the user's files."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, with their env in my_envs.py."""
    shutil.copy(Path(__file__).with_name("comparison_envs.py"), tmp_path / "my_envs.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("my_envs", None)
    for env in ("Guess-v0", "up/..-v0"):
        gym.registry.pop(env, None)


@pytest.fixture
def real_randomness(monkeypatch):
    """Leave the generators as a state has them, so that a branch draws what the real env did."""
    monkeypatch.setattr(randomness, "reseed", lambda generators, seed: None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a language model."""
    pytest.importorskip("transformers")
    from tests.text_models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))
