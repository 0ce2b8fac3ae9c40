"""The estimator of MaxRL with a critic: each step is judged by how much it changed the chance of success."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_hybrid_grpo.collect.base import Collector
from sb3_hybrid_grpo.collect.episodes.stream import StreamCollector
from sb3_hybrid_grpo.data import Batch, EpisodeGroups, Estimate, Played
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.guards import output_limits
from sb3_hybrid_grpo.maths import chances as maths
from sb3_hybrid_grpo.maths import sizes
from sb3_hybrid_grpo.options import EpisodeOptions
from sb3_hybrid_grpo.recipes.base import ROLLOUT_STEPS, Appraisal, Task, Update
from sb3_hybrid_grpo.recipes.outcomes import Outcomes
from sb3_hybrid_grpo.recipes.statistics import of_episodes
from sb3_hybrid_grpo.vec.observations import concatenate, take

# Added to the advantages' RMS. Before the first success they are tiny, and magnified they would end the exploring.
FLOOR = 0.05
# Ten rewards of 0.1 in float32 sum to more than 1.
ROUNDING = 1e-4


class Chances(Outcomes):
    has_critic = True

    @classmethod
    def defaults(cls, given: Mapping[str, Any], task: Task) -> dict[str, Any]:
        own = {"batch_size": 256, "gae_lambda": 0.9, "ent_coef": "lin_0.05", "group_size": 1}
        if task.n_envs > sizes.MANY_ENVS:
            rollout = task.rollout_steps(sizes.LEAST_N_STEPS * task.n_envs)
            own["n_steps"], own["n_epochs"] = math.ceil(max(rollout, 1) / task.n_envs), sizes.epochs(rollout, ROLLOUT_STEPS, 4)
            own["batch_size"] = max(round(sizes.minibatch(rollout, ROLLOUT_STEPS)), 256)
        return super().defaults(given, task) | own

    def check(self) -> None:
        self.require(
            "critic=True",
            "the critic judges each step, and all steps weigh the same",
            scale_rewards="tail",
            leave_one_out=False,
            dynamic_sampling=False,
            clip_range_vf=None,
            loss_type="dr_grpo",
            importance_sampling_level="step",
        )
        super().check()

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

    def judge(self, record: EpisodeGroups, learner: Learner) -> Estimate:
        return _judge_steps(record, learner, self.options)

    def value_targets(self, record: EpisodeGroups, learner: Learner) -> Batch:
        return self.judge(record, learner).batch

    def appraisal(self, learner: Learner) -> Appraisal:
        own = {"gamma": self.options.gamma, "values": lambda observations: maths.sigmoid(learner.values(observations))}
        return super().appraisal(learner)._replace(**own)  # type: ignore[arg-type]

    def critic_rate(self, rate: float) -> float:
        return rate

    def update(self, policy: Any, rate: float) -> Update:
        update = super().update(policy, rate)
        return update._replace(
            objective=update.objective._replace(vf_coef=self.options.vf_coef, logistic=True, limits=output_limits(policy)),
            settings=update.settings._replace(critic_rate=self.critic_rate(rate), clip_separately=True),
        )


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
