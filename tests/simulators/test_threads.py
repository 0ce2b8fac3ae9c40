"""Runs in threads, as ``train -optimize --n-jobs 2`` has them."""

import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch as th
from threadpoolctl import threadpool_info, threadpool_limits

from sb3_hybrid_grpo import HybridGRPO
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
