"""The model's side of ``imitate``, ``planner`` and ``evaluate``."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_hybrid_grpo import text_spaces
from sb3_hybrid_grpo.collect.runner import Runner
from sb3_hybrid_grpo.common import config
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.estimators.reference import weights_of
from sb3_hybrid_grpo.guidance.cloning import Clone, Outcome
from sb3_hybrid_grpo.guidance.controller import Controller
from sb3_hybrid_grpo.guidance.dagger import Dagger
from sb3_hybrid_grpo.guidance.log_formats import is_logs
from sb3_hybrid_grpo.guidance.logs import clone_logs
from sb3_hybrid_grpo.guidance.planner import Planner
from sb3_hybrid_grpo.guidance.search import LEAST_STEPS
from sb3_hybrid_grpo.guidance.stand_in import stand_in_for
from sb3_hybrid_grpo.learners.threads import limited_threads
from sb3_hybrid_grpo.model.collecting import Collecting
from sb3_hybrid_grpo.options import AnyOptions, parse_option
from sb3_hybrid_grpo.plan.facts import Length
from sb3_hybrid_grpo.run.ending import keep, put_back, take_up
from sb3_hybrid_grpo.run.run import Run, RunOptions
from sb3_hybrid_grpo.scaling import mark_of
from sb3_hybrid_grpo.vec.lost_workers import watching_workers
from sb3_hybrid_grpo.vec.observations import Observations
from sb3_hybrid_grpo.vec.workers import time_limit_of

if TYPE_CHECKING:
    from sb3_hybrid_grpo.evidence import Report

Self = TypeVar("Self", bound="Guided")

# A clone with a lower match gets a warning.
POOR_MATCH = 0.8


class Guided(Collecting[AnyOptions]):
    _cloned_states: Observations | None = None  # A sample, which is not saved: it may come from the user's logs.

    @property
    def imitation(self) -> dict[str, Any] | None:
        """What the last ``imitate`` took and gave: its ``"simulator_steps"``, and the clone's ``"match"``."""
        return self._state.imitation

    def imitate(self: Self, controller: Any, simulator_steps: int | None = None) -> Self:
        """Make the policy a clone of a controller, so that ``learn`` starts from its level.

        :param controller: a function from one observation to an action, an SB3 model or anything else with ``predict``,
            or the dotted name of either. Or logs: ``(observations, actions)`` and perhaps their action masks, a dict or
            an ``.npz`` file with those keys, or a Minari dataset.
        :param simulator_steps: of the env, which logs do not need. With None it stops when the clone matches, or at 10,000.
        """
        self._imitate(controller, simulator_steps)
        return self

    def _imitate(self, controller: Any, budget: int | None, at_most: float = math.inf) -> None:
        if (venv := self.env) is None:
            raise ValueError("This model has no env. Pass one to load(), or call set_env().")
        self._require_plain_policy("imitate")
        budget = config.parse("simulator_steps", budget, config.integer(2 * self.n_envs).or_none())
        logged = is_logs(controller)
        if logged and budget is not None:
            raise OptionError("Logs are cloned without the env, so simulator_steps must be None.")
        with self._undone_on_error(), watching_workers(venv), limited_threads(self.policy):
            self._replan(length=Length(simulator_steps=0))  # As the shortest of runs would, which sets up the most.
            clone = Clone(self._learner(), self._rng, keeps_std="log_std_init" in self.policy_kwargs)
            self._estimator.begin_imitation(self.policy)
            if logged:
                outcome = clone_logs(clone, controller, venv, bool(self.use_masking))
            else:
                outcome = self._ask(clone, controller, budget, at_most)
        clone.settle()
        self._cloned_states = clone.sample
        state = self._state
        state.reference, state.steps_since_cloning, state.first_log_std = weights_of(self.policy), 0, None
        episode = outcome.steps / outcome.episodes if outcome.episodes else time_limit_of(venv) or math.inf
        state.fallback = {"clone": keep(self), "episode": episode}  # type: ignore[arg-type]
        state.imitation = {"simulator_steps": outcome.steps, "match": outcome.match}
        self.num_simulator_steps += outcome.steps
        self._mark, self._seen = mark_of(self.policy), None
        if (normalizer := self._vec_normalize_env) is not None:  # As learn leaves it: the trace of VecNormalize in a file.
            self._last_original_obs = getattr(normalizer, "old_obs", {})
        state.wrapping = self._wrapping()
        self._replan(length=Length())
        self._report(outcome)

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        kept, state = keep(self), deepcopy(self._state)  # type: ignore[arg-type]
        planned = {name: vars(self)[name] for name in ("_plan", "_planned_from", "_estimator", "lr_schedule")}
        optimizer = self.policy.optimizer
        try:
            yield
        except BaseException:
            put_back(self, kept)  # type: ignore[arg-type]
            vars(self._state).update(vars(state))
            vars(self).update(planned)
            self.policy.optimizer = optimizer
            raise
        finally:
            self._holder.start_over()

    def _ask(self, clone: Clone, controller: Any, budget: int | None, at_most: float) -> Outcome:
        assert self.env is not None
        estimator, asked = self._estimator, Controller(controller, self.env)
        stand_in = None if self.use_masking else stand_in_for(asked, self._rng)  # A mask cannot be made up.
        collector = self._holder.open(estimator.plain_collector, self.env, self._plan.options, self._host(), will_reset=True)
        outcome = Dagger(clone, asked, stand_in, collector).run(budget, at_most)
        if estimator.has_critic:
            record = collector.finish(clone.learner, self._rng)
            estimator.remember(record)
            clone.fit_critic(estimator, self._plan.recipe.loss(self._plan.options, self._now()), record)
        return outcome

    def _report(self, outcome: Outcome) -> None:
        summary = f"The clone matches {outcome.match:.1%} on states that it had not learned"
        summary += f", after {outcome.steps:,} simulator steps." if outcome.steps else "."
        remedy = "Put what it goes by, such as its integral, into the observation."
        if outcome.has_memory:
            warnings.warn(
                f"{summary} A copy of the controller gave other actions for the same observations, so it has "
                f"memory, draws random numbers or looks inside the env, and the clone may do worse. {remedy}",
                stacklevel=4,
            )
        elif outcome.match < POOR_MATCH:
            warnings.warn(
                f"{summary} So it may do worse than the controller. Give it more examples, or a larger net_arch. "
                f"Or the controller has memory. {remedy}",
                stacklevel=4,
            )
        elif self.verbose >= 1:
            print(summary)

    def _start_from_clone(self, run: Run, options: RunOptions) -> None:
        """Imitate an entry's controller, or go on from an earlier clone."""
        if options.imitate is not None and not (run.resumed or self.num_timesteps):
            self._imitate(options.imitate, options.imitation_steps, at_most=run.budget.limits.simulator_steps / 2)
            self._plan_for(run.budget)
        if self._state.fallback is not None:
            take_up(self, self._state.fallback)  # type: ignore[arg-type]

    def planner(self, env: GymEnv, simulator_steps: int = 200, simulator: Any = None) -> Planner:
        """Look ahead in ``env`` at each decision, and leave the policy's choice where another proves better.

        :param env: the one that will be acted in: a Gymnasium env, or a VecEnv with the wrappers of the training
        :param simulator_steps: for each decision of each env. Steps that replay takes to reach a state come on top.
        :param simulator: as HybridGRPO's option, and by default the model's
        """
        self._require_plain_policy("planner")
        steps = config.parse("simulator_steps", simulator_steps, config.integer(LEAST_STEPS))
        choice = parse_option("simulator", simulator or getattr(self, "simulator", "auto"))
        venv = self._wrap_env(env, monitor_wrapper=False)
        check_for_correct_spaces(venv, self.observation_space, self.action_space)
        was_normalized = self._last_original_obs is not None or self._vec_normalize_env is not None
        if was_normalized and unwrap_vec_normalize(venv) is None:
            raise OptionError("This model was trained under VecNormalize, so the planner needs an env in that wrapper too.")
        self._follow_options()
        learner, make_runner = self._learner(), partial(Runner, venv, choice, bool(self.use_masking))
        appraisal = self._estimator.appraisal(learner)
        if not (self.num_timesteps or self.num_simulator_steps):  # The critic has learned nothing.
            appraisal = appraisal._replace(values=None)
        return Planner(env, make_runner, learner, appraisal, steps, [self._entropy, self._n_rollouts, 1])

    def evaluate(self, env: GymEnv | str, episodes: int = 30, seed: int = 1_000_000) -> "Report":
        """Play the model, and any controller as you gave it, on the same episodes. It changes nothing of the model.

        :param env: an env, an id, a VecEnv or a vector env. The model brings its own VecNormalize and VecFrameStack.
        :param episodes: for each of the two, with deterministic actions
        :param seed: episode i begins with ``reset(seed=seed + i)``
        """
        from sb3_hybrid_grpo.evidence.playing import evaluate  # pandas is slow to import.

        return evaluate(self, env, episodes, seed)

    def _require_plain_policy(self, method: str) -> None:
        if text_spaces.is_text(self.action_space):
            raise OptionError(f"{method} is for control tasks, and takes no language model.")
        if self._controller is not None:
            raise OptionError(f"{method} needs a policy that acts by itself, and this model keeps a controller in the loop.")
