"""A model's plan: gathering what it follows, and showing its options as the attributes that SB3 and callbacks know."""

from dataclasses import replace
from typing import Any, ClassVar, Generic

from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.utils import FloatSchedule

from sb3_hybrid_grpo.buffer import require_memory
from sb3_hybrid_grpo.estimators.base import Estimator
from sb3_hybrid_grpo.learners.action_units import is_untrained
from sb3_hybrid_grpo.options import AnyOptions, attribute_of, defaults_of
from sb3_hybrid_grpo.plan.facts import EnvFacts, Facts, Length, PolicyFacts
from sb3_hybrid_grpo.plan.plan import Now, Plan, Progress
from sb3_hybrid_grpo.plan.recipe import Given, Recipe
from sb3_hybrid_grpo.plan.resolve import UnusedOption, make_plan
from sb3_hybrid_grpo.policies import takes_vectors
from sb3_hybrid_grpo.simulators.factory import has_array_code
from sb3_hybrid_grpo.state import State
from sb3_hybrid_grpo.vec.batched import batched_of
from sb3_hybrid_grpo.vec.masks import Layout
from sb3_hybrid_grpo.vec.wrappers import layers


class PlannedOption:
    """An option that may be left to the plan. The model holds what the user has set, and reading gives the plan's value."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, model: Any, value: Any) -> None:
        vars(model)[self.name] = value

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        given = vars(model).get(self.name)
        if "_plan" not in vars(model) or given is not model._planned_from[self.name]:
            return given
        value = getattr(model._plan.options, self.name)
        if self.name in ("clip_range", "clip_range_vf") and value is not None:  # Scripts for PPO call these.
            return FloatSchedule(value)
        # They log and format the others as numbers.
        return value(1.0) if callable(value) and given is None else value


class Planned(PPO, Generic[AnyOptions]):
    _name: ClassVar[str]
    _options_class: type[AnyOptions]
    _state: State
    _this_call_remaining: float

    learning_rate: Any = PlannedOption()
    n_steps: Any = PlannedOption()
    batch_size: Any = PlannedOption()
    n_epochs: Any = PlannedOption()
    gamma: Any = PlannedOption()
    gae_lambda: Any = PlannedOption()
    clip_range: Any = PlannedOption()
    clip_range_vf: Any = PlannedOption()
    ent_coef: Any = PlannedOption()
    group_size: Any = PlannedOption()
    desired_kl: Any = PlannedOption()
    final_std_ratio: Any = PlannedOption()

    @classmethod
    def _choose_recipe(cls, given: Given, facts: Facts) -> tuple[Recipe, str]:
        """All that the algorithms differ in, besides their arguments. :return: it, and the reason"""
        raise NotImplementedError

    @property
    def plan(self) -> Plan[AnyOptions]:
        """How the present or the latest run learns, and why. Before any, it is that of a run of the default length."""
        self._follow_options()
        return self._plan

    def _policy_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        """Of its observations and its actions."""
        return self.observation_space, self.action_space

    def _given(self) -> dict[str, Any]:
        return {name: vars(self)[attribute_of(name)] for name in defaults_of(type(self))}

    def _follow_options(self) -> None:
        """Check the attributes that were set since the plan was made."""
        if any(value is not self._planned_from[name] for name, value in self._given().items()):
            self._replan()

    def _replan(self, env: EnvFacts | None = None, length: Length | None = None) -> None:
        """With the policy as it is now. What is left at None stays as it was."""
        facts, state = self._plan.facts, self._state
        is_new_clone = state.imitation is not None and state.trained_with is None
        suits_a_q_critic = state.q_critic is not None or is_new_clone or is_untrained(self.policy)
        policy = PolicyFacts(state.trained_with, takes_vectors(self.policy), suits_a_q_critic)
        self._set_plan(Facts(self._policy_spaces()[1], env or facts.env, policy, length or facts.length))

    def _set_plan(self, facts: Facts) -> None:
        given, earlier = self._given(), vars(self).get("_plan")
        plan = make_plan(type(self), given, facts, self.policy_class)
        estimator = plan.recipe.estimator(plan, self._state)
        if plan.options.use_masking:
            Layout(self.action_space)
        if self.env is not None:
            states = estimator.collector.states_per_rollout(plan.options, self.n_envs)
            require_memory(states, plan.options.group_size, *self._policy_spaces())
        self._plan: Plan[AnyOptions] = plan
        self._estimator: Estimator = estimator
        self._planned_from = given
        if earlier is None:
            return
        if plan.options.learning_rate != earlier.options.learning_rate:
            self._setup_lr_schedule()
        if plan.learn_from != earlier.learn_from and is_untrained(self.policy):
            self._prepare_policy()

    def _prepare_policy(self) -> None:
        self._estimator.prepare(self.policy)

    def _set_first_plan(self) -> None:
        """A loaded model gets the plan that it was saved with, as far as its env and its options allow."""
        if self.env is not None:
            self.action_space = self.env.action_space  # An equal space may hold another max_new_tokens.
        action_space = self._policy_spaces()[1]
        facts, saved = Facts(action_space, self._env_facts()), vars(self).pop("_facts", None)
        if saved is not None:
            earlier = Facts.from_saved(action_space, saved)
            is_alike = (earlier.env.n_envs, earlier.env.is_vector_env) == (self.n_envs, facts.env.is_vector_env)
            facts = earlier if self.env is None or is_alike else replace(earlier, env=facts.env)
        elif self._state.trained_with is not None:
            facts = replace(facts, policy=PolicyFacts(self._state.trained_with))
        from_file = vars(self).pop("_from_file", set())
        while "_plan" not in vars(self):
            try:
                self._set_plan(facts)
            except UnusedOption as error:
                if error.name not in from_file:
                    raise
                vars(self)[error.name] = defaults_of(type(self))[error.name]  # A file must open, whatever it was given.

    def _plan_as_saved(self) -> dict[str, Any]:
        """Attributes for a file. PPO can read its options, and ``load`` leaves the ``_automatic`` ones to a plan again."""
        plan = self._plan
        planned = [name for name, value in self._given().items() if value is self._planned_from[name]]
        options = {attribute_of(name): getattr(plan.options, name) for name in planned}
        return options | {"_automatic": sorted(plan.defaults.intersection(planned)), "_facts": plan.facts.as_saved()}

    def _env_facts(self) -> EnvFacts:
        """What can be seen of the env before it is checked."""
        batched = batched_of(self.env)
        facts = EnvFacts(self.n_envs, has_array_code=self.env is not None and has_array_code(self.env))
        if batched is None:
            return facts
        has_get_state = any(hasattr(layer, "get_state") for layer in layers(batched.given))
        return replace(facts, is_vector_env=True, has_get_state=has_get_state)

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = FloatSchedule(self._plan.options.learning_rate)

    def _now(self) -> Now:
        progress = Progress(self._current_progress_remaining, self._this_call_remaining)
        return self._plan.now(progress, self.lr_schedule(self._plan.remaining("learning_rate", progress)))
