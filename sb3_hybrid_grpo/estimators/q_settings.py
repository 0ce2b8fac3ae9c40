"""The settings of the estimator with a Q critic: its constants, the defaults of its options, and its loss."""

import math

from sb3_hybrid_grpo.estimators import every_step
from sb3_hybrid_grpo.estimators.losses import Loss, step_loss
from sb3_hybrid_grpo.maths.sizes import FEW_STEPS
from sb3_hybrid_grpo.options import HybridOptions
from sb3_hybrid_grpo.plan.facts import Facts
from sb3_hybrid_grpo.plan.plan import Now
from sb3_hybrid_grpo.plan.recipe import USUAL, Defaults, Given, because, require
from sb3_hybrid_grpo.plan.sizes import Sizing

# Branches halve the states that a run shows, so they wait for a long one, where noise is what is left to beat.
# After shorter rollouts, as the pieces of a run would have, the actor moves faster than the critic learns.
SIZING = Sizing(longest_rollout=200, least_n_steps=1, min_groups=1, least_steps_to_branch=FEW_STEPS, shortest_rollout=64)
# See ``effort``. At the least, a step is replayed about as often as PPO's epochs would.
FULL_EFFORT_STEPS, LEAST_EFFORT = 100_000, 0.05

# The critic

WIDTH, MINIBATCH = 128, 256
# It learns from this many remembered steps for each new one, in sequences.
REPLAYS, SEQUENCE = 96, 16
# Its targets are made anew for each lesson, of so many steps.
LEAST_LESSON, MOST_LESSON = 512, 4096
# The share of the replays that need not wait for the rollout's own steps.
EARLY_SHARE = 0.9
# It catches up on at most this many steps of a cloning.
MOST_BACKLOG = 10_000
# Of its weights; see ``QFunction.fit``. As a prior's weight would, it falls with the steps of a long run.
DECAY = 6.0
# Its targets have this share of the policy's noise. The result will act without any, and not pay for it.
TARGET_NOISE = 0.3

# The actor

# A new one waits for this share of the run, or it would follow a critic that has seen too little into lasting habits.
WAIT_SHARE = 0.03
# An update takes this many states for each new one. So it has many steps, and suits earlier episodes too.
STATES = 8
# The actions that are judged in each state, and the most of a Discrete space that are all judged.
ACTIONS, ALL_ACTIONS = 8, 16
# σ starts at d^−power, and ends at a share of that. Under less noise, a body keeps the first gait that it finds.
STD_POWER, FINAL_STD_RATIO = 1 / 3, 0.2
# Actions beyond the bounds are all alike to the critic, so nothing else would bring back a mean that it has pushed there.
SATURATION_COEF = 0.3
# Of the advantages, in standard deviations of the critic's targets.
NOISE_FLOOR = 0.003

# Sparse rewards

# The latest steps, which show whether they are.
RECENT = 2000
# The chance that a step keeps the last one's noise, at first, and the share of the run in which it falls to 0.
FIRST_HOLD, HOLD_SHARE = 0.95, 0.15


def effort(steps: float) -> float:
    """The share of ``REPLAYS`` and ``STATES`` in a run of so many steps. A long one's work grows with their square root."""
    return max(math.sqrt(FULL_EFFORT_STEPS / max(steps, FULL_EFFORT_STEPS)), LEAST_EFFORT)


def defaults(given: Given, facts: Facts) -> Defaults:
    who, reason = 'learn_from="q_critic"', 'that belongs to learn_from="every_step"'
    require(given, who, reason, advantage="group", use_sde=False)
    own = because(USUAL, batch_size=64, n_epochs=2, gae_lambda=0.4, ent_coef="lin_0.15")
    if given["ent_coef"]:
        own |= because("ent_coef was given, and acts only through σ", final_std_ratio="learned")
    else:
        own |= because("a σ that is learned would shrink until the critic saw no difference", final_std_ratio=FINAL_STD_RATIO)
    return every_step.defaults(given, facts, _sizing(facts)) | own


def _sizing(facts: Facts) -> Sizing:
    """Rollouts go on growing in a long run, so that each update is of the same size."""
    steps = max(facts.length.total(1), FEW_STEPS) if facts.length.has_limit else FEW_STEPS
    return SIZING._replace(longest_rollout=round(SIZING.longest_rollout * effort(FEW_STEPS) / effort(steps)))


def loss(options: HybridOptions, now: Now) -> Loss:
    usual = step_loss(options, now)
    return usual._replace(objective=usual.objective._replace(saturation_coef=SATURATION_COEF))
