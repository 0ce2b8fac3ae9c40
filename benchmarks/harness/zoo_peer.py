"""HybridGRPO, or SBX's PPO or SAC with the zoo's settings, for some seconds."""

import argparse

import gymnasium as gym
import numpy as np

from benchmarks.harness.measuring import zoo_entry
from benchmarks.harness.rltools_peer import mean_return
from sb3_hybrid_grpo.compare.training import experiment
from sb3_hybrid_grpo.run.budget import Budget, simulator_steps_of
from sb3_hybrid_grpo.zoo import entries
from sb3_hybrid_grpo.zoo.budgets import learn_within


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


def runs(algo, env_id, seconds, seeds):
    return [run(algo, env_id, seconds, seed) for seed in seeds]
