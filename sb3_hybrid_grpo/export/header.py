"""What an exported file says of itself. Users' names go in as ASCII literals, so each stays on its line."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_hybrid_grpo.export.decision import Decision, Input, bounds_of

MARK = "exported by sb3_hybrid_grpo"
NO_ACTION = "NaN in an input, a discrete value outside its space, or a mask that forbids all actions or the controller's"


def _listed(numbers: np.ndarray) -> str:
    return str(numbers[0]) if len(set(numbers.tolist())) == 1 else f"[{', '.join(map(str, numbers))}]"


def _values(space: Any) -> str:
    low, high = bounds_of(space)
    kind = "number" if isinstance(space, spaces.Box) else "whole number"
    text = f"{kind}s of shape {tuple(map(int, space.shape))}" if space.shape else f"one {kind}"
    return text if np.isinf([low, high]).all() else f"{text}, from {_listed(low)} to {_listed(high)}"


def _meaning(given: Input) -> str:
    if given.name == "state":
        return f"the memory of this episode, which the caller keeps: {given.size} numbers, all 0 as an episode begins"
    if given.name == "action_masks":
        return f"as env.action_masks() gives them: {given.size} flags, 1 for each legal choice and 0 for the others"
    if given.name == "controller_action":
        return f"what your controller answers to this observation: {_values(given.space)}"
    part = "the observation" if given.key is None else f"the observation's {given.key!a}"
    return f"{part} as the env gives it, in its own units: {_values(given.space)}"


def header(decision: Decision, labels: Mapping[Input, str], usage: list[str], state_out: str) -> list[str]:
    """:param labels: what the file calls each input
    :param usage: how this kind of file is called
    :param state_out: what it calls the next state
    """
    lines = [f"The deterministic policy of a {decision.algorithm} model, {MARK}.", "", *usage]
    lines += ["", "Inputs", *(f"  {labels[given]}: {_meaning(given)}" for given in decision.inputs)]
    lines += ["Outputs", f"  action: for the env, in its own units: {_values(decision.space)}"]
    if decision.state is not None:
        lines.append(f"  {state_out}: the state for the next call of this episode")
    if decision.proposal is not None:
        lines += ["", "Your controller is not in this file. Call it at each step, and reset it as an episode begins."]
        if not decision.is_corrected:
            lines.append("The model has no learned correction, so the action is the controller's, clipped to its bounds.")
        lines.append("Give it these tuned constants:" if decision.tuned else "None of its constants were tuned.")
        lines += [f"  {name!a} = {value}" for name, value in decision.tuned.items()]
    return lines


def on_bad_input(decision: Decision) -> str:
    """For the files that cannot raise an error."""
    action = "NaN" if decision.is_continuous else "1 below its lowest value"
    return f"On {NO_ACTION}, the action is {action}{', and the state stays as it was' * (decision.state is not None)}."
