"""Gymnasium's vector envs, EnvPool's among them, as a VecEnv. Each of their envs is a *slot*."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from array_api_compat import array_namespace, device, is_numpy_array
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecMonitor, is_vecenv_wrapped, unwrap_vec_wrapper
from torch.utils._pytree import tree_leaves, tree_map_only

from sb3_hybrid_grpo.common.installed import is_instance_named
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.vec.arrays import as_numpy, rows_of
from sb3_hybrid_grpo.vec.infos import LazyInfos, StepInfos, row_of
from sb3_hybrid_grpo.vec.observations import Observations, arrays, assign, map_arrays, stack, take
from sb3_hybrid_grpo.vec.wrappers import layers

# The slots whose episodes have just ended, by AsyncVectorEnv, since several models may take turns on one.
_just_ended: WeakKeyDictionary[AsyncVectorEnv, np.ndarray] = WeakKeyDictionary()


def as_batched(env: Any) -> Any:
    """Anything but a vector env stays as it is."""
    batched = batched_of(env)
    if batched is not None:
        if is_vecenv_wrapped(env, VecFrameStack):
            raise OptionError("VecFrameStack would mix the episodes of a vector env. Stack the frames inside it.")
        batched.monitor = unwrap_vec_wrapper(env, VecMonitor)
    return BatchedVecEnv(env) if isinstance(env, VectorEnv) else env


def as_vec_env(env: GymEnv | str) -> VecEnv:
    """Wrapped as a model would wrap it, but with no Monitor."""
    return BaseAlgorithm._wrap_env(as_batched(maybe_make_env(env, verbose=0)), monitor_wrapper=False)


def batched_of(venv: VecEnv | None) -> "BatchedVecEnv | None":
    return base if isinstance(base := getattr(venv, "unwrapped", None), BatchedVecEnv) else None


def vector_layers(venv: VecEnv) -> list[VectorEnv]:
    """Those of the Gymnasium vector env behind a VecEnv, from the outside in, if there is one."""
    batched = batched_of(venv)
    return [] if batched is None else layers(batched.given)


class BatchedVecEnv(VecEnv):
    """A Gymnasium vector env as a VecEnv. Models make it themselves; you need it for ``evaluate_policy`` and ``EvalCallback``.

    Where the env spends a step on each reset, that slot is *idle* in it: the step pays nothing, and ends nothing. SB3's own
    algorithms would learn from such steps.
    """

    #: If set, slots stay idle after their episodes until all have ended or have this many steps. Then this resets all.
    waves: tuple[int, Callable[[], Observations]] | None = None

    #: A VecMonitor around it, whose counts it keeps right through idle steps and copies.
    monitor: Any = None

    def __init__(self, env: VectorEnv) -> None:
        self.given, self.name, self.mode = env, _name_of(env.unwrapped), _mode_of(env)
        observations, info = env.reset()
        if not isinstance(info, dict):
            raise OptionError(f"{self.name} must give its infos as one dict of arrays. Leave out DictInfoToList.")
        first = tree_leaves(observations)[0]
        if len(first) != env.num_envs:
            raise OptionError(
                f"{self.name} returns {len(first)} of its {env.num_envs} envs. In EnvPool, leave out batch_size."
            )
        self._library = None if is_numpy_array(first) else (array_namespace(first), device(first))
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        #: Which slots will be idle in the next step, and which were not in the last.
        self.idle, self.taken = np.zeros(self.num_envs, bool), np.ones(self.num_envs, bool)
        self._totals = np.zeros((2, self.num_envs))  # the return and the length of each episode so far
        self._payer, self._has_monitors = _payer_of(env), self._each_is_monitored()
        self._methods: set[str] = set()  # that each env is known to have

    def _for_env(self, value: Any) -> Any:
        """With arrays of the env's own library."""
        if self._library is None:
            return value
        library, place = self._library
        return tree_map_only(np.ndarray, lambda array: library.asarray(array.copy(), device=place), value)

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        if isinstance(options, list) and not all(data_equivalence(each, options[0], exact=True) for each in options):
            raise OptionError(f"{self.name} is a vector env, which is reset as a whole. Give all its envs the same options.")
        super().set_options(options)

    def reset(self) -> Observations:
        observations = self.reset_all(self._seeds[0]) if self.waves is None else self.waves[1]()
        self._reset_seeds()
        self._reset_options()
        return observations

    def reset_all(self, seed: Any) -> Observations:
        if self.mode is AutoresetMode.NEXT_STEP:
            _finish_autoresets(self.given.unwrapped)
        self.idle, self._totals[:] = np.zeros(self.num_envs, bool), 0
        observations, info = as_numpy(self.given.reset(seed=seed, options=self._for_env(self._options[0] or None)))
        self.reset_infos = LazyInfos(self.num_envs, partial(row_of, info, slots=self.num_envs))  # type: ignore[assignment]
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        (observations, *flat, info), paid = self._step()
        paid, rewards, terminated, truncated = (np.reshape(each, self.num_envs) for each in (paid, *flat))
        ended, self.taken = np.logical_or(terminated, truncated), ~self.idle
        if isinstance(self.given.unwrapped, AsyncVectorEnv):
            _just_ended[self.given.unwrapped] = ended
        rewards = np.where(self.taken, rewards, 0).astype(np.float32)
        self._totals += np.where(self.taken, paid, 0), self.taken
        if self.monitor is not None:
            self.monitor.episode_lengths -= self.idle  # It is about to count this step for all slots.
        dones = self.taken & (ended if self.waves is None else ended | (self._totals[1] >= self.waves[0]))
        self.finals = self._finals(observations, ended & dones, info)
        infos = StepInfos(info, dones, dones & np.logical_not(terminated), self.finals, self._totals.copy(), self._report)
        self._totals[:, dones] = 0
        if self.mode is AutoresetMode.DISABLED and ended.any():
            starts = as_numpy(self.given.reset(options={"reset_mask": self._for_env(ended)})[0])
            observations = map_arrays(np.array, observations)
            assign(observations, ended, take(starts, ended))
        if self.waves is None:
            self.idle = dones & (self.mode is AutoresetMode.NEXT_STEP)
        elif (self.idle | dones).all():
            observations = self.reset()
        else:
            self.idle = self.idle | dones
        return observations, rewards, dones, infos

    def _step(self) -> tuple[Any, np.ndarray]:
        """:return: what the env's step gave, and the rewards that count toward the returns"""
        inner_step, paid = self._payer.step, []

        def step(actions: Any) -> Any:
            result = inner_step(actions)
            paid.append(as_numpy(result[1]))
            return result

        with overridden(self._payer, step=step):
            result = self.given.step(self._for_env(self._actions))
        return as_numpy(result), np.sum(paid, axis=0)  # A wrapper may repeat the action.

    def _report(self, given: dict[str, Any], counted: dict[str, Any]) -> dict[str, Any]:
        if isinstance(self._payer, RecordEpisodeStatistics):
            return given | counted
        if self._has_monitors and self.waves is None:  # Where they are silent, only a life was lost.
            return given
        return counted | given

    def _each_is_monitored(self) -> bool:
        """By SB3's Monitor, or by Gymnasium's RecordEpisodeStatistics."""
        if not self.has_own_envs:
            return False
        is_recorded = self.has_attr("_stats_key") and set(self.get_attr("_stats_key")) == {"episode"}
        return is_recorded or self.has_attr("get_episode_rewards")

    def _finals(self, observations: Observations, ended: np.ndarray, info: dict[str, Any]) -> Observations:
        """What the step led to, before any reset."""
        if self.mode is not AutoresetMode.SAME_STEP or not ended.any():
            return observations
        if "final_obs" not in info:
            raise OptionError(
                f'{self.name} resets in the same step, so it must put the last observations in info["final_obs"].'
            )
        given = info["final_obs"]
        if isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.dtype == object):
            given = stack([as_numpy(given[slot]) for slot in np.flatnonzero(ended)])  # The others may be None.
        else:
            given = take(given, ended)
        assign(finals := map_arrays(np.array, observations), ended, given)
        return finals

    def time_limit(self) -> int:
        """The longest that it states, or 0."""
        core: Any = self.given.unwrapped
        if self.has_own_envs:
            return max(core.get_attr("_max_episode_steps")) if all(core.call("has_wrapper_attr", "_max_episode_steps")) else 0
        settings = (
            vars(core),
            getattr(core.spec, "kwargs", {}),
            getattr(core, "config", {}),
            getattr(core.spec, "__dict__", {}),
        )
        return next(filter(None, (each.get("max_episode_steps") for each in settings if isinstance(each, dict))), 0)

    @property
    def has_own_envs(self) -> bool:
        """Whether each slot is an ordinary env."""
        return isinstance(self.given.unwrapped, SyncVectorEnv | AsyncVectorEnv)

    # Copying slots

    @property
    def owner(self) -> Any:
        """The layer whose ``get_state`` and ``set_state`` cover all of the env, if there is one."""
        env: Any = self.given
        # By its name, since Gymnasium cannot import that class beside NumPy 1.
        while is_instance_named(env, "ArrayConversion"):
            env = env.env
        return env if hasattr(env, "get_state") and hasattr(env, "set_state") else None

    def get_state(self) -> Any:
        return rows_of(self.owner.get_state(), np.arange(self.num_envs))

    def set_state(self, state: Any, sources: np.ndarray) -> None:
        """Slot i becomes what slot ``sources[i]`` was. Call it at the start of all episodes."""
        self.owner.set_state(rows_of(state, sources))

    def copy_slots(self, sources: np.ndarray) -> None:
        """Slot i becomes what slot ``sources[i]`` is, with its episode so far."""
        self.set_state(self.owner.get_state(), sources)
        self._totals = self._totals[:, sources]
        if self.monitor is not None:
            self.monitor.episode_returns = self.monitor.episode_returns[sources]
            self.monitor.episode_lengths = self.monitor.episode_lengths[sources]

    def fared_alike(self, rewards: np.ndarray, dones: np.ndarray, sources: np.ndarray) -> bool:
        """Whether the last step took each slot where it took its source."""
        outcomes = rewards, dones, *arrays(self.finals)
        return all(np.allclose(each, each[sources], rtol=1e-5, atol=1e-6) for each in outcomes)

    # The rest of a VecEnv

    def _holder(self, name: str) -> Any:
        return next((layer for layer in layers(self.given) if hasattr(layer, name)), None)

    def _call_each(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return list(self.given.unwrapped.call(name, *args, **kwargs))  # type: ignore[attr-defined]

    def _require(self, name: str) -> None:
        """An AsyncVectorEnv would lose its workers to the error."""
        if not self.has_attr(name):
            raise AttributeError(f"{self.name} has no attribute {name!r}.")

    def has_attr(self, attr_name: str) -> bool:
        if self._holder(attr_name) is not None:
            return True
        return self.has_own_envs and all(self._call_each("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """A batch's own attribute stands for each slot."""
        holder = self._holder(attr_name)
        if holder is not None:
            return [getattr(holder, attr_name)] * len([*self._get_indices(indices)])
        self._require(attr_name)
        values = self._call_each("get_wrapper_attr", attr_name)  # Gymnasium's get_attr would call a function.
        return [values[slot] for slot in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        _require_all(indices)
        holder = self._holder(attr_name)
        if holder is None and self.has_own_envs:
            self._call_each("set_wrapper_attr", attr_name, value)
        else:
            setattr(self.given.unwrapped if holder is None else holder, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        """A batch's own method is called once, and its result returned as it is."""
        _require_all(indices)
        holder = self._holder(method_name)
        if holder is not None:
            return getattr(holder, method_name)(*args, **kwargs)
        if method_name not in self._methods:
            self._require(method_name)
            self._methods.add(method_name)
        return self._call_each(method_name, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """It reports episodes as a Monitor does."""
        return [wrapper_class is Monitor] * len([*self._get_indices(indices)])

    def get_images(self) -> Sequence[Any]:
        core: Any = self.given.unwrapped
        # Unless asked for all, an EnvPool draws its first env only.
        images = as_numpy(core.render(core.all_env_ids) if hasattr(core, "all_env_ids") else self.given.render())
        if images is None:
            return []
        return [images] if getattr(images, "ndim", None) == 3 else list(images)

    def close(self) -> None:
        self.given.close()


def _name_of(core: Any) -> str:
    return getattr(core.spec, "id", None) or type(core).__name__.removesuffix("GymnasiumEnvPool")


def _mode_of(env: Any) -> AutoresetMode:
    mode = env.metadata.get("autoreset_mode")
    # Unless a wrapper states its own. Gymnasium 1.3 shares the metadata between all vector envs of one env class.
    if mode is None or env.metadata is env.unwrapped.metadata:
        mode = getattr(env.unwrapped, "autoreset_mode", mode)
    if mode is None:
        raise OptionError(
            f'{type(env.unwrapped).__name__} does not say when it resets a slot. Set metadata["autoreset_mode"] '
            "to NEXT_STEP, SAME_STEP or DISABLED, of gymnasium.vector.AutoresetMode."
        )
    return AutoresetMode(mode)


def _payer_of(env: VectorEnv) -> Any:
    """The layer whose rewards make an episode's return: where the user records them, or else before they are normalised.

    RecordEpisodeStatistics only marks the place. It starts all its counts anew when one slot is reset, and misses our cuts.
    """
    inside_out = layers(env)[::-1]
    recording = [layer for layer in inside_out if isinstance(layer, RecordEpisodeStatistics)]
    unscaled = [layer.env for layer in inside_out if isinstance(layer, NormalizeReward)]
    return [*recording, *unscaled, env][0]


def _finish_autoresets(core: Any) -> None:
    """Without shared memory, a worker whose episode has ended spends its next step on a reset, even after a ``reset``."""
    if isinstance(core, AsyncVectorEnv) and not core.shared_memory:
        successes = [True] * core.num_envs
        for slot in np.flatnonzero(_just_ended.pop(core, ())):
            core.parent_pipes[slot].send(("step", None))
            successes[slot] = core.parent_pipes[slot].recv()[1]
        core._raise_if_errors(successes)


def _require_all(indices: Any) -> None:
    if indices is not None:
        raise OptionError("A vector env is changed and called as a whole, so leave out indices.")
