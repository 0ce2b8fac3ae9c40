"""SB3's models and policies as controllers: they must be shown observations as in their training."""

import inspect
import io
import warnings
from functools import cached_property, partial
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_hybrid_grpo.common import randomness
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.maths.imitation import in_other_units, is_constant
from sb3_hybrid_grpo.vec.observations import Observations, arrays, concatenate, map_arrays, take
from sb3_hybrid_grpo.vec.view import VecView
from sb3_hybrid_grpo.vec.wrapping import wrapped, wrapping_of

LOAD_WITH_STATISTICS = "Load it with its env: load(path, VecNormalize.load(statistics, env))."
NO_STATISTICS = (
    "The controller was trained under VecNormalize, and neither its env nor this one has the statistics. "
    f"{LOAD_WITH_STATISTICS} If only rewards were normalised, VecNormalize(env, norm_obs=False) will do."
)


def is_expert(controller: Any) -> bool:
    return isinstance(controller, BaseAlgorithm | BasePolicy)


class Expert:
    """One that stays in the loop, for one env's own observations. Saved models name this class, so it stays here."""

    def __init__(self, given: Any, venv: VecEnv) -> None:
        self.wrapping, self.kind = wrapping_of(view_for(given, venv).wrappers), type(given)
        if isinstance(given, BasePolicy):
            self.file = cloudpickle.dumps(given)
        else:
            given.save(file := io.BytesIO())
            self.file = file.getvalue()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in ("wrapping", "kind", "file")}

    @cached_property
    def model(self) -> Any:
        if issubclass(self.kind, BasePolicy):
            return cloudpickle.loads(self.file)
        with randomness.preserved(randomness.global_generators()):  # Loading seeds them.
            return self.kind.load(io.BytesIO(self.file), device="cpu")

    @cached_property
    def takes_masks(self) -> bool:
        return "action_masks" in inspect.signature(self.model.predict).parameters

    def predict(self, observation: Any, state: Any = None, episode_start: Any = None, action_masks: Any = None) -> Any:
        """The state holds the frame stack, and the model's own state."""
        stack, own_state = state or (None, None)
        shown, stack = wrapped(self.wrapping, observation, stack)
        masks = {"action_masks": action_masks} if self.takes_masks else {}
        actions, own_state = self.model.predict(shown, own_state, episode_start, deterministic=True, **masks)
        return actions, (stack, own_state)


def view_for(expert: Any, venv: VecEnv) -> VecView:
    """From the raw observations of ``venv`` to the expert's: by the wrappers of its own env, or else by those of ``venv``."""
    if not _same_bounds(expert.action_space, venv.action_space):
        raise OptionError(
            f"The controller acts in {expert.action_space}, but this env in {venv.action_space}. "
            "Pass a function that converts its actions."
        )
    own = getattr(expert, "env", None)
    if own is not None:
        view, normalizer = VecView(own, whole=False), unwrap_vec_normalize(own)
        if view.inner.observation_space != VecView(venv, whole=False).inner.observation_space:
            raise _other_observations(view.inner.observation_space, venv)
        if normalizer is not None and (_has_statistics(normalizer) or not normalizer.norm_obs):
            return view.frozen()
        if not _was_normalized(expert, None):
            return view.frozen(normalizing=False)
    layer = _layer_showing(expert.observation_space, venv)
    normalizer = unwrap_vec_normalize(layer)
    if normalizer is not None and not _has_statistics(normalizer):
        normalizer = None
    normalizing = _was_normalized(expert, normalizer)
    if normalizing and normalizer is None:
        raise OptionError(NO_STATISTICS)
    return VecView(layer, whole=False).frozen(normalizing)


def _same_bounds(own: spaces.Space, space: spaces.Space) -> bool:
    if not (isinstance(own, spaces.Box) and isinstance(space, spaces.Box)):
        return True  # Each of its answers is checked.
    return own.shape == space.shape and np.allclose(own.low, space.low) and np.allclose(own.high, space.high)


def _other_observations(space: spaces.Space, venv: VecEnv) -> OptionError:
    return OptionError(
        f"The controller was trained on observations of {space}, but this env shows {venv.observation_space}. If that was "
        "under VecFrameStack, load it with such an env. If it was under a Gymnasium wrapper such as NormalizeObservation, "
        "whose statistics no model holds, pass a function that converts the observation and calls predict."
    )


def _layer_showing(space: spaces.Space, venv: VecEnv) -> VecEnv:
    """The outermost, so an expert that knows no frame stack is spared this env's."""
    view = VecView(venv, whole=False)
    for layer in [*reversed(view.wrappers), view.inner]:
        transposed = BaseAlgorithm._wrap_env(layer)
        if transposed.observation_space == space:
            return transposed
    raise _other_observations(space, venv)


def _has_statistics(normalizer: VecNormalize) -> bool:
    """Of more than a reset."""
    moments = arrays(normalizer.obs_rms) if normalizer.norm_obs else [normalizer.ret_rms]  # type: ignore[arg-type]
    return all(each.count > normalizer.num_envs + 1 for each in moments)  # type: ignore[union-attr]


def _was_normalized(expert: Any, normalizer: VecNormalize | None) -> bool:
    """By the last observations of its training, which a saved file holds. :param normalizer: the one that it may have had"""
    if isinstance(expert, BasePolicy):
        return normalizer is not None
    shown, raw = expert._last_obs, expert._last_original_obs
    if raw is None or not isinstance(expert, OffPolicyAlgorithm):
        return raw is not None
    # These keep `raw` without VecNormalize too, and then it is the observation before `shown`.
    if shown is None:
        return False
    if normalizer is not None:
        alike = map_arrays(partial(np.allclose, atol=0.05), normalizer.normalize_obs(raw), shown)
        if all(arrays(alike)):
            return True
    return _in_space(raw, expert.observation_space) and not _in_space(shown, expert.observation_space)


def _in_space(batch: Any, space: Any) -> bool:
    """In its dtype too, since VecNormalize turns any into float32."""
    if isinstance(space, spaces.Dict):
        return all(_in_space(batch[key], part) for key, part in space.items())
    return batch.dtype == space.dtype and all(take(batch, row) in space for row in range(len(batch)))


def check_units(expert: Any, shown: Observations, actions: np.ndarray) -> None:
    """For an expert that is shown raw observations, where its file left open whether that is right."""
    is_off_policy = isinstance(expert, OffPolicyAlgorithm) and expert._last_original_obs is not None
    if is_off_policy and expert._last_obs is not None:
        known = concatenate([shown, expert._last_original_obs])
        if any(apart.any() for apart in arrays(map_arrays(in_other_units, known, expert._last_obs))):
            raise OptionError(NO_STATISTICS)
    elif (is_off_policy or isinstance(expert, BasePolicy)) and is_constant(actions):
        warnings.warn(
            f"The controller took the same action in all of its {len(actions)} steps. If it was trained under VecNormalize, "
            f"which it keeps no sure trace of, it lacks its statistics. Pass the whole model. {LOAD_WITH_STATISTICS}",
            stacklevel=2,
        )
