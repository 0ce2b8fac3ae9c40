"""Shortcuts that several test files use."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_hybrid_grpo import GRPO, HybridGRPO, MaxRL
from tests.toy_envs import Scripted

ALGORITHMS = [HybridGRPO, GRPO, MaxRL]
saved_under_numpy_2 = pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 cannot read the pickles of NumPy 2")


def small(algorithm, env="CartPole-v1", policy="MlpPolicy", **options):
    """A model whose rollouts take a moment. HybridGRPO learns from every step, as on a user's own env."""
    quick = {"learn_from": "every_step"} if algorithm is HybridGRPO else {"group_size": 3}
    if algorithm is HybridGRPO and options.get("group_size") != 1:
        quick["branch_steps"] = 4
    if "learning_rate" in options:
        quick["desired_kl"] = 0
    return algorithm(policy, env, **{"n_steps": 16, "n_epochs": 2, "seed": 0, **quick, **options})


def branches(env="CartPole-v1", policy="MlpPolicy", **options):
    """A small HybridGRPO that learns from first actions."""
    return small(HybridGRPO, env, policy, **{"learn_from": "first_action", **options})


def every_step(env, policy="MlpPolicy", **options):
    """A HybridGRPO that learns from every step: from 8 real steps, and 8 groups of 2 branches of 16."""
    quick = {"learn_from": "every_step", "n_steps": 8, "n_epochs": 2, "seed": 0}
    if options.get("group_size") != 1:
        quick |= {"simulator": "snapshot", "branch_steps": 16}
    if "learning_rate" in options:
        quick["desired_kl"] = 0
    return HybridGRPO(policy, env, **quick | options)


def weights(module):
    return th.nn.utils.parameters_to_vector(module.parameters()).detach().numpy().copy()


def scalars(folder):
    """TensorBoard's own reading of a run: {tag: [(step, value), ...]}."""
    events = EventAccumulator(str(folder)).Reload()
    # Files from the same second are read in the order of their names, where 10 comes before 9.
    return {tag: sorted((event.step, event.value) for event in events.Scalars(tag)) for tag in events.Tags()["scalars"]}


class Hook(BaseCallback):
    """Calls the given functions with itself."""

    def __init__(self, step=None, rollout_start=None, rollout_end=None):
        super().__init__()
        self.step, self.rollout_start, self.rollout_end = step, rollout_start, rollout_end

    def _on_step(self):
        return self.step is None or self.step(self) is not False

    def _on_rollout_start(self):
        if self.rollout_start:
            self.rollout_start(self)

    def _on_rollout_end(self):
        if self.rollout_end:
            self.rollout_end(self)


def with_constant_critic(model, value):
    model.policy.value_net.weight.detach().zero_()
    model.policy.value_net.bias.detach().fill_(value)
    return model


hybrid_and_grpo = pytest.mark.parametrize("algorithm", [HybridGRPO, GRPO])


STATES = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)


def assert_learns_to_act_large(model, timesteps=200):
    """AnySpaces pays the sum of the action."""
    observations = model.env.reset()
    before = np.mean([model.predict(observations)[0] for _ in range(60)])
    model.learn(timesteps)
    after = [model.predict(observations)[0] for _ in range(60)]
    assert all(model.action_space.contains(action[0].astype(model.action_space.dtype)) for action in after)
    assert np.mean(after) > before + 0.1


class Laplace(DiagGaussianDistribution):
    def proba_distribution(self, mean_actions, log_std):
        self.distribution = th.distributions.Laplace(mean_actions, log_std.exp())
        return self


class LaplacePolicy(ActorCriticPolicy):
    def _build(self, lr_schedule):
        self.action_dist = Laplace(2)
        super()._build(lr_schedule)


def short_episodes(algorithm):
    return {} if algorithm is HybridGRPO else {"max_episode_steps": 8}


MAKERS = {"every_step": every_step, "branches": branches, **{kind.__name__: partial(small, kind) for kind in (GRPO, MaxRL)}}


every_model = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def messages_of(model, timesteps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(timesteps)
    return [str(each.message) for each in caught]


def first_batch(script, critic=10.0, **options):
    """The first rollout on a scripted env, with a critic that says the same of every state."""
    plain = {"gamma": 0.9, "revisits": 0, "normalize_advantage": False}
    if options.get("group_size") != 1:
        plain["simulator"] = "snapshot"
    model = branches(Scripted(script), **plain | options)
    return with_constant_critic(model, critic).learn(1).rollout_buffer
