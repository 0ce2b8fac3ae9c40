"""The ways of learning, for a language model: a completion is an episode or a lane, and a token a step."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_hybrid_grpo.data import Batch
from sb3_hybrid_grpo.recipes.base import Recipe, Task, Update
from sb3_hybrid_grpo.recipes.chances import Chances
from sb3_hybrid_grpo.recipes.every_step import EveryStep
from sb3_hybrid_grpo.recipes.first_action import FirstAction
from sb3_hybrid_grpo.recipes.outcomes import Outcomes
from sb3_hybrid_grpo.recipes.q_critic import QCritic
from sb3_hybrid_grpo.text.collectors import EpisodeTexts, LaneTexts
from sb3_hybrid_grpo.text_spaces import DEFAULT_COMPLETIONS

# The critic is one layer, which starts from nothing and gets few steps.
CRITIC_RATE = 0.03


class Text(Recipe):
    """Comes before another recipe among the bases. It takes one step of Adam on each rollout, unless that is long."""

    is_pretrained, collector = True, EpisodeTexts

    @classmethod
    def defaults(cls, given: Mapping[str, Any], task: Task) -> dict[str, Any]:
        update = {"learning_rate": "lin_0.0003_0.00003", "batch_size": 1024, "n_epochs": 1, "clip_range": 0.2, "ent_coef": 0.0}
        rollout = {"n_steps": math.ceil(32 / task.n_envs), "gamma": 1.0, "gae_lambda": 1.0}
        return Outcomes.defaults(given, task) | update | rollout

    @classmethod
    def default_timesteps(cls, group_size: int | None) -> int:
        return DEFAULT_COMPLETIONS

    def default_steps(self) -> None:
        pass

    def check(self) -> None:
        super().check()
        reason = "its tokens are sampled one by one, and it is its own simulator"
        self.require("A language model", reason, use_sde=False, learn_from="every_step", simulator="auto")

    def use_soap(self, policy: Any) -> None:
        pass

    def reference_log_probs(self, batch: Batch, learner: Any) -> np.ndarray:
        return learner.reference_log_probs(batch)

    def update(self, policy: Any, rate: float) -> Update:
        return super().update(policy, rate)._replace(target_kl=None, whole_episodes=True)  # type: ignore[safe-super]


class TextOutcomes(Text, Outcomes):
    pass


class TextChances(Text, Chances):
    def critic_rate(self, rate: float) -> float:
        return CRITIC_RATE


class TextLanes(Text, EveryStep):
    collector, horizon_grows = LaneTexts, False  # type: ignore[assignment]

    @classmethod
    def defaults(cls, given: Mapping[str, Any], task: Task) -> dict[str, Any]:
        values = super().defaults(given, task)
        # Each env needs room for a group from a prompt, and for one from a prefix.
        n_steps = max(values["n_steps"], 2 * (given["group_size"] or values["group_size"]))
        lanes = {"learn_from": cls.name, "n_steps": n_steps, "branch_steps": 1, "revisits": 1}
        return values | lanes | {"value_learning_rate": CRITIC_RATE}


#: What takes the place of each recipe. One that has no form for text gets the one that refuses its options.
RECIPES = {Outcomes: TextOutcomes, Chances: TextChances, EveryStep: TextLanes, FirstAction: TextLanes, QCritic: TextLanes}
