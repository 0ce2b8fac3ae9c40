"""The estimator of MaxRL with a critic: each step is judged by how much it changed the chance of success."""

import numpy as np

from sb3_hybrid_grpo.data import Batch, EpisodeGroups, Estimate, Played
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.maths import chances as maths
from sb3_hybrid_grpo.options import MaxRLOptions
from sb3_hybrid_grpo.recipes.statistics import of_episodes
from sb3_hybrid_grpo.vec.observations import concatenate, take

# Added to the advantages' RMS. Before the first success they are tiny, and magnified they would end the exploring.
FLOOR = 0.05
# Ten rewards of 0.1 in float32 sum to more than 1.
ROUNDING = 1e-4


def estimate(record: EpisodeGroups, learner: Learner, options: MaxRLOptions) -> Estimate:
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

    def judged(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chances = maths.sigmoid(logits)
        return maths.lambda_returns(chances, lengths, endings, options.gamma, options.gae_lambda), chances

    logits = learner.values(observations).astype(np.float64)
    returns, values = judged(logits)
    corrected = returns, values
    if options.group_size > 1:
        first = values[lengths.cumsum() - lengths].reshape(record.outcomes.shape)
        corrected = judged(logits + maths.group_corrections(first, record.outcomes).repeat(lengths))
    advantages = maths.relative_gains(*corrected, maths.EPSILON)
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
