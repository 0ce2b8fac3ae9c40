"""What an update may move, and how far."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from tests.helpers import branches, weights
from tests.toy_envs import AnySpaces, Scripted, pay_for_the_action


def test_a_squashed_advantage_bounds_the_step():
    def step(squash):
        options = {"learning_rate": 1, "n_epochs": 1, "ent_coef": 0, "max_grad_norm": np.inf, "normalize_advantage": False}
        model = branches(
            Scripted(pay_for_the_action),
            squash_advantage=squash,
            value_learning_rate=0,
            policy_kwargs={"optimizer_class": th.optim.SGD},
            **options,
        )
        return model.learn(1).policy.action_net.bias[1].item()

    # Two even actions with advantages of ±2 move each logit by half of that.
    assert (step(False), step(True)) == pytest.approx((1, 0.96403 / 2), abs=1e-4)


@pytest.mark.parametrize("learner", ["fused", "autograd"])
@pytest.mark.parametrize(
    "rates, moved", [((1e-3, None), (True, True)), ((0, 1e-3), (False, True)), ((1e-3, 0), (True, False))]
)
def test_actor_and_critic_have_their_own_rates(learner, rates, moved):
    model = branches(learning_rate=rates[0], value_learning_rate=rates[1], learner=learner)
    networks = model.policy.mlp_extractor.policy_net, model.policy.mlp_extractor.value_net
    before = list(map(weights, networks))
    model.learn(32)
    assert tuple((weights(network) != start).any() for network, start in zip(networks, before, strict=True)) == moved
    assert len(model.policy.optimizer.param_groups) == 1


def test_frozen_parameters_do_not_move():
    model = branches("Pendulum-v1", policy_kwargs={"log_std_init": 2.0})
    model.policy.value_net.requires_grad_(False)
    model.policy.mlp_extractor.policy_net[0].requires_grad_(False)
    model.policy.log_std.requires_grad_(False)
    before = {name: parameter.clone() for name, parameter in model.policy.named_parameters()}
    for name, parameter in model.learn(48).policy.named_parameters():
        assert th.equal(parameter, before[name]) != parameter.requires_grad, name


def test_sigma_stays_within_the_action_range():
    model = branches("Pendulum-v1", ent_coef=10, learning_rate=0.2).learn(160)
    assert model.policy.log_std.exp().item() == pytest.approx(2)


def test_sigma_starts_within_a_narrow_range_but_is_not_forced_into_it():
    env = AnySpaces(action_space=spaces.Box(-0.25, 0.25, (1,)))
    assert branches(env).policy.log_std.exp().item() == pytest.approx(0.25)
    assert branches(env, policy_kwargs={"log_std_init": 0}, learning_rate=0).learn(16).policy.log_std.item() == 0
