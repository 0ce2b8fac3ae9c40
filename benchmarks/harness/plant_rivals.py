"""What an owner of one of TargetGym's plants might try instead. One run gives a result at each of its budgets."""

import time
from functools import partial

import numpy as np
from cmaes import CMA
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks.harness import target_plants as target
from benchmarks.harness.short_runs import play
from sb3_hybrid_grpo.control import constants

# A tenth of the time of SB3's defaults. Ten updates after each ten steps save calls into JAX.
SAC_SETTINGS = {"policy_kwargs": {"net_arch": [64, 64]}, "learning_rate": 1e-3, "train_freq": 10, "gradient_steps": 10}


def _result(name, new_policy, steps, seconds):
    mean, _ = play(target.Plant(name), new_policy, target.RECORDED_SEEDS)
    return {"steps": steps, "seconds": seconds, "branching": "none", "score": target.share_of_gap(name, mean)}


def cma(name, budgets, seed):
    """On the logarithms of the gains, with a seed for each generation. Its result is the last quarter's mean."""
    env, names = target.Plant(name), target.with_pid(name)["tune"]
    gains, rng = np.array([constants.read(target.pid(name), each) for each in names]), np.random.default_rng(seed)

    def pid_at(point):
        pid = constants.written(target.pid(name), dict(zip(names, gains * np.exp(point), strict=True)))
        return lambda observation: np.clip(np.ravel(pid(observation)), -1, 1)

    search, means, runs, seconds = CMA(np.zeros(len(names)), 0.5, seed=seed), [], [], 0.0
    generation = search.population_size * env.length
    for steps in budgets:
        started = time.process_time()
        while (len(means) + 1) * generation <= 1.05 * steps:
            points, episode = [search.ask() for _ in range(search.population_size)], int(rng.integers(10, 2**30))
            search.tell([(point, -play(env, partial(pid_at, point), [episode])[0]) for point in points])
            means.append(search.mean.copy())
        seconds += time.process_time() - started
        point = np.mean(means[-max(len(means) // 4, 1) :] or [search.mean], axis=0)
        runs.append(_result(name, partial(pid_at, point), len(means) * generation, seconds))
    return runs


def sac(name, budgets, seed):
    """SBX's, from nothing, with normalised observations."""
    from sbx import SAC  # Only now, when target_plants has set JAX to one thread.

    env = VecNormalize(DummyVecEnv([partial(target.Plant, name)]), norm_reward=False)
    model, runs, seconds = SAC("MlpPolicy", env, seed=seed, **SAC_SETTINGS), [], 0.0

    def act(observation):
        return model.predict(env.normalize_obs(observation), deterministic=True)[0]

    for steps in budgets:
        started = time.process_time()
        model.learn(steps - model.num_timesteps, reset_num_timesteps=False)
        seconds += time.process_time() - started
        runs.append(_result(name, lambda: act, model.num_timesteps, seconds))
    return runs
