"""The estimator that learns from every step: GAE from the critic, less the noise that a lane shares with its siblings."""

import numpy as np

from sb3_hybrid_grpo.data import Batch, Estimate, Experience, Rollout
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.maths.advantages import advantage_scale, sibling_baseline
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.recipes.gae import gae_batch
from sb3_hybrid_grpo.recipes.returns import Scales
from sb3_hybrid_grpo.recipes.statistics import spread_of
from sb3_hybrid_grpo.vec.observations import by_lane, concatenate


def estimate(rollout: Rollout, learner: Learner, options: HybridOptions, scales: Scales) -> Estimate:
    """The batch holds the real steps, env by env, and then those of the lanes."""
    parts = [] if rollout.real is None else [Estimate(gae_batch(rollout.real, learner, options, scales), {})]
    parts += [] if rollout.lanes is None else [_lane_batch(rollout.lanes, learner, options, scales)]
    fields = zip(*[part.batch for part in parts], strict=True)
    batch, stats = Batch(*[None if each[0] is None else concatenate(each) for each in fields]), parts[-1].stats  # type: ignore[arg-type]
    assert batch.returns is not None
    if options.normalize_advantage:
        centered = batch.advantages - batch.advantages.mean()
        scale = advantage_scale(centered, batch.weights, scales.targets.updated(batch.returns).std)
        batch = batch._replace(advantages=centered / scale)
    return Estimate(batch, stats)


def _lane_batch(lanes: Experience, learner: Learner, options: HybridOptions, scales: Scales) -> Estimate:
    batch = gae_batch(lanes, learner, options, scales)
    assert batch.returns is not None
    shape = (-1, options.group_size, len(lanes.rewards))
    taken = np.ones(len(batch.returns), dtype=bool) if lanes.taken is None else by_lane(lanes.taken)
    stats = spread_of(batch.returns.reshape(shape)[..., 0])
    if options.advantage == "group":
        baseline, weights = sibling_baseline(batch.advantages.reshape(shape), taken.reshape(shape))
        batch = batch._replace(advantages=batch.advantages - baseline.reshape(-1, 1))
        stats["groups/sibling_weight"] = float(weights.mean())
    return Estimate(batch if lanes.taken is None else batch.select(np.flatnonzero(taken)), stats)
