"""What the search finds in an env's code. Each env is built as at a prompt, with no source, and is never stepped."""

import importlib
import sys
import textwrap

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.simulators.chooser import Chooser
from tests.outside_envs import Plain

MODULE = """
import contextlib, csv, dataclasses, enum, functools, io, json, logging, os, pathlib, queue, socket, sys, threading, weakref
import gymnasium as gym, numpy as np, pandas as pd, torch as th
from tests.outside_envs import Plain

def leak(*_):
    os.write(1, b"")

{top}

class Env(Plain):
    def pay(self, action):
{body}

    def render(self):
        leak()

    def close(self):
        leak()

    def report(self):
        leak()

env = Env()
{after}
"""


def build(body, top="", after=""):
    namespace = {"__name__": "__main__"}
    exec(MODULE.format(top=top, body=textwrap.indent(body, " " * 8), after=after), namespace)
    return namespace["env"]


def cause(env):
    return Chooser(env, "snapshot").inspect(skim=False)


JOB = "class Job:\n    def finish(self): leak()\n"
# The body of a method that step calls, the code before and after its class, and a word of the message.
WRITERS = {
    "a helper": ("leak()", "", "", "os.write in leak()"),
    "a rare branch": ("if self.time == 10**6: self.report()", "", "", "os.write"),
    "a handler": ("try: return 1 / action\nexcept ZeroDivisionError: leak()", "", "", "os.write"),
    "a comprehension": ("[self.report() for _ in range(action)]", "", "", "os.write"),
    "a local import": ("from subprocess import run\nrun('ls')", "", "", "subprocess.run"),
    "a module as a value": ("system = os\nsystem.remove('x')", "", "", "os.remove"),
    "a new object": ("Job().finish()", JOB, "", "os.write"),
    "a held object": ("for job in self.jobs: job.finish()", JOB, "env.jobs = [Job()] + [0] * 999", "os.write"),
    "a weak reference": ("self.job.finish()", JOB, "Env.kept = Job(); env.job = weakref.proxy(Env.kept)", "os.write"),
    "a slot": ("self.box.f()", "class Box: __slots__ = ['f']", "env.box = Box(); env.box.f = leak", "os.write"),
    "a constructor": ("Log()", "class Log:\n    def __init__(self): leak()", "", "os.write"),
    "a factory": (
        "Log.new()",
        "class Log:\n    def __init__(self): leak()\n    new = classmethod(lambda cls: cls())",
        "",
        "os.write",
    ),
    "an operator": ("self.log[0] = 1", "class Log: __setitem__ = leak", "env.log = Log()", "os.write"),
    "a stream's stand-in": ("print(file=self.log)", "class Log: write = leak", "env.log = Log()", "os.write"),
    "a setter": ("self.level = 1", "", "Env.level = property(None, leak)", "os.write"),
    "a decorator": ("with logged(): pass", "@contextlib.contextmanager\ndef logged(): yield leak()", "", "os.write"),
    "a cache": ("cached()", "cached = functools.cache(leak)", "", "os.write"),
    "a partial": ("self.hooks['end']()", "", "env.hooks = {'end': functools.partial(os.write, 1)}", "os.write"),
    "a default": ("helper()", "def helper(then=leak): then()", "", "os.write"),
    "a running generator": ("next(self.process)", "def process(): yield leak()", "env.process = process()", "os.write"),
    "a base's method": (
        "pass",
        "",
        "class Sub(Env):\n    def pay(self, a): super().pay(a), super().report()\nenv = Sub()",
        "os.",
    ),
    "a network's forward": ("self.net(0)", "class Net(th.nn.Module): forward = leak", "env.net = Net()", "os.write"),
    "a computed name": ("getattr(self, 'rep' + 'ort' * action)()", "", "", "os.write"),
    "a computed name of a job": ("getattr(self.job, action)()", JOB, "env.job = Job()", "os.write"),
    "a name as text": ("getattr(self, 'report')()", "", "", "os.write"),
    "a wrapper's function": ("pass", "", "env = gym.wrappers.TransformReward(env, leak)", "os.write"),
    "a wrapper's hook": ("pass", "class Paying(gym.RewardWrapper): reward = leak", "env = Paying(env)", "os.write"),
    "the masks": ("pass", "", "Env.action_masks = leak", "os.write"),
    "any render_mode": ("if self.render_mode is None: self.render()", "", "", "os.write"),
    "its render_mode": ("if self.render_mode == 'ansi': self.render()", "", "env.render_mode = 'ansi'", "os.write"),
    "more than render_mode": ("if action or self.render_mode == 'human': self.render()", "", "", "os.write"),
    "appending": ("open('x', mode='a')", "", "", "open in pay()"),
    "a mode in a variable": ("open('x', self.mode)", "", "", "io.open"),
    "a path": ("(self.folder / 'x').open('w')", "", "env.folder = pathlib.Path()", "pathlib"),
    "an array": ("np.zeros(1).tofile('x')", "", "", "numpy"),
    "np.save": ("np.save('x', 0)", "", "", "np.save"),
    "a picture": ("cv2.imwrite('x', 0)", "import cv2", "", "cv2.imwrite, which may act"),
    "a table": ("pd.concat([]).to_csv('x')", "", "", "pandas"),
    "a variable of the process": ("os.environ['X'] += '.'", "", "", "os.environ"),
    "a socket": ("socket.socket()", "", "", "socket"),
    "a queue": ("self.inbox.get()", "", "env.inbox = queue.SimpleQueue()", "queue"),
    "its own thread": ("pass", "", "env.feeder = threading.Thread()", "Env.feeder is a thread"),
    "eval": ("eval(action)", "", "", "eval"),
}
HARMLESS = {
    "what step never calls": ("return action", "", ""),
    "a window": ("if self.render_mode == 'human': self.render()", "", "env.render_mode = 'human'"),
    "another render_mode": ("if self.render_mode in ('human', 'x'): self.render()", "", "env.render_mode = 'rgb_array'"),
    "no render_mode": ("if self.render_mode and action: self.render()", "", ""),
    "an early return": ("if self.render_mode is None: return 0\ntry: leak()\nexcept OSError: leak()", "", ""),
    "a file that step never names": ("pass", "", "env.log = sys.__stderr__"),
    "an overridden writer": ("self.report()", "", "class Sub(Env):\n    def report(self): pass\nenv = Sub()"),
    "a constructor that is done": (
        "pass",
        "",
        "class Sub(Env):\n    def pay(self, a): super(Sub, self).pay(Sub.length)\nenv = Sub(); Sub.__init__ = leak",
    ),
    "names that sound like writers": (
        "self.save(), Door().open(), self.bar.open",
        "class Door:\n    def open(self): pass",
        "Env.save = lambda self: 0",
    ),
    "another object's close": ("Valve().shut()", "class Valve:\n    def shut(self): self.close()\n    def close(self): 0", ""),
    "reading": ("json.load(open(os.path.join(os.getcwd(), f'{action}.json'), encoding='utf8')), open('w', 'rb')", "", ""),
    "reading a path": ("self.path.open().read(), self.path.read_text(), np.load(self.path)", "", "env.path = pathlib.Path()"),
    "reading variables": ("os.environ.get('X'), os.environ['X'], 'X' in os.environ, os.getenv('X')", "", ""),
    "talking": ("print(pd.DataFrame().to_string(), file=sys.stderr), sys.stdout.write(''), logging.info('')", "", ""),
    "text in memory": ("csv.writer(io.StringIO()).writerow([json.dumps(0)])", "", ""),
    "settings": ("self.args.rate", "import argparse", "env.args = argparse.Namespace(rate=1)"),
    "OpenCV": ("resize(action)", "from cv2 import resize", ""),
    "reading in a notebook": ("open('x')", "open = functools.wraps(open)(lambda *_: leak())", ""),
    "a lock": ("with self.lock: pass", "", "env.lock = threading.Lock()"),
    "records": (
        "Job(Kind(1)) == Job(Kind.A)",
        "class Kind(enum.Enum): A = 1\n@dataclasses.dataclass\nclass Job: kind: Kind",
        "",
    ),
    "a network that can save": (
        "self.net(0)",
        "class Net(th.nn.Linear):\n    def save(self): th.save(self, 'x')",
        "env.net = Net(1, 1)",
    ),
    "a package that is missing": ("try: import no_such_package\nexcept ImportError: pass", "", ""),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_way_out_is_found_and_named(name):
    *source, words = WRITERS[name]
    assert words in cause(build(*source))


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_code_is_cleared(name):
    assert cause(build(*HARMLESS[name])) == ""


def test_rendering_counts_where_a_wrapper_does_it_in_step():
    env = build("pass", after="env.render_mode, Env.render = 'rgb_array', lambda self: np.zeros((1, 1, 3), np.uint8)")
    wrapped = wrappers.AddRenderObservation(env)
    assert cause(wrapped) == ""
    type(env).render = lambda self: np.save("frame", 0)
    assert "np.save" in cause(wrapped)


@pytest.mark.parametrize("mode, is_found", [("r", False), ("r+", True)])
def test_a_mapped_array_counts_if_it_can_be_written(mode, is_found, tmp_path):
    np.save(tmp_path / "prices.npy", np.zeros(3))
    env = build("return self.prices[action]")
    env.prices = np.load(tmp_path / "prices.npy", mmap_mode=mode)[1:]
    assert bool(cause(env)) == is_found


def test_an_opponent_may_predict_and_not_save():
    playing, saving = build("self.opponent.predict(0)"), build("self.opponent.save('x')")
    playing.opponent = saving.opponent = HybridGRPO("MlpPolicy", Plain()).learn(simulator_steps=8)
    assert cause(playing) == "" and "self.opponent.save" in cause(saving)


LIBRARIES = {
    "def log(x): return [each * x for each in SIZES]\nSIZES = 1, 2": "",
    "import socket\n_near = socket.socket\ndef log(x): _near.send(x)": "socket",
    "_rows = []\ndef log(x): _rows.append(x)": "variable of the library tracker",
    "def log(x):\n    global _last\n    _last = x": "variable of the library tracker",
    "class Run:\n    def log(self, x): self.last = x\n_run = Run()\ndef log(x): _run.log(x)": "variable of the library",
    "from safetensors import serialize_file as log": "compiled code",
}


@pytest.mark.parametrize("source", LIBRARIES)
def test_an_installed_library_is_read(source, tmp_path, monkeypatch):
    (tmp_path / "tracker.py").write_text(source)
    (info := tmp_path / "tracker-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tracker\nVersion: 1\n")
    (info / "RECORD").write_text("tracker.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tracker", None)  # So that it is removed afterwards.
    del sys.modules["tracker"]
    found = cause(build("import tracker\ntracker.log(action)"))
    assert LIBRARIES[source] in found and bool(found) == bool(LIBRARIES[source])


@pytest.mark.parametrize("name", ["CarRacing-v3", "minigrid:BabyAI-GoToLocal-v0", "minigrid:MiniGrid-LavaGapS5-v0"])
def test_other_peoples_envs_are_cleared_after_they_have_rendered(name):
    env = gym.make(name, render_mode="rgb_array")
    env.reset(seed=0)
    env.render()
    assert cause(env) == ""


def test_the_job_shop_is_cleared_though_it_can_plot():
    assert cause(importlib.import_module("examples.job_shop").JobShop()) == ""
