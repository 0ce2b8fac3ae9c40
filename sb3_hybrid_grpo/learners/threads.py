"""Learning on one thread, which is quicker for small networks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch as th
from stable_baselines3.common.policies import BasePolicy
from threadpoolctl import ThreadpoolController

from sb3_hybrid_grpo.common.threads import overlapping

# In weights. For small products, waking a second thread costs more than it saves.
SMALL_POLICY = 200_000


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@overlapping
@contextmanager
def _one_thread() -> Iterator[None]:
    threads = th.get_num_threads()
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        th.set_num_threads(threads)


@contextmanager
def limited_threads(policy: BasePolicy | None = None) -> Iterator[None]:
    """Run on one thread, unless for a large policy, and put the caller's settings back afterwards."""
    if policy is not None and sum(parameter.numel() for parameter in policy.parameters()) > SMALL_POLICY:
        yield
        return
    with _one_thread():
        threads = th.get_num_threads()
        th.set_num_threads(1)  # In part a setting of the calling thread.
        try:
            yield
        finally:
            th.set_num_threads(threads)
