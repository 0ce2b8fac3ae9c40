"""The learner for any policy, optimizer and device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_hybrid_grpo.common import randomness
from sb3_hybrid_grpo.data import Batch
from sb3_hybrid_grpo.learners.action_units import parameter_units, stepping_in
from sb3_hybrid_grpo.learners.base import Gradients, Learner, Outputs, StepSettings
from sb3_hybrid_grpo.learners.distributions import Bernoulli, Categorical, Gaussian, MultiCategorical, NoiseSource, Sampler
from sb3_hybrid_grpo.policies import ScalingPolicy, critic_parameters, dropout_layers, with_bonuses
from sb3_hybrid_grpo.vec.masks import join, masking, split
from sb3_hybrid_grpo.vec.observations import Observations, count, take

# A whole rollout of images at once would not fit on a device.
MAX_ROWS = 2048


def _numpy(tensor: th.Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


class CustomSampler(Sampler):
    """A distribution of the user's own. It draws from torch, so its noise is only a seed."""

    def __init__(self, distribution: sb3.Distribution) -> None:
        self.distribution = distribution

    def noise(self, source: NoiseSource, count: int) -> np.ndarray:
        return source.random((count, 1))

    def sample(self, noise: np.ndarray) -> np.ndarray:
        with randomness.preserved(generators := randomness.torch_generators()), th.no_grad():
            randomness.reseed(generators, int(noise[0, 0] * 2**53))
            return _numpy(self.distribution.sample()).reshape(len(noise), -1)

    def mode(self) -> np.ndarray:
        actions = _numpy(self.distribution.mode())
        return actions.reshape(len(actions), -1)


class AutogradLearner(Learner):
    def _call(self, function: Callable[..., Any], inputs: Observations, *others: Observations) -> Any:
        observations, masks = split(inputs)
        with with_bonuses(self.policy, observations), masking(self.policy, masks):
            return function(*map(self.as_tensors, (observations, *others)))

    @th.no_grad()
    def _in_chunks(self, function: Callable[..., th.Tensor], *batches: Any) -> np.ndarray:
        chunks = [slice(start, start + MAX_ROWS) for start in range(0, count(batches[0]), MAX_ROWS)]
        return _numpy(th.cat([self._call(function, *(take(batch, rows) for batch in batches)) for rows in chunks]))

    @th.no_grad()
    def act(self, observations: Observations, annotate: bool) -> tuple[np.ndarray, th.Tensor | None, th.Tensor | None]:
        actions, values, log_probs = self._call(self.policy, observations)
        return _numpy(actions), values, log_probs

    @th.no_grad()
    def distribution(self, observations: Observations) -> Sampler:
        head = self._call(self.policy.get_distribution, observations)
        kind = type(head)
        inner: Any = getattr(head, "distribution", None)
        if kind is sb3.CategoricalDistribution:
            return Categorical(_numpy(inner.logits))
        if kind is sb3.MultiCategoricalDistribution:
            return MultiCategorical(np.hstack([_numpy(part.logits) for part in inner]), head.action_dims)
        if kind is sb3.BernoulliDistribution:
            return Bernoulli(_numpy(inner.logits))
        if kind in (sb3.DiagGaussianDistribution, sb3.StateDependentNoiseDistribution):
            # Under gSDE this is the marginal over noise matrices, which gives each branch noise of its own.
            return Gaussian(_numpy(inner.mean), _numpy(inner.scale.log()), getattr(head, "bijector", None) is not None)
        return CustomSampler(head)

    def log_probs(self, observations: Observations, actions: np.ndarray) -> np.ndarray:
        return self._in_chunks(lambda *tensors: self._evaluate(*tensors)[0], observations, actions)

    def values(self, observations: Observations) -> np.ndarray:
        return self._in_chunks(self.policy.predict_values, split(observations)[0]).ravel()

    def features(self, observations: Observations) -> np.ndarray:
        extract = partial(ScalingPolicy.extract_features, self.policy, features_extractor=self.policy.vf_features_extractor)
        return self._in_chunks(extract, observations).reshape(count(observations), -1)

    def _evaluate(self, observations: Any, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor | None, th.Tensor]:
        policy = self.policy
        first, *others = (actions[..., 0] if isinstance(policy.action_space, spaces.Discrete) else actions.float()).unbind(1)
        values, log_prob, entropy = policy.evaluate_actions(observations, first)
        if getattr(policy.evaluate_actions, "__func__", None) is ActorCriticPolicy.evaluate_actions:
            # action_dist still holds these states, so one pass through the network serves the whole group.
            rest = [policy.action_dist.log_prob(other) for other in others]
        else:
            rest = [policy.evaluate_actions(observations, other)[1] for other in others]
        return th.stack([log_prob, *rest], dim=1), entropy, values.flatten()

    @contextmanager
    def updating(self, settings: StepSettings) -> Iterator[None]:
        optimizer, critic = self.policy.optimizer, set(critic_parameters(self.policy))
        everything = list(self.policy.parameters())
        sides = [[each for each in everything if (each in critic) == side] for side in (False, True)]
        self._settings, self._clip_groups = settings, sides if settings.clip_separately else [everything]
        self._units = parameter_units(self.policy, settings.action_unit)
        # The groups are split only for now, so that the optimizer's saved state has the same layout as PPO's.
        groups = optimizer.param_groups
        special = dict.fromkeys(critic, settings.critic_rate) | {getattr(self.policy, "log_std", None): settings.std_rate}
        rates = {each: rate for each, rate in special.items() if each is not None and rate not in (None, settings.actor_rate)}
        if rates:
            optimizer.param_groups = [
                group
                | {"params": [each for each in group["params"] if rates.get(each, settings.actor_rate) == rate], "lr": rate}
                for group in groups
                for rate in {settings.actor_rate, *rates.values()}
            ]
        self.policy.set_training_mode(True)
        for layer in dropout_layers(self.policy):
            layer.eval()
        try:
            yield
        finally:
            optimizer.param_groups = groups
            self.policy.set_training_mode(False)

    def forward(self, batch: Batch) -> Outputs:
        heads: list[Any] = [None]
        with self.policy.action_net.register_forward_hook(lambda _, __, outputs: heads.append(outputs)):
            results = self._call(self._evaluate, join(batch.observations, batch.action_masks), batch.actions)
        log_std = None
        if batch.log_std_gradients is not None:
            log_std = self.policy.action_dist.distribution.scale.log()  # type: ignore[union-attr]
        return self._keep_graph(
            batch, *results, heads=heads[-1] if isinstance(heads[-1], th.Tensor) else None, log_std=log_std
        )

    def _keep_graph(
        self, batch: Batch, log_probs: th.Tensor, entropy: Any, values: th.Tensor, *, heads: Any = None, log_std: Any = None
    ) -> Outputs:
        self._graph = (log_probs, entropy, None if batch.returns is None else values, heads, log_std)
        return Outputs(*[None if tensor is None else _numpy(tensor) for tensor in self._graph[:4]])  # type: ignore[arg-type]

    def step(self, gradients: Gradients) -> None:
        ends = [
            (tensor, th.as_tensor(gradient, dtype=tensor.dtype, device=tensor.device))
            for tensor, gradient in zip(self._graph, gradients, strict=True)
            if tensor is not None and gradient is not None and tensor.requires_grad
        ]
        if not ends:
            raise ValueError("Every parameter that the loss depends on is frozen, so there is nothing to train.")
        self.policy.optimizer.zero_grad()
        th.autograd.backward(*zip(*ends, strict=True))
        with stepping_in(self._units):
            for parameters in self._clip_groups:
                th.nn.utils.clip_grad_norm_(parameters, self._settings.max_grad_norm)
            self.policy.optimizer.step()
