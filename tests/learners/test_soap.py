"""The optimizer of learn_from="every_step"."""

import io

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.learners.soap import SOAP
from tests.helpers import every_step, weights


def test_vectors_get_adams_steps():
    ours, theirs = (th.nn.Parameter(th.arange(3.0)) for _ in range(2))
    for parameter, optimizer in ((ours, SOAP([ours], 0.1)), (theirs, th.optim.Adam([theirs], 0.1, (0.9, 0.99)))):
        for _ in range(60):
            optimizer.zero_grad()
            (parameter - 5).pow(4).sum().backward()
            optimizer.step()
    assert_allclose(ours.detach(), theirs.detach(), rtol=1e-5)


def test_it_fits_correlated_inputs_far_sooner_than_adam():
    def loss_after_training(kind):
        th.manual_seed(0)
        mixing = th.logspace(0, -2, 8)[:, None] * th.linalg.qr(th.randn(8, 8)).Q
        layer, truth = th.nn.Linear(8, 4, bias=False), th.randn(8, 4)
        optimizer = kind(layer.parameters(), 0.03, (0.9, 0.99))
        for _ in range(600):
            inputs = th.randn(64, 8) @ mixing
            optimizer.zero_grad()
            (layer(inputs) - inputs @ truth).square().mean().backward()
            optimizer.step()
        return (layer.weight.T - truth).square().mean().item()

    assert loss_after_training(SOAP) < loss_after_training(th.optim.Adam) / 3


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_both_learners_take_the_same_steps(env):
    start = weights(every_step(env).policy)
    fused, autograd = (
        weights(every_step(env, learner=each, batch_size=66).learn(1).policy) - start for each in ("fused", "autograd")
    )
    assert np.linalg.norm(fused - autograd) < 0.02 * np.linalg.norm(fused)


def test_its_state_survives_saving():
    model, file = every_step("Pendulum-v1").learn(16), io.BytesIO()
    model.save(file)
    state = HybridGRPO.load(file).policy.optimizer.state_dict()["state"]
    th.testing.assert_close(state, model.policy.optimizer.state_dict()["state"], rtol=0, atol=0)
    assert any("basis1" in each for each in state.values())


@pytest.mark.parametrize("settings", [{"optimizer_class": th.optim.Adam}, {"optimizer_kwargs": {"weight_decay": 0.1}}])
def test_an_optimizer_that_was_asked_for_is_kept(settings):
    assert type(every_step("Pendulum-v1", policy_kwargs=settings).learn(8).policy.optimizer) is th.optim.Adam


def test_an_optimizer_that_the_policy_class_chose_is_kept():
    class Decaying(ActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, optimizer_kwargs={"weight_decay": 0.1}, **kwargs)

    assert every_step("Pendulum-v1", Decaying).policy.optimizer.param_groups[0]["weight_decay"] == 0.1


def test_new_eigenvectors_cannot_fling_a_weight_away():
    weight = th.nn.Parameter(th.zeros(2, 2))
    optimizer = SOAP([weight], lr=1e-3)
    for gradient in ([[1.0, 0.0], [0.0, 0.0]], [[0.0, 0.0], [0.0, 0.0]]):
        weight.grad = th.tensor(gradient)
        optimizer.step()
    assert weight.abs().max() < 0.1
