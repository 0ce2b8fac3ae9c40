"""Under the defaults, an env whose branches could do harm, or be wrong, trains on its real steps."""

import asyncio
import itertools
import json
import logging
import re
import sched
import sys
import threading
import time
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper

from sb3_hybrid_grpo import GRPO, BranchingError, HybridGRPO, check_branching
from tests import outside_envs, user_envs
from tests.helpers import Hook
from tests.outside_envs import SINKS, HeldFile, Logged, Plain

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


def learn(env, *budget, **options):
    """:return: the model, and what it warned of"""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model = HybridGRPO(
            "MlpPolicy", env, **{"seed": 0, "learn_from": "every_step", "n_epochs": 1, "n_steps": 32} | options
        ).learn(*budget)
    return model, [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize("kind", SINKS)
def test_the_users_records_hold_the_real_steps_alone(kind, tmp_path):
    model, (warning,) = learn(env := kind(tmp_path / "log"), 120)
    assert env.rows() == model.num_timesteps == model.num_simulator_steps and model.group_size == 1
    assert kind.__name__ in warning and 'simulator="snapshot"' in warning


@pytest.mark.parametrize("kind", [Logged, HeldFile, outside_envs.Descriptor])
@pytest.mark.parametrize("learn_from", ["every_step", "first_action"])
def test_so_do_those_of_workers(kind, learn_from, tmp_path):
    venv = SubprocVecEnv([partial(kind, tmp_path / name) for name in "ab"], start_method="fork")
    model, (_,) = learn(venv, 200, learn_from=learn_from)
    assert venv.env_method("rows") == [model.num_timesteps / 2] * 2
    venv.close()


@pytest.mark.parametrize("kind", SINKS)
def test_the_check_says_so_and_takes_no_step(kind, tmp_path):
    report = check_branching(env := kind(tmp_path / "log"))
    assert report.method == "nothing" and "real steps" in str(report) and not hasattr(env, "time")


class Record(Plain):
    """Keeps its best solution in a file, once that is good. No real episode is, at first."""

    def __init__(self, path):
        self.path, self.best = path, 15

    def begin(self):
        self.actions = []

    def pay(self, action):
        self.actions.append(int(action))
        if self.time == self.length and sum(self.actions) > self.best:
            self.best = sum(self.actions)
            try:
                self.path.write_text(json.dumps(self.actions))
            except Exception:
                pass
        return action


def test_a_rare_write_is_known_of_before_any_branch(tmp_path):
    monitor = Monitor(Record(path := tmp_path / "best.json"))
    model, (warning,) = learn(monitor, 64)
    assert re.search(r"self\.path\.write_text in pay\(\) \(test_unbranched\.py, line \d+\)", warning)
    assert model.num_simulator_steps == model.num_timesteps and not path.exists()


def test_a_file_that_is_opened_late_is_noticed(tmp_path):
    def connect(hook):
        if hook.num_timesteps == 100:
            env.sink = open(tmp_path / "log", "w")

    class Late(Plain):
        def pay(self, action):
            return self.sink.write("row\n") if hasattr(self, "sink") else 0

    model, (_,) = learn(env := Late(), 200, Hook(step=connect))
    env.sink.close()
    assert len((tmp_path / "log").read_text().split()) == model.num_timesteps - 100 < model.num_simulator_steps - 3000


def feed_in_a_loop(hand_over, done):
    while not done.wait(0.002):
        hand_over()


def feed_by_asyncio(hand_over, done):
    async def feed(hand_over):
        while not done.is_set():
            hand_over()
            await asyncio.sleep(0.002)

    asyncio.run(feed(hand_over))


def feed_from_futures(hand_over, done):
    with ThreadPoolExecutor() as pool:
        while not pool.submit(done.wait, 0.002).result():
            hand_over()


def feed_by_sched(hand_over, done):
    def feed():
        hand_over()
        if not done.is_set():
            scheduler.enter(0.002, 0, feed)

    (scheduler := sched.scheduler()).enter(0, 0, feed)
    return scheduler.run


@pytest.mark.parametrize(
    "inbox, feed",
    [
        (deque, feed_in_a_loop),
        (list, feed_in_a_loop),
        (list, feed_by_asyncio),
        (list, feed_from_futures),
        (list, feed_by_sched),
    ],
)
def test_what_another_thread_hands_the_env_is_not_wiped(inbox, feed):
    class Desk(Plain):
        def begin(self):
            while self.inbox:
                self.handled.add(self.inbox.pop())

    env, done, numbers = Desk(), threading.Event(), itertools.count()
    env.inbox, env.handled = (orders := inbox()), set()
    work = partial(feed, lambda: orders.append(next(numbers)), done)
    (thread := threading.Thread(target=work() if feed is feed_by_sched else work, daemon=True)).start()
    _, (warning,) = learn(env, 320)
    done.set()
    thread.join()
    env.reset()
    assert env.handled == set(range(next(numbers))) and re.search(r"self\.inbox .* another thread", warning)


def test_a_stream_that_the_first_reset_opens_is_not_used_up():
    class Jobs(Plain):
        stream = None

        def begin(self):
            self.stream = self.stream or itertools.count()

        def see(self):
            return next(self.stream) if self.time == 19 else 0

    model, (warning,) = learn(env := Jobs(), 64)
    assert "could use up" in warning and next(env.stream) == model.num_timesteps // 20


@pytest.mark.parametrize("stream", [lambda: iter(range(999)), itertools.count, lambda: (job for job in range(999))])
def test_branches_use_up_no_stream(stream):
    class Jobs(Plain):
        def begin(self):
            self.job = next(self.stream)

        def see(self):
            return self.job

    env, seen = Jobs(), set()
    env.stream = stream()
    learn(env, 200, Hook(step=lambda hook: seen.add(int(hook.locals["new_obs"][0, 0]))))
    assert seen == set(range(len(seen))) and len(seen) > 10


class Clocked(Plain):
    def see(self):
        return time.perf_counter_ns() % 997 / 997


class Doubling(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, *rest = self.venv.step_wait()
        return observations, 2 * rewards, *rest


@pytest.mark.parametrize(
    "make, cause",
    [
        (Clocked, "Clocked .* does not repeat"),
        (user_envs.FreshEntropy, "does not repeat"),
        (lambda: Doubling(DummyVecEnv([Plain])), "Doubling"),
        (lambda: Doubling(DummyVecEnv([lambda: gym.make("CartPole-v1")])), "Doubling"),
    ],
)
def test_an_env_that_cannot_be_branched_trains_unless_branches_were_asked_for(make, cause):
    with pytest.warns(UserWarning, match=cause) as caught:
        model = HybridGRPO("MlpPolicy", make(), seed=0).learn(300).learn(1)
    assert len(caught) == 1 and (model.group_size, model.learn_from) == (1, "q_critic")
    with pytest.raises(BranchingError, match=cause):
        HybridGRPO("MlpPolicy", make(), group_size=2).learn(64)


def test_it_learns_from_its_real_steps():
    model, _ = learn(Clocked(), 4000, n_steps=None, n_epochs=None)
    assert model.predict(np.float32([0.5]), deterministic=True)[0] == 1


def test_a_group_size_gets_the_error_and_a_named_simulator_gets_branches(tmp_path):
    with pytest.raises(BranchingError, match=r"(?s)self\.sink.*could write to.*simulator="):
        learn(env := HeldFile(tmp_path / "log"), 64, group_size=2)
    model, (warning,) = learn(env, 32, simulator="replay")
    assert model.num_simulator_steps > 1000 and "is branched although self.sink.write" in warning


def test_another_env_is_judged_anew(tmp_path):
    model, _ = learn(Logged(tmp_path / "log"), 1, n_steps=None)
    model.set_env(Plain())
    assert model.learn(1).num_simulator_steps == 33


def test_the_default_length_is_then_that_of_a_run_without_groups_and_a_checkpoint_knows(tmp_path, monkeypatch):
    def run(stop):
        model = HybridGRPO("MlpPolicy", Logged(tmp_path / "log"), n_steps=32, n_epochs=1, seed=0)
        with pytest.warns(UserWarning, match="real steps"):
            return model.learn(callback=Hook(step=lambda hook: hook.num_timesteps != stop), checkpoint=tmp_path / "job")

    monkeypatch.setattr("sb3_hybrid_grpo.estimators.hybrid.DEFAULT_TIMESTEPS", 20)
    assert run(stop=100).num_timesteps == 100 and 640 <= run(stop=None).num_timesteps < 672


class Chatty(Plain):
    """None of this is harm, since no branch does it."""

    def pay(self, action):
        print("a step")
        sys.stderr.writelines(["a step\n"])
        logging.getLogger("chatty").warning("a step")
        if self.time == 7:
            import module_that_is_new  # noqa: F401
        return action


@pytest.mark.parametrize("workers", [False, True])
def test_prints_logs_imports_and_monitors_cost_no_branches(workers, tmp_path, capfd, monkeypatch):
    (tmp_path / "module_that_is_new.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(logging.getLogger("chatty"), "handlers", [logging.FileHandler(tmp_path / "log", delay=True)])
    monkeypatch.delitem(sys.modules, "module_that_is_new", raising=False)
    makers = [lambda: gym.wrappers.ClipReward(Monitor(Chatty(), str(tmp_path)), 0, 1)]
    model, warned = learn(venv := SubprocVecEnv(makers, start_method="fork") if workers else DummyVecEnv(makers), 64)
    venv.close()
    assert not warned and model.num_simulator_steps == 64 * 33
    assert (tmp_path / "log").read_text() == "a step\n" * 64 and set(capfd.readouterr()) == {"a step\n" * 64}


def test_episode_groups_take_real_steps_alone(tmp_path):
    assert GRPO("MlpPolicy", env := Logged(tmp_path / "log"), n_steps=8).learn(1).num_timesteps == env.rows()
