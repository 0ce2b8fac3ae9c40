"""Each hand-written derivative against autograd, on losses and distributions that are written with torch alone."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from torch import distributions as reference
from torch.nn import functional

from sb3_hybrid_grpo import HybridGRPO
from sb3_hybrid_grpo.data import Batch
from sb3_hybrid_grpo.learners.autograd import AutogradLearner
from sb3_hybrid_grpo.learners.base import Outputs, StepSettings
from sb3_hybrid_grpo.learners.distributions import Bernoulli, Categorical, Gaussian, MultiCategorical
from sb3_hybrid_grpo.learners.fused import FusedLearner
from sb3_hybrid_grpo.learners.guards import MAX_LOG_STD
from sb3_hybrid_grpo.learners.objective import Objective
from sb3_hybrid_grpo.maths.advantages import log_std_gradient, weighted_centered
from sb3_hybrid_grpo.vec.masks import restricted
from tests.helpers import small
from tests.toy_envs import AnySpaces

STATES, GROUP = 12, 3


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def leaf(array):
    return th.tensor(array, requires_grad=True)


def chained(rng, log_probs, entropy):
    """Back through random derivatives by both. :return: those derivatives"""
    by_log_prob, by_entropy = rng.normal(size=log_probs.shape), rng.normal(size=entropy.shape)
    th.autograd.backward([log_probs, entropy], [th.tensor(by_log_prob), th.tensor(by_entropy)])
    return by_log_prob, by_entropy


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("size", [1, 30])
@pytest.mark.parametrize("sizes", [[5], [2, 3], None], ids=["Discrete", "MultiDiscrete", "MultiBinary"])
def test_discrete_distributions(sizes, size, masked, rng):
    outputs = size * rng.normal(size=(STATES, 5))
    masks = rng.random((STATES, 5 if sizes else 10)) < (0.6 if masked else 1)
    masks[:, ::2] |= np.isin(np.arange(0, masks.shape[1], 2), [0, 2]) if sizes else ~masks[:, 1::2]
    logits, tensor = restricted(outputs, masks, not sizes), leaf(outputs)
    ours = Bernoulli(logits) if not sizes else Categorical(logits) if sizes == [5] else MultiCategorical(logits, sizes)
    flatter = ours.tempered(size)
    actions = np.stack([flatter.sample(ours.noise(rng, STATES)) for _ in range(GROUP)], axis=1)

    kind = reference.Categorical if sizes else lambda logits: reference.Bernoulli(logits=logits[:, 0])
    parts = [kind(logits=part) for part in restricted(tensor, masks, not sizes).split(sizes or 1, dim=1)]
    log_probs = sum(part.log_prob(th.tensor(actions[..., place].T).double()).T for place, part in enumerate(parts))
    entropy = sum(part.entropy() for part in parts)
    assert_allclose(ours.log_prob(actions), log_probs.detach(), atol=1e-9)
    assert_allclose(ours.entropy(), entropy.detach(), atol=1e-9)
    assert_allclose(ours.gradient(actions, *chained(rng, log_probs, entropy)), tensor.grad, atol=1e-9)


@pytest.mark.parametrize("log_std", [-MAX_LOG_STD, -5, 0, 5, MAX_LOG_STD])
def test_the_gaussian_up_to_the_bounds_of_sigma(log_std, rng):
    log_stds = log_std + np.array([[0, -0.5]])
    means = np.exp(log_std) * rng.normal(size=(STATES, 2))
    actions = means[:, None] + 2 * np.exp(log_stds) * rng.normal(size=(STATES, GROUP, 2))
    ours, tensors = Gaussian(means, log_stds), (leaf(means), leaf(log_stds))
    theirs = reference.Independent(reference.Normal(tensors[0], tensors[1].exp()), 1)
    log_probs = theirs.log_prob(th.tensor(actions).transpose(0, 1)).T
    assert_allclose(ours.log_prob(actions), log_probs.detach())
    derivatives = chained(rng, log_probs, theirs.entropy())
    assert_allclose(ours.gradient(actions, *derivatives), tensors[0].grad)
    assert_allclose(ours.log_std_gradient(actions, *derivatives), tensors[1].grad[0])


@pytest.mark.parametrize("log_std", [-MAX_LOG_STD, 0, MAX_LOG_STD])
def test_the_term_for_sigma_gives_back_what_centring_takes_from_mirrored_pairs(log_std, rng):
    half, deltas, weights = rng.normal(size=(STATES, 2, 2)), 3 + rng.normal(size=(STATES, 4)), np.full((STATES, 4), 0.25)
    noise, tensor = np.concatenate([half, -half], axis=1), leaf(np.full(2, float(log_std)))
    log_probs = reference.Normal(0, tensor.exp()).log_prob(th.tensor(math.exp(log_std) * noise)).sum(dim=2)
    whole, centred = (
        th.autograd.grad((th.tensor(weights * each) * log_probs).sum(), tensor, retain_graph=True)[0]
        for each in (deltas, weighted_centered(deltas, weights))
    )
    assert_allclose(log_std_gradient(deltas, weights, noise).sum(axis=0), whole - centred)


def plain_loss(objective, batch, log_probs, entropy, values, heads):
    """As PPO, GRPO and GSPO are usually written."""
    batch = Batch(*[None if each is None else th.as_tensor(each) for each in batch])
    advantages, log_ratios = batch.advantages, log_probs - batch.log_probs

    def mean(terms):
        return (batch.weights * terms).sum(dim=1).mean()

    if objective.standardize:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    if objective.squash:
        advantages = advantages.tanh()
    if objective.importance_sampling_level != "step":
        of_episodes = th.stack([log_ratios[batch.episodes == episode].mean() for episode in batch.episodes])[:, None]
        by_step = of_episodes.detach() + log_probs - log_probs.detach()
        log_ratios = of_episodes if objective.importance_sampling_level == "episode" else by_step
    clipped = log_ratios.exp().clamp(1 - objective.clip_range, 1 + objective.clip_range_high)
    loss = -mean(th.minimum(log_ratios.exp() * advantages, clipped * advantages))
    loss = loss - objective.ent_coef * mean(-log_probs if entropy is None else entropy[:, None])
    gaps = batch.reference_log_probs - log_probs
    loss = loss + objective.beta * mean(gaps.exp() - gaps - 1)
    if objective.limits is not None:
        low, high = map(th.as_tensor, objective.limits)
        loss = loss + objective.saturation_coef * ((heads - heads.clamp(low, high)) / (high - low) * 2).square().sum(1).mean()
    if objective.logistic:
        return loss + objective.vf_coef * functional.binary_cross_entropy_with_logits(values, batch.returns)
    values = values * objective.value_affine[0] + objective.value_affine[1]
    if objective.clip_range_vf is not None:
        values = batch.values + (values - batch.values).clamp(-objective.clip_range_vf, objective.clip_range_vf)
    return loss + objective.vf_coef * functional.mse_loss(values, batch.returns) / objective.target_scale**2


def batch_around(log_probs, rng, observations=None, actions=None):
    """With ratios on both sides of both clips."""
    old, reference_log_probs = log_probs + 0.5 * rng.normal(size=(2, *log_probs.shape))
    advantages, weights = rng.normal(size=log_probs.shape), rng.random(log_probs.shape)
    values, returns = rng.random((2, STATES))
    others = {"episodes": np.repeat(np.arange(5), [1, 2, 2, 3, 4]), "reference_log_probs": reference_log_probs}
    return Batch(observations, actions, old, advantages, weights, values, returns, **others)


OBJECTIVE = Objective(0.1, 0.2, ent_coef=0.3, vf_coef=0.7, beta=0.4)


@pytest.mark.parametrize("has_entropy", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"standardize": True, "squash": True},
        {"importance_sampling_level": "episode"},
        {"importance_sampling_level": "episode_step"},
        {"limits": (np.array([-1, 0.2]), np.array([0.5, 0.3]))},
        {"logistic": True},
        {"clip_range_vf": 1.5, "value_affine": (2.0, 0.5), "target_scale": 3.0},
    ],
    ids=str,
)
def test_the_objective(options, has_entropy, rng):
    objective, group = OBJECTIVE._replace(**options), 1 if "importance_sampling_level" in options else GROUP
    outputs = Outputs(*(rng.normal(size=shape) for shape in [(STATES, group), STATES, STATES, (STATES, 2)]))
    outputs = outputs if has_entropy else outputs._replace(entropy=None)
    batch, tensors = batch_around(outputs.log_probs, rng), [each if each is None else leaf(each) for each in outputs]
    stats, gradients = objective(outputs, batch)
    loss = plain_loss(objective, batch, *tensors)
    loss.backward()
    assert stats["loss"] == pytest.approx(loss.item()) and 0 < stats["clip_fraction"] < 1
    for ours, tensor in zip(gradients, tensors, strict=False):
        if tensor is not None and (ours is not None or tensor.grad is not None):
            assert_allclose(ours, tensor.grad, atol=1e-12)


@pytest.mark.parametrize("kind", [FusedLearner, AutogradLearner])
@pytest.mark.parametrize("activation", [th.nn.Tanh, th.nn.ReLU])
@pytest.mark.parametrize("log_std", [None, -6, 0, 10], ids=lambda each: "Discrete" if each is None else f"log σ {each}")
def test_a_learners_step_has_the_gradient_of_the_whole_loss(log_std, activation, kind, rng):
    space = spaces.Discrete(3) if log_std is None else spaces.Box(-1, 1, (2,))
    policy_kwargs = {"activation_fn": activation, "log_std_init": log_std or 0, "optimizer_class": th.optim.Adam}
    policy = small(HybridGRPO, AnySpaces(spaces.Box(-1, 1, (3,)), space), policy_kwargs=policy_kwargs).policy
    learner, observations = kind(policy), rng.normal(size=(STATES, 3)).astype(np.float32)
    sampler = learner.distribution(observations)
    actions = np.stack([sampler.sample(sampler.noise(rng, STATES)) for _ in range(GROUP)], axis=1)
    batch = batch_around(learner.log_probs(observations, actions), rng, observations, actions)

    taken = th.as_tensor(actions[..., 0] if log_std is None else actions).unbind(1)
    values, log_probs, entropy = zip(
        *(policy.evaluate_actions(th.as_tensor(observations), each) for each in taken), strict=True
    )
    loss = plain_loss(OBJECTIVE, batch, th.stack(log_probs, dim=1), entropy[0], values[0][:, 0].double(), None)
    expected = th.autograd.grad(loss, list(policy.parameters()))
    with learner.updating(StepSettings(0.0, 0.0, math.inf, clip_separately=False)):
        learner.step(OBJECTIVE(learner.forward(batch), batch)[1])
    for parameter, gradient in zip(policy.parameters(), expected, strict=True):
        assert_allclose(parameter.grad, gradient, atol=1e-3 * gradient.abs().max().item())
