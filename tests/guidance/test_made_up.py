"""Made-up observations go to copies of the controller, and never to the user's own."""

import functools
import multiprocessing
import sys
import threading
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_hybrid_grpo import GRPO
from sb3_hybrid_grpo.guidance.controller import Controller
from sb3_hybrid_grpo.guidance.stand_in import stand_in_for
from tests.guidance import tasks
from tests.guidance.tasks import PROBES, Room, actions_of, thermostat

SEEN = []


def by_global(observation):
    SEEN.append(observation)
    return thermostat(observation)


@dataclass
class ByClass:
    seen = SEEN

    def __call__(self, observation):
        type(self).seen.append(observation)
        return thermostat(observation)


class ByAttribute:
    def __init__(self):
        self.seen = SEEN

    def act(self, observation):
        self.seen.append(observation)
        return thermostat(observation)


def by_closure(seen):
    return lambda observation: seen.append(observation) or thermostat(observation)


def by_module(observation):
    tasks.seen.append(observation)
    return thermostat(observation)


def made_up_for(given):
    """Observations and their labels, around real ones from 290 to 310 K."""
    controller = Controller(given, make_vec_env(Room))
    real = np.linspace(290, 310, 100, dtype=np.float32)[:, None]
    stand_in = stand_in_for(controller, np.random.default_rng(0))
    if stand_in is None:
        return None
    examples = stand_in.made_up(controller.view.first_frames(real, len(real)), thermostat(real))
    return [(frames.latest(), labels) for frames, labels in examples]


@pytest.mark.parametrize(
    "given", [by_global, ByClass(), ByAttribute().act, by_closure(SEEN), by_module, functools.partial(by_global)]
)
def test_a_copy_labels_them_and_shares_nothing(given, monkeypatch):
    monkeypatch.setattr(tasks, "seen", SEEN, raising=False)
    monkeypatch.setitem(sys.modules, "__mp_main__", sys.modules[__name__])  # as multiprocessing lists a script
    SEEN.clear()
    examples = made_up_for(given)
    assert len(examples) == 6 and all(labels == pytest.approx(thermostat(rows)) for rows, labels in examples)
    assert SEEN == [] and ByClass.seen is SEEN and not cloudpickle.list_registry_pickle_by_value()


@functools.cache
def cached(kelvin):
    return by_global(kelvin)


@pytest.mark.parametrize("make", [threading.Lock, multiprocessing.Pipe, lambda: cached])
def test_what_cannot_be_copied_whole_is_not_copied(make):
    held = make()
    with pytest.warns(UserWarning, match="cannot be copied"):
        assert made_up_for(lambda observation: held and thermostat(observation)) is None


class Interlocked:
    """It shuts off for some steps if it sees a temperature that the room never reaches."""

    def __init__(self, steps):
        self.steps, self.off, self.calls = steps, 0, 0

    def __call__(self, observation):
        self.calls += 1
        self.off = self.steps if abs(observation[0] - 300) > 20 else max(self.off - 1, 0)
        return 0 * observation if self.off else thermostat(observation)


def test_a_latch_that_lets_go_again_spoils_no_label():
    assert made_up_for(Interlocked(steps=5)) == []


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_latch_is_not_tripped_and_does_not_spoil_the_clone():
    model = GRPO("MlpPolicy", Room(), seed=0).imitate(controller := Interlocked(steps=10**9), 800)
    assert (controller.off, controller.calls) == (0, 800)
    assert actions_of(model) == pytest.approx(thermostat(PROBES), abs=0.05)
