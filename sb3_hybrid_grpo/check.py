"""``check_branching``: how an env would be branched, and at what cost."""

import copy
import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_hybrid_grpo.collect.playing import Move, play
from sb3_hybrid_grpo.collect.pool import Visit, frames_of, visits_of
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.collect.slots import slot_verdict
from sb3_hybrid_grpo.collect.stepping import RealEnvs
from sb3_hybrid_grpo.common import randomness
from sb3_hybrid_grpo.errors import BranchingError, Harmful, OptionError
from sb3_hybrid_grpo.estimators import hybrid
from sb3_hybrid_grpo.hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.options import parse_option
from sb3_hybrid_grpo.plan.facts import with_verdict, without_branches
from sb3_hybrid_grpo.plan.plan import Plan
from sb3_hybrid_grpo.policies import is_tiny_image, policy_for, random_actions
from sb3_hybrid_grpo.run.budget import LEARNING, PACED_STEPS, SLOW_STEP, Budget, in_words
from sb3_hybrid_grpo.simulators.base import Disturbed, Simulator, StartOver, Verdict
from sb3_hybrid_grpo.simulators.chooser import SimulatorName
from sb3_hybrid_grpo.simulators.factory import describe
from sb3_hybrid_grpo.simulators.function import FunctionSimulator
from sb3_hybrid_grpo.text_spaces import is_text
from sb3_hybrid_grpo.vec.batched import as_vec_env, batched_of
from sb3_hybrid_grpo.vec.masks import Layout, join, offers_masks, split
from sb3_hybrid_grpo.vec.observations import nbytes
from sb3_hybrid_grpo.vec.workers import vec_env_name

# The branches that are timed where they step as an array, and the steps of each.
TIMED_BATCH, TIMED_STEPS = 512, 32
# The most steps that are timed on the env itself.
TIMED_EPISODE = 1024
# About how many steps of the env a branch step takes under replay.
REPLAY_FACTOR = 2
# The budget that is advised for a slow env takes about this long, within these bounds.
FIRST_TRY_SECONDS, FIRST_TRY_STEPS = 900, (3000, 100_000)


@dataclass(frozen=True)
class BranchingReport:
    """What ``check_branching`` found.

    :param env: the env's id or class
    :param method: how it is branched; "nothing" if the defaults would train on its real steps alone
    :param exact: whether a branch does just what the env would; None if that is not proven, as for a simulator of your own
    :param step_seconds: the cost of one branch step, without the policy; NaN where nothing is branched
    :param reason: why that method
    :param run_seconds: a rough guess at the time that ``learn()`` takes with the defaults
    :param advice: what to do if the env is slow, and otherwise empty
    :param plan: the one that ``HybridGRPO`` would have for the budget, with its stock policy; None if no such policy fits
    """

    env: str
    method: str
    exact: bool | None
    step_seconds: float
    reason: str = ""
    run_seconds: float | None = None
    advice: str = ""
    plan: Plan | None = None

    def __str__(self) -> str:
        found = self.reason
        if self.method != "nothing":
            run = "" if self.run_seconds is None else f", and a default run about {in_words(self.run_seconds)}"
            cost = f"A branch step takes about {float(f'{self.step_seconds * 1e6:.2g}'):,g} µs{run}."
            found = f"{describe(self.env, self.method, self.exact, self.reason)} {cost}"
        return "\n".join(str(part) for part in (found, self.advice, self.plan) if part)


def check_branching(
    env: GymEnv | str,
    simulator: SimulatorName | Simulator = "auto",
    use_masking: bool | None = None,
    *,
    total_timesteps: int | None = None,
    seconds: float | None = None,
    simulator_steps: int | None = None,
) -> BranchingReport:
    """Reset the env, run the check that ``HybridGRPO.learn`` starts with, and time some branches and an update.

    :param env: an env, a VecEnv, a vector env or an env id, as you would pass it to the model
    :param simulator: as for ``HybridGRPO``
    :param use_masking: take legal actions only; None does if the env has masks and the simulator is not one of your own
    :param total_timesteps: with ``seconds`` and ``simulator_steps``, the budget of ``learn`` whose plan is shown
    :raises BranchingError: with the cause and the ways out, if a simulator was named that cannot branch the env
    """
    budget = Budget(total_timesteps, seconds, simulator_steps)
    simulator, venv = parse_option("simulator", simulator), as_vec_env(env)
    try:
        if is_text(venv.action_space):
            raise OptionError(
                f"{vec_env_name(venv)} is a TextEnv, which needs no check: a branch is a prefix of a completion."
            )
        get_obs_shape(venv.observation_space)  # Refuses the spaces that SB3 has no policy for, as a model would.
        masked = parse_option("use_masking", use_masking)
        if masked is None:
            masked = offers_masks(venv) and not isinstance(simulator, Simulator)
        with randomness.preserved(randomness.global_generators()):
            report, found = _check(venv, simulator, masked)
            return replace(report, plan=_plan(venv, simulator, masked, budget, found))
    finally:
        if isinstance(env, str):
            venv.close()


def _check(
    venv: VecEnv, simulator: SimulatorName | Simulator, masked: bool
) -> tuple[BranchingReport, Verdict | BranchingError]:
    run_seconds = None
    try:
        if batched_of(venv) and isinstance(simulator, str):
            step_seconds, verdict = _check_slots(venv, simulator, masked)
        else:
            runner = Runner(venv, simulator, masked)
            step_seconds, verdict = _step_seconds(runner), runner.simulator.verdict
            run_seconds = _run_seconds(runner, step_seconds)
    except BranchingError as error:
        if simulator != "auto":
            raise
        # Steps that act on the world outside are not the check's to take.
        advice = "" if isinstance(error, Harmful) else _advice(_real_step_seconds(venv, masked))
        return BranchingReport(vec_env_name(venv), "nothing", None, math.nan, error.with_the_outcome(), advice=advice), error
    costs = step_seconds, verdict.reason, run_seconds, _advice(step_seconds)
    return BranchingReport(vec_env_name(venv), verdict.method, verdict.exact, *costs), verdict


def _has_stock_policy(space: gym.Space) -> bool:
    return not any(map(is_tiny_image, getattr(space, "spaces", {}).values()))


def _plan(
    venv: VecEnv, simulator: SimulatorName | Simulator, masked: bool, budget: Budget, found: Verdict | BranchingError
) -> Plan | None:
    if not _has_stock_policy(venv.observation_space):
        return None
    model = HybridGRPO(policy_for(venv.observation_space), venv, simulator=simulator, use_masking=masked or None)
    model._plan_for(budget)
    if not isinstance(found, Harmful):
        model._time_env(budget)
    if model.plan.group_size > 1:  # A run that branches nothing checks nothing.
        facts = model.plan.facts.env
        is_refused = isinstance(found, BranchingError)
        model._replan(env=without_branches(facts, found) if is_refused else with_verdict(facts, found, vec_env_name(venv)))  # type: ignore[arg-type]
    return model.plan


def _check_slots(venv: VecEnv, simulator: SimulatorName, masked: bool) -> tuple[float, Verdict]:
    """Training itself tries the copies, at the start of each rollout."""
    options: dict[str, Any] = {"group_size": venv.num_envs, "n_steps": 2, "n_epochs": 1, "batch_size": 1024}
    model = HybridGRPO(policy_for(venv.observation_space), venv, simulator=simulator, use_masking=masked, **options)
    started = time.perf_counter()
    model.learn(TIMED_STEPS * venv.num_envs)
    return (time.perf_counter() - started) / model.num_timesteps, slot_verdict(simulator)


def _advice(step_seconds: float) -> str:
    if step_seconds < SLOW_STEP:
        return ""
    each = step_seconds + LEARNING["slow"]
    steps = int(float(f"{np.clip(FIRST_TRY_SECONDS / each, *FIRST_TRY_STEPS):.1g}"))
    return (
        "That is slow, so make each step count:\n"
        f"  - give a budget for the defaults to fit: learn(simulator_steps={steps:_}) takes about {in_words(steps * each)};\n"
        "  - run a copy on each core: make_vec_env(make_env, n_envs, vec_env_cls=SubprocVecEnv);\n"
        "  - if you have a controller, keep it in the loop: pass controller=."
    )


def _legal(space: gym.Space, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    return actions if masks is None else np.array(list(map(Layout(space).nearest_legal, masks, actions)))


def _real_step_seconds(venv: VecEnv, masked: bool) -> float:
    envs = RealEnvs(venv, masked, "timing the env")
    started = time.perf_counter()
    for action in random_actions(venv.action_space, PACED_STEPS, np.random.default_rng(0)):
        envs.step(_legal(venv.action_space, np.repeat(action[None], venv.num_envs, axis=0), envs.masks))
    return (time.perf_counter() - started) / PACED_STEPS / venv.num_envs


def _step_seconds(runner: Runner) -> float:
    venv, simulator = runner.venv, runner.simulator
    simulator.attach(venv)
    try:
        while True:
            try:
                observations = runner.view.raw(venv.reset())
                masks = runner.real_masks("After a reset") if runner.real_masks else None
                frames = runner.view.first_frames(join(observations, masks), venv.num_envs)
                return runner.run(partial(_time_branches, runner, visits_of(simulator.snapshot(observations), frames)))
            except Disturbed:
                continue
            except StartOver as cause:
                runner.explain(cause, patient=False)
    finally:
        simulator.detach()


def _time_branches(runner: Runner, visits: list[Visit]) -> float:
    """On the env itself one branch goes on to the end of an episode, since late steps may cost more."""
    size, steps = (1, TIMED_EPISODE) if runner.simulator.uses_the_envs else (TIMED_BATCH, TIMED_STEPS)
    roots, rng, moves = (visits * size)[:size], np.random.default_rng(0), list[int]()
    actions = random_actions(runner.venv.action_space, size + steps, rng)

    def act(depth: int, running: np.ndarray, inputs: Any) -> tuple[np.ndarray, np.ndarray]:
        chosen = _legal(runner.venv.action_space, actions[running + depth], split(inputs)[1])
        return chosen, chosen

    def see(move: Move) -> np.ndarray:
        moves.append(len(move.running))
        short = len(moves) < TIMED_STEPS and runner.simulator.can_restart
        return (~move.ended | short) & (time.perf_counter() < started + 1)

    runner.simulator.start([root.state for root in roots], 1, rng)
    started = time.perf_counter()
    list(play(runner, act, frames_of(roots), steps, see))
    return (time.perf_counter() - started) / sum(moves)


class _Idle(gym.Env):
    """Has an env's spaces, and none of its cost."""

    def __init__(self, venv: VecEnv) -> None:
        self.observation_space, self.action_space = copy.deepcopy((venv.observation_space, venv.action_space))
        self.observation = self.observation_space.sample()

    def reset(self, **kwargs: Any) -> Any:
        return self.observation, {}

    def step(self, action: Any) -> Any:
        return self.observation, 0.0, False, False, {}


def _default_sizes(model: HybridGRPO) -> dict[str, Any]:
    """To be passed as arguments, since a short run would derive others. Fewer steps for pictures, whose rollouts are slow."""
    sizes = {name: getattr(model, name) for name in ("learn_from", "n_steps", "batch_size", "n_epochs", "branch_steps")}
    return sizes | {"n_steps": 4} if nbytes(model.observation_space) > 4000 else sizes


def _run_seconds(runner: Runner, step_seconds: float) -> float | None:
    """Adds the simulator's steps to a short run on an idle env. None if no stock policy fits."""
    space = runner.venv.observation_space
    if not _has_stock_policy(space):
        return None
    policy = policy_for(space)
    on_env, replays = runner.simulator.uses_the_envs, runner.simulator.one_at_a_time
    simulator: Any = "replay" if replays else "snapshot"
    if not on_env:
        simulator = FunctionSimulator(lambda states, actions, rng: (states, np.zeros(len(actions)), False))
    sizes = _default_sizes(HybridGRPO(policy, _Idle(runner.venv), simulator=simulator, seed=0))
    model = HybridGRPO(policy, _Idle(runner.venv), simulator=simulator, seed=0, **sizes).learn(1)
    started = time.perf_counter()
    model.learn(1, reset_num_timesteps=False)
    learning = time.perf_counter() - started
    # That run has paid for the calls that lead to a step.
    own_seconds = max(step_seconds - _step_seconds(Runner(as_vec_env(_Idle(runner.venv)), simulator)), 0)
    simulating = model.num_simulator_steps / 2 * own_seconds * (REPLAY_FACTOR if replays else 1)
    return (learning + simulating) * hybrid.DEFAULT_TIMESTEPS / model.n_steps
