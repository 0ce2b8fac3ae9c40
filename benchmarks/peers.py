"""HybridGRPO's defaults beside SBX and RLtools at equal seconds. Each runs in a process of its own, on the same core."""

import argparse
import json
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np

from benchmarks.harness import FIRST_SEED, hardware, print_table, zoo_entry
from benchmarks.races import FOLDER
from benchmarks.rltools_peer import mean_return
from sb3_hybrid_grpo.compare.training import experiment
from sb3_hybrid_grpo.run.budget import Budget, simulator_steps_of
from sb3_hybrid_grpo.zoo import entries
from sb3_hybrid_grpo.zoo.budgets import learn_within

SECONDS = {"Pendulum-v1": 3, "Hopper-v5": 30, "HalfCheetah-v5": 30}
PEERS = ("HybridGRPO", "SBX PPO", "SBX SAC", "RLtools PPO", "RLtools SAC")
SEEDS = list(range(FIRST_SEED, FIRST_SEED + 3))


def sbx_entry(algo, env_id):
    import flax.linen
    import rl_zoo3
    import sbx

    rl_zoo3.ALGOS[algo], entry = getattr(sbx, algo.upper()), zoo_entry(algo, env_id)
    if isinstance(entry.get("policy_kwargs"), str):
        rl_zoo3.exp_manager.nn = argparse.Namespace(ReLU=flax.linen.relu)  # The zoo evaluates that text with torch's nn.
    return entry


def run(algo, env_id, seconds, seed):
    ours = algo == "hybrid_grpo"
    with experiment(algo, env_id, entries.completed(algo, {} if ours else sbx_entry(algo, env_id)), seed) as (model, _):
        if not ours:  # JAX compiles in the first update, which is given for free.
            model.learn(getattr(model, "learning_starts", 0) + 2)
        learn_within(model, Budget(None, seconds), reset_num_timesteps=False)
        scale = model.get_vec_normalize_env().normalize_obs if model.get_vec_normalize_env() else np.asarray
        score = mean_return(gym.make(env_id), lambda seen: model.predict(scale(seen), deterministic=True)[0])
        return score, simulator_steps_of(model)


def stored(peer, env_id):
    if not (path := FOLDER / f"{env_id}_{peer}.json").exists():
        library, _, algorithm = peer.partition(" ")
        module, algorithm = ("rltools_peer", algorithm) if library == "RLtools" else ("peers", algorithm.lower())
        arguments = json.dumps([algorithm or "hybrid_grpo", env_id, SECONDS[env_id], SEEDS])
        output = subprocess.check_output([sys.executable, "-m", f"benchmarks.{module}", arguments], text=True)
        FOLDER.mkdir(parents=True, exist_ok=True)
        path.write_text(output.splitlines()[-1])
    return json.loads(path.read_text())


def cell(peer, env_id):
    scores, steps = np.transpose(stored(peer, env_id))
    return f"{scores.mean():,.0f} ({scores.min():,.0f} to {scores.max():,.0f}); {np.median(steps):,.0f}"


def main():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(hardware())
    header = ["Return; simulator steps", *(f"{env_id}, {seconds} s" for env_id, seconds in SECONDS.items())]
    print_table(header, [[peer, *(cell(peer, env_id) for env_id in SECONDS)] for peer in PEERS])


if __name__ == "__main__":
    if sys.argv[1:]:
        *task, seeds = json.loads(sys.argv[1])
        print(json.dumps([run(*task, seed) for seed in seeds]))
    else:
        main()
