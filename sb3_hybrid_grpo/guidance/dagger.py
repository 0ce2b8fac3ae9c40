"""Cloning a controller that can be asked: it labels the states that the clone reaches too (https://arxiv.org/abs/1011.0686)."""

import math
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_hybrid_grpo.collect.base import Collector, require_finite_step
from sb3_hybrid_grpo.collect.stepping import real_steps
from sb3_hybrid_grpo.guidance.cloning import Clone, Examples, Outcome
from sb3_hybrid_grpo.guidance.controller import Controller
from sb3_hybrid_grpo.guidance.stand_in import StandIn
from sb3_hybrid_grpo.maths.sizes import MANY_ENVS
from sb3_hybrid_grpo.policies import env_actions, policy_actions
from sb3_hybrid_grpo.vec.masks import join, split
from sb3_hybrid_grpo.vec.observations import Observations, concatenate, require_finite
from sb3_hybrid_grpo.vec.view import Frames, FrameStack
from sb3_hybrid_grpo.vec.workers import vec_env_name

# The steps of the first round, and with no budget the most of all rounds. Each adds this share of those before it.
FIRST_ROUND, ALL_ROUNDS, GROWTH = 400, 10_000, 0.5
# It then stops at the first match, or after so many steps at the second.
CLOSE, ENOUGH_STEPS, ENOUGH = 0.99, 2500, 0.9
# An env takes turns at exploring, which change with its episode or after this many steps.
TURN = 500


class Dagger:
    """The controller drives in the first round, and the clone in the others.

    :param collector: an open one, which is given all steps as one rollout
    """

    def __init__(self, clone: Clone, controller: Controller, stand_in: StandIn | None, collector: Collector) -> None:
        self.clone, self.controller, self.stand_in, self.collector = clone, controller, stand_in, collector
        self.venv, self.view, self.masked = collector.venv, controller.view, bool(collector.options.use_masking)
        self.name, self.stack = partial(vec_env_name, self.venv), FrameStack(self.view)
        envs = self.venv.num_envs
        self.starts, self.exploring, self.turn_steps = np.ones(envs, bool), np.arange(envs) % 2 == 1, np.zeros(envs, int)
        self.steps = self.episodes = 0
        # Both raw, since the statistics of VecNormalize move.
        self.round: list[tuple[Frames, np.ndarray]] = []
        self.labelled: list[tuple[Frames, np.ndarray]] = []
        observations: Any = self.venv.reset()
        require_finite(observations, "an observation", self.name)
        collector.begin(observations)
        self.stream = real_steps(self.venv, observations, self._act, self.masked, "imitate")

    def run(self, budget: int | None, at_most: float = math.inf) -> Outcome:
        """:param at_most: a limit for where there is no budget"""
        envs = self.venv.num_envs
        default = min(ALL_ROUNDS * math.sqrt(max(envs / MANY_ENVS, 1)), at_most)
        most = max((budget or default) // envs, 2) * envs  # in whole steps of all envs
        first = self._play(min(max(FIRST_ROUND, 8 * envs), most // envs // 2 * envs))
        self.controller.check_units(first[0].latest(), first[1])
        has_memory = self.stand_in is not None and not self.stand_in.repeats(*first)
        if has_memory:
            self.stand_in = None
        self._learn(*first)
        while True:
            end = self.steps + max(GROWTH * self.steps, FIRST_ROUND)
            frames, labels = self._play(most if end * (1 + GROWTH / 2) > most else end)
            match = self.clone.match(Examples(self.view.show(frames), labels))
            self._learn(frames, labels)
            if self.steps >= most or (budget is None and match >= (ENOUGH if self.steps >= ENOUGH_STEPS else CLOSE)):
                return Outcome(match, self.steps, self.episodes, has_memory)

    def _learn(self, frames: Frames, labels: np.ndarray) -> None:
        if scaler := self.clone.policy.scaler:
            scaler.observe(split(self.view.show(frames))[0])
        self.labelled.append((frames, labels))
        if self.stand_in is not None:
            self.labelled += self.stand_in.made_up(frames, labels)
        inputs = concatenate([self.view.show(each) for each, _ in self.labelled])
        self.clone.fit(Examples(inputs, np.concatenate([each for _, each in self.labelled])))

    def _play(self, until: float) -> tuple[Frames, np.ndarray]:
        """:return: the states of a round, and the controller's actions in them"""
        self.round, normalizer = [], unwrap_vec_normalize(self.venv)
        while self.steps < until or not self.round:
            step = next(self.stream)
            require_finite_step(step.next_observations, step.rewards, step.infos, normalizer, self.name)
            self.collector.add(step)
            self._follow(step.dones)
        seen, labels = zip(*self.round, strict=True)
        history, ages, masks = zip(*seen, strict=True)
        frames = Frames(concatenate(history), np.concatenate(ages), np.concatenate(masks) if self.masked else None)
        return frames, np.concatenate(labels)

    def _act(self, depth: int, running: np.ndarray, inputs: Observations) -> tuple[np.ndarray, np.ndarray]:
        shown, masks = split(inputs)
        answers = self.controller(shown, self.starts, masks)
        frames = self.stack.push(join(self.view.raw(shown), masks), self.starts)
        real = ~self.collector.batched.idle if self.collector.batched else np.ones(len(running), bool)
        if real.any():
            self.round.append((frames.select(real), answers[real]))
        drawn = self.clone.act(inputs, self.exploring) if self.labelled else policy_actions(self.clone.policy, answers)
        return drawn, env_actions(self.clone.policy, drawn)

    def _follow(self, dones: np.ndarray) -> None:
        """Calm turns show where the clone goes by itself, and the others where training will take it."""
        self.steps, self.episodes = self.steps + len(dones), self.episodes + int(dones.sum())
        changes = dones | (self.turn_steps >= TURN)
        self.starts, self.exploring, self.turn_steps = dones, self.exploring ^ changes, (self.turn_steps + 1) * ~changes
