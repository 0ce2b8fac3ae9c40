"""The estimator of MaxRL with a critic: each step is judged by how much it changed the chance of success."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_hybrid_grpo.collect.base import Collector
from sb3_hybrid_grpo.collect.episodes.stream import StreamCollector
from sb3_hybrid_grpo.data import Batch, EpisodeGroups, Estimate, Played
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.estimators.base import Appraisal
from sb3_hybrid_grpo.estimators.losses import SATURATION_COEF, Loss, clipped_objective
from sb3_hybrid_grpo.estimators.outcomes import OUTCOMES, Outcomes
from sb3_hybrid_grpo.estimators.statistics import of_episodes
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.maths import sizes
from sb3_hybrid_grpo.maths import success_critic as maths
from sb3_hybrid_grpo.maths.sizes import ROLLOUT_STEPS
from sb3_hybrid_grpo.options import EpisodeOptions
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.plan import Now
from sb3_hybrid_grpo.plan.recipe import FITTED, USUAL, Defaults, Given, Recipe, because, require
from sb3_hybrid_grpo.vec.observations import concatenate, take

# Added to the advantages' RMS. Before the first success they are tiny, and magnified they would end the exploring.
FLOOR = 0.05
# Ten rewards of 0.1 in float32 sum to more than 1.
ROUNDING = 1e-4


def defaults(given: Given, facts: Facts) -> Defaults:
    require(
        given,
        "critic=True",
        "the critic judges each step, and all steps weigh the same",
        scale_rewards="tail",
        leave_one_out=False,
        dynamic_sampling=False,
        clip_range_vf=None,
        loss_type="dr_grpo",
        importance_sampling_level="step",
    )
    own, n_envs = because(USUAL, group_size=1, batch_size=256, gae_lambda=0.9, ent_coef="lin_0.05"), facts.env.n_envs
    if n_envs > sizes.MANY_ENVS:
        rollout = facts.length.rollout_steps(sizes.LEAST_N_STEPS * n_envs)
        own |= because(
            FITTED,
            n_steps=math.ceil(max(rollout, 1) / n_envs),
            n_epochs=sizes.epochs(rollout, ROLLOUT_STEPS, 4),
            batch_size=max(round(sizes.minibatch(rollout, ROLLOUT_STEPS)), 256),
        )
    return OUTCOMES.defaults(given, facts) | own


def unused(options: EpisodeOptions, facts: Facts) -> dict[str, str]:
    return {"max_resamples": "dynamic_sampling is False"}


def loss(options: EpisodeOptions, now: Now) -> Loss:
    objective = clipped_objective(now)._replace(vf_coef=options.vf_coef, logistic=True, saturation_coef=SATURATION_COEF)
    return Loss(objective, now.value_learning_rate, clips_separately=True)


class SuccessCritic(Outcomes):
    has_critic = True

    @property
    def collector(self) -> type[Collector]:
        return StreamCollector if self.options.group_size == 1 else super().collector

    def prepare(self, policy: Any) -> None:
        super().prepare(policy)
        self.adopt(policy, {})

    def adopt(self, policy: Any, saved: Mapping[str, Any]) -> None:
        """A value head that has not learned chances says nothing of them, so it starts at even ones."""
        for parameter in () if saved.get("critic") else policy.value_net.parameters():
            parameter.detach().zero_()

    def penalized(self, record: EpisodeGroups) -> EpisodeGroups:
        """Outcomes must stay within 0 and 1, so they are shifted and shrunk by the worst of the recent penalties."""
        groups = super().penalized(record).groups
        penalties = [self.limits.penalty(each.costs) for group in groups for each in group]
        worst = self.state.own["worst penalty"] = max([0.9 * self.state.own.get("worst penalty", 0), *penalties])
        groups = [[each._replace(outcome=(each.outcome + worst) / (1 + worst)) for each in group] for group in groups]
        return record._replace(groups=groups)

    def estimate(self, record: EpisodeGroups, learner: Learner, rng: np.random.Generator) -> Estimate:
        return _judge_steps(record, learner, self.options)

    def value_targets(self, record: EpisodeGroups, learner: Learner) -> Batch:
        return _judge_steps(record, learner, self.options).batch

    def appraisal(self, learner: Learner) -> Appraisal:
        own = {"gamma": self.options.gamma, "values": lambda observations: maths.sigmoid(learner.values(observations))}
        return super().appraisal(learner)._replace(**own)  # type: ignore[arg-type]


def _judge_steps(record: EpisodeGroups, learner: Learner, options: EpisodeOptions) -> Estimate:
    ended, outcomes = [episode for group in record.groups for episode in group], record.outcomes.ravel()
    if len(beyond := outcomes[np.abs(outcomes - 0.5) > 0.5 + ROUNDING]):
        raise OptionError(
            f"critic=True predicts the chance of success, but an episode's outcome was {beyond[0]:g}. Say what counts as "
            "one with success=, keep the outcomes within 0 and 1, or use HybridGRPO for returns."
        )
    pieces = [(take(each.observations, slice(each.learned, None)), each.actions[each.learned :]) for each in ended]
    pieces += [(each.observations, each.actions) for each in record.unfinished]
    observations, actions = concatenate([each for each, _ in pieces]), np.concatenate([each for _, each in pieces])
    lengths, endings = np.array([len(each) for _, each in pieces]), outcomes
    if record.unfinished:
        following = learner.values(concatenate([each.following for each in record.unfinished]))
        endings = np.concatenate([outcomes, options.gamma * maths.sigmoid(following)])
    values = maths.sigmoid(learner.values(observations).astype(np.float64))
    returns = maths.lambda_returns(values, lengths, endings, options.gamma, options.gae_lambda)
    advantages = maths.relative_gains(returns, values, maths.EPSILON)
    if options.normalize_advantage:
        advantages /= np.sqrt(np.mean(advantages**2)) + FLOOR
    log_probs = learner.log_probs(observations, actions)
    batch = Batch(observations, actions, log_probs, advantages[:, None], np.ones(log_probs.shape), values, returns)
    return Estimate(batch, of_episodes(record) | _calibration(ended, learner, options.gamma) if ended else {})


def _calibration(ended: list[Played], learner: Learner, gamma: float) -> dict[str, float]:
    """Before the critic has learned how these episodes ended."""
    chances = maths.sigmoid(learner.values(concatenate([each.observations for each in ended])))
    outcomes = np.concatenate([each.outcome * gamma ** np.arange(len(each.actions))[::-1] for each in ended])
    return {
        "critic/mean_chance": float(chances.mean()),
        "critic/mean_outcome": float(outcomes.mean()),
        "critic/calibration_error": maths.calibration_error(chances, outcomes),
        "critic/brier_score": float(np.mean((chances - outcomes) ** 2)),
    }


SUCCESS_CRITIC = Recipe("success_critic", defaults, unused, OUTCOMES.length, SuccessCritic, loss)
