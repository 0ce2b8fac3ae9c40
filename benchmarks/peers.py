"""HybridGRPO's defaults beside SBX and RLtools at equal seconds. Each runs in a process of its own, on the same core."""

import os

import numpy as np

from benchmarks.harness import SEEDS, rltools_peer, zoo_peer
from benchmarks.harness.cache import cached
from benchmarks.harness.measuring import hardware, in_subprocess, print_table

SECONDS = {"Pendulum-v1": 3, "Hopper-v5": 30, "HalfCheetah-v5": 30}
PEERS = ("HybridGRPO", "SBX PPO", "SBX SAC", "RLtools PPO", "RLtools SAC")


@cached
def runs(peer, env_id, seconds, seeds):
    library, _, algorithm = peer.partition(" ")
    if library == "RLtools":
        return in_subprocess(rltools_peer.runs, algorithm, env_id, seconds, seeds)
    return in_subprocess(zoo_peer.runs, algorithm.lower() or "hybrid_grpo", env_id, seconds, seeds)


def cell(peer, env_id):
    scores, steps = np.transpose(runs(peer, env_id, SECONDS[env_id], list(SEEDS[:3])))
    return f"{scores.mean():,.0f} ({scores.min():,.0f} to {scores.max():,.0f}); {np.median(steps):,.0f}"


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(hardware())
    header = ["Return; simulator steps", *(f"{env_id}, {seconds} s" for env_id, seconds in SECONDS.items())]
    print_table(header, [[peer, *(cell(peer, env_id) for env_id in SECONDS)] for peer in PEERS])
