"""Playing the result and the controller. Both get the env's own observations, from below any of SB3's VecEnv wrappers."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_hybrid_grpo.collect.base import Step
from sb3_hybrid_grpo.collect.closed_loop import LoopPlayer
from sb3_hybrid_grpo.collect.evaluate import Player, Scoring, whole_episodes
from sb3_hybrid_grpo.collect.returns import Returns
from sb3_hybrid_grpo.collect.stepping import RealEnvs
from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.control.loop import Loop, Values
from sb3_hybrid_grpo.control.predicting import as_rows
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.evaluation import own_random_numbers
from sb3_hybrid_grpo.evidence.borrowing import borrowed, is_trained_on
from sb3_hybrid_grpo.evidence.report import Played, Report, Task
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.threads import limited_threads
from sb3_hybrid_grpo.run.curve import LONGEST_EPISODE
from sb3_hybrid_grpo.scaling import parts
from sb3_hybrid_grpo.text_spaces import is_text
from sb3_hybrid_grpo.vec.batched import as_vec_env
from sb3_hybrid_grpo.vec.observations import Observations
from sb3_hybrid_grpo.vec.view import VecView
from sb3_hybrid_grpo.vec.workers import vec_env_name
from sb3_hybrid_grpo.vec.wrapping import Wrapping, by_key, wrapped, wrapping_of

# So many numbers of an observation are kept for the plots, and as many of an action.
MOST_PLOTTED = 12
# A VecEnv adds these to the env's infos.
ADDED_KEYS = {"episode", "terminal_observation", "TimeLimit.truncated"}


def evaluate(model: Any, env: Any, episodes: int, seed: int) -> Report:
    episodes, seed = config.parse("episodes", episodes, config.integer(1)), config.parse("seed", seed, config.SEED)
    if is_text(model.action_space):
        raise OptionError("evaluate is for control tasks. For a language model, use evaluate_pass_at_k.")
    if model._run is not None and is_trained_on(model, env):
        raise OptionError("During learn, evaluate needs an env of its own, and not the one that is being trained on.")
    limits, seeds = dict(model.plan.limits or {}), range(seed, seed + episodes)
    with own_random_numbers(model, seed), limited_threads(model.policy):
        view = VecView(as_vec_env(env), whole=False)
        venv, scoring = view.inner, model._estimator.scoring(view.inner)
        with closing(venv) if isinstance(env, str) else nullcontext():
            sides, reported = _sides(model, view), set[str]()
            with borrowed(model, venv, scoring.cut):
                played = [_play(model, venv, side, seeds, scoring, reported) for side in sides]
            name = vec_env_name(venv)
    for key in limits.keys() - reported - {*model._state.limits.get("reported", ())}:  # A key may come only with an event.
        keys = ", ".join(sorted(map(repr, reported - ADDED_KEYS))) or "none"
        raise OptionError(f"limits names {key!r}, which {name} never reported in its info. The keys that it reports: {keys}.")
    constants = {key: (model._control.start[key], value) for key, value in model.tuned.items()}
    task = Task(name, "score" if scoring.judge else "return", seeds, limits, constants, model._is_corrected)
    return Report(task, *played)


def _sides(model: Any, view: VecView) -> list[Callable[[RealEnvs], Player]]:
    """What makes the result's player, and then any controller's."""
    venv = view.inner
    if _form(venv.action_space) != _form(model.action_space):
        raise OptionError(f"The env takes actions of {venv.action_space}, but the model's are of {model.action_space}.")
    if model._controller is None:
        wrapping = _wrapping(model, view)
        return [lambda _: _PolicyPlayer(model, wrapping)]
    if _form(venv.observation_space) != _form(model._state.control["space"]):
        raise _misfit(venv, model._state.control["space"])
    return [partial(_in_loop, model, *model._acting()), partial(_in_loop, model, {}, None)]


def _form(space: spaces.Space) -> Any:
    """The bounds of a Box may change with an env's parameters."""
    return {key: part.shape if isinstance(part, spaces.Box) else part for key, part in parts(space).items()}


def _misfit(venv: VecEnv, expected: spaces.Space) -> OptionError:
    return OptionError(f"The env gives observations of {venv.observation_space}, but the model takes those of {expected}.")


def _in_loop(model: Any, values: Values, learner: Learner | None, envs: RealEnvs) -> Player:
    loop = Loop(model._control, [values] * envs.venv.num_envs, learner is not None)
    return LoopPlayer(loop, learner, envs, is_trusted=True)


def _wrapping(model: Any, view: VecView) -> Wrapping:
    """That of the training. Where the model does not know it, the given env must have it."""
    wrapping, was_normalized = model._wrapping(), model._last_original_obs is not None
    if was_normalized and model.get_vec_normalize_env() is None:  # It has been loaded without.
        wrapping = model._state.wrapping
    if wrapping is None and was_normalized and not any(isinstance(each, VecNormalize) for each in view.wrappers):
        raise OptionError(
            "This model was trained under VecNormalize, and its file lacks the statistics. "
            "Evaluate it on VecNormalize.load(statistics, env)."
        )
    return wrapping_of(view.wrappers) if wrapping is None else wrapping


class _PolicyPlayer:
    """For the first episode of each env."""

    def __init__(self, model: Any, wrapping: Wrapping) -> None:
        self.model, self.wrapping = model, wrapping
        self.stack: Observations | None = None

    def __call__(self, envs: RealEnvs) -> np.ndarray:
        try:
            shown, self.stack = wrapped(self.wrapping, envs.observations, self.stack)
            as_rows(shown, self.model.observation_space)
        except (ValueError, LookupError, AssertionError) as error:
            raise _misfit(envs.venv, self.model.observation_space) from error
        return self.model.predict(shown, deterministic=True, action_masks=envs.masks)[0]


def _play(
    model: Any, venv: VecEnv, side: Callable[[RealEnvs], Player], seeds: range, scoring: Scoring, reported: set[str]
) -> Played:
    """:param reported: gains the keys of the infos"""
    rounds, traces = [], []
    for first in seeds[:: venv.num_envs]:
        tape = _Tape(venv, min(venv.num_envs, seeds.stop - first), reported)
        with own_random_numbers(model, first):  # The env or the controller may draw from the global generators.
            venv.seed(first)
            envs = RealEnvs(venv, bool(model.use_masking), "an evaluation", on_step=tape.add)
            scores = whole_episodes(envs, partial(_clipped, side(envs)), venv.num_envs, LONGEST_EPISODE, scoring)
        if not len(scores.returns):
            raise OptionError(f"An episode of {vec_env_name(venv)} did not end in {envs.steps:,} steps. Give it a TimeLimit.")
        rounds.append(np.column_stack([scores.returns, scores.lengths, scores.costs]))
        traces += tape.traces()
    table = np.concatenate(rounds)[: len(seeds)]
    return Played(table[:, 0], table[:, 1].astype(int), table[:, 2:], traces)


def _clipped(player: Player, envs: RealEnvs) -> np.ndarray:
    """This env's actuators may be weaker than those of the training."""
    actions, space = player(envs), envs.venv.action_space
    return actions.clip(space.low, space.high) if isinstance(space, spaces.Box) else actions


class _Tape:
    """The observations and actions in the first episode of so many envs."""

    def __init__(self, venv: VecEnv, size: int, reported: set[str]) -> None:
        self.size, self.reported, self.returns = size, reported, Returns(venv)
        self.returns.begin(slice(None))
        self.rows: list[dict[str, np.ndarray]] = []
        self.ends: dict[int, int] = {}

    def add(self, step: Step) -> None:
        self.rows.append(self._columns("observation", step.observations) | self._columns("action", step.actions))
        for env in range(self.size):
            self.reported.update(step.infos[env])
        for env in self.returns.add(step.rewards, step.dones, step.infos):
            self.ends.setdefault(env, len(self.rows))

    def _columns(self, kind: str, batch: Observations) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {}
        for key, array in by_key(batch).items():
            if array.ndim > 3:  # pictures
                continue
            name, flat = f"{kind} {key}".strip(), array[: self.size].reshape(self.size, -1)[:, :MOST_PLOTTED].copy()
            columns |= {f"{name} {place}" if flat.shape[1] > 1 else name: column for place, column in enumerate(flat.T)}
        return dict(list(columns.items())[:MOST_PLOTTED])

    def traces(self) -> list[dict[str, np.ndarray]]:
        columns = {name: np.array([row[name] for row in self.rows]) for name in self.rows[0]}
        return [{name: column[: self.ends[env], env] for name, column in columns.items()} for env in range(self.size)]
