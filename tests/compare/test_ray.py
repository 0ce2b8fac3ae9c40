"""A real cluster of two nodes, which aims nothing beyond loopback."""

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

from sb3_hybrid_grpo.compare import Comparison, Variant, compare
from tests.comparison_helpers import troubled, wait_for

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


@pytest.fixture
def cluster():
    """:return: its address, the environment for a driver, and the processes that hold the two nodes"""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Not tmp_path, which is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, contextlib.ExitStack() as stack:
        # Without this file the head asks cloud metadata services where it runs, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        environment = os.environ | QUIET | {"HOME": home, "RAY_TMPDIR": home}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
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


# The nodes must not find the user's module by way of the driver's folder, so it is gone before the first run starts.
DRIVER = """
import os, sys, ray
from sb3_hybrid_grpo import cli
init = ray.init
ray.init = lambda address: (os.rename("my_envs.py", "my_envs.away"), init(address))
sys.dont_write_bytecode = True
cli.main(sys.argv[1:])
"""


@pytest.mark.slow
def test_ray_gives_the_local_returns_and_survives_a_killed_worker_and_node(project, cluster):
    address, environment, nodes = cluster
    gate, log = project / "gate", project / "gate.pids"
    params = troubled("wait", gate).params
    arguments = f"compare --env my_envs:Guess-v0 --seeds 1 --first-seed 1 -n 320 --out on_ray --ray {address}".split()
    for revisits in (1, 2):
        arguments += ["--variant", str(revisits), "hybrid_grpo", f"revisits:{revisits}", "branch_steps:2"]
        arguments += [f"env_kwargs:{{trouble: wait, gate: {gate}}}"]

    def waiting():
        return [int(pid) for pid in log.read_text().split()] if log.exists() else []

    with subprocess.Popen([sys.executable, "-c", DRIVER, *arguments], env=environment) as driver:
        try:
            # Both runs are stuck at the gate, so each node has one.
            wait_for(lambda: len(waiting()) == 2 or driver.poll() is not None, 90)
            on_second = {child.pid for child in psutil.Process(nodes[1].pid).children(recursive=True)}
            (on_head,) = set(waiting()) - on_second
            assert nodes[0].pid in [parent.pid for parent in psutil.Process(on_head).parents()]
            psutil.Process(on_head).kill()
            kill_with_children(nodes[1].pid)
            gate.unlink()
            assert driver.wait(180) == 0
        finally:
            driver.kill()

    Path("my_envs.away").rename("my_envs.py")
    variants = [Variant(str(revisits), "hybrid_grpo", params | {"revisits": revisits}) for revisits in (1, 2)]
    local, remote = compare("my_envs:Guess-v0", variants, seeds=1, first_seed=1, out="local", jobs=1), Comparison("on_ray")
    assert len(remote.runs) == 2 and remote.curves.score.nunique() > 1
    assert remote.runs.score.tolist() == local.runs.score.tolist()
    assert remote.curves.drop(columns="seconds").equals(local.curves.drop(columns="seconds"))
