"""From what a script for PPO or its relatives names to the policy class and the device that are used here."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_hybrid_grpo import text_spaces
from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

# sb3-contrib's classes go by their names, so that it need not be installed.
MASKABLE = {
    "MaskableActorCriticPolicy": MlpPolicy,
    "MaskableActorCriticCnnPolicy": CnnPolicy,
    "MaskableMultiInputActorCriticPolicy": MultiInputPolicy,
}
# The weights of an actor's or a critic's hidden layers, from which an MLP is left to a GPU.
LARGE_NETWORK = 1_000_000


def _ancestry(policy: Any) -> set[str]:
    return {cls.__name__ for cls in getattr(policy, "__mro__", ()) if cls.__module__.startswith("sb3_contrib")}


def policy_named(policy: Any, aliases: Mapping[str, type]) -> Any:
    if policy == text_spaces.POLICY:
        from sb3_hybrid_grpo.text import CausalLMPolicy  # It takes seconds to import, and is optional.

        return CausalLMPolicy
    unknown = isinstance(policy, str) and policy not in aliases
    if (unknown and "lstm" in policy.lower()) or "RecurrentActorCriticPolicy" in _ancestry(policy):
        raise OptionError(
            "There are no recurrent policies here. For a memory of the last steps, use frame stacking: wrap the env in "
            "Gymnasium's FrameStackObservation or SB3's VecFrameStack, and take the policy without Lstm."
        )
    if unknown:
        raise OptionError(f"There is no policy {policy!r}.{config.nearest(policy, [*aliases, text_spaces.POLICY])}")
    return policy


def require_partners(policy: type, action_space: spaces.Space) -> None:
    if text_spaces.is_text(action_space) != hasattr(policy, "recipes"):
        raise OptionError(f'A TextEnv and the policy "{text_spaces.POLICY}" go only with each other.')


def twin_of_maskable(policy: type) -> type | None:
    """Our policy with the layers of one of MaskablePPO's. None for any other class."""
    if not (names := _ancestry(policy) & MASKABLE.keys()):
        return None
    if policy.__name__ not in names:
        raise OptionError(
            f"{policy.__name__} builds on sb3-contrib's maskable policy. Derive it from SB3's ActorCriticPolicy instead, "
            "and pass use_masking=True: masks then act on the logits that its action_net returns."
        )
    return MASKABLE[policy.__name__]


def require_flat(space: Any) -> None:
    parts = space.values() if isinstance(space, spaces.Dict) else ()
    if isinstance(space, spaces.Tuple) or any(isinstance(part, spaces.Tuple | spaces.Dict) for part in parts):
        raise OptionError(
            f"SB3's policies take no Tuple and no nested Dict as observations, and the env has {space}. "
            'Wrap it in gymnasium.wrappers.FlattenObservation, and use "MlpPolicy".'
        )


def device_for(device: th.device | str, policy: Any, space: Any, policy_kwargs: Mapping[str, Any] | None) -> th.device | str:
    """For the stock MLP "auto" is the CPU, since the fused learner runs nowhere else."""
    arguments = policy_kwargs or {}
    stock = policy == "MlpPolicy" or (twin_of_maskable(policy) or policy) in (MlpPolicy, ActorCriticPolicy)
    if device != "auto" or not stock or arguments.get("features_extractor_class", FlattenExtractor) is not FlattenExtractor:
        return device
    layers = arguments.get("net_arch") or [64, 64]
    layers = layers[0] if isinstance(layers, list) and isinstance(layers[0], dict) else layers  # as before SB3 1.8
    inputs = math.prod(getattr(space, "shape", None) or ())
    networks = layers.values() if isinstance(layers, dict) else [layers]
    large = any(sum(map(math.prod, pairwise([inputs, *widths]))) >= LARGE_NETWORK for widths in networks)
    return device if large else "cpu"
