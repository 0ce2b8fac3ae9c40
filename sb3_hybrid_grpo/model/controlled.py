"""The model's side of ``controller``, at rest: its copy, its constants, and ``predict`` with it in the loop."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_hybrid_grpo import text_spaces
from sb3_hybrid_grpo.common.notices import Notices
from sb3_hybrid_grpo.control import constants, predicting
from sb3_hybrid_grpo.control.calling import resolved
from sb3_hybrid_grpo.control.copies import Frozen
from sb3_hybrid_grpo.control.correction import Correction
from sb3_hybrid_grpo.control.experts import Expert, is_expert
from sb3_hybrid_grpo.control.loop import Control, Loop, Values, frozen
from sb3_hybrid_grpo.control.search import UNCHANGED, Candidate
from sb3_hybrid_grpo.errors import BranchingError, OptionError
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.learners.choice import make_learner
from sb3_hybrid_grpo.model.planned import Planned
from sb3_hybrid_grpo.options import AnyOptions
from sb3_hybrid_grpo.run.users_code import LeftOut, is_only_named
from sb3_hybrid_grpo.scaling import parts
from sb3_hybrid_grpo.vec.masks import Layout
from sb3_hybrid_grpo.vec.observations import count
from sb3_hybrid_grpo.vec.view import VecView
from sb3_hybrid_grpo.vec.wrapping import Wrapping, unwrapped, wrapping_of


class Controlled(Planned[AnyOptions]):
    policy: Any
    use_masking: bool | None
    _controller: Any
    _notices: Notices

    @property
    def controller(self) -> Any:
        """A copy of your controller with the tuned constants, or None. It is yours to call and reset: the model has others."""
        if self._controller is None:
            return None
        controller = self._control.users_copy(self._acting()[0])
        return controller.model if isinstance(controller, Expert) else controller

    @property
    def tuned(self) -> dict[str, Any]:
        """The constants that ``tune`` names, as the model uses them. They are your own until others have proved better."""
        if self._controller is None:
            return {}
        values = self._acting()[0]
        controller = self._control.copy(values)
        return {name: constants.read(controller, name) for name in {**self._control.start, **values}}

    def describe_controller(self) -> dict[str, Any]:
        """:meta private:"""
        return {} if self._controller is None else self._control.describe()

    # Set-up

    def _take_controller(self) -> None:
        """The model keeps a copy, so that neither it nor the user can change what the other has."""
        self._made_control: Control | None = None
        self._corrector: tuple[Any, Learner] | None = None
        self._calls_without_state = 0
        given = self._controller
        if given is None or isinstance(given, LeftOut):
            return
        if text_spaces.is_text(self.action_space):
            raise OptionError("controller is for control tasks, and takes no language model.")
        if self.env is None and not self._state.control:
            raise OptionError("A controller needs an env. Pass one to the constructor.")
        controller = resolved(given)
        if is_expert(controller):
            if self.env is None:
                raise OptionError("An SB3 model as the controller needs the env too. Pass that to load.")
            self._controller = Expert(controller, self.env)
        elif not (isinstance(given, str | Expert) or is_only_named(given)):
            self._controller = frozen(controller).copy()

    def _correction(self, size: float | None = None) -> Correction:
        saved = self._state.control
        if not saved:
            assert self.env is not None
            if self._wrapping() is None:
                raise OptionError(
                    "The controller needs the env's own observations, which cannot be worked out through two VecFrameStacks, "
                    "or through VecNormalize inside a wrapper of your own. Put VecNormalize outermost."
                )
            saved |= {"space": VecView(self.env, whole=False).inner.observation_space, "incumbent": UNCHANGED, "start": {}}
        space = saved["space"]
        if any(map(is_image_space, parts(space).values())):
            if size:
                raise OptionError(
                    "A correction takes no pictures. Pass correction=0 to tune the controller's constants alone."
                )
            space = spaces.Discrete(1)
        return Correction(space, self.action_space, size or 0, saved.get("set_points"))

    def _policy_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return super()._policy_spaces() if self._controller is None else self._correction().policy_spaces()

    @property
    def _control(self) -> Control:
        if isinstance(self._controller, LeftOut):
            self._controller()
        options, made = self.plan.options, self._made_control
        if made is None or (made.ranges, made.correction.size) != (options.tune or {}, options.correction):
            made = self._made_control = Control(self._controller, options.tune or {}, self._correction(options.correction))
            self._follow_constants(made)
        return made

    def _follow_constants(self, control: Control) -> None:
        """What was learned holds for a controller whose tuned constants started from the same values."""
        saved, original = self._state.control, control.original.copy()
        for name, numbers in saved["incumbent"]["values"].items():
            low, high = control.ranges.get(name) or (-np.inf, np.inf)
            is_same = constants.has(original, name, saved["start"][name])
            if not (is_same and low <= min(numbers) and max(numbers) <= high):
                cause = "was tuned to a value outside its range" if is_same else "is not what it was"
                self._notices.warn(f"The controller's {name} {cause}, so the model starts from this controller again.")
                saved |= {"incumbent": UNCHANGED, "progress": None, "trying": None}
                break
        ranges = {name: bounds and list(bounds) for name, bounds in control.ranges.items()}
        if saved.get("options") != [ranges, control.correction.size]:
            saved |= {"options": [ranges, control.correction.size], "progress": None}
        saved["start"] |= {name: constants.as_numbers(value) for name, value in control.start.items()}

    def _prepare_policy(self) -> None:
        """A new correction changes nothing."""
        super()._prepare_policy()
        if self._controller is None:
            return
        policy, correction = self.policy, self._correction(self._plan.options.correction)
        for parameter in policy.action_net.parameters():
            parameter.detach().zero_()
        policy.has_bonuses = not correction.adds
        if correction.adds and correction.size and "log_std_init" not in self.policy_kwargs:
            # Under gSDE, σ is that of the weights of the noise, and adds up over the features.
            policy.log_std.detach().fill_(correction.first_log_std - 0.5 * np.log(len(policy.log_std)) * policy.use_sde)

    # Acting

    def _acting(self) -> tuple[Values, Learner | None]:
        """The incumbent, or during a run what it is trying. :return: the constants, and the learner of any correction"""
        control, saved = self._control, self._state.control
        trying = saved.get("trying")
        if trying is None:
            return saved["incumbent"]["values"], self._learner_of(saved["incumbent"])
        is_corrected = trying["is_corrected"] and control.correction.size
        return trying["values"], make_learner(self.policy, self._plan.options.learner) if is_corrected else None

    @property
    def _is_corrected(self) -> bool:
        """Whether it acts as a controller with a learned correction."""
        return self._controller is not None and self._acting()[1] is not None

    def _learner_of(self, candidate: Candidate) -> Learner | None:
        """On a copy of the policy, which goes on from its own weights whatever wins."""
        weights = candidate["weights"]
        if weights is None or not self._plan.options.correction:
            return None
        if self._corrector is None or self._corrector[0] is not weights:
            policy = Frozen(self.policy).copy()
            policy.load_state_dict({name: th.from_numpy(array) for name, array in weights.items()})
            self._corrector = weights, make_learner(policy, self._plan.options.learner)
        return self._corrector[1]

    def _wrapping(self) -> Wrapping | None:
        """That of its env, or else of the env that it learned in. None if that is not known."""
        if self.env is None:
            return self._state.wrapping
        try:
            view = VecView(self.env, whole=False)
        except BranchingError:  # It has two frame stacks.
            return None
        return wrapping_of(view.wrappers) if unwrap_vec_normalize(view.inner) is None else None

    def _predict_in_loop(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        shown, was_batch = predicting.as_rows(observation, self.observation_space)
        raw, was_clipped = unwrapped(self._wrapping() or [], shown)
        if was_clipped:
            self._notices.warn(
                "VecNormalize has clipped an observation, so the controller cannot be given the env's own. Raise clip_obs, "
                "or pass norm_obs=False: the correction scales its inputs itself."
            )
        (values, learner), rows = self._acting(), count(shown)
        loop, masks = Loop(self._control, [values] * rows, learner is not None), None
        if action_masks is not None:
            masks = Layout(self.action_space).checked(action_masks, rows, lambda: "The caller of predict")
        predicting.restore(loop, state, episode_start)
        loop.ask_each(range(rows), raw, masks)
        self._notice_lost_memory(loop, state is None and episode_start is None)
        actions = loop.actions(learner, masks, deterministic)
        return actions if was_batch else actions[0], predicting.state_of(loop)

    def _notice_lost_memory(self, loop: Loop, is_without_state: bool) -> None:
        self._calls_without_state = self._calls_without_state + 1 if is_without_state else 0
        if self._calls_without_state > 1 and (loop.is_corrected or loop.has_remembered()):
            self._notices.warn(
                "predict got no state, so it takes each observation for the first of an episode, and the memory of the "
                "controller and of the correction is lost. Write: action, state = model.predict(observation, state). "
                "Where each observation is a first one, pass episode_start=True."
            )
