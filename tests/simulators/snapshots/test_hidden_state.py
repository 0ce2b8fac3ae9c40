"""Envs put together at random from ways of holding a number. None is branched wrongly."""

import random
import sys
import textwrap
import types

import pytest

from tests.branching import assert_old_states_are_real

# Code for the module, the class, __init__, reading the number, and writing v. Each X becomes a name of its own.
HOLDERS = {
    "instance": ("", "", "self.X = 0", "self.X", "self.X = v"),
    "class": ("", "X = 0", "", "self.X", "type(self).X = v"),
    "new class attribute": ("", "", "", "getattr(self, 'X', 0)", "setattr(Env, 'X', v)"),
    "class dict": ("", "X = {'a': 0}", "", "self.X['a']", "self.X['a'] = v"),
    "helper class": ("class X: value = 0", "", "", "X.value", "X.value = v"),
    "module": ("X = 0", "", "", "X", "global X; X = v"),
    "viewed bytes": ("", "", "self.X = bytearray(2); self.X_view = memoryview(self.X)", "self.X[1]", "self.X_view[1] = v"),
    "viewed array": (
        "import array",
        "",
        "self.X = array.array('i', [0]); self.X_view = memoryview(self.X)",
        "self.X[0]",
        "self.X[0] = v",
    ),
    "module list": ("X = [0]", "", "", "X[0]", "X[0] = v"),
    "function attribute": ("def X(): pass\nX.value = 0", "", "", "X.value", "X.value = v"),
    "default argument": ("def X(box=[0]): return box", "", "", "X()[0]", "X()[0] = v"),
    "closure": ("", "", "self.X = cell()", "self.X()", "self.X(v)"),
    "module closure": ("X = cell()", "", "", "X()", "X(v)"),
    "dict key": ("", "", "self.X = {Box(): None}", "next(iter(self.X)).value", "next(iter(self.X)).value = v"),
    "dict order": ("", "", "self.X = dict.fromkeys(range(97))", "next(iter(self.X))", "to_front(self.X, v)"),
    "set": ("", "", "self.X = {0}", "next(iter(self.X))", "self.X.clear(); self.X.update(range(v, 400, 97))"),
    "iterator": ("", "", "self.X = itertools.repeat(0, 0)", "self.X.__length_hint__()", "self.X = left_with(v)"),
    "one iterator": ("", "", "self.X = iter(range(97))", "97 - self.X.__length_hint__()", "self.X.__setstate__(v)"),
    "generator": ("", "", "self.X = keeper(); next(self.X)", "next(self.X)", "self.X.send(v)"),
    "cache": ("X = functools.cache(lambda: [0])", "", "", "X()[0]", "X.cache_clear(); X()[0] = v"),
    "DataFrame cell": ("", "", "self.X = pd.DataFrame({'a': [0]})", "self.X.iat[0, 0]", "self.X.iat[0, 0] = v"),
    "list in a cell": ("", "", "self.X = pd.DataFrame({'a': [[0]]})", "self.X.iat[0, 0][0]", "self.X.iat[0, 0][0] = v"),
    "DataFrame attrs": ("", "", "self.X = pd.DataFrame({'a': [0]})", "self.X.attrs.get('a', 0)", "self.X.attrs['a'] = v"),
    "graph node": ("", "", "self.X = nx.path_graph(3)", "self.X.nodes[1].get('a', 0)", "self.X.nodes[1]['a'] = v"),
    "object as node": ("", "", "self.X = nx.Graph([(Box(), Box())])", "[*self.X][0].value", "[*self.X][0].value = v"),
    "large array": ("", "", "self.X = np.zeros(50_000, int)", "self.X[7]", "self.X[7] = v"),
    "masked array": ("", "", "self.X = np.ma.array(range(97), mask=0)", "self.X.mask.sum()", "self.X.mask = self.X.data < v"),
    "Rect": ("", "", "self.X = pygame.Rect(0, 0, 1, 1)", "self.X.x", "self.X.x = v"),
    "ctypes": ("X = ctypes.c_int(0)", "", "", "X.value", "X.value = v"),
    "mmap": ("", "", "self.X = mmap.mmap(-1, 1)", "self.X[0]", "self.X[0] = v"),
    "thread local": ("", "", "self.X = threading.local()", "getattr(self.X, 'a', 0)", "self.X.a = v"),
}
SOURCE = """
import ctypes, functools, itertools, mmap, threading
import gymnasium as gym, networkx as nx, numpy as np, pandas as pd, pygame

class Box:
    value = 0

def cell():
    value = 0
    def access(new=None):
        nonlocal value
        value = value if new is None else new
        return value
    return access

def keeper(value=0):
    while True:
        new = yield value
        value = value if new is None else new

def left_with(count):
    return itertools.repeat(0, count)

def to_front(entries, first):
    for key in sorted(entries, key=lambda key: key != first):
        entries[key] = entries.pop(key)

{module}

class Env(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9999, (2,)), gym.spaces.Discrete(3)
{members}

    def __init__(self):
{init}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
{reset}
        return np.float32([0, 0]), {{}}

    def step(self, action):
        self.time += 1
{step}
        total = {total}
        return np.float32([self.time, total]), float(total * action), False, self.time >= 60, {{}}
"""
# Code for reset and for step. A rare write comes later in an episode than the start-up check looks.
MOMENTS = {
    "at reset": ("self.put_X(int(self.np_random.integers(1, 97)))", "pass"),
    "at each step": ("self.put_X(0)", "self.put_X(int(self.get_X() + action + 1) % 97)"),
    "rarely": ("self.get_X() and self.put_X(0)", "self.time == 52 and self.put_X(int(action) + 5)"),
}


def source_of(choices):
    parts = {name: [] for name in ("module", "members", "init", "reset", "step")}
    for number, (holder, moment) in enumerate(choices):
        module, member, init, get, put = HOLDERS[holder]
        members = f"{member}\ndef get_X(self): return int({get})\ndef put_X(self, v): {put}"
        for lines, text in zip(parts.values(), (module, members, init or "pass", *MOMENTS[moment]), strict=True):
            lines.append(text.replace("X", f"held{number}"))
    depths = {"module": 0, "members": 1}
    blocks = {name: textwrap.indent("\n".join(lines), "    " * depths.get(name, 2)) for name, lines in parts.items()}
    return SOURCE.format(**blocks, total=" + ".join(f"self.get_held{number}()" for number in range(len(choices))))


def assert_is_branched_exactly(choices, monkeypatch):
    def make():
        monkeypatch.setitem(sys.modules, "built_env", module := types.ModuleType("built_env"))
        exec(source_of(choices), vars(module))
        return module.Env()

    # The defaults take these for a stream and for shared memory, and branch nothing.
    outlets = {"iterator", "one iterator", "generator", "mmap"} & {holder for holder, _ in choices}
    assert assert_old_states_are_real(make, "replay" if outlets else "auto", steps=140, every=24).exact


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_each_way_of_holding_state(holder, moment, real_randomness, monkeypatch):
    assert_is_branched_exactly([(holder, moment)], monkeypatch)


@pytest.mark.parametrize("seed", range(25))
def test_several_ways_at_once(seed, real_randomness, monkeypatch):
    rng = random.Random(seed)
    choices = [(rng.choice(list(HOLDERS)), rng.choice(list(MOMENTS))) for _ in range(rng.randint(2, 4))]
    assert_is_branched_exactly(choices, monkeypatch)
