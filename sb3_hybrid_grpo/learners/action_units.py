"""Learning alike in any units of action.

The actor's last layer and σ are in the env's units, as PPO's are, so all that reads the policy needs no conversion.
But they start, and take their gradient steps, as they would if the actions ran from −1 to 1.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_hybrid_grpo.maths.action_range import ActionRange, action_range


def has_stock_outputs(policy: ActorCriticPolicy) -> bool:
    """Whether the actor puts out plain means or logits. A policy class may give them a meaning of its own."""
    if type(policy.action_dist).__module__ != sb3.__name__ or policy.squash_output:
        return False
    return getattr(policy._get_action_dist_from_latent, "__func__", None) is ActorCriticPolicy._get_action_dist_from_latent


def range_of(policy: ActorCriticPolicy) -> ActionRange | None:
    """None unless the actor's outputs are the means of a Box."""
    space = policy.action_space
    return action_range(space.low, space.high) if isinstance(space, spaces.Box) and has_stock_outputs(policy) else None


def is_untrained(policy: ActorCriticPolicy) -> bool:
    """The actor's last bias starts at 0, or in the middle of the actions, and any training moves it."""
    bias = getattr(getattr(policy, "action_net", None), "bias", None)
    if bias is None:
        return False
    actions = range_of(policy)
    return not bias.any() or (actions is not None and np.array_equal(bias.numpy(force=True), actions.center))


def start_in_range(policy: ActorCriticPolicy, with_std: bool) -> None:
    """Stretch a new policy from ±1 to the env's actions. A last bias that its class has chosen is left alone."""
    actions, head = range_of(policy), getattr(policy, "action_net", None)
    if actions is None or type(head) is not nn.Linear or head.bias is None or (policy.ortho_init and head.bias.any()):
        return
    center, unit = (th.from_numpy(each).to(head.weight) for each in (actions.center, actions.unit))
    head.weight.detach().mul_(unit[:, None])
    head.bias.detach().mul_(unit).add_(center)
    if with_std:
        # gSDE can have one σ for all dimensions.
        policy.log_std.detach().add_(unit.log() if policy.log_std.shape[-1] == len(unit) else unit.log().mean())


def parameter_units(policy: ActorCriticPolicy, unit: np.ndarray | None) -> dict[nn.Parameter, th.Tensor]:
    """For each parameter that is in the actions' units, those of its rows. LoRA's second factor is such a one."""
    if unit is None or (unit == 1).all():
        return {}
    return {
        parameter: th.from_numpy(unit).to(parameter).reshape(-1, *[1] * (parameter.ndim - 1))
        for name, parameter in policy.action_net.named_parameters()
        if parameter.shape[:1] == unit.shape and "lora_A" not in name
    }


@contextmanager
def stepping_in(units: dict[nn.Parameter, th.Tensor]) -> Iterator[None]:
    """In here, after a backward pass, an optimizer sees these parameters and their gradients in standard units."""
    starts = []
    for parameter, unit in units.items():
        if parameter.grad is not None:
            parameter.grad.mul_(unit)
            starts.append((parameter.detach(), unit, parameter.detach().clone()))
            parameter.detach().div_(unit)
    try:
        yield
    finally:
        # By the change alone, so that a step of 0 leaves no rounding error.
        for weights, unit, start in starts:
            weights.copy_(start + (weights - start / unit) * unit)
