"""The ways of learning, for a language model: a completion is an episode or a branch, and a token a step."""

import math
from functools import partial
from typing import Any

import numpy as np

from sb3_hybrid_grpo.data import Scores
from sb3_hybrid_grpo.estimators.base import Estimator
from sb3_hybrid_grpo.estimators.every_step import EVERY_STEP, EveryStep
from sb3_hybrid_grpo.estimators.losses import Loss
from sb3_hybrid_grpo.estimators.outcomes import OUTCOMES, Outcomes, is_maxrl
from sb3_hybrid_grpo.estimators.success_critic import SUCCESS_CRITIC, SuccessCritic
from sb3_hybrid_grpo.plan.facts import Facts, Length
from sb3_hybrid_grpo.plan.plan import Now
from sb3_hybrid_grpo.plan.recipe import Defaults, Given, Recipe, because, require
from sb3_hybrid_grpo.text.collectors import BranchTexts, EpisodeTexts
from sb3_hybrid_grpo.text_spaces import DEFAULT_COMPLETIONS

# The critic is one layer, which starts from nothing and gets few steps.
CRITIC_RATE = 0.03
FOR_TEXT = "the defaults for a language model"


def _defaults(usual: Recipe, given: Given, facts: Facts) -> Defaults:
    """It takes one step of Adam on each rollout, unless that is long."""
    reason = "its tokens are sampled one by one, and it is its own simulator"
    require(given, "A language model", reason, use_sde=False, learn_from="every_step", simulator="auto", limits=None)
    defaults = usual.defaults(given, facts)
    group_size, n_steps = 16 if is_maxrl(given) else 8, math.ceil(32 / facts.env.n_envs)
    if usual.name == "every_step":
        # Each env needs room for a group from a prompt, and for one from a prefix.
        n_steps = max(n_steps, 2 * (given["group_size"] or group_size))
        defaults |= because(FOR_TEXT, learn_from="every_step", revisits=1, value_learning_rate=CRITIC_RATE)
    return {
        **defaults,
        **because(FOR_TEXT, group_size=group_size, n_steps=n_steps, batch_size=1024, n_epochs=1, gamma=1.0, gae_lambda=1.0),
        **because(FOR_TEXT, learning_rate="lin_0.0003_0.00003", desired_kl=0.0, clip_range=0.2, ent_coef=0.0),
    }


def _unused(usual: Recipe, options: Any, facts: Facts) -> dict[str, str]:
    return {"branch_steps": "a branch is a whole completion"} if usual.name == "every_step" else usual.unused(options, facts)


def _length(options: Any, facts: Facts) -> Length:
    return Length(timesteps=DEFAULT_COMPLETIONS)


def _loss(usual: Recipe, options: Any, now: Now) -> Loss:
    if usual.name == "success_critic":
        now = now._replace(value_learning_rate=CRITIC_RATE)
    return usual.loss(options, now)._replace(whole_episodes=True)


class Text(Estimator):
    """Comes before another estimator among the bases."""

    is_pretrained, collector = True, EpisodeTexts

    def use_soap(self, policy: Any) -> None:
        pass

    def evaluate(self, collector: Any, learner: Any, episodes: int, longest: int, rng: np.random.Generator) -> Scores:
        return collector.greedy_scores(episodes, rng)


class TextOutcomes(Text, Outcomes):
    pass


class TextSuccessCritic(Text, SuccessCritic):
    pass


class TextEveryStep(Text, EveryStep):
    collector, horizon_grows = BranchTexts, False  # type: ignore[assignment]


def _for_text(usual: Recipe, estimator: type[Text]) -> Recipe:
    return Recipe(usual.name, partial(_defaults, usual), partial(_unused, usual), _length, estimator, partial(_loss, usual))


#: What takes the place of each recipe. One that has no form for text gets the one that refuses its options.
RECIPES = {
    "outcomes": _for_text(OUTCOMES, TextOutcomes),
    "success_critic": _for_text(SUCCESS_CRITIC, TextSuccessCritic),
    **dict.fromkeys(("every_step", "first_action", "q_critic"), _for_text(EVERY_STEP, TextEveryStep)),
}
