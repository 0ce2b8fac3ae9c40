"""The first actions of a state's branches, and the weights that make their mean an expectation under the policy."""

import numpy as np

from sb3_hybrid_grpo.data import Proposal
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.distributions import Categorical, Distribution, Gaussian, Sampler


def propose(
    sampler: Sampler, states: int, size: int, temperature: float, independent: bool, rng: np.random.Generator
) -> Proposal:
    """Take a few legal Discrete actions whole, give an untempered Gaussian mirrored pairs, and draw all else independently."""
    if independent or not isinstance(sampler, Categorical):
        return _drawn(sampler, states, size, temperature, independent, rng)
    few = sampler.legal.sum(axis=1) <= size
    # The legal actions come first. Places that are left repeat the first of them, with no weight.
    order = (~sampler.legal).argsort(axis=1, kind="stable")[:, :size]
    actions = np.where(np.take_along_axis(sampler.legal, order, axis=1), order, order[:, :1])[..., None]
    weights = np.take_along_axis(sampler.probs, order, axis=1).astype(np.float64)
    if sampler.logits.shape[1] <= size:
        return Proposal("enumerated", actions, weights)
    drawn = _drawn(sampler, states, size, temperature, independent, rng)
    drawn.actions[few], drawn.weights[few] = actions[few], weights[few]
    return drawn._replace(enumerated=few)


def _drawn(
    sampler: Sampler, states: int, size: int, temperature: float, independent: bool, rng: np.random.Generator
) -> Proposal:
    def draw(source: Sampler) -> np.ndarray:
        return np.stack([source.sample(source.noise(rng, states)) for _ in range(size)], axis=1)

    uniform = np.full((states, size), 1 / size)
    if temperature != 1:
        if not isinstance(sampler, Distribution):
            raise OptionError("sampling_temperature must be 1 for a policy with an action distribution of its own.")
        tempered = sampler.tempered(temperature)
        actions = draw(tempered)
        weights = uniform * np.exp(sampler.log_prob(actions) - tempered.log_prob(actions))
        return Proposal("independent", sampler.squash(actions), weights)

    if not independent and isinstance(sampler, Gaussian) and size % 2 == 0:
        halves = [sampler.noise(rng, states) for _ in range(size // 2)]
        noise = [sign * half for half in halves for sign in (1, -1)]
        actions = np.stack([sampler.sample(each) for each in noise], axis=1)
        return Proposal("mirrored", sampler.squash(actions), uniform, np.stack(noise, axis=1))

    return Proposal("independent", sampler.squash(draw(sampler)), uniform)
