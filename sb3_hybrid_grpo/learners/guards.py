"""What keeps learning within bounds: σ, and the undoing of an update that diverges."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_hybrid_grpo.errors import DivergenceError
from sb3_hybrid_grpo.learners.action_units import has_stock_outputs, parameter_units, range_of
from sb3_hybrid_grpo.maths.action_range import action_range

# Saturated networks give finite losses for ever, so an update that moves a weight this far counts as diverged too.
MAX_WEIGHT_CHANGE = 100.0
# Beyond this, σ² leaves the range of float32.
MAX_LOG_STD = 40.0
# With logits this far either side of 0, the lesser action is still drawn once in 3,000 times.
MAX_LOGIT = 4.0


def output_limits(policy: ActorCriticPolicy) -> tuple[np.ndarray, np.ndarray] | None:
    """Where the actor's outputs stop making a difference. None if the policy gives them a meaning of its own."""
    if not has_stock_outputs(policy):
        return None
    actions = range_of(policy)
    if actions is not None:
        return actions.low, actions.high
    return np.float32([-MAX_LOGIT]), np.float32([MAX_LOGIT])  # type: ignore[return-value, arg-type]


def _log_std_at(policy: ActorCriticPolicy, share: float) -> th.Tensor | None:
    """For a σ of this share of half the range of the actions. None if the policy has no plain σ."""
    log_std, space = getattr(policy, "log_std", None), policy.action_space
    if not isinstance(space, spaces.Box) or not isinstance(log_std, th.nn.Parameter) or policy.use_sde:
        return None
    radius = action_range(space.low, space.high).radius.astype(np.float64)
    return th.as_tensor(np.log(share * radius), dtype=log_std.dtype, device=log_std.device)


def limit_std(policy: ActorCriticPolicy, allowed: th.Tensor | None = None, share: float = 1.0) -> None:
    """Lower σ to a share of half the range of the actions, or to the ``allowed`` log σ if that is more."""
    if (limit := _log_std_at(policy, share)) is not None:
        policy.log_std.detach().clamp_(max=limit if allowed is None else th.maximum(limit, allowed))


def move_std(policy: ActorCriticPolicy, share: float, new_share: float) -> None:
    """From the one share to the other. A σ that is elsewhere has been put there by the user."""
    old, new = _log_std_at(policy, share), _log_std_at(policy, new_share)
    if old is not None and new is not None:
        policy.log_std.detach().copy_(th.where(policy.log_std == old, new, policy.log_std))


@contextmanager
def std_within_range(policy: ActorCriticPolicy) -> Iterator[None]:
    """Keep an update from raising σ beyond the actions, where it changes only the entropy and the bonus would never stop."""
    log_std = getattr(policy, "log_std", None)
    before = log_std.detach().clone() if isinstance(log_std, th.Tensor) else None
    yield
    # A σ that has blown up is left for the check on divergence.
    if log_std is not None and log_std.detach().max() < MAX_LOG_STD:
        limit_std(policy, before)


@contextmanager
def undone_on_divergence(policy: ActorCriticPolicy, learning_rate: float) -> Iterator[None]:
    """Turn a ``FloatingPointError`` or absurd weights into a ``DivergenceError``, with the earlier weights back in place."""
    trained = [parameter.detach() for parameter in policy.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("Every parameter of the policy is frozen, so there is nothing to train.")
    before = th.nn.utils.parameters_to_vector(trained)

    def blown_up() -> bool:
        moved = (th.nn.utils.parameters_to_vector(trained) - before).abs()
        log_std = getattr(policy, "log_std", None)
        if not moved.max().isfinite() or (isinstance(log_std, th.Tensor) and log_std.detach().abs().max() > MAX_LOG_STD):
            return True
        if moved.max() < MAX_WEIGHT_CHANGE:
            return False
        # The value head is in the units of the returns, and may rightly move any distance.
        head = {parameter.data_ptr() for parameter in policy.value_net.parameters()}
        actions = range_of(policy)
        units = {each.data_ptr(): unit for each, unit in parameter_units(policy, actions and actions.unit).items()}
        return any(
            (part.view_as(parameter) / units.get(parameter.data_ptr(), 1)).max() > MAX_WEIGHT_CHANGE
            for parameter, part in zip(trained, moved.split([each.numel() for each in trained]), strict=True)
            if parameter.data_ptr() not in head
        )

    cause = None
    try:
        with np.errstate(all="ignore"):
            yield
        if not blown_up():
            return
    except (FloatingPointError, ValueError, RuntimeError) as error:
        # torch raises a ValueError on NaN in a distribution, and a RuntimeError on a step beyond float32.
        if not (isinstance(error, FloatingPointError) or learning_rate > MAX_WEIGHT_CHANGE or blown_up()):
            raise
        cause = error
    for parameter, earlier in zip(trained, before.split([each.numel() for each in trained]), strict=True):
        parameter.copy_(earlier.view_as(parameter))
    policy.optimizer.state.clear()
    raise DivergenceError(
        f"Training diverged at a learning rate of {learning_rate:g}; try a lower one. "
        "The policy keeps its last finite weights, from before this update."
    ) from cause
