"""Comparisons on a Ray cluster."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from sb3_hybrid_grpo.compare import Comparison, Variant, compare
from tests.comparison_helpers import troubled, wait_for
from tests.vec.ray_cluster import kill_with_children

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
    params = troubled("wait", gate).params | {"simulator": "snapshot"}  # Though the env writes a file.
    variants = [Variant(str(revisits), "hybrid_grpo", params | {"revisits": revisits}) for revisits in (1, 2)]
    arguments = f"compare --env my_envs:Guess-v0 --seeds 1 --first-seed 1 --out on_ray --ray {address}".split()
    for each in variants:
        arguments += ["--variant", each.name, "hybrid_grpo", *(f"{key}:{value}" for key, value in each.params.items())]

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
    local, remote = compare("my_envs:Guess-v0", variants, seeds=1, first_seed=1, out="local", jobs=1), Comparison("on_ray")
    assert len(remote.runs) == 2 and remote.curves.score.nunique() > 1
    assert remote.runs.score.tolist() == local.runs.score.tolist()
    assert remote.curves.drop(columns="seconds").equals(local.curves.drop(columns="seconds"))
