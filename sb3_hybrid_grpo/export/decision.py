"""One deterministic decision of a model, from the env's observation to the env's action, for the writers to render."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.export.graph import Node, each, joined, sums
from sb3_hybrid_grpo.export.network import outputs_of, refusal, require_stock
from sb3_hybrid_grpo.export.wrappers import Shape, Wrappers, has_step, require_open_to_view, wrapping_for
from sb3_hybrid_grpo.text_spaces import is_text
from sb3_hybrid_grpo.vec.elements import without_tensors
from sb3_hybrid_grpo.vec.masks import FAR, Layout

# Beyond this, a float32 skips whole numbers.
MAX_WHOLE = 2**24


class Input(Node):
    """:param name: that of the argument
    :param key: its place in an observation that is a dict
    """

    def __init__(self, name: str, space: Any, key: str | None = None) -> None:
        super().__init__("input", math.prod(space.shape))
        self.name, self.space, self.key, self.shape = name, space, key, tuple(map(int, space.shape))


def _numbers(shape: Shape) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape)


def _by_key(space: Any) -> dict[Any, Any]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def bounds_of(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each element."""
    if isinstance(space, spaces.Box):
        return space.low.ravel(), space.high.ravel()
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise refusal(f"an export knows no {type(space).__name__} space")
    sizes = Layout(space).sizes.ravel()
    low = np.zeros_like(sizes) + np.ravel(getattr(space, "start", 0))
    if (abs(low) + sizes >= MAX_WHOLE).any():
        raise refusal(f"{space} has values that a float cannot tell apart")
    return low, low + sizes - 1


class Decision:
    """``action`` and ``next_state`` follow from ``inputs``. Unless ``is_valid``, they are no action and the same state."""

    def __init__(self, model: Any) -> None:
        if is_text(model.action_space):
            raise refusal("it is a language model, which model.policy.save_pretrained(folder) can write")
        require_stock(model)
        if model.env is not None:
            require_open_to_view(model.env)
        self.space, self.algorithm = model.action_space, model._name
        self.tuned = {name: np.asarray(without_tensors(value)).tolist() for name, value in model.tuned.items()}
        self.observations: list[Input] = []
        self.proposal: Input | None = None
        self.masks: Input | None = None
        self.state: Input | None = None
        self.next_state: Node | None = None
        self._conditions: list[Node] = []
        self._legal = self._read_masks() if model.use_masking else None
        self.is_corrected = model._is_corrected
        action = self._alone(model) if model._controller is None else self._with_controller(model)

        flags = joined([*self._conditions, *(each("equal", given, given) for given in self.inputs)])
        self.is_valid = each("equal", sums(flags, [flags.size]), flags.size)
        self.is_continuous = isinstance(self.space, spaces.Box)
        self.action = each("where", self.is_valid, action, np.nan if self.is_continuous else bounds_of(self.space)[0] - 1)
        if self.state is not None:
            self.next_state = each("where", self.is_valid, self.next_state, self.state)
        # Only a controller's loop rounds to a Box of whole numbers.
        is_unrounded = self.is_continuous and self.space.dtype.kind != "f" and self.proposal is None
        self.dtype = np.dtype(np.float32) if is_unrounded else self.space.dtype

    @property
    def inputs(self) -> list[Input]:
        return [*self.observations, *(given for given in (self.proposal, self.masks, self.state) if given is not None)]

    @property
    def outputs(self) -> list[Node]:
        return [self.action] if self.next_state is None else [self.action, self.next_state]

    # Inputs

    def _read(self, key: Any, space: Any) -> Input:
        if not isinstance(key, str | None):
            raise refusal(f"the key {key!r} of its observations is no string")
        bounds_of(space)
        self.observations.append(Input("observation", space, key and "".join(key)))  # An Enum would print as one.
        return self.observations[-1]

    def _read_masks(self) -> Node:
        layout = Layout(self.space)
        self.masks = Input("action_masks", spaces.MultiBinary(layout.size))
        legal = each("greater", each("abs", self.masks), 0)
        self._conditions.append(each("greater", sums(legal, layout.sizes), 0))
        return legal

    def _one_hot(self, x: Node, space: Any) -> Node:
        low, high = bounds_of(space)
        values = np.concatenate([np.arange(first, last + 1) for first, last in zip(low, high, strict=True)])
        self._conditions += [each("equal", x, x.clip(low, high)), each("equal", x, each("truncate", x))]
        return each("equal", x[np.arange(x.size).repeat(high - low + 1)], values)

    def _features(self, x: Node, space: Any) -> Node:
        return self._one_hot(x, space) if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else each("float32", x)

    # Actions

    def _alone(self, model: Any) -> Node:
        wrapping, parts = wrapping_for(model), _by_key(model.observation_space)
        stacks = Input("state", _numbers((sum(math.prod(part.shape) for part in parts.values()),)))
        observation = {}

        def read(key: str | None, shape: Shape) -> Node:
            part = parts.get(key, parts.get(None))
            return self._read(key, _numbers(shape) if isinstance(part, spaces.Box) else part)

        wrappers = Wrappers(read, stacks)
        for key, part in parts.items():
            observation[key or ""] = self._features(wrappers.shown(wrapping, key, part.shape), part)
        if has_step(wrapping, "stack"):
            self.state, self.next_state = stacks, joined(wrappers.stacks)
        return self._chosen(outputs_of(model.policy, observation), model.policy)

    def _chosen(self, outputs: Node, policy: Any) -> Node:
        """The mode of the policy's distribution, within the policy's own space."""
        space, legal = policy.action_space, self._legal
        low, high = bounds_of(space)
        if isinstance(space, spaces.Box):
            return 0.5 * (each("tanh", outputs) + 1) * (high - low) + low if policy.squash_output else outputs.clip(low, high)
        if isinstance(space, spaces.MultiBinary):
            flags = each("greater", outputs, 0)
            return flags if legal is None else each("where", legal[::2], flags * legal[1::2], 1)
        logits, layout = outputs if legal is None else each("where", legal, outputs, -FAR), Layout(space)
        choices = [logits[first : first + size].argmax() for first, size in zip(layout.firsts, layout.sizes, strict=True)]
        return joined(choices) + low

    def _with_controller(self, model: Any) -> Node:
        """As ``Loop`` and ``Correction``. The inputs are the same whether or not a correction has won."""
        correction, learner = model._control.correction, model._acting()[1]
        observations = [self._read(key, part) for key, part in _by_key(model._state.control["space"]).items()]
        self.proposal = Input("controller_action", self.space)
        self.state = self.next_state = Input("state", _numbers((1 + correction.width,)))
        proposed = self._within(self.proposal) if correction.adds else self.proposal.clip(*bounds_of(self.space))
        if not correction.adds:
            taken = self._one_hot(proposed, self.space)
            if self._legal is not None:
                self._conditions.append(each("equal", taken * self._legal, taken))
        if learner is None:
            return proposed

        flat = joined(self._features(given, given.space) for given in observations)
        has_begun = self.state[:1]
        change = flat - each("where", has_begun, self.state[1:], flat)
        self.next_state = joined([each("maximum", has_begun, 1), flat])
        places, factors = correction.set_points
        errors = each("arcsinh", factors * (flat - joined([flat, 0 * flat[:1]])[places]))
        own = (proposed - correction.center) / correction.unit if correction.adds else self._bonuses(taken, correction)
        outputs = outputs_of(learner.policy, {"": each("float32", joined([flat, change, errors, own]))})
        if not correction.adds:
            return self._chosen(outputs + own, learner.policy)
        step = correction.size * correction.unit * self._chosen(outputs, learner.policy)
        if self.space.dtype.kind != "f":
            step = each("truncate", step + 0.5 * each("sign", step))
        return self._within(proposed + step)

    def _within(self, action: Node) -> Node:
        action = action.clip(*bounds_of(self.space))
        return action if self.space.dtype.kind == "f" else each("truncate", action)

    def _bonuses(self, taken: Node, correction: Any) -> Node:
        """:param taken: the controller's action, one-hot"""
        sizes, odds = correction.layout.sizes, (1 - correction.size) / correction.size
        if correction.layout.binary:
            return math.log(odds) * (taken[1::2] - taken[::2])
        if self._legal is None:
            return taken * np.log(odds * np.maximum(sizes - 1, 1)).repeat(sizes)
        others = each("maximum", sums(self._legal, sizes) - 1, 1)
        return taken * each("log", odds * others)[np.arange(len(sizes)).repeat(sizes)]
