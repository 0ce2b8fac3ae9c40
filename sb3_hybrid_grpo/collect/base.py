"""What the model's loop over real steps asks of a collector."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_hybrid_grpo.collect.returns import Returns
from sb3_hybrid_grpo.common.notices import Notices
from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.errors import Restarted
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.options import AnyOptions
from sb3_hybrid_grpo.simulators.base import Verdict
from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.infos import StepInfos, signal_of
from sb3_hybrid_grpo.vec.masks import join
from sb3_hybrid_grpo.vec.observations import Observations, map_arrays, require_finite
from sb3_hybrid_grpo.vec.workers import restarts_of

Record = TypeVar("Record")


class Step(NamedTuple):
    """One real step of all envs."""

    observations: Observations
    actions: np.ndarray  # as the policy drew them
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    next_observations: Observations
    action_masks: np.ndarray | None = None

    @property
    def inputs(self) -> Observations:
        """All that the policy was given."""
        return join(self.observations, self.action_masks)


def require_finite_step(
    observations: Any, rewards: np.ndarray, infos: Any, normalizer: VecNormalize | None, env_name: Callable[[], str]
) -> None:
    """Look before VecNormalize, which would clip an infinity or turn it into NaN."""
    require_finite(rewards if normalizer is None else normalizer.old_reward, "a reward", env_name)
    require_finite(observations if normalizer is None else normalizer.old_obs, "an observation", env_name)
    if isinstance(infos, StepInfos):
        return require_finite(infos.finals, "an observation", env_name)
    for info in infos:
        if (final := info.get("terminal_observation")) is not None:
            # By the keys of the real observations, since a VecEnv passes on others that the space does not declare.
            require_finite(map_arrays(lambda _, part: np.asarray(part), observations, final), "an observation", env_name)


def read_signal(venv: VecEnv, infos: list[dict[str, Any]], key: str) -> np.ndarray:
    """From the step that the envs have just taken. An idle slot has the info of a reset, which is no step."""
    row, batched = np.zeros(len(infos)), batched_of(venv)
    for env in np.flatnonzero(batched.taken) if batched else range(len(infos)):
        row[env] = signal_of(infos[env], key)
    return row


class Host(NamedTuple):
    """What a collector may ask of the model. The answers may change while it serves."""

    policy: Callable[[], Any]
    rng: Callable[[], np.random.Generator]
    timesteps: Callable[[], int]
    estimator: Callable[[], Any]  # for its ``signals``, and whether it ``remembers``


class RolloutSettings(NamedTuple):
    n_steps: int  # the real steps of each env
    noise_hold: float = 0.0  # the chance that a step keeps the policy's noise of the one before


class Collector(ABC, Generic[AnyOptions, Record]):
    """Serves one VecEnv, between ``open`` and ``close``.

    A rollout is ``begin``, then ``before_step``, ``after_step`` and ``add`` until ``full``, then ``finish``.
    """

    full: bool
    #: Those of the present rollout.
    settings = RolloutSettings(0)
    #: The steps that the last ``finish`` simulated.
    simulated_steps = 0
    #: Those of a callback's locals whose edits would not reach all of training, each with the reason.
    ignored_locals: Mapping[str, str] = {}
    #: Held during each real step.
    turn: AbstractContextManager[Any] = nullcontext()
    #: Whether gSDE's noise must be drawn anew for each episode.
    wants_noise_by_episode = False
    #: Whether the user's code runs between the steps, and may change the env.
    has_callback = True

    def __init__(self, venv: VecEnv, options: AnyOptions, host: Host) -> None:
        self.venv, self.options, self.host, self.is_open, self.notices = venv, options, host, False, Notices()
        self.batched, self.restarts = batched_of(venv), restarts_of(venv)
        self.signal_keys: tuple[str, ...] = host.estimator().signals

    @staticmethod
    def states_per_rollout(options: Any, n_envs: int) -> int:
        """The fewest states that a rollout holds."""
        return options.n_steps * n_envs

    def verdict(self, observations: Observations) -> Verdict | None:
        """How it branches, if it does. The first call runs the check, which may raise a ``BranchingError``."""
        return None

    def open(self, options: AnyOptions, will_reset: bool) -> None:
        """:param will_reset: whether the envs are reset before the next rollout"""
        self.options, self.is_open = options, True
        self.returns, self._ended = Returns(self.venv), list[tuple[float, float]]()
        self._costs = np.full((self.venv.num_envs, len(self.signal_keys)), np.nan)  # where an episode's start was not seen
        #: The sums of the signals, for each whole episode that has ended since it was last emptied.
        self.episode_costs: list[dict[str, float]] = []

    def close(self) -> None:
        """Undo what it did to the env. It may be opened again."""
        self.is_open = False

    def can_take(self, options: AnyOptions) -> bool:
        """Whether it could be opened with these options."""
        return options.use_masking == self.options.use_masking and self.host.estimator().signals == self.signal_keys

    def recover(self, trouble: Exception, patient: bool) -> bool:
        """Drop what its simulator says cannot be trusted. :return: whether the envs must be reset"""
        raise trouble

    @abstractmethod
    def begin(self, observations: Observations) -> None: ...

    def present(self, observations: Observations) -> Observations:
        """What the envs show before a step. A collector may put them into other states."""
        return observations

    def act(self, learner: Learner, inputs: Observations, annotate: bool) -> tuple[np.ndarray, Any, Any]:
        return learner.act(inputs, annotate)

    def before_step(self) -> None:
        pass

    def require_same_envs(self) -> None:
        if restarts_of(self.venv) != self.restarts:
            raise Restarted

    def after_step(self, observations: Observations, dones: np.ndarray) -> None:
        """Called before callbacks have had a chance to change the env."""

    @abstractmethod
    def add(self, step: Step) -> None: ...

    @abstractmethod
    def finish(self, learner: Learner, rng: np.random.Generator) -> Record: ...

    def note(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        self._ended += self.returns.add(rewards, dones, infos).values()

    def add_costs(self, starts: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        self._costs[starts] = 0
        self._costs += np.column_stack([read_signal(self.venv, infos, key) for key in self.signal_keys])
        self._note_costs(self._costs[dones])

    def _note_costs(self, ended: np.ndarray) -> None:
        whole = ended[~np.isnan(ended[:, 0])]
        self.episode_costs += [dict(zip(self.signal_keys, row, strict=True)) for row in whole.tolist()]

    def sampled_scores(self) -> list[tuple[float, float]]:
        """The score and the length of each real episode that has ended since the last call."""
        ended, self._ended = self._ended, []
        return ended

    def can_simulate_episodes(self, has_goal: bool) -> bool:
        return False

    def simulate_episodes(self, learner: Learner, episodes: int, longest: int, rng: np.random.Generator) -> Scores | None:
        raise NotImplementedError

    def statistics(self) -> dict[str, Any]:
        """Of the rollout that has just finished, by logger key."""
        return {}
