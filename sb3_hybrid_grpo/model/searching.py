"""The model's side of ``controller``, in a run: it plays and trains for the ``Search``, and tells the user what came of it."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_hybrid_grpo.collect.base import Step
from sb3_hybrid_grpo.collect.closed_loop import AllFailed, LoopPlayer
from sb3_hybrid_grpo.collect.evaluate import one_episode_each, seed_alike, unrecorded
from sb3_hybrid_grpo.collect.stepping import RealEnvs
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.control.loop import Loop, Values
from sb3_hybrid_grpo.control.search import UNCHANGED, Candidate, OutOfSteps, Search, is_same
from sb3_hybrid_grpo.control.tuning import Replay
from sb3_hybrid_grpo.control.verdict import LEAST_EPISODES, SHARE_FOR_ANY, Verdict
from sb3_hybrid_grpo.estimators.reference import weights_of
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.maths.set_points import find_set_points
from sb3_hybrid_grpo.run.budget import OVERDRAFT
from sb3_hybrid_grpo.run.curve import LONGEST_EPISODE
from sb3_hybrid_grpo.run.ending import log_verdict, warn_of_limits
from sb3_hybrid_grpo.run.run import Run
from sb3_hybrid_grpo.vec.observations import concatenate, map_arrays, take
from sb3_hybrid_grpo.vec.workers import time_limit_of, vec_env_name
from sb3_hybrid_grpo.vec.wrappers import layers

if TYPE_CHECKING:
    from sb3_hybrid_grpo.model.training import GroupPPO

# Where the env has no limit, a candidate's episode is given up at this many times the usual length.
PATIENCE = 10
# The controller's first steps, which show the set points, and those of them on which the effect of a constant is tried.
RECORDED_STEPS, REPLAYED_STEPS = 1000, 300


class Stopped(Exception):
    """By a callback."""


class SearchHost:
    """:param train_once: collects a rollout and learns from it. It returns False if it was stopped."""

    def __init__(self, model: "GroupPPO", run: Run, callback: BaseCallback, train_once: Callable[[float], bool]) -> None:
        assert model.env is not None
        self.model, self.run, self.callback, self.train_once, self.venv = model, run, callback, train_once, model.env
        self.control, self.n_envs, self.limits = model._control, model.n_envs, model.plan.limits or {}
        self.saved, self.scoring, self.time_limit = (
            model._state.control,
            model._estimator.scoring(self.venv),
            time_limit_of(self.venv),
        )
        self._rollout_steps, self._recorded, self._has_played = 0, list[Any](), True
        self._obstacle = self._finding = ""
        self._was_unchanged = is_same(self.saved["incumbent"], UNCHANGED)

    @property
    def rng(self) -> np.random.Generator:
        return self.model._rng

    @property
    def steps(self) -> int:
        return self.model.num_simulator_steps

    def steps_left(self, with_overdraft: bool = False) -> float:
        budget = self.run.budget
        has_overdraft = with_overdraft and budget.limits.simulator_steps < math.inf
        return budget.steps_left(self.model) + (OVERDRAFT * budget.limits.simulator_steps if has_overdraft else 0)

    def search(self) -> bool:
        """:return: whether it came to its end"""
        saved, run = self.saved, self.run
        if (not run.resumed and not run.before[2]) or saved.get("limits") != str(self.limits):
            saved |= {"progress": None, "limits": str(self.limits)}
        elif not run.resumed and saved.get("progress"):
            saved["progress"]["correcting_from"] = None
        self._warn_of_held_envs()
        self.model._announce_plan()
        search = Search(self, saved, run.before[2], run.target_return)
        try:
            search.run()
        except Stopped:
            self._tell("A callback stopped the run before its verdict.")
            return False
        finally:
            saved["trying"] = None
        self._tell_outcome(search)
        return True

    # Playing

    def play(self, candidate: Candidate, seed: int) -> np.ndarray:
        self.venv.seed(seed)
        learner, is_trusted = self.model._learner_of(candidate), is_same(candidate, self.saved["incumbent"])
        results = self._episodes([candidate["values"]] * self.n_envs, learner, is_trusted, is_member=False)
        if is_trusted and np.isinf(results[:, 0]).any():
            self._obstacle = f"An episode of {vec_env_name(self.venv)} did not end. Wrap the env in a TimeLimit."
            raise OutOfSteps
        return results

    def play_group(self, members: list[Values], seed: int) -> np.ndarray:
        seed_alike(self.venv, seed)
        return self._episodes(members, None, is_trusted=False, is_member=True)

    def _episodes(self, values: list[Values], learner: Learner | None, is_trusted: bool, is_member: bool) -> np.ndarray:
        model, normalizer, usual = self.model, self.model.get_vec_normalize_env(), self.saved["progress"]["episode"]
        learns_statistics = normalizer is not None and normalizer.training and not is_member  # A member may be wild.
        longest = self.time_limit or math.ceil(max(LONGEST_EPISODE, PATIENCE * usual))
        model._holder.start_over()
        self._has_played = True
        with unrecorded(self.venv, self.scoring.cut), ExitStack() as stack:
            if learns_statistics:
                stack.enter_context(overridden(normalizer, training=True))
            envs = RealEnvs(self.venv, bool(model.use_masking), "an episode", is_checked=is_trusted, on_step=self._on_step)
            player = LoopPlayer(Loop(self.control, values, learner is not None), learner, envs, is_trusted)
            self._recorder = player if is_trusted else None
            self._envs, self._is_member = envs, is_member
            results = one_episode_each(envs, player, longest, self.scoring, AllFailed)
        results[player.failed | ~np.isfinite(results).all(axis=1)] = [-np.inf, *[0] * len(self.limits)]
        return results

    def _on_step(self, step: Step) -> None:
        """Callbacks see these steps as they see those of a rollout."""
        model, budget = self.model, self.run.budget
        model.num_timesteps += self.n_envs
        model.num_simulator_steps += self.n_envs
        if self._recorder is not None and len(self._recorded) < RECORDED_STEPS:
            raw, masks = self._recorder.view.raw(step.next_observations), self._envs.masks
            self._recorded.append((map_arrays(np.array, take(raw, [0])), masks if masks is None else masks[:1], step.dones[0]))
        if self._recorder is not None and step.dones[0] and step.infos[0].get("TimeLimit.truncated"):
            self.saved["is_cut"] = True
        model._estimator.limits.note_keys(step.infos, step.dones)
        if self._is_member and step.dones.any():
            model._update_info_buffer(step.infos, step.dones)
        seen = {"new_obs": step.next_observations, "rewards": step.rewards, "dones": step.dones, "infos": step.infos}
        self.callback.update_locals(seen | {"actions": step.actions, "clipped_actions": step.actions})
        if not self.callback.on_step():
            raise Stopped
        if budget.out_of_time() or budget.is_overdrawn(model):
            raise OutOfSteps

    def _recording(self) -> list[Any]:
        if not self._recorded:  # The run has been resumed.
            self.play(self.saved["incumbent"], int(self.rng.integers(2**30)))
        return self._recorded

    def replay(self) -> Replay:
        def actions(values: Values) -> np.ndarray:
            loop, rows = Loop(self.control, [values], is_corrected=False), []
            for observation, mask, is_start in self._recording()[:REPLAYED_STEPS]:
                if is_start:
                    loop.forget([0])
                loop.ask(0, observation, mask)
                rows.append(loop.proposed.astype(float).ravel())
            return np.array(rows) / self.control.correction.unit

        return actions

    # Training

    def rollout_steps(self, episode: float) -> float:
        plan = self.model.plan
        of_episodes = 0 if hasattr(plan.options, "learn_from") else plan.group_size * episode
        return self._rollout_steps or self.n_envs * max(plan.n_steps, of_episodes)

    def correct(self, values: Values, remaining: float) -> None:
        if "set_points" not in self.saved:
            correction, seen = self.control.correction, concatenate([observation for observation, *_ in self._recording()])
            correction.set_points = self.saved["set_points"] = find_set_points(correction.flat(seen))
        model, before, episode = self.model, self.steps, self.saved["progress"]["first_episode"]
        if self.saved.get("is_cut") and model.plan.facts.env.episode_steps != episode:
            model._replan(env=replace(model.plan.facts.env, episode_steps=episode))
        if self._has_played:  # The seeds of a look must not decide the episodes of training.
            self.venv.seed(int(self.rng.integers(2**30)))
            model._holder.must_reset, self._has_played = True, False
        if self.saved.get("corrected") != values:
            self.saved["corrected"], model._state.replay_buffer = values, {}
        # A new Q critic would lead it astray. So as a clone is, it is held to its start until that critic knows better.
        if model._estimator.remembers and model._state.steps_since_cloning is None:
            model._state.reference, model._state.steps_since_cloning = self.weights(), 0
        if not self.train_once(remaining):
            raise Stopped if self.run.budget.remaining(model) else OutOfSteps
        self._rollout_steps = self.steps - before

    def weights(self) -> dict[str, np.ndarray]:
        return weights_of(self.model.policy)

    # Telling

    def report(self, scalars: dict[str, float]) -> None:
        model, baseline = self.model, scalars.get("eval/controller_mean_reward")
        for key, value in scalars.items():
            if math.isfinite(value):
                model.logger.record(key, float(value))
        for name, limit in self.limits.items():
            model.logger.record(f"limits/{name}/limit", limit)
        if baseline is not None:
            whose = "controller" if self._was_unchanged else "before"
            self.run.budget.note = f"return {scalars['eval/policy_mean_reward']:.5g}, {whose} {baseline:.5g}"
        model.dump_logs()
        self.run.save_if_due()

    def announce(self, verdict: Verdict) -> None:
        log_verdict(self.model.logger, verdict)
        is_original = is_same(self.saved["incumbent"], UNCHANGED)
        self._finding = verdict.finding("the controller" if is_original else "the earlier result", "the result")
        if self.model.verbose >= 1:
            print(self._finding)

    def _warn_of_held_envs(self) -> None:
        local = getattr(self.venv.unwrapped, "envs", [])
        own = layers(local[0]) if len(local) == 1 else []
        if not set(map(id, self.control.original.envs)) <= set(map(id, own)):
            self.model._notices.warn(
                "The controller holds an env, which is not the only one that it controls here. Whatever it reads from that "
                "env's state will be wrong. Let it go by the observation, or train on that env alone."
            )

    def _tell_outcome(self, search: Search) -> None:
        finding = self._why_no_verdict(search) if search.verdict is None else self._finding
        self._tell(finding, is_printed=search.verdict is not None)
        closest = "your controller, which" if is_same(self.saved["incumbent"], UNCHANGED) else "the result that"
        warn_of_limits(self.limits, self.saved.get("costs", {}), closest)

    def _why_no_verdict(self, search: Search) -> str:
        episode = search.progress.episode
        steps = f" That needs a budget of at least {2 * LEAST_EPISODES * episode / SHARE_FOR_ANY:,.0f}."
        too_short = f"The run had too few steps for a verdict on whole episodes.{steps * bool(episode)}"
        return self._obstacle or ("Nothing better was found." if search.had_no_challenger else too_short)

    def _tell(self, finding: str, is_printed: bool = False) -> None:
        if is_same(self.saved["incumbent"], UNCHANGED):
            warnings.warn(
                f"{finding} So the model acts as your controller, unchanged. To search on, pass reset_num_timesteps=False.",
                stacklevel=2,
            )
        elif self.model.verbose >= 1 and not is_printed:
            print(finding)
