"""What a callback reads from the rollout buffer, and writes to it, counts as it does in PPO."""

from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL, OptionError
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.vec.observations import arrays
from tests.helpers import Hook, every_model, every_step, small, weights
from tests.toy_envs import AnySpaces, Toy


def add_bonus(hook):
    hook.locals["rewards"] += 5.0 * (hook.locals["actions"] == 0)


@pytest.mark.parametrize(
    "make",
    [every_step, partial(small, HybridGRPO), partial(small, GRPO, success="terminated")],
    ids=["every_step", "branches", "success"],
)
def test_a_bonus_that_training_cannot_use_gets_one_warning(make):
    with pytest.warns(UserWarning, match="rewards.*wrapper") as caught:
        make(Toy()).learn(64, Hook(step=add_bonus))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "make", [partial(small, GRPO), partial(small, MaxRL), partial(small, HybridGRPO, group_size=1, n_steps=8)]
)
def test_a_bonus_counts_where_nothing_is_branched(make):
    model = make(Toy(), learning_rate=0.003).learn(1000, Hook(step=add_bonus))
    assert model.predict(np.zeros(3), deterministic=True)[0] == 0


@every_model
def test_advantages_that_a_callback_assigns_are_used(make):
    def zero(hook):
        hook.model.rollout_buffer.advantages = np.zeros_like(hook.model.rollout_buffer.advantages)

    model = make(Toy(), ent_coef=0.0)
    before = weights(model.policy.action_net)
    assert_array_equal(weights(model.learn(64, Hook(rollout_end=zero)).policy.action_net), before)


@every_model
def test_the_buffer_shows_each_rollouts_own_advantages(make):
    seen = []

    def add_nothing(hook):
        hook.model.rollout_buffer.advantages += 0.0
        seen.append(hook.model.rollout_buffer.advantages.copy())

    make(Toy()).learn(64, Hook(rollout_end=add_nothing))
    assert not np.array_equal(seen[0], seen[1])


def test_a_write_to_the_buffer_that_cannot_count_is_refused_or_warned_of():
    def ppos_shape(hook):
        hook.model.rollout_buffer.advantages = np.zeros((8, 1))

    def late_bonus(hook):
        hook.model.rollout_buffer.rewards += 1

    with pytest.raises(OptionError, match="a row for each state"):
        every_step(Toy()).learn(8, Hook(rollout_end=ppos_shape))
    with pytest.warns(UserWarning, match="rollout_buffer.advantages"):
        every_step(Toy()).learn(8, Hook(rollout_end=late_bonus))


@every_model
def test_the_buffer_has_the_real_rewards_and_episode_starts(make):
    real, model = [], make(make_vec_env(Toy, 2))
    model.learn(1, Hook(step=lambda hook: real.append(hook.locals["rewards"].copy())))
    assert_allclose(model.rollout_buffer.rewards, real)
    assert_array_equal(model.rollout_buffer.episode_starts[:, 1], np.arange(len(real)) % 8 == 0)


@every_model
def test_both_learners_leave_the_same_gradients(make):
    fused, autograd = (make(Toy(), learner=name).learn(1).policy.action_net.weight.grad for name in ("fused", "autograd"))
    assert fused.abs().sum() > 0
    th.testing.assert_close(fused, autograd, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MultiInputPolicy"])
def test_minibatches_cut_from_tensors_as_on_a_gpu_give_the_same_weights(policy, monkeypatch):
    def trained():
        space = (
            spaces.Box(0, 1, (2,)) if policy == "MlpPolicy" else spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(3))
        )
        model = small(HybridGRPO, AnySpaces(space), policy, group_size=1, batch_size=3, learner="autograd", seed=0).learn(32)
        assert isinstance(arrays(model.rollout_buffer.observations)[0], np.ndarray)
        return weights(model.policy)

    plain = trained()
    monkeypatch.setattr(
        Learner, "on_device", lambda self, batch: batch._replace(observations=self.as_tensors(batch.observations))
    )
    np.testing.assert_array_equal(trained(), plain)
