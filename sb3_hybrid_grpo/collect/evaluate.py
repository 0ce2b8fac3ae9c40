"""Whole episodes of the deterministic policy, to be scored and not learned from."""

import math
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_hybrid_grpo.collect.pool import Visit, frames_of
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.masks import VecMasks, join
from sb3_hybrid_grpo.observations import take
from sb3_hybrid_grpo.policies import env_actions
from sb3_hybrid_grpo.simulators.on_env import EnvSimulator
from sb3_hybrid_grpo.workers import PerEnv, is_reachable
from sb3_hybrid_grpo.wrappers import observers_bypassed

# Where an env has no time limit, an evaluation must still end.
LONGEST_EPISODE = 10_000
# Array code takes no longer for this many episodes than for a few.
ARRAY_EPISODES = 100


def _act(learner: Learner, observations: Any) -> np.ndarray:
    sampler = learner.distribution(observations)
    return env_actions(learner.policy, sampler.squash(sampler.mode()))


def simulated_episodes(
    runner: Runner, present: list[Visit], learner: Learner, episodes: int, rng: np.random.Generator
) -> Scores:
    """Each is a branch that begins with a reset, so the real envs go on as if nothing had happened."""
    simulator, view = runner.episodic, runner.view
    assert simulator is not None
    on_env = isinstance(simulator, EnvSimulator)
    episodes = episodes if on_env else max(episodes, ARRAY_EPISODES)
    first = int(rng.integers(len(present)))
    roots = [present[(first + place) % len(present)] for place in range(episodes)]
    returns, lengths, replayed = np.zeros(episodes), np.zeros(episodes, int), simulator.replayed_steps
    # With a policy that is quick on one observation, an episode is cheapest in one piece.
    turns = np.split(np.arange(episodes), episodes) if on_env and learner.row_actor() else runner.turns(episodes)

    def play() -> None:
        simulator.start([root.state for root in roots], 1, rng)
        for running in turns:
            frames = view.next_frames(frames_of(roots).select(running), simulator.restart(running), restarted=True)
            for _ in range(LONGEST_EPISODE):
                raw, rewards, terminated, truncated = simulator.step(running, _act(learner, view.show(frames)))
                returns[running] += rewards
                lengths[running] += 1
                if (ended := terminated | truncated).any():
                    running, frames, raw = running[~ended], frames.select(~ended), take(raw, ~ended)
                    if not len(running):
                        break
                frames = view.next_frames(frames, raw)

    runner.run(play)
    steps = lengths.sum() + simulator.replayed_steps - replayed if on_env else episodes * lengths.max()
    simulator.replayed_steps = replayed  # No budget pays for an evaluation.
    return Scores(returns, lengths, int(steps))


class _Unobserved(ExitStack):
    """Keeps an evaluation out of Monitor's file."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__()
        self.env = env

    def open(self) -> None:
        self.enter_context(observers_bypassed(self.env))


def real_episodes(venv: VecEnv, learner: Learner, episodes: int, longest: int, masked: bool) -> Scores:
    """On the training envs, which must be reset afterwards."""
    normalizer, rounds = unwrap_vec_normalize(venv), math.ceil(episodes / venv.num_envs)
    returns, lengths = np.zeros((rounds, venv.num_envs)), np.zeros((rounds, venv.num_envs), int)
    training, read_masks = normalizer is not None and normalizer.training, VecMasks(venv) if masked else None
    helpers = PerEnv(venv, _Unobserved) if is_reachable(venv) else None
    try:
        if helpers is not None:
            helpers.call("open")
        if normalizer is not None:
            normalizer.training = False
        for earned, length in zip(returns, lengths, strict=True):
            observations, running = venv.reset(), np.ones(venv.num_envs, bool)
            while running.any() and length.max() < longest:
                masks = read_masks and read_masks(f"At step {length.max()} of an evaluation")
                observations, rewards, dones, _ = venv.step(_act(learner, join(observations, masks)))  # type: ignore[arg-type]
                earned += running * (rewards if normalizer is None else normalizer.old_reward)
                length += running
                running &= ~dones
    finally:
        if helpers is not None:
            helpers.clean_up("close")
        if normalizer is not None:
            normalizer.training = training
    return Scores(returns.ravel(), lengths.ravel(), int(lengths.max(axis=1).sum()) * venv.num_envs)
