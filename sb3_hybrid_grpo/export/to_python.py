"""A decision as a module that needs only NumPy."""

import textwrap

import numpy as np

from sb3_hybrid_grpo.export.decision import Decision, Input
from sb3_hybrid_grpo.export.graph import Node, named_in_order
from sb3_hybrid_grpo.export.header import NO_ACTION, header

# Any other operation is NumPy's function of that name.
SPECIAL = {
    "take": "{0}[{data}]",
    "matmul": "{0} @ {data}",
    "argmax": "np.float32([{0}.argmax()])",
    "concatenate": "np.concatenate([{all}])",
    "equal": "np.float32(1) * ({0} == {1})",
    "greater": "np.float32(1) * ({0} > {1})",
    "erf": "np.float32([math.erf(x) for x in {0}])",
    "truncate": "np.trunc({0})",
    "float32": "{0}.astype(np.float32)",
}
READ = """
def _read(name, value, shape):
    array = np.asarray(value, np.float64)
    if array.size != math.prod(shape) or (array.squeeze().ndim > 1 and len(shape) > 1 and array.shape[-len(shape) :] != shape):
        raise ValueError(f"{name} has the shape {array.shape}, but act takes one of shape {shape}.")
    return array.ravel()
"""


def _array(data: np.ndarray) -> str:
    numbers = [f"{x:.9g}" if data.dtype == np.float32 else repr(x) for x in data.ravel().tolist()]
    rows = textwrap.wrap(", ".join(numbers), 116, break_on_hyphens=False)
    listed = rows[0] if len(rows) == 1 else "".join(f"\n    {row}" for row in rows) + "\n"
    return f"np.array([{listed}], np.{data.dtype.name})" + f".reshape{data.shape}" * (data.ndim > 1)


def _label(given: Input) -> str:
    return given.name if given.key is None else f"{given.name}[{given.key!a}]"


def _expression(node: Node, names: dict[Node, str]) -> str:
    if isinstance(node, Input):
        return f"_read({_label(node)!a}, {_label(node)}, {node.shape})"
    operands = [names[operand] for operand in node.operands]
    template = SPECIAL.get(node.operation, f"np.{node.operation}({{all}})")
    return template.format(*operands, all=", ".join(operands), data=f"_{names[node]}")


def render(decision: Decision, stem: str) -> bytes:
    names = named_in_order(decision.outputs)
    arrays = [f"_{name} = {_array(node.data)}" for node, name in names.items() if node.data is not None]
    names |= {node: f"_{name}" for node, name in names.items() if node.operation == "constant"}
    arguments = ", ".join(dict.fromkeys(given.name for given in decision.inputs))
    body = [f"{name} = {_expression(node, names)}" for node, name in names.items() if node.operation != "constant"]
    body += [f"if not {names[decision.is_valid]}[0]:", f"    raise ValueError({f'act got {NO_ACTION}.'!r})"]
    action = f"{names[decision.action]}.astype(np.{decision.dtype.name}).reshape({tuple(map(int, decision.space.shape))})[()]"
    if decision.state is None or decision.next_state is None:
        usage, signature = f"action = act({arguments})", f"def act({arguments}):"
        body.append(f"return {action}")
    else:
        usage = f"action, state = act({arguments}), where a state of None begins an episode too"
        signature = f"def act({arguments}=None):"
        body = [f"state = np.zeros({decision.state.size}) if state is None else state", *body]
        body.append(f"return {action}, {names[decision.next_state]}")

    labels = {given: _label(given) for given in decision.inputs}
    comment = header(
        decision, labels, [f"{usage}.", f"It takes one observation, and raises a ValueError on {NO_ACTION}."], "state"
    )
    lines = [*(f"# {line}".rstrip() for line in comment), "", "import math", "from math import inf, nan", ""]
    lines += ["import numpy as np", "", *[f"TUNED = {decision.tuned!a}", ""] * (decision.proposal is not None)]
    lines += [READ, "", '@np.errstate(all="ignore")', signature, *(f"    {line}" for line in body), "", "", *arrays, ""]
    return "\n".join(lines).encode()
