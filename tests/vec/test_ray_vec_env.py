"""RayVecEnv on a real Ray. The checks themselves are in ray_drivers.py."""

import subprocess
import sys
import tempfile

import pytest

from tests import TESTS
from tests.vec.ray_cluster import quiet_environment


def drive(name, environment, folder):
    command = [sys.executable, "-m", "tests.vec.ray_drivers", name, folder]
    result = subprocess.run(command, env=environment, cwd=TESTS.parent, timeout=400, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.slow
def test_on_two_nodes_it_gives_the_local_weights_and_survives_killed_actors(cluster, tmp_path):
    address, environment, _ = cluster
    drive("on_two_nodes", environment | {"RAY_ADDRESS": address}, tmp_path)


@pytest.mark.slow
def test_with_no_cluster_it_starts_one_tells_errors_from_crashes_and_serves_the_train_command(tmp_path):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        drive("with_no_cluster", quiet_environment(home), tmp_path)


@pytest.mark.slow
def test_the_ray_that_it_starts_is_closed_to_other_users(tmp_path):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        defaults = {key: value for key, value in quiet_environment(home).items() if not key.startswith("RAY_AUTH")}
        drive("closed_to_others", defaults, tmp_path)
