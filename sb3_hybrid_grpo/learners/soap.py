"""SOAP (https://arxiv.org/abs/2409.11321): Adam, in the eigenvectors of each weight matrix's gradient covariances.

The gradients of a small network's weights are strongly correlated, which Adam's one scale for each weight cannot undo.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch as th

# The weight of earlier gradients in the covariances, and the steps between new eigenvectors.
DECAY, REFRESH = 0.95, 50
# A longer side of a matrix is not rotated: its eigenvectors would cost more than they gain.
MAX_SIDE = 400
# In learning rates. New eigenvectors can turn the momentum into a direction whose second moment is still nearly 0.
MAX_UPDATE = 50.0


class Rotation:
    """Takes one parameter's gradient into its eigenvectors, and its step back out. Vectors pass as they are.

    :param state: the optimizer's for that parameter, where the covariances and eigenvectors are kept
    :param view: turns a tensor into the kind of array that the methods get, with the same memory
    """

    def __init__(self, parameter: th.Tensor, state: dict[str, Any], view: Callable[[th.Tensor], Any]) -> None:
        self.sides = []
        for side, size in enumerate(parameter.shape if parameter.ndim == 2 else ()):
            if 1 < size <= MAX_SIDE:
                if f"basis{side}" not in state:
                    state[f"covariance{side}"] = parameter.new_zeros(size, size)
                    state[f"basis{side}"] = th.eye(size, dtype=parameter.dtype, device=parameter.device)
                self.sides.append((side, view(state[f"covariance{side}"]), view(state[f"basis{side}"])))

    def into(self, matrix: Any) -> Any:
        for side, _, basis in self.sides:
            matrix = matrix @ basis if side else basis.T @ matrix
        return matrix

    def back(self, matrix: Any) -> Any:
        for side, _, basis in self.sides:
            matrix = matrix @ basis.T if side else basis @ matrix
        return matrix

    def observe(self, gradient: Any, momentum: Any, step: int) -> None:
        """:param momentum: Adam's, which is turned along with the eigenvectors
        :param step: counted from 1
        """
        # Every other gradient tells as much, at half the cost. No gradient is rotated by eigenvectors of its own:
        # most of it would come out as rounding errors, which Adam would magnify.
        if step % 2:
            for side, covariance, _ in self.sides:
                covariance *= DECAY
                covariance += gradient.T @ gradient if side else gradient @ gradient.T
        elif self.sides and step % REFRESH == 2:
            plain = self.back(momentum)
            for _, covariance, basis in self.sides:
                _as_tensor(basis).copy_(_eigenvectors(_as_tensor(covariance)))
            momentum[...] = self.into(plain)


def _as_tensor(array: Any) -> th.Tensor:
    """With the same memory. ``th.as_tensor`` would copy it to torch's default device."""
    return array if isinstance(array, th.Tensor) else th.from_numpy(array)


def _eigenvectors(covariance: th.Tensor) -> th.Tensor:
    scaled = covariance.cpu().double()
    scaled = scaled / (scaled.trace() + 1e-30)
    if not scaled.sum().isfinite():
        raise FloatingPointError("A gradient is not finite")
    # The ramp decides the directions that no gradient has reached, which rounding errors would otherwise.
    scaled.diagonal().add_(th.linspace(0, 1e-5, len(scaled), device="cpu"))
    return th.linalg.eigh(scaled).eigenvectors


def soap_step(
    gradient: Any,
    moments: tuple[Any, Any],
    rates: Any,
    step: int,
    betas: tuple[float, float],
    eps: float,
    rotations: Sequence[tuple[Rotation, Callable[[Any], Any]]],
) -> Any:
    """What to take from the weights, for arrays or tensors. It writes to the gradient and to the moments.

    :param rotations: each with the view of its matrix. With none, this is Adam.
    """
    (beta1, beta2), (mean, square) = betas, moments
    for rotation, view in rotations:
        rotation.observe(part := view(gradient), view(mean), step)
        part[...] = rotation.into(part)
    mean *= beta1
    mean += (1 - beta1) * gradient
    square *= beta2
    square += (1 - beta2) * gradient * gradient
    correction = math.sqrt(1 - beta2**step)
    direction, limit = mean / (square**0.5 + eps * correction), MAX_UPDATE * (1 - beta1**step) / correction
    for rotation, view in rotations:
        part = view(direction)
        part[...] = rotation.back(part.clip(-limit, limit))
    return correction / (1 - beta1**step) * (direction * rates)


class SOAP(th.optim.Adam):
    """Its state extends Adam's, so each of the two opens what the other saved."""

    def __init__(self, params: Iterable[Any], lr: float, betas: tuple[float, float] = (0.9, 0.99), eps: float = 1e-8) -> None:
        super().__init__(params, lr, betas, eps)

    @th.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._move(parameter, group["lr"], group["betas"], group["eps"])

    def _move(self, parameter: Any, rate: float, betas: tuple[float, float], eps: float) -> None:
        state = adam_state(self, parameter)
        step, moments = int(state["step"].add_(1)), (state["exp_avg"], state["exp_avg_sq"])
        rotations = [(Rotation(parameter, state, _as_tensor), _as_tensor)]
        parameter -= soap_step(parameter.grad.clone(), moments, rate, step, betas, eps, rotations)


def is_sb3s_adam(optimizer: th.optim.Optimizer) -> bool:
    """Whether it is the optimizer that a policy gets when nobody has chosen one."""
    first, *others = optimizer.param_groups
    stock = th.optim.Adam(first["params"], first["lr"], eps=1e-5).defaults
    return type(optimizer) is th.optim.Adam and not others and all(first[name] == value for name, value in stock.items())


def keep_adam(policy: Any) -> None:
    """After a load: what Adam has trained goes on with Adam, whatever the default is now."""
    states = (optimizer := policy.optimizer).state.values()
    if type(optimizer) is SOAP and states and not any(state.keys() & {"basis0", "basis1"} for state in states):
        policy.optimizer = th.optim.Adam(optimizer.param_groups[0]["params"], eps=optimizer.param_groups[0]["eps"])
        policy.optimizer.load_state_dict(optimizer.state_dict())


def adam_state(optimizer: th.optim.Optimizer, parameter: th.Tensor) -> dict[str, Any]:
    """A parameter's state, made as Adam would at its first step."""
    state = optimizer.state[parameter]
    if not state:
        state.update(step=th.tensor(0.0, device="cpu"), exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
    return state
