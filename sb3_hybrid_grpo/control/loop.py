"""The closed loop: a copy of the controller for each episode, and the correction after it."""

import inspect
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.common.installed import is_users
from sb3_hybrid_grpo.control import constants
from sb3_hybrid_grpo.control.calling import Caller, owner_of, resolved
from sb3_hybrid_grpo.control.copies import SHARED, Frozen
from sb3_hybrid_grpo.control.correction import Correction
from sb3_hybrid_grpo.control.experts import Expert
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.learners.base import Learner
from sb3_hybrid_grpo.policies import env_actions
from sb3_hybrid_grpo.vec.elements import as_element, without_tensors
from sb3_hybrid_grpo.vec.masks import join
from sb3_hybrid_grpo.vec.observations import Observations, take

ONLY_ROW = np.zeros(1, int)

#: Constants by name, in the user's units. Those that are left out stay as the user has them.
Values = Mapping[str, Any]


def frozen(controller: Any) -> Frozen:
    """Its classes stay shared, so each of its objects gets its own copy of any list or array that its class keeps."""
    copy = Frozen(controller, getattr(controller, "func", controller)).copy()
    for prefix, holder in constants.holders_in(copy):
        is_own = is_users(type(holder).__module__) or not prefix
        for name in dir(type(holder)) if is_own and hasattr(holder, "__dict__") and not isinstance(holder, SHARED) else ():
            value = inspect.getattr_static(holder, name, None)
            if isinstance(value, list | dict | set | deque | np.ndarray) and not name.endswith("__"):
                vars(holder).setdefault(name, Frozen(value).copy())
    return Frozen(copy, getattr(copy, "func", copy))


class Control:
    """The user's controller as it was given, and what may be done to it. It never changes.

    :param ranges: the option ``tune``
    """

    def __init__(self, given: Any, ranges: Mapping[str, Any], correction: Correction) -> None:
        self.original, self.ranges, self.correction = frozen(resolved(given)), ranges, correction
        copy = self.original.copy()
        self.start = {name: constants.read(copy, name) for name in ranges}
        for name, value in self.start.items():
            self._check(name, constants.as_numbers(value))
        self._users_copy: tuple[Values, Any] | None = None

    def _check(self, name: str, numbers: np.ndarray) -> None:
        low, high = self.ranges[name] or (-np.inf, np.inf)
        if not ((low <= numbers + 1e-6 * abs(numbers)) & (numbers - 1e-6 * abs(numbers) <= high)).all():
            raise OptionError(f"tune gives {name!r} the range {low:g} to {high:g}, but the controller has {numbers}.")
        try:
            changed = self.copy({name: numbers + 1})
        except ValueError:  # The controller checks its constants, and a candidate that it refuses will lose.
            return
        except (AttributeError, TypeError) as error:
            raise OptionError(f"tune names {name!r}, which cannot be set: {error}.") from error
        _reset(changed)
        if np.array_equal(constants.as_numbers(constants.read(changed, name)), numbers) and (numbers + 1 != numbers).all():
            raise OptionError(f"tune names {name!r}, but the controller's reset() sets that back, so it is no constant.")

    def copy(self, values: Values) -> Any:
        return constants.written(self.original.copy(), values)

    def users_copy(self, values: Values) -> Any:
        """The same object for as long as the constants are, so that it keeps its memory from one step to the next."""
        if self._users_copy is None or self._users_copy[0] != values:
            self._users_copy = values, self.copy(values)
        return self._users_copy[1]

    def describe(self) -> dict[str, Any]:
        """What tells it from another controller: its numbers as an episode begins, and its code."""
        controller = self.original.copy()
        _reset(controller)
        if isinstance(controller, Expert):
            controller = dict(getattr(controller.model, "policy", controller.model).state_dict())
        owner = owner_of(getattr(controller, "func", controller))
        try:
            code = inspect.getsource(owner if inspect.isfunction(owner) else type(owner))
        except (OSError, TypeError):  # It has no source.
            code = ""
        described = {f"the controller's {name}": numbers for name, numbers in _numbers(controller).items()}
        return described | {"the controller's code": "".join(re.sub("#.*", "", code).split())}


def _numbers(controller: Any) -> dict[str, Any]:
    return {name: constants.as_numbers(value).tolist() for name, value in constants.all_constants(controller)}


def _reset(controller: Any) -> None:
    reset = getattr(owner_of(controller), "reset", None)
    if callable(reset):
        reset()


class Memory:
    """What lasts from one step of an episode to the next."""

    def __init__(self, controller: Any, space: Any) -> None:
        self.caller, self.steps = Caller(controller, space), 0
        self.previous: np.ndarray | None = None  # the last observation, flat

    def ask(self, observation: Observations, mask: np.ndarray | None) -> Any:
        """:param observation: a batch of one"""
        if mask is None and self.caller.keywords.get("action_masks"):
            raise OptionError("The controller needs action_masks. Pass use_masking=True, and give predict the masks.")
        (answer,) = self.caller(observation, np.array([not self.steps]), mask, ONLY_ROW)
        self.steps += 1
        space, where = self.caller.space, f"At step {self.steps - 1} of an episode, the controller returned"
        return as_element(space, _clipped(space, answer), where, bounded=False)

    def freeze(self) -> Frozen:
        given = self.caller.given
        return Frozen(self, getattr(given, "func", given))


def _clipped(space: Any, answer: Any) -> Any:
    """As an actuator would. What is no action at all is left for the check."""
    low: Any
    high: Any
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        low, high = 0, 1
    else:
        low, high = space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    try:
        return np.minimum(np.maximum(np.asarray(without_tensors(answer), np.float64).reshape(space.shape), low), high)
    except (TypeError, ValueError):
        return answer


class Loop:
    """Serves several envs or branches, a row each.

    :param values: the constants of each row
    :param is_corrected: whether to work out the policy's ``inputs``
    """

    def __init__(self, control: Control, values: Sequence[Values], is_corrected: bool) -> None:
        self.control, self.correction, self.values, self.is_corrected = control, control.correction, values, is_corrected
        space = control.correction.action_space
        #: None where the next observation begins an episode.
        self.memories: list[Memory | None] = [None] * len(values)
        #: The controller's latest actions.
        self.proposed = np.zeros((len(values), *space.shape), space.dtype)
        self.inputs = np.zeros((len(values), *(self.correction.policy_spaces()[0].shape or ())), np.float32)

    def forget(self, rows: Iterable[int]) -> None:
        for row in rows:
            self.memories[row] = None

    def ask(self, row: int, observation: Observations, mask: np.ndarray | None) -> None:
        """:param observation: the env's own, as a batch of one. The mask is one too."""
        memory = self.memories[row] or Memory(self.control.copy(self.values[row]), self.correction.action_space)
        self.memories[row], action = memory, memory.ask(observation, mask)
        if mask is not None and not self.correction.layout.allows(mask[0], action):
            raise OptionError(
                f"At step {memory.steps - 1} of an episode, the controller returned {action}, which the action mask forbids. "
                "With a parameter action_masks, it is given the mask."
            )
        self.proposed[row] = action
        self.show(row, observation, mask)

    def ask_each(self, rows: Iterable[int], observations: Observations, masks: np.ndarray | None) -> None:
        for row in rows:
            self.ask(row, take(observations, [row]), None if masks is None else masks[[row]])

    def show(self, row: int, observation: Observations, mask: np.ndarray | None = None) -> None:
        """Bring the policy's inputs up to date. Alone, it serves an episode's end, where no controller owes an action."""
        memory = self.memories[row]
        if self.is_corrected and memory is not None:
            flat = self.correction.flat(observation)
            previous = flat if memory.previous is None else memory.previous
            self.inputs[row], memory.previous = self.correction.inputs(flat, previous, self.proposed[[row]], mask)[0], flat

    def has_remembered(self) -> bool:
        """Whether the first row's controller is no longer as a new one is."""
        memory, new = self.memories[0], self.control.copy(self.values[0])
        _reset(new)
        assert memory is not None
        has_state = any(each is not None for each in memory.caller.states.values())
        return has_state or _numbers(memory.caller.given) != _numbers(new)

    def actions(self, learner: Learner | None, masks: np.ndarray | None, deterministic: bool = True) -> np.ndarray:
        """For the envs. :param learner: that of the correction, if there is one"""
        if learner is None:
            return self.proposed.copy()
        inputs = join(self.inputs, masks)
        if deterministic:
            sampler = learner.distribution(inputs)
            drawn = sampler.squash(sampler.mode())
        else:
            drawn = learner.act(inputs, annotate=False)[0]
        return self.correction.applied(self.proposed, env_actions(learner.policy, drawn))
