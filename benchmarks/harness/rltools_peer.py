"""RLtools' SAC or PPO with its defaults, for some seconds. It refuses to share a process with torch, so it imports none."""

import time

import gymnasium as gym
import numpy as np

EPISODES, EVALUATION_SEED = 20, 1_000_000


def mean_return(env, act):
    total = 0.0
    for episode in range(EPISODES):
        observation, over = env.reset(seed=EVALUATION_SEED + episode)[0], False
        while not over:
            observation, reward, *flags, _ = env.step(act(observation))
            total, over = total + float(reward), any(flags)
    return total / EPISODES


def runs(algorithm, env_id, seconds, seeds):
    """:return: the score and the simulator steps of each"""
    import rltools

    def make():
        env = gym.wrappers.RescaleAction(gym.make(env_id), np.float32(-1), np.float32(1))
        env.reset(seed=int(rng.integers(EVALUATION_SEED)))
        return env

    rng, results = np.random.default_rng(seeds), []
    # Its lengths are compiled in, and these are never reached. A step of its PPO is 64 steps of 64 envs.
    length, steps_each = ({"STEP_LIMIT": 10**6}, 1) if algorithm == "SAC" else ({"TOTAL_STEP_LIMIT": 10**8}, 64 * 64)
    module = getattr(rltools, algorithm)(make, enable_evaluation=False, interface_name=env_id.split("-")[0], **length)
    for seed in seeds:
        state, steps, started = module.State(seed), 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            state.step()
            steps += steps_each
        results.append([mean_return(make(), lambda seen, state=state: np.clip(state.action(seen), -1, 1)), steps])
    return results
