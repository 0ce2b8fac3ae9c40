"""A model at rest: its policy, ``predict``, saving and loading. ``training.py`` adds the training."""

import inspect
import io
import os
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium.vector import VectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_hybrid_grpo import migrations, text_spaces
from sb3_hybrid_grpo.buffer import GroupRolloutBuffer
from sb3_hybrid_grpo.collect.base import Host
from sb3_hybrid_grpo.common.files import atomic_write
from sb3_hybrid_grpo.common.notices import Notices
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.common.tokens import without_tokens
from sb3_hybrid_grpo.export import export
from sb3_hybrid_grpo.learners.action_units import start_in_range
from sb3_hybrid_grpo.learners.guards import limit_std
from sb3_hybrid_grpo.learners.soap import keep_adam
from sb3_hybrid_grpo.learners.threads import limited_threads
from sb3_hybrid_grpo.maths.adaptive_rate import FIRST_SHARE
from sb3_hybrid_grpo.model.adapters import describe_adapters, rebuild_adapters, train_adapters
from sb3_hybrid_grpo.model.controlled import Controlled
from sb3_hybrid_grpo.model.holder import CollectorHolder
from sb3_hybrid_grpo.model.policy_choice import (
    device_for,
    policy_named,
    require_flat,
    require_partners,
    twin_of_maskable,
)
from sb3_hybrid_grpo.model.storage import FORMAT_VERSION, prepare_load, read_header, unpickled
from sb3_hybrid_grpo.options import OPTIONS, AnyOptions, attribute_of, defaults_of, parse_options
from sb3_hybrid_grpo.plan.plan import Plan
from sb3_hybrid_grpo.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, predicting, with_scaling
from sb3_hybrid_grpo.run.budget import Budget
from sb3_hybrid_grpo.run.run import Run
from sb3_hybrid_grpo.run.users_code import LeftOut
from sb3_hybrid_grpo.scaling import mark_of, parts_to_scale
from sb3_hybrid_grpo.state import State
from sb3_hybrid_grpo.vec.batched import as_batched
from sb3_hybrid_grpo.vec.masked_play import PLAYED_ENV, mask_arguments

Self = TypeVar("Self", bound="Model")

PPO_ARGUMENTS = set(inspect.signature(PPO.__init__).parameters)


class Model(Controlled[AnyOptions]):
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    policy: Any
    rollout_buffer: GroupRolloutBuffer  # type: ignore[assignment]
    use_masking: bool | None
    #: The real timesteps, plus every branch step.
    num_simulator_steps: int

    def __init__(self, arguments: dict[str, Any]) -> None:
        """:param arguments: the ``locals()`` of the public constructor"""
        known = defaults_of(type(self))
        given = {name: value for name, value in arguments.items() if name in known} | arguments["unknown"]
        options = parse_options(type(self).__name__, given, known)
        policy, env = policy_named(arguments["policy"], self.policy_aliases), arguments["env"]
        env = as_batched(maybe_make_env(env, options["verbose"]))
        own_spaces = text_spaces.is_text(getattr(env, "action_space", None))
        require_flat(space := getattr(env, "observation_space", None))
        device = device_for(arguments["device"], policy, space, options["policy_kwargs"])
        # PPO would judge the size of a rollout by n_steps alone, which here is only a part of it.
        for_ppo: dict[str, Any] = {name: options[name] for name in options.keys() & PPO_ARGUMENTS} | {
            "n_steps": 2,
            "batch_size": 2,
        }
        super().__init__(policy, None if own_spaces else env, device=device, _init_setup_model=False, **for_ppo)  # type: ignore[arg-type]
        if own_spaces:  # which PPO would refuse
            self.env = self._wrap_env(env, self.verbose)
            self.observation_space, self.action_space, self.n_envs = env.observation_space, env.action_space, self.env.num_envs
        vars(self).update({attribute_of(name): value for name, value in options.items()})
        self.num_simulator_steps = 0
        self._n_rollouts, self._seconds_trained, self._rate_share = 0, 0.0, FIRST_SHARE
        self._this_call_remaining = 1.0  # see ``Progress``
        self._n_calls = 0  # of learn, since the counters were reset
        self._was_loaded = False
        self._adapters: list[dict[str, Any]] = []
        vars(self)["_state"] = {}  # in the form in which ``load`` sets it
        self._mark: list[float] | None = None  # of the weights as they were made, or as a run left them; empty during one
        if arguments["_init_setup_model"]:
            self._setup_model()

    # Set-up

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> Any:
        return PPO._wrap_env(as_batched(env), verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        # `load` skips the constructor's arguments, so everything is checked and derived here.
        self._holder, self._notices = CollectorHolder(), Notices()
        self._run: Run | None = None
        self._seen: Any = None  # the observations of the last batch
        self._branch_seconds = 0.0
        self._controlled_env: Any = None
        self._announced: Plan | None = None
        self._read_state()
        require_partners(self.policy_class, self.action_space)
        if (twin := twin_of_maskable(self.policy_class)) is not None:
            self.policy_class, self.use_masking = twin, self.use_masking is not False
        # Only the policy gets to see a token, so nothing that is saved or compared can hold one.
        with_tokens, self.policy_kwargs = self.policy_kwargs or {}, without_tokens(self.policy_kwargs or {})
        self.rollout_buffer_kwargs = self.rollout_buffer_kwargs or {}
        self._take_controller()
        self._set_first_plan()
        self._build_policy(with_tokens)
        if self._controller is not None and not isinstance(self._controller, LeftOut):
            self._control  # noqa: B018  # Refuse wrong names at once.
        if self._mark is None:
            self._mark = mark_of(self.policy)
        if self.num_timesteps:
            self._draw_new_seed()

    def _read_state(self) -> None:
        """From the plain form in which it was saved."""
        migrations.upgrade_state(vars(self))
        self._state = State.from_saved(vars(self)["_state"])
        vars(self)["_made_control"] = None  # It reads the state that it was made with.

    def _build_policy(self, policy_kwargs: dict[str, Any]) -> None:
        # Only for now: these get saved, and a class made at run time could only be pickled whole.
        policy_class, (observation_space, action_space) = with_scaling(self.policy_class), self._policy_spaces()
        is_correction = self._controller is not None
        for_now = {
            "policy_class": MlpPolicy if is_correction and policy_class in self.policy_aliases.values() else policy_class,
            "observation_space": observation_space,
            "action_space": action_space,
            "rollout_buffer_class": self.rollout_buffer_class or GroupRolloutBuffer,
        }
        clips = {name: vars(self)[name] for name in ("clip_range", "clip_range_vf")}  # PPO wraps them, which is no new choice.
        with limited_threads(), overridden(self, policy_kwargs=policy_kwargs, **for_now, **clips):
            super()._setup_model()
        if self._plan.options.scale_observations:
            self.policy.scale_parts(parts_to_scale(self.policy, None if is_correction else self._vec_normalize_env))
        if self._estimator.uses_action_range:
            start_in_range(self.policy, with_std="log_std_init" not in policy_kwargs)
            if "log_std_init" not in policy_kwargs:
                limit_std(self.policy)
        self.policy = rebuild_adapters(self.policy, self._adapters)
        train_adapters(self.policy, self._estimator.has_critic)
        self._prepare_policy()

    @property
    def _budget(self) -> Budget | None:
        return None if self._run is None else self._run.budget

    def _host(self) -> Host:
        """With no lambdas, since a pickle of the model holds it."""
        return Host(*[partial(getattr, self, name) for name in ("policy", "_rng", "num_timesteps", "_estimator")])

    def _maybe_recommend_cpu(self, mlp_class_name: str = "MlpPolicy") -> None:
        # SB3 knows its MLP by the name of the class, and ours has another.
        super()._maybe_recommend_cpu(mlp_class_name)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        # With no seed it follows torch's generator, without drawing from it, as PPO follows the global ones.
        self._entropy = zlib.crc32(th.get_rng_state().numpy().tobytes()) if seed is None else seed
        # The count keeps a model that was loaded from replaying the random numbers that it has had.
        self._rng = np.random.default_rng([self._entropy, self._n_rollouts])

    def _draw_new_seed(self) -> None:
        """For a model that has trained, whose own seed would bring its first episodes again."""
        if self.seed is not None:
            self.set_random_seed(int(np.random.default_rng([self.seed, self.num_timesteps]).integers(2**31)))

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        had_env = self.env is not None
        super().set_env(env, force_reset or isinstance(env, VectorEnv))  # Wrapping one resets it.
        if had_env:  # Its steps may not be the new one's.
            self._state.replay_buffer = {}
            self._state.control.pop("progress", None)
        assert self.env is not None
        self.action_space = self.env.action_space  # An equal space may hold another max_new_tokens.
        self.policy.action_space = self._policy_spaces()[1]
        self._replan(env=self._env_facts())

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """As ``PPO.predict``. With a controller, pass back the ``state`` that it returns, which holds the memory.

        :param action_masks: what ``env.action_masks()`` gives, or a row of that for each observation
        """
        if action_masks is None and self.use_masking:
            if (played := PLAYED_ENV.get()) is not None:
                action_masks = mask_arguments(self, played)["action_masks"]
            else:
                self._notices.warn(
                    "This model was trained with action masks, but predict got none, so it may choose illegal actions. "
                    "Pass action_masks=, or use sb3-contrib's maskable evaluate_policy."
                )
        if self._controller is not None:
            return self._predict_in_loop(observation, state, episode_start, deterministic, action_masks)
        with predicting(self.policy, observation, action_masks):
            return super().predict(observation, state, episode_start, deterministic)

    # Saving and loading

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy has no part in a run, no states of the env and no open logs."""
        (holder := CollectorHolder()).must_reset = self._holder.must_reset
        derived = dict.fromkeys(("_run", "_made_control", "_corrector", "_controlled_env"))
        return vars(self) | derived | {"_holder": holder, "_logger": Logger(None, []), "_custom_logger": False}

    def _excluded_save_params(self) -> list[str]:
        derived = ["lr_schedule", "_plan", "_planned_from", "_estimator", "_announced", "_rng", "_entropy", "_was_loaded"]
        while_learning = ["_holder", "_run", "_seen", "_branch_seconds", "_notices", *["_last_obs"] * self._holder.must_reset]
        of_controller = ["_made_control", "_corrector", "_controlled_env", "_calls_without_state"]
        return [*super()._excluded_save_params(), *derived, *while_learning, *of_controller, "_cloned_states"]

    def save(
        self, path: str | Path | io.BufferedIOBase, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save, as ``PPO.save`` does. If it fails, an earlier file at ``path`` stays whole."""
        train_adapters(self.policy, self._estimator.has_critic)
        if self._budget is not None:
            self._seconds_trained = self._budget.seconds
        self.format_version, self.algorithm, self._adapters = FORMAT_VERSION, self._name, describe_adapters(self.policy)
        if self._state.wrapping is None or self._run is not None:
            self._state.wrapping = self._wrapping()
        plain = {"_mark": self._mark or mark_of(self.policy), "_state": self._state.as_saved()}
        with overridden(self, **plain, **self._plan_as_saved()), ExitStack() as stack:
            if isinstance(path, str | os.PathLike):
                path = stack.enter_context(atomic_write(Path(path) if Path(path).suffix else Path(f"{path}.zip")))
            super().save(path, exclude, include)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the deterministic policy as a file that takes the env's own observations, and runs without this package.

        :param path: ends in ``.onnx``, ``.c`` or ``.py``. If the model is refused, an earlier file there stays whole.
        """
        export(self, path)

    @classmethod
    def load(
        cls: type[Self],
        path: str | Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Load, as ``PPO.load`` does. Keyword arguments replace saved options, and are checked like the constructor's.

        The file may come from PPO or from any algorithm of this package. From another algorithm it takes the policy,
        the step counters and ``gamma``; the other options start from this algorithm's defaults.

        A file holds no Hugging Face token. Without a login or ``HF_TOKEN``, pass ``token=`` for a private base model.
        """
        header = read_header(path)
        loading = prepare_load(cls, header, kwargs, custom_objects or {})
        network = (
            unpickled(header, name, loading.custom_objects) for name in ("policy_class", "observation_space", "policy_kwargs")
        )
        device = device_for(device, *network)
        force_reset |= isinstance(env, VectorEnv)
        model = super().load(path, env, device, loading.custom_objects, print_system_info, force_reset, **loading.attributes)
        model._drop_what_does_not_apply(header)
        model._was_loaded = True
        return model

    def _drop_what_does_not_apply(self, header: dict[str, Any]) -> None:
        """Of another algorithm's file: the optimizer's memory of another loss, and options that this one does not have."""
        self._estimator.adopt(self.policy, header)
        if header.get("algorithm") == self._name:
            if header.get("learn_from") == getattr(self, "learn_from", None):
                keep_adam(self.policy)
            return
        optimizer = self.policy.optimizer
        optimizer.state.clear()
        for group in optimizer.param_groups:
            group.update(optimizer.defaults)
        for name in OPTIONS.keys() - defaults_of(type(self)).keys():
            vars(self).pop(name, None)
