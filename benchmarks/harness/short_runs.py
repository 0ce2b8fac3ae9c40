"""One run on a budget of steps."""

import time
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
from gymnasium.wrappers import FlattenObservation, TimeLimit

import sb3_hybrid_grpo
from benchmarks.harness.lost_sales import percent_over_optimum
from benchmarks.harness.measuring import timing

FIRST_EPISODE = 10**6


def motor():
    """Current control of a permanent magnet motor. An episode terminates if the current passes its limit."""
    import gym_electric_motor as gem
    from gym_electric_motor.physical_system_wrappers import DqToAbcActionProcessor

    processors = [DqToAbcActionProcessor.make("PMSM")]
    env = gem.make("Cont-CC-PMSM-v0", physical_system_wrappers=processors, state_filter=["i_sd", "i_sq"], visualization=())
    return TimeLimit(FlattenObservation(env), 200)


def make(task):
    if task == "motor":
        return motor()
    return FlattenObservation(gym.make(task)) if task.startswith("shimmy:") else gym.make(task)


def evaluate(model, task, episodes):
    """The mean return of the deterministic policy, and how many episodes terminated. LostSales is scored exactly."""
    if task == "LostSales-v0":
        return -percent_over_optimum(model), 0
    env, total, terminations = make(task), 0.0, 0
    for episode in range(episodes):
        observation, ended = env.reset(seed=FIRST_EPISODE + episode)[0], False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(model.predict(observation, deterministic=True)[0][()])
            total, ended = total + float(reward), terminated or truncated
        terminations += bool(terminated)
    return total / episodes, terminations


def run(task, algorithm, steps, seed, episodes, options):
    """:param algorithm: ours, one of SB3's, or "off-policy" for SAC or DQN"""
    env, clock = make(task), nullcontext({})
    if algorithm == "off-policy":
        algorithm = "SAC" if isinstance(env.action_space, gym.spaces.Box) else "DQN"
    ours = hasattr(sb3_hybrid_grpo, algorithm)
    model = getattr(sb3_hybrid_grpo if ours else sb3, algorithm)("MlpPolicy", env, seed=seed, **options)
    if ours:
        clock = timing((type(model), "_estimate"), (type(model), "train"))
    with clock as learning:
        started = time.process_time()
        model.learn(simulator_steps=steps) if ours else model.learn(steps)
        seconds = time.process_time() - started
    score, terminations = evaluate(model, task, episodes)
    taken = getattr(model, "num_simulator_steps", model.num_timesteps)
    costs = {"steps": taken, "seconds": seconds, "learning_ms": 1e3 * np.sum(list(learning.values())) / taken}
    return {"score": score, "terminations": terminations, **costs}
