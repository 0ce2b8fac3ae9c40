"""Scaling of what goes into the networks, and of what the critic learns."""

import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_hybrid_grpo.maths.moments import Moments, compressed
from sb3_hybrid_grpo.migrations import upgrade_scaler
from sb3_hybrid_grpo.vec.observations import Observations

# The standard deviation of the features: wide enough that the first layer's tanh units bend within their range.
SPREAD = 2.0
# Beyond this many standard deviations, features grow only by their logarithm, and the statistics see no more of them.
MAX_STDS = 7.0
# A dimension that seldom leaves one value is scaled as if it did so in this share of the steps.
MIN_SHARE = 0.25
# A smaller standard deviation, or a smaller share of the mean, is that of a constant with rounding errors.
MIN_STD = 1e-6
# The range of features that are scaled by their bounds. Bounds that are further apart than MAX_SPAN are not tried, and
# those of which the first rollout covers less than MIN_COVERAGE are given up.
WIDTH, MAX_SPAN, MIN_COVERAGE = 12.0, 100.0, 1 / 8
# A new critic's values are worth at most about this many rewards.
GUESS_STEPS = 20


class BoxScaler(nn.Module):
    """Standardises each dimension of a Box by the rollouts so far. The Box's bounds often say little: see ``try_bounds``."""

    center: th.Tensor
    scale: th.Tensor
    limit: th.Tensor
    tail: th.Tensor
    spread: th.Tensor
    variance: th.Tensor
    rollouts: th.Tensor
    tries_bounds = False

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.register_buffer("center", th.zeros(space.shape))
        self.register_buffer("scale", th.ones(space.shape))
        self.register_buffer("limit", th.full(space.shape, th.inf))
        self.register_buffer("tail", th.ones(()))
        self.register_buffer("spread", th.tensor(SPREAD))
        self.register_buffer("variance", th.zeros(space.shape))
        self.register_buffer("rollouts", th.zeros(()))

    def try_bounds(self, space: spaces.Box) -> None:
        """Scale by the bounds, and for good if the first rollout shows them to be tight."""
        low, high = th.from_numpy(np.array([space.low, space.high], dtype=np.float64))
        self.tries_bounds = bool(((high - low > MIN_STD) & (high - low <= MAX_SPAN)).all())
        if self.tries_bounds:
            self.center.copy_((low + high) / 2)
            self.scale.copy_(WIDTH / (high - low))

    def keep(self) -> None:
        """Scale as now, for good."""
        self.rollouts.fill_(th.inf)

    def observe(self, observations: np.ndarray) -> None:
        """Add a rollout to the statistics. Outliers count as if they were at the edge of the ordinary range."""
        if self.rollouts.isinf():
            return
        # On the CPU, since not every device has float64.
        values = th.as_tensor(observations, device="cpu").double()
        center, reach = self.center.cpu(), (self.limit / self.scale).cpu()
        if self.rollouts == 0:
            edge = min(len(values) // 100 + 1, (len(values) - 1) // 2)
            low, high = values.sort(dim=0).values[[edge, -1 - edge]]
            if self.tries_bounds and ((high - low) * self.scale.cpu() >= MIN_COVERAGE * WIDTH).all():
                return self.keep()
            values = values.clamp(2 * low - high, 2 * high - low)
            self.limit.fill_(MAX_STDS * self.spread)
        else:
            values = values.clamp(center - reach, center + reach)
        rate, mean = 1 / float(self.rollouts.add_(1)), values.mean(dim=0)
        shift = mean - center
        # Rare events would otherwise all pass for outliers, and the clamp would shrink their variance to nothing.
        usual = values[:: max(len(values) // 15, 1)].median(dim=0).values
        share = (values != usual).sum(dim=0).clamp(min=1) / len(values)
        variance = (values - mean).square().mean(dim=0) * (MIN_SHARE / share).clamp(min=1)
        self.variance.copy_((1 - rate) * (self.variance.cpu() + rate * shift**2) + rate * variance)
        self.center.copy_(center + rate * shift)
        std = self.variance.sqrt()
        self.scale.copy_(th.where(std > MIN_STD * self.center.abs().clamp(min=1), self.spread / std, 1.0))

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return compressed((observations.float() - self.center) * self.scale, self.limit, self.tail, th)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        upgrade_scaler(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class ObservationScaler(nn.Module):
    """A ``BoxScaler`` for each chosen part of an observation space.

    :param indices: positions in ``parts(space)``. They name the scalers, since a key need not be a valid module name.
    """

    def __init__(self, space: spaces.Space, indices: Collection[int]) -> None:
        super().__init__()
        items = list(parts(space).items())
        self.keys = [items[index][0] for index in indices]
        self.boxes = nn.ModuleDict({str(index): BoxScaler(items[index][1]) for index in indices})  # type: ignore[arg-type]

    def by_key(self) -> dict[str, BoxScaler]:
        return dict(zip(self.keys, self.boxes.values(), strict=True))  # type: ignore[arg-type]

    def set_spread(self, spread: float) -> None:
        for box in self.by_key().values():
            box.spread.fill_(spread)

    def try_bounds(self, space: spaces.Space) -> None:
        for key, box in self.by_key().items():
            box.try_bounds(parts(space)[key])  # type: ignore[arg-type]

    def keep(self) -> None:
        for box in self.by_key().values():
            box.keep()

    @property
    def rollouts(self) -> float:
        """How many it has seen. Infinite once it is kept as it is."""
        return min(float(box.rollouts) for box in self.by_key().values())

    def observe(self, observations: Observations) -> None:
        for key, box in self.by_key().items():
            box.observe(observations[key] if isinstance(observations, dict) else observations)

    def forward(self, observations: th.Tensor | dict[str, th.Tensor]) -> th.Tensor | dict[str, th.Tensor]:
        if isinstance(observations, dict):
            return observations | {key: box(observations[key]) for key, box in self.by_key().items()}
        return self.boxes["0"](observations)


def parts(space: spaces.Space) -> dict[str, spaces.Space]:
    return dict(sorted(space.spaces.items())) if isinstance(space, spaces.Dict) else {"": space}


def parts_to_scale(policy: BasePolicy, normalizer: VecNormalize | None) -> list[int]:
    """All Boxes but images, those within [0, 1] (one-hot inputs, mostly), and what VecNormalize scales.

    Nor whole numbers under a features extractor of the user's, which may take them for indices.
    """
    space, stock = policy.observation_space, policy.features_extractor_class in (FlattenExtractor, CombinedExtractor)
    normalized = (normalizer.norm_obs_keys or [""]) if normalizer is not None and normalizer.norm_obs else []
    return [
        index
        for index, (key, part) in enumerate(parts(space).items())
        if isinstance(part, spaces.Box)
        and len(part.shape) < 3
        and not (np.all(part.low == 0) and np.all(part.high == 1))
        and (stock or np.issubdtype(part.dtype, np.floating))
        and key not in normalized
    ]


def mark_of(policy: Any) -> list[float]:
    """The rollouts that its scaler has seen, and then a checksum for each weight matrix that gives the inputs a meaning."""
    if not policy.scaler:
        return []
    head = set(policy.value_net.parameters())
    matrices = [each.detach().cpu().float().numpy() for each in policy.parameters() if each.ndim > 1 and each not in head]
    return [policy.scaler.rollouts, *(zlib.crc32(matrix.tobytes()) for matrix in matrices)]


def was_trained_elsewhere(policy: Any, mark: list[float]) -> bool:
    """Whether it has other weights than at the mark, which did not come with a scaling of their own."""
    now = mark_of(policy)
    return now[0] == mark[0] != np.inf and not set(mark[1:]) <= set(now[1:])


def head_weights(head: nn.Module) -> list[float]:
    return [number for parameter in head.parameters() for number in parameter.ravel().tolist()]


def shrink_first_guess(head: nn.Module, reward_size: float) -> None:
    """A new critic guesses values of about 1, which would drown rewards that differ by far less."""
    for parameter in head.parameters():
        if parameter.requires_grad:
            parameter.detach().mul_(min(GUESS_STEPS * reward_size, 1.0))


def _is_plain(head: nn.Module) -> TypeGuard[nn.Linear]:
    return type(head) is nn.Linear and head.weight.requires_grad and head.bias.requires_grad


def shift_values(head: nn.Module, shift: float) -> float:
    """Add to all of a critic's values. :return: what was added, which is 0 for a head that is frozen or the user's own"""
    if not _is_plain(head):
        return 0.0
    head.bias.detach().add_(shift)
    return shift


@contextmanager
def normalized_head(head: nn.Module, targets: Moments | None) -> Iterator[tuple[float, float]]:
    """PopArt (https://arxiv.org/abs/1602.07714): for the length of an update, the value head predicts normalised targets.

    Outside updates it predicts plain values, so they stay put when the statistics move, and its weights mean what PPO's do.

    :return: the scale and shift that turn the head's output into a value
    """
    if targets is None or not _is_plain(head):
        yield 1.0, 0.0
        return
    weight, bias = head.weight.detach(), head.bias.detach()
    weight.div_(targets.std)
    bias.sub_(targets.mean).div_(targets.std)
    try:
        yield targets.std, targets.mean
    finally:
        weight.mul_(targets.std)
        bias.mul_(targets.std).add_(targets.mean)
