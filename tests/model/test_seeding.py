"""A seed decides a run."""

import pytest
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import set_random_seed

from tests.helpers import ALGORITHMS, hybrid_and_grpo, short_episodes, small, weights


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("options", [{}, {"learner": "autograd"}])
def test_a_seed_decides_the_weights_and_verbose_0_is_silent(capfd, algorithm, options):
    first, again, other = (
        weights(small(algorithm, "LostSales-v0", seed=seed, **short_episodes(algorithm), **options).learn(48).policy)
        for seed in (1, 1, 2)
    )
    assert_array_equal(first, again)
    assert (first != other).any() and capfd.readouterr() == ("", "")


@hybrid_and_grpo
def test_global_seeding_is_enough_as_for_ppo(algorithm):
    def run():
        set_random_seed(0)
        return weights(small(algorithm, make_vec_env("CartPole-v1", seed=0), seed=None).learn(32).policy)

    assert_array_equal(run(), run())
