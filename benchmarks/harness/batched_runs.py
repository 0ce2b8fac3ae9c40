"""One race on a vector env: processor seconds until the deterministic policy has a score."""

import time
from contextlib import suppress

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import sb3_hybrid_grpo

SCORES = {"CartPole-v1": 475, "Acrobot-v1": -100, "HalfCheetah-v4": 2000}
EPISODES = {"CartPole-v1": 20, "Acrobot-v1": 20, "HalfCheetah-v4": 3}


def make(task, n_envs, seed):
    if task == "CartPole-v1":
        return gym.make_vec(task, n_envs)
    import envpool

    return envpool.make_gymnasium(task, num_envs=n_envs, num_threads=1, seed=seed * n_envs)


class ForPPO(VecEnv):
    """As light as it can be. EnvPool's slots are reset at once, and Gymnasium's spend a step on it."""

    def __init__(self, env):
        self.env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self):
        return self.env.reset(seed=None if hasattr(self.env, "config") else self._seeds[0])[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.env.step(self.actions)
        infos, dones = [{}] * self.num_envs, terminated | truncated
        for slot in np.flatnonzero(truncated):
            infos[slot] = {"TimeLimit.truncated": True, "terminal_observation": observations[slot].copy()}
        if hasattr(self.env, "config") and dones.any():
            observations[dones] = self.env.reset(options={"reset_mask": dones})[0]
        return observations, rewards, dones, infos

    def get_attr(self, *arguments):
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


def score(model, env):
    observations, totals, running = env.reset()[0], 0.0, np.ones(env.num_envs, bool)
    while running.any():
        shown = normalizer.normalize_obs(observations) if (normalizer := model.get_vec_normalize_env()) else observations
        observations, rewards, terminated, truncated, _ = env.step(model.predict(shown, deterministic=True)[0])
        totals, running = totals + rewards * running, running & ~(terminated | truncated)
    return float(totals.mean())


class Over(Exception):
    pass


def build(task, n_envs, algorithm, seed, options):
    env, options = make(task, n_envs, seed), dict(options)
    if hasattr(sb3_hybrid_grpo, algorithm):
        return getattr(sb3_hybrid_grpo, algorithm)("MlpPolicy", env, seed=seed, **options)
    venv = VecNormalize(ForPPO(env)) if options.pop("normalize", False) else ForPPO(env)
    if algorithm == "SBX":
        import sbx

        return sbx.PPO("MlpPolicy", venv, seed=seed, **options)
    return sb3.PPO("MlpPolicy", venv, seed=seed, device="cpu", **options)


def race(task, n_envs, algorithm, seed, options, patience):
    """It scores after an update, whenever the run has got an eighth longer. The clock stands still for that."""
    model, judge = build(task, n_envs, algorithm, seed, options), make(task, EPISODES[task], seed + 10**6)
    judge.reset(seed=seed + 10**6) if task == "CartPole-v1" else None
    train, result, started = model.train, {"seconds": 0.0, "solved": False}, time.process_time()

    def train_and_score():
        nonlocal started
        train()
        if (seconds := time.process_time() - started) > 1.125 * result["seconds"]:
            result.update(seconds=seconds, steps=model.num_timesteps, score=score(model, judge))
            result["solved"], started = result["score"] >= SCORES[task], time.process_time() - seconds
            if result["solved"] or seconds > patience:
                raise Over

    model.train = train_and_score
    with suppress(Over):
        model.learn() if hasattr(sb3_hybrid_grpo, algorithm) else model.learn(10**9)
    return result
