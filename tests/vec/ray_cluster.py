"""A real Ray cluster of two nodes, which aims nothing beyond loopback."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.comparison_helpers import wait_for

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With them off, the head would still tell Ray's server so.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Otherwise Ray swaps 127.0.0.1 for the address that it finds by opening a socket toward a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_health_check_period_ms": "500",
}
MEMORY = 100 * 2**20
# In that loopback mode `ray start` adds no second node, so this makes the call that it would make.
SECOND_NODE = f"""
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams
options = RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, object_store_memory={MEMORY})
node = Node(options, head=False)
time.sleep(600)
"""


def kill_with_children(pid):
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def quiet_environment(home):
    # Without this file the head asks cloud metadata services where it runs, even with usage statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return os.environ | QUIET | secret | {"HOME": home, "RAY_TMPDIR": home}


@pytest.fixture
def cluster():
    """:return: its address, the environment for a driver, and the processes that hold the two nodes"""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Not tmp_path, which is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, contextlib.ExitStack() as stack:
        environment = quiet_environment(home)
        head = [Path(sys.executable).with_name("ray"), "start", "--head", "--node-ip-address=127.0.0.1", f"--port={port}"]
        head += [
            "--include-dashboard=false",
            "--disable-usage-stats",
            "--num-cpus=1",
            f"--object-store-memory={MEMORY}",
            "--block",
        ]
        nodes = []
        for command in (head, [sys.executable, "-c", SECOND_NODE, f"127.0.0.1:{port}"]):
            nodes.append(stack.enter_context(subprocess.Popen(command, env=environment, cwd=home)))
            stack.callback(kill_with_children, nodes[-1].pid)
            wait_for(lambda: Path(home, "ray", "ray_current_cluster").exists() or nodes[0].poll() is not None, 60)
            assert nodes[0].poll() is None
        yield f"127.0.0.1:{port}", environment, nodes
