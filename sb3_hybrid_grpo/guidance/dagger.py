"""Cloning a controller that can be asked: it labels the states that the clone reaches too (https://arxiv.org/abs/1011.0686)."""

import math

import numpy as np

from sb3_hybrid_grpo.collect.base import Collector
from sb3_hybrid_grpo.collect.stepping import RealEnvs
from sb3_hybrid_grpo.guidance.cloning import Clone, Examples, Outcome
from sb3_hybrid_grpo.guidance.controller import Controller
from sb3_hybrid_grpo.guidance.stand_in import StandIn
from sb3_hybrid_grpo.maths.sizes import MANY_ENVS
from sb3_hybrid_grpo.policies import env_actions, policy_actions
from sb3_hybrid_grpo.vec.masks import join, split
from sb3_hybrid_grpo.vec.observations import concatenate
from sb3_hybrid_grpo.vec.view import Frames, FrameStack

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
        self.stack, envs = FrameStack(self.view), self.venv.num_envs
        self.exploring, self.turn_steps = np.arange(envs) % 2 == 1, np.zeros(envs, int)
        self.steps = self.episodes = 0
        self.labelled: list[tuple[Frames, np.ndarray]] = []  # raw, since the statistics of VecNormalize move
        self.envs = RealEnvs(self.venv, self.masked, "imitate")
        collector.begin(self.envs.observations)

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
        envs, seen, labels = self.envs, list[Frames](), []
        while self.steps < until or not seen:
            answers = self.controller(envs.observations, envs.starts, envs.masks)
            frames = self.stack.push(join(self.view.raw(envs.observations), envs.masks), envs.starts)
            real = ~self.collector.batched.idle if self.collector.batched else np.ones(len(answers), bool)
            if real.any():
                seen.append(frames.select(real))
                labels.append(answers[real])
            self._step(answers)
        history, ages, masks = zip(*seen, strict=True)
        frames = Frames(concatenate(history), np.concatenate(ages), np.concatenate(masks) if self.masked else None)
        return frames, np.concatenate(labels)

    def _step(self, answers: np.ndarray) -> None:
        policy = self.clone.policy
        drawn = self.clone.act(self.envs.inputs, self.exploring) if self.labelled else policy_actions(policy, answers)
        step = self.envs.step(env_actions(policy, drawn))
        self.collector.add(step._replace(actions=drawn.reshape(step.actions.shape)))
        self._follow(step.dones)

    def _follow(self, dones: np.ndarray) -> None:
        """Calm turns show where the clone goes by itself, and the others where training will take it."""
        self.steps, self.episodes = self.steps + len(dones), self.episodes + int(dones.sum())
        changes = dones | (self.turn_steps >= TURN)
        self.exploring, self.turn_steps = self.exploring ^ changes, (self.turn_steps + 1) * ~changes
