"""Finding and setting each kind of constant, and the axes along which it is tuned."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch as th

from sb3_hybrid_grpo import HybridGRPO, OptionError
from sb3_hybrid_grpo.control import constants
from sb3_hybrid_grpo.control.loop import frozen
from sb3_hybrid_grpo.maths.axes import Axes
from tests.control.tasks import PID, Heater

GAIN = 2.0


@dataclass(frozen=True)
class Gains:
    kp: float = 2.0


class Pair(NamedTuple):
    kp: float = 2.0
    other: str = ""


class Holder:
    SHARED = 2.0

    def __init__(self, inner, read):
        self.inner, self.read = inner, read

    def __call__(self, observation):
        return self.read(self.inner) if self.read else self.SHARED

    def act(self, observation):
        return self(observation)


def by_default(observation, unused=1, kp=2.0):
    return kp


def by_keyword(observation, *, kp=2.0):
    return kp


def by_global(observation):
    return GAIN


def by_closure(kp=2.0):
    return lambda observation: kp


@pytest.mark.parametrize(
    "controller, name",
    [
        (by_default, "kp"),
        (by_keyword, "kp"),
        (by_global, "GAIN"),
        (by_closure(), "kp"),
        (partial(by_default, kp=2.0), "kp"),
        (partial(by_keyword), "kp"),
        (Holder(None, None), "SHARED"),
        (Holder(2.0, float).act, "inner"),
        (Holder(Gains(), lambda inner: inner.kp), "inner.kp"),
        (Holder(Pair(), lambda inner: inner.kp), "inner.kp"),
        (Holder({"kp": 2.0}, lambda inner: inner["kp"]), "inner.kp"),
        (Holder((Gains(), Gains()), lambda inner: inner[1].kp), "inner.1.kp"),
        (Holder(np.float32([9, 2]), lambda inner: inner[1]), "inner.1"),
        (Holder(th.nn.Parameter(th.tensor(2.0)), lambda inner: inner.item()), "inner"),
    ],
)
def test_a_copy_takes_the_new_value_and_the_original_keeps_its_own(controller, name):
    copy = constants.written(frozen(controller).copy(), {name: [3.5]})
    assert (copy(None), controller(None)) == (3.5, 2.0)
    assert name.removesuffix(".1") in dict(constants.all_constants(controller))


@pytest.mark.parametrize("given", [3, 3.0, np.float32(3), np.int64(3), [3, 3], (3.0, 3.0), np.full((1, 2), 3, np.float32)])
def test_a_constant_keeps_its_type_and_its_shape(given):
    new = constants.like(given, [4.0] * np.size(given))
    assert type(new) is type(given) and np.asarray(new).dtype == np.asarray(given).dtype
    assert np.array_equal(new, np.add(given, 1))


class Forgetful(PID):
    def reset(self):
        self.kp = 0.5

    @property
    def fixed(self):
        return 1.0


@pytest.mark.parametrize(
    "controller, tune, message",
    [
        (PID(), ["Kp"], "no such constant. Did you mean 'kp'"),
        (Holder(Gains(), None), ["kp"], "Did you mean 'inner.kp'"),
        (PID(), ["zzz"], "It has integral, ki, kp"),
        (Holder("text", None), ["inner"], "which is a str"),
        (Holder(True, None), ["inner"], "which is a bool"),
        (PID(), {"kp": (1, 2)}, "range 1 to 2, but the controller has 0.5"),
        (PID(), {"kp": (2, 1)}, "range from low to high"),
        (PID(), {"kp": 3}, "range from low to high"),
        (Forgetful(), ["kp"], "reset.. sets that back"),
        (Forgetful(), ["fixed"], "cannot be set"),
    ],
)
def test_a_wrong_name_or_range_is_refused_at_once(controller, tune, message):
    with pytest.raises(OptionError, match=message):
        HybridGRPO("MlpPolicy", Heater(), controller=controller, tune=tune)


def test_axes_start_at_the_constants_keep_free_signs_and_span_their_ranges():
    inf = np.inf
    start, low, high, size = np.array([[-2, 0, 1, 16], [-inf, -inf, -5, -inf], [inf, inf, 5, inf], [2, 0.1, 1, 16]])
    axes = Axes(start, low, high, size, is_whole=np.arange(4) == 3, pace=np.ones(4))
    assert axes.values(np.zeros(4)) == pytest.approx([-2, 0, 1, 16])
    assert axes.values(np.log([3, 2, 1, 1.1])) == pytest.approx([-6, 0.075, 1, 18])
    low, high = axes.bounds()[2]
    assert [axes.values(np.full(4, end))[2] for end in (low - 1, low, high)] == pytest.approx([-5, -5, 5]) and high - low == 4
