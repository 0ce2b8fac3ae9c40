"""Runs in threads, as ``train -optimize --n-jobs 2`` has them."""

import gc
import logging
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch as th
from threadpoolctl import threadpool_info, threadpool_limits

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.simulators.reach.threads import held_by_other_threads
from tests.outside_envs import Plain

RESULTS = []


class Reporting(Plain):
    def pay(self, action):
        RESULTS.append(id(self))
        print("a step")
        return action


def settings():
    blas = [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]
    return sys.stdout, sys.stderr, logging.Logger.handle, logging.root.manager.disable, blas, th.get_num_threads()


@pytest.mark.filterwarnings("error::UserWarning")
def test_they_leave_the_process_as_it_was_and_each_others_records_whole(capsys):
    envs = [Reporting(), Reporting()]
    RESULTS.clear()
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
        before = settings()
        models = list(pool.map(lambda env: HybridGRPO("MlpPolicy", env, n_epochs=1).learn(160), envs))
        assert settings() == before
    assert [RESULTS.count(id(env)) for env in envs] == [model.num_timesteps for model in models]
    assert min(model.group_size for model in models) == 2 and capsys.readouterr().out == "a step\n" * len(RESULTS)


def test_another_thread_is_heard_while_branches_are_muted(capsys, caplog):
    def talk():
        while not done.wait(0.001):
            print("heard")
            logging.getLogger("other").warning("heard")
            said.append(None)

    done, said = threading.Event(), []
    (thread := threading.Thread(target=talk)).start()
    model = HybridGRPO("MlpPolicy", Plain(), n_epochs=1).learn(160)
    done.set()
    thread.join()
    assert capsys.readouterr().out.count("heard") == len(caplog.records) == len(said) > 5 and model.group_size == 2


def test_a_thread_that_runs_on_is_read_whole_though_the_collector_hands_over_to_it():
    def descend(depth, *kept):
        return descend(depth - 1, *[mark] * (depth % 5)) if depth else time.sleep(0)

    def work(held):
        while not done.is_set():
            descend(20)

    def hand_over(*_):
        time.sleep(0)

    done, mark, thresholds = threading.Event(), [], gc.get_threshold()
    thread = threading.Thread(target=work, args=(mark,))
    thread.start()
    gc.callbacks.append(hand_over)
    gc.set_threshold(3, 10**6, 10**6)
    try:
        assert all(id(mark) in held_by_other_threads() for _ in range(30)) and gc.isenabled()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(hand_over)
        done.set()
        thread.join()
