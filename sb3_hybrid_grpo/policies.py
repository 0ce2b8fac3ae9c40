"""SB3's actor-critic policies, with observation scaling inside, so that ``predict`` and exports need no wrapper."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, BasePolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_hybrid_grpo import text_spaces
from sb3_hybrid_grpo.maths.action_range import action_range
from sb3_hybrid_grpo.scaling import ObservationScaler, parts
from sb3_hybrid_grpo.vec.masks import Layout, masking
from sb3_hybrid_grpo.vec.observations import count

# tanh never reaches 1.
MAX_SQUASHED = 0.99


class ScalingPolicy(BasePolicy):
    """Scales observations, and honours the ``start`` of discrete spaces.

    It comes after ``ActorCriticPolicy`` among the bases, where all of that class's routes to the features pass through it.
    The scaling is part of the weights: loading a state dict brings it along, or removes it if the dict is PPO's.
    """

    scaler: ObservationScaler | None
    #: Whether its last inputs are added to its logits, as a correction's bonus for the controller's action is.
    has_bonuses = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.scaler = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A class that ``with_scaling`` made has no name to be found by."""
        if (base := vars(type(self)).get("_made_from")) is None:
            return super().__reduce_ex__(protocol)
        return _blank_twin, (base,), self.__getstate__()

    def scale_parts(self, indices: Collection[int]) -> None:
        """Start to scale these parts of the observation space, and no others."""
        self.scaler = ObservationScaler(self.observation_space, indices).to(self.device) if indices else None
        for name in ("features_extractor", "pi_features_extractor", "vf_features_extractor") if indices else ():
            extractor = getattr(self, name, None)
            if extractor is not None and not any(map(scales_its_inputs, extractor.modules())):
                extractor.forward = _ScaledForward(self, extractor)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        stem = f"{prefix}scaler.boxes."
        saved = sorted({int(key.removeprefix(stem).split(".")[0]) for key in state_dict if key.startswith(stem)})
        current = [int(name) for name in self.scaler.boxes] if self.scaler else []
        # A partial dict without the actor says nothing about what the actor's inputs should be.
        if saved != current and (saved or any(key.startswith(f"{prefix}action_net.") for key in state_dict)):
            self.scale_parts(saved)
        if isinstance(self.action_space, spaces.MultiBinary):
            for key in state_dict.keys() & {f"{prefix}action_net.weight", f"{prefix}action_net.bias"}:
                if len(pairs := state_dict[key]) == 2 * self.action_space.n:  # MaskablePPO has a logit for 0 and one for 1.
                    state_dict[key] = pairs[1::2] - pairs[::2]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> th.Tensor:
        obs = _counted_from_zero(obs, self.observation_space)
        # One that the user has put in since does not scale by itself.
        if self.scaler is not None and not any(map(scales_its_inputs, features_extractor.modules())):
            obs = self.scaler(obs)
        return super().extract_features(obs, features_extractor)

    def predict(
        self, observation: Any, *args: Any, action_masks: Any = None, **kwargs: Any
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        with predicting(self, observation, action_masks):
            actions, state = super().predict(observation, *args, **kwargs)
        if np.any(start := start_of(self.action_space)):
            actions += start
        return actions, state


class _ScaledForward:
    """A features extractor's ``forward``, behind the policy's scaling, so that an export of the layers holds that too."""

    def __init__(self, policy: ScalingPolicy, extractor: nn.Module) -> None:
        self.policy, self.extractor = policy, extractor

    def __call__(self, observations: PyTorchObs, *args: Any, **kwargs: Any) -> Any:
        scaled = observations if self.policy.scaler is None else self.policy.scaler(observations)
        return type(self.extractor).forward(self.extractor, scaled, *args, **kwargs)


def scales_its_inputs(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), _ScaledForward)


class MlpPolicy(ActorCriticPolicy, ScalingPolicy):  # type: ignore[misc]
    """SB3's ``ActorCriticPolicy``, with observation scaling."""


class CnnPolicy(ActorCriticCnnPolicy, ScalingPolicy):  # type: ignore[misc]
    """SB3's ``ActorCriticCnnPolicy``, with observation scaling."""


class MultiInputPolicy(MultiInputActorCriticPolicy, ScalingPolicy):  # type: ignore[misc]
    """SB3's ``MultiInputActorCriticPolicy``, with observation scaling."""


@cache
def with_scaling(policy_class: type[BasePolicy]) -> type[BasePolicy]:
    """Our twin of one of SB3's policy classes, or of a user's."""
    twins = {ActorCriticPolicy: MlpPolicy, ActorCriticCnnPolicy: CnnPolicy, MultiInputActorCriticPolicy: MultiInputPolicy}
    if issubclass(policy_class, ScalingPolicy):
        return policy_class
    return twins.get(policy_class) or type(policy_class.__name__, (policy_class, ScalingPolicy), {"_made_from": policy_class})  # type: ignore[arg-type]


def predicting(policy: Any, observation: Any, action_masks: Any) -> AbstractContextManager[None]:
    """In here the policy obeys the masks that a user has passed to ``predict``."""
    if action_masks is None:
        return nullcontext()
    rows = count(policy.obs_to_tensor(observation)[0])
    return masking(policy, Layout(policy.action_space).checked(action_masks, rows, lambda: "The caller of predict"))


def with_bonuses(policy: Any, observations: Any) -> AbstractContextManager[Any]:
    """In here a policy that ``has_bonuses`` adds them."""
    if not getattr(policy, "has_bonuses", False):
        return nullcontext()
    bonuses = th.as_tensor(observations[:, -policy.action_net.out_features :], device=policy.device)
    return policy.action_net.register_forward_hook(lambda _, __, logits: logits + bonuses)


def _blank_twin(policy_class: type[BasePolicy]) -> BasePolicy:
    return object.__new__(with_scaling(policy_class))


def start_of(space: spaces.Space) -> Any:
    """The first value of a discrete space, from which SB3's networks count."""
    return getattr(space, "start", 0)


def _counted_from_zero(obs: Any, space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _counted_from_zero(part, space[key]) for key, part in obs.items()}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start):
        return obs - th.as_tensor(space.start, device=obs.device)
    return obs


def env_actions(policy: BasePolicy, actions: np.ndarray) -> np.ndarray:
    """What the env gets for a batch of actions as the policy drew them."""
    space = policy.action_space
    actions = actions.reshape(-1, *(space.shape or ()))
    if actions.dtype == object:
        return actions
    return policy.unscale_action(actions) if policy.squash_output and isinstance(space, spaces.Box) else within(space, actions)


def policy_actions(policy: BasePolicy, actions: np.ndarray) -> np.ndarray:
    """Undo ``env_actions``. Shape (rows, action_dim)."""
    space = policy.action_space
    if policy.squash_output and isinstance(space, spaces.Box):
        actions = policy.scale_action(actions).clip(-MAX_SQUASHED, MAX_SQUASHED)
    dtype = np.float32 if isinstance(space, spaces.Box | spaces.MultiBinary) else np.int64
    return (actions - start_of(space)).astype(dtype).reshape(len(actions), -1)


def within(space: spaces.Space, actions: np.ndarray) -> np.ndarray:
    if isinstance(space, spaces.Box):
        return np.minimum(np.maximum(actions, space.low), space.high)
    return actions + start_of(space)


def random_actions(space: spaces.Space, count: int, rng: np.random.Generator) -> np.ndarray:
    """Of the types that ``env_actions`` gives, and of a size that a new policy might choose."""
    shape = (count, *(space.shape or ()))
    if isinstance(space, spaces.Box):
        center, unit, *_ = action_range(space.low, space.high)
        return within(space, (center + unit * rng.uniform(-1, 1, (count, len(unit)))).astype(np.float32).reshape(shape))
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(2, size=shape).astype(np.float32)
    return within(space, rng.integers(space.n if isinstance(space, spaces.Discrete) else space.nvec, size=shape))  # type: ignore[attr-defined]


def renew_noise(policy: Any, starts: np.ndarray) -> None:
    """New gSDE noise for the envs that begin an episode. The others keep theirs."""
    if starts.any():
        distribution = next(each.action_dist for each in policy.modules() if hasattr(each, "action_dist"))
        old: Any = getattr(distribution, "exploration_matrices", ())
        (policy if hasattr(policy, "reset_noise") else policy.actor).reset_noise(len(starts))
        if len(old) == len(starts):
            chosen = th.as_tensor(starts, dtype=th.bool, device=policy.device)[:, None, None]
            distribution.exploration_matrices = th.where(chosen, distribution.exploration_matrices, old).detach()


def takes_vectors(policy: Any) -> bool:
    """Whether it is given no picture and no text."""
    observed = parts(policy.observation_space).values()
    return not text_spaces.is_text(policy.action_space) and not any(map(is_image_space, observed))


def dropout_layers(policy: nn.Module) -> list[Any]:
    return [module for module in policy.modules() if isinstance(module, nn.modules.dropout._DropoutNd)]


def critic_parameters(policy: ActorCriticPolicy) -> list[nn.Parameter]:
    """The parameters that only the critic uses. A shared features extractor belongs to the actor."""
    modules = [policy.value_net, getattr(getattr(policy, "mlp_extractor", None), "value_net", None)]
    if not getattr(policy, "share_features_extractor", True):
        modules.append(policy.vf_features_extractor)
    return [parameter for module in modules if isinstance(module, nn.Module) for parameter in module.parameters()]


def policy_for(observation_space: spaces.Space) -> str:
    """The name of the stock policy that suits a space."""
    if text_spaces.is_text(observation_space):
        return text_spaces.POLICY
    if isinstance(observation_space, spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(observation_space) and not is_tiny_image(observation_space) else "MlpPolicy"


def is_tiny_image(space: Any) -> bool:
    """Too small for SB3's convolutions, as MiniGrid's are."""
    return is_image_space(space) and sorted(space.shape)[1] < 36
