"""Borrowing the user's env for an evaluation, and handing it back as it was. It may be the one that the model trains on."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_hybrid_grpo.collect.evaluate import unrecorded
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.simulators.reach.search import way_out
from sb3_hybrid_grpo.simulators.snapshots.env_state import EnvState
from sb3_hybrid_grpo.vec.batched import batched_of, vector_layers
from sb3_hybrid_grpo.vec.workers import PerEnv, ask_each, can_be_asked
from sb3_hybrid_grpo.vec.wrappers import layers


class _Loan(ExitStack):
    """Of one env, or of a vector env as a whole."""

    def __init__(self, env: Any) -> None:
        super().__init__()
        self.env = env

    def keep_state(self) -> bool:
        """:return: whether all of it will come back, and not only its generator"""
        state = EnvState(self.env)
        snapshot = state.walk()
        if state.doubt(snapshot.hidden()) or way_out(state.layers, state.core.render_mode, state.skip):
            self.enter_context(overridden(state.core, _np_random=None, _np_random_seed=None))
            return False
        self.callback(snapshot.restore)
        return True

    def freeze(self, statistics: Any) -> None:
        """Gymnasium's normalising wrappers learn nothing, and scale observations by these statistics."""
        for layer in layers(self.env):
            if "_update_running_mean" in vars(layer):
                self.enter_context(overridden(layer, _update_running_mean=False))
            if "obs_rms" in vars(layer):
                self.enter_context(overridden(layer, obs_rms=statistics))


def _statistics_in(env: Any) -> list[Any]:
    return [layer.obs_rms for layer in layers(env) if "obs_rms" in vars(layer)]


def _statistics_of(venv: VecEnv) -> Any:
    """Those of Gymnasium's NormalizeObservation, or None."""
    batched = batched_of(venv)
    found = [_statistics_in(batched.given)] if batched else []
    return next((own[0] for own in found + ask_each(venv, _statistics_in) if own), None)


def _trained_statistics(training: VecEnv | None, venv: VecEnv) -> Any:
    own = _statistics_of(venv)
    trained = _statistics_of(training) if training is not None and can_be_asked(training) else own
    if (trained is None) != (own is None):
        raise OptionError("Of this env and the model's, only one is in Gymnasium's NormalizeObservation. Wrap both alike.")
    if trained is not None and trained.count < 1:
        raise OptionError("The env's NormalizeObservation has no statistics yet. Give it the obs_rms of the training.")
    return trained


def _cores(env: Any) -> set[int]:
    """The ids of the envs and vector envs at the bottom of it."""
    core = getattr(env, "unwrapped", env)
    if isinstance(core, VecEnv) and batched_of(core):
        core = vector_layers(core)[-1]
    envs = core.envs if isinstance(core, DummyVecEnv | SyncVectorEnv) else []
    return {id(core), *(id(each.unwrapped) for each in envs)}


def is_trained_on(model: Any, env: Any) -> bool:
    return model.env is not None and bool(_cores(model.env) & _cores(env))


@contextmanager
def borrowed(model: Any, venv: VecEnv, cut: int | None) -> Iterator[None]:
    """:param cut: the length at which an episode counts as ended"""
    statistics, batched, loans = _trained_statistics(model.env, venv), batched_of(venv), PerEnv(venv, _Loan)
    with ExitStack() as stack:
        stack.callback(loans.clean_up, "close")
        # They wait for its next reset.
        stack.enter_context(overridden(venv.unwrapped, _seeds=[None] * venv.num_envs, _options=venv.unwrapped._options))
        if is_trained_on(model, venv):
            are_kept = loans.call("keep_state")
            if batched or not are_kept or not all(are_kept):
                _give_up_episodes(model)
        loans.call("freeze", statistics)
        if batched:
            stack.enter_context(_Loan(batched.given)).freeze(statistics)
        stack.enter_context(unrecorded(venv, cut))
        yield


def _give_up_episodes(model: Any) -> None:
    if model.num_timesteps and not model._holder.must_reset:
        warnings.warn(
            "This is the env that the model trains on, and its state cannot be put back. So further training begins with "
            "new episodes. Evaluate on an env of its own to avoid that.",
            stacklevel=2,
        )
    model._holder.start_over()
