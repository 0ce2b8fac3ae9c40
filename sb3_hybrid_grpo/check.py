"""``check_branching``: how an env would be branched, and at what cost."""

import copy
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.collect.states import WATCHED_STEPS
from sb3_hybrid_grpo.common import randomness
from sb3_hybrid_grpo.errors import BranchingError, OptionError
from sb3_hybrid_grpo.hybrid_grpo import DEFAULT_TIMESTEPS, HybridGRPO
from sb3_hybrid_grpo.options import parse_option
from sb3_hybrid_grpo.policies import is_tiny_image, policy_for, random_actions
from sb3_hybrid_grpo.run.budget import in_words
from sb3_hybrid_grpo.simulators.base import Disturbed, Simulator, StartOver
from sb3_hybrid_grpo.simulators.chooser import SimulatorName
from sb3_hybrid_grpo.simulators.factory import describe
from sb3_hybrid_grpo.simulators.function import FunctionSimulator
from sb3_hybrid_grpo.simulators.on_env import EnvSimulator
from sb3_hybrid_grpo.text_spaces import is_text
from sb3_hybrid_grpo.vec.masks import offers_masks, split
from sb3_hybrid_grpo.vec.observations import nbytes, take
from sb3_hybrid_grpo.vec.workers import vec_env_name
from sb3_hybrid_grpo.vec.wrappers import as_vec_env

# The branches that are timed, if they step as an array and if they take turns on the env, and the steps of each.
TIMED_BATCH, TIMED_LANES, TIMED_STEPS = 512, 2, 32
# About how many steps of the env a lane step takes under replay.
REPLAY_FACTOR = 2


@dataclass(frozen=True)
class BranchingReport:
    """What ``check_branching`` found.

    :param env: the env's id or class
    :param method: how it is branched; "nothing" if the defaults would train on its real steps alone
    :param exact: whether a branch does just what the env would; None if that is not proven, as for a simulator of your own
    :param step_seconds: the cost of one branch step, without the policy; NaN where nothing is branched
    :param reason: why that method
    :param run_seconds: a rough guess at the time that ``learn()`` takes with the defaults
    """

    env: str
    method: str
    exact: bool | None
    step_seconds: float
    reason: str = ""
    run_seconds: float | None = None

    def __str__(self) -> str:
        if self.method == "nothing":
            return self.reason
        run = "" if self.run_seconds is None else f", and a default run about {in_words(self.run_seconds)}"
        cost = f"A branch step takes about {float(f'{self.step_seconds * 1e6:.2g}'):,g} µs{run}."
        return f"{describe(self.env, self.method, self.exact, self.reason)} {cost}"


def check_branching(
    env: GymEnv | str, simulator: SimulatorName | Simulator = "auto", use_masking: bool | None = None
) -> BranchingReport:
    """Reset the env, run the check that ``HybridGRPO.learn`` starts with, and time some branches and an update.

    :param env: an env, a VecEnv or an env id, as you would pass it to the model
    :param simulator: as for ``HybridGRPO``
    :param use_masking: take legal actions only; None does if the env has masks and the simulator is not one of your own
    :raises BranchingError: with the cause and the ways out, if a simulator was named that cannot branch the env
    """
    simulator, venv = parse_option("simulator", simulator), as_vec_env(env)
    try:
        if is_text(venv.action_space):
            raise OptionError(
                f"{vec_env_name(venv)} is a TextEnv, which needs no check: a branch is a prefix of a completion."
            )
        get_obs_shape(venv.observation_space)  # Refuses the spaces that SB3 has no policy for, as a model would.
        if (masked := parse_option("use_masking", use_masking)) is None:
            masked = offers_masks(venv) and not isinstance(simulator, Simulator)
        runner = Runner(venv, simulator, masked)
        step_seconds, chosen = _step_seconds(runner), runner.simulator
        run_seconds = _run_seconds(runner, step_seconds)
        return BranchingReport(vec_env_name(venv), chosen.method, chosen.exact, step_seconds, runner.reason, run_seconds)
    except BranchingError as error:
        if simulator != "auto":
            raise
        return BranchingReport(vec_env_name(venv), "nothing", None, math.nan, error.with_the_outcome())
    finally:
        if isinstance(env, str):
            venv.close()


def _step_seconds(runner: Runner) -> float:
    if runner.episodic is not None:
        runner.episodic.open()
    try:
        while True:
            try:
                observations = runner.view.raw(runner.venv.reset())
                masks = runner.real_masks and runner.real_masks("After a reset")
                states = runner.simulator.snapshot(observations)
                return runner.run(partial(_time_branches, runner, states, masks))
            except Disturbed:
                continue
            except StartOver as cause:
                runner.start_over(cause, patient=False)
    finally:
        if runner.episodic is not None:
            runner.episodic.close()


def _time_branches(runner: Runner, states: Sequence[Any], first_masks: Any) -> float:
    simulator, rng = runner.simulator, np.random.default_rng(0)
    on_env = isinstance(simulator, EnvSimulator)
    size = TIMED_LANES if on_env else TIMED_BATCH
    actions, taken = random_actions(runner.venv.action_space, size + WATCHED_STEPS, rng), 0
    simulator.start((list(states) * size)[: size // 2], 2, rng)
    started = time.perf_counter()
    for running in np.split(np.arange(size), size if on_env else 1):
        masks = None if first_masks is None else first_masks[running // 2 % len(states)]
        # The first goes on to the end of an episode, as the real steps that a run watches do.
        for depth in range(WATCHED_STEPS if on_env and not taken else TIMED_STEPS):
            chosen = actions[running + depth]
            if runner.real_masks is not None and masks is not None:
                chosen = np.array(list(map(runner.real_masks.layout.nearest_legal, masks, chosen)))
            raw, _, terminated, truncated = runner.step(running, chosen)
            taken, going_on = taken + len(running), ~np.logical_or(terminated, truncated)
            running, masks = running[going_on], split(take(raw, going_on))[1]
            if not len(running) or time.perf_counter() > started + 1:
                break
    return (time.perf_counter() - started) / taken


class _Idle(gym.Env):
    """Has an env's spaces, and none of its cost."""

    def __init__(self, venv: VecEnv) -> None:
        self.observation_space, self.action_space = copy.deepcopy((venv.observation_space, venv.action_space))
        self.observation = self.observation_space.sample()

    def reset(self, **kwargs: Any) -> Any:
        return self.observation, {}

    def step(self, action: Any) -> Any:
        return self.observation, 0.0, False, False, {}


def _run_seconds(runner: Runner, step_seconds: float) -> float | None:
    """Adds the simulator's steps to a short run on an idle env. None if no stock policy fits."""
    space = runner.venv.observation_space
    if any(map(is_tiny_image, getattr(space, "spaces", {}).values())):
        return None
    policy = policy_for(space)
    on_env, replays = isinstance(runner.simulator, EnvSimulator), runner.episodic is not None and runner.episodic.one_at_a_time
    simulator: Any = "replay" if replays else "snapshot"
    if not on_env:
        simulator = FunctionSimulator(lambda states, actions, rng: (states, np.zeros(len(actions)), False))
    with randomness.preserved(randomness.global_generators()):
        n_steps = 4 if nbytes(space) > 4000 else None  # A whole rollout of pictures takes seconds.
        model = HybridGRPO(policy, _Idle(runner.venv), n_steps=n_steps, simulator=simulator, seed=0).learn(1)
        started = time.perf_counter()
        model.learn(1, reset_num_timesteps=False)
        learning = time.perf_counter() - started
        # That run has paid for the calls that lead to a step.
        own_seconds = max(step_seconds - _step_seconds(Runner(as_vec_env(_Idle(runner.venv)), simulator)), 0)
    simulating = model.num_simulator_steps / 2 * own_seconds * (REPLAY_FACTOR if replays else 1)
    return (learning + simulating) * DEFAULT_TIMESTEPS / model.n_steps
