"""Sizes and horizons that follow the steps of a run."""

import math

# A run of fewer simulator steps is short. One of more gets the sizes that cost the least time.
FEW_STEPS = 250_000
# The steps that an update learns from, and those of branches that go with each timestep.
ROLLOUT_STEPS, BRANCH_STEPS_PER_TIMESTEP = 1024, 32
# A run has at least this many rollouts, so that the last one passes its budget by little.
MIN_ROLLOUTS = 25
# Each env's steps in a long run's rollout, at least, or GAE would lean on the critic too much. So with many it has to grow.
LEAST_N_STEPS, MANY_ENVS = 16, 64
# Those of a new policy's first rollout, and the steps of training that add 1 to them.
FIRST_N_STEPS, STEPS_PER_N_STEP = 6, 12_000
# The horizon 1 / (1 − γ) of a new policy, and the steps of training that add 1 to it.
FIRST_HORIZON, STEPS_PER_HORIZON = 50, 150
# No rollout counts for more steps than this there: an update moves the policy only so far.
MOST_STEPS_COUNTED = 1200


def rollout_steps(longest: int, steps: float, steps_before: int = 0) -> float:
    """``longest`` in a long run. A short one has fewer steps in a rollout and fewer rollouts, in equal parts.

    :param steps: those of this run
    :param steps_before: those of the runs that it continues
    """
    return min(longest * math.sqrt(min((steps_before + steps) / FEW_STEPS, 1)), steps / MIN_ROLLOUTS)


def early_n_steps(n_steps: int, n_envs: int, steps_trained: float) -> int:
    """With many envs, the rollouts of a new policy start short: it gains more from updates than from looking far ahead."""
    return math.ceil(min(n_steps, max(FIRST_N_STEPS, LEAST_N_STEPS * MANY_ENVS / n_envs) + steps_trained / STEPS_PER_N_STEP))


def minibatch(rollout: float, usual: int) -> float:
    """A quarter of a rollout. Beyond the usual one, minibatches grow in size and in number, in equal parts."""
    return min(rollout, math.sqrt(rollout * usual)) / 4


def epochs(rollout: float, usual: int, passes: int) -> int:
    """More passes over a shorter rollout than the usual one, up to two and a half times as many, and fewer over a longer."""
    return max(round(passes * min(math.sqrt(usual / max(rollout, 1)), 2.5)), 1)


def rate_factor(rollout: float, usual: int) -> float:
    """A rollout longer than the usual one is surer of its gradients, and has to make up for fewer updates."""
    return min(max(rollout / usual, 1), 3)


def discount(gamma: float, steps_trained: float) -> float:
    """γ of a horizon that grows with training, up to that of ``gamma``.

    Few steps say little about the far future. And to a poor policy that looks far ahead, ending the episode may seem best.
    """
    return min(gamma, 1 - 1 / (FIRST_HORIZON + steps_trained / STEPS_PER_HORIZON))
