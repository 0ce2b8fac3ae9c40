"""Cloning a controller that can be asked: it labels the states that the clone reaches too (https://arxiv.org/abs/1011.0686)."""

import math
from functools import partial
from typing import Any, cast

import numpy as np
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_hybrid_grpo.collect.base import Collector, Step, require_finite_step
from sb3_hybrid_grpo.guidance.cloning import Clone, Examples, Outcome
from sb3_hybrid_grpo.guidance.controller import Controller
from sb3_hybrid_grpo.maths.imitation import nearby
from sb3_hybrid_grpo.maths.sizes import MANY_ENVS
from sb3_hybrid_grpo.policies import env_actions, policy_actions
from sb3_hybrid_grpo.vec.masks import VecMasks, join, split
from sb3_hybrid_grpo.vec.observations import arrays, concatenate, map_arrays, require_finite, take
from sb3_hybrid_grpo.vec.view import Frames, FrameStack
from sb3_hybrid_grpo.vec.workers import vec_env_name

# The steps of the first round, and with no budget the most of all rounds. Each adds this share of those before it.
FIRST_ROUND, ALL_ROUNDS, GROWTH = 400, 10_000, 0.5
# It then stops at the first match, or after so many steps at the second.
CLOSE, ENOUGH_STEPS, ENOUGH = 0.99, 2500, 0.9
# An env takes turns at exploring, which change with its episode or after this many steps.
TURN = 500
# The observations that are made up around each real one, and the real ones that are put to the controller again first.
MADE_UP, ASKED_AGAIN = 6, 50


class Dagger:
    """The controller drives in the first round, and the clone in the others.

    :param collector: an open one, which is given all steps as one rollout
    """

    def __init__(self, clone: Clone, controller: Controller, collector: Collector) -> None:
        self.clone, self.controller, self.collector, self.venv = clone, controller, collector, collector.venv
        self.read_masks = VecMasks(self.venv) if collector.options.use_masking else None
        self.view, self.name, envs = controller.view, partial(vec_env_name, self.venv), self.venv.num_envs
        self.observations = cast(Any, self.venv.reset())
        require_finite(self.observations, "an observation", self.name)
        self.stack = FrameStack(self.view)
        self.starts, self.exploring, self.turn_steps = np.ones(envs, bool), np.arange(envs) % 2 == 1, np.zeros(envs, int)
        self.steps = self.episodes = 0
        self.labelled: list[tuple[Frames, np.ndarray]] = []  # raw, since the statistics of VecNormalize move
        collector.begin(self.observations)

    def run(self, budget: int | None, at_most: float = math.inf) -> Outcome:
        """:param at_most: a limit for where there is no budget"""
        envs = self.venv.num_envs
        default = min(ALL_ROUNDS * math.sqrt(max(envs / MANY_ENVS, 1)), at_most)
        most = max((budget or default) // envs, 2) * envs  # in whole steps of all envs
        first = self._play(min(max(FIRST_ROUND, 8 * envs), most // envs // 2 * envs), by_clone=False)
        can_ask = self.controller.can_be_asked_aside and not self.read_masks  # A mask cannot be made up.
        repeats = can_ask and self._repeats(*first)
        self._learn(*first, make_up=repeats)
        while True:
            end = self.steps + max(GROWTH * self.steps, FIRST_ROUND)
            frames, labels = self._play(most if end * (1 + GROWTH / 2) > most else end, by_clone=True)
            match = self.clone.match(Examples(self.view.show(frames), labels))
            self._learn(frames, labels, make_up=repeats)
            if self.steps >= most or (budget is None and match >= (ENOUGH if self.steps >= ENOUGH_STEPS else CLOSE)):
                return Outcome(match, self.steps, self.episodes, has_memory=can_ask and not repeats)

    def _repeats(self, frames: Frames, labels: np.ndarray) -> bool:
        """Whether it goes by the observation alone. It stops at the first doubt, so as to upset a memory little."""
        for row in self.clone.rng.permutation(len(labels))[:ASKED_AGAIN]:
            again = self.controller.ask_aside(take(frames.latest(), [row]))
            if again is None or not np.allclose(again[0], labels[row], rtol=1e-3, atol=1e-4):
                return False
        return True

    def _learn(self, frames: Frames, labels: np.ndarray, make_up: bool) -> None:
        if scaler := self.clone.policy.scaler:
            scaler.observe(split(self.view.show(frames))[0])
        self.labelled += [(frames, labels), *filter(None, (self._made_up(frames) for _ in range(MADE_UP * make_up)))]
        inputs = concatenate([self.view.show(each) for each, _ in self.labelled])
        self.clone.fit(Examples(inputs, np.concatenate([each for _, each in self.labelled])))

    def _made_up(self, frames: Frames) -> tuple[Frames, np.ndarray] | None:
        """A few episodes show few situations, and a label takes no simulator step."""
        latest, space = frames.latest(), self.view.inner.observation_space
        near = map_arrays(lambda rows, part: nearby(rows, part, self.clone.rng), latest, space)
        if all(map(np.array_equal, arrays(near), arrays(latest))) or (labels := self.controller.ask_aside(near)) is None:
            return None
        history = map_arrays(lambda old, was, new: old + (new - was)[:, None], frames.history, latest, near)
        return frames._replace(history=history), labels

    def _play(self, until: float, by_clone: bool) -> tuple[Frames, np.ndarray]:
        """:return: the states, and the controller's actions in them"""
        venv, policy, normalizer = self.venv, self.clone.policy, unwrap_vec_normalize(self.venv)
        seen, labels = list[Frames](), list[np.ndarray]()
        while self.steps < until or not sum(map(len, labels)):
            shown = map_arrays(np.array, self.observations)
            masks = self.read_masks(f"At step {self.steps // venv.num_envs} of imitate") if self.read_masks else None
            real = ~self.collector.batched.idle if self.collector.batched else np.ones(venv.num_envs, bool)
            answers = self.controller(shown, self.starts, masks)
            seen.append(self.stack.push(self.view.raw(shown), self.starts)._replace(masks=masks).select(real))
            labels.append(answers[real])
            drawn = self.clone.act(join(shown, masks), self.exploring) if by_clone else policy_actions(policy, answers)
            self.observations, rewards, dones, infos = venv.step(env_actions(policy, drawn))
            rewards, actions = np.array(rewards).reshape(venv.num_envs), drawn.reshape(answers.shape)
            require_finite_step(self.observations, rewards, infos, normalizer, self.name)
            self.collector.add(Step(shown, actions, rewards, dones.copy(), infos, self.observations, masks))
            self._follow(dones.copy())
        history, ages, each_masks = zip(*seen, strict=True)
        all_masks = np.concatenate(each_masks) if self.read_masks else None
        return Frames(concatenate(history), np.concatenate(ages), all_masks), np.concatenate(labels)

    def _follow(self, dones: np.ndarray) -> None:
        """Calm turns show where the clone goes by itself, and the others where training will take it."""
        self.steps, self.episodes = self.steps + len(dones), self.episodes + int(dones.sum())
        changes = dones | (self.turn_steps >= TURN)
        self.starts, self.exploring, self.turn_steps = dones, self.exploring ^ changes, (self.turn_steps + 1) * ~changes
