"""NaN, infinity and divergence are reported, and no weights are lost."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_hybrid_grpo import GRPO, HybridGRPO
from tests.helpers import Hook, hybrid_and_grpo, small, weights
from tests.toy_envs import Spoiled


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("what, name", [(0, "an observation"), (1, "a reward")])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    "algorithm, n_steps, source",
    [(HybridGRPO, 128, "A branch of Scripted"), (HybridGRPO, 140, "Scripted"), (GRPO, 1, "Scripted")],
)
def test_nan_and_infinity_are_refused_before_any_weight_changes(algorithm, n_steps, source, what, name, value, normalize):
    venv = make_vec_env(lambda: Spoiled(what, value))
    model = small(algorithm, VecNormalize(venv) if normalize else venv, n_steps=n_steps)
    before = weights(model.policy)
    with pytest.raises(ValueError, match=f"^{source} returned {name} of {value}"):
        model.learn(1)
    assert_array_equal(weights(model.policy), before)


@hybrid_and_grpo
@pytest.mark.parametrize("learner", ["fused", "autograd"])
@pytest.mark.parametrize("env, rate", [("Pendulum-v1", 1e3), ("CartPole-v1", 1e6), ("CartPole-v1", 1e38)])
def test_divergence_is_reported_and_the_last_finite_weights_remain(algorithm, learner, env, rate):
    model, history = small(algorithm, env, learning_rate=rate, learner=learner), []
    with pytest.raises(ValueError, match="diverged"):
        model.learn(3000, Hook(rollout_end=lambda _: history.append(weights(model.policy))))
    assert_array_equal(weights(model.policy), history[-1])
    assert np.isfinite(history[-1]).all()
