"""A decision as one function of C99, with its weights in constant arrays and all else on the stack."""

import re
import textwrap

import numpy as np

from sb3_hybrid_grpo.export.decision import Decision, Input
from sb3_hybrid_grpo.export.graph import Node, as_float32, named_in_order
from sb3_hybrid_grpo.export.header import header, on_bad_input

ELEMENTWISE = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "minimum": "{0} > {1} ? {1} : {0}",
    "maximum": "{0} < {1} ? {1} : {0}",
    "equal": "{0} == {1}",
    "greater": "{0} > {1}",
    "where": "{0} != 0 ? {1} : {2}",
    "sign": "({0} > 0) - ({0} < 0)",
    "abs": "fabsf({0})",
    "tanh": "tanhf({0})",
    "arcsinh": "asinhf({0})",
    "exp": "expf({0})",
    "log": "logf({0})",
    "erf": "erff({0})",
    "truncate": "truncf({0})",
    "float32": "{0}",
}
NOT_FINITE = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}


def _array(name: str, data: np.ndarray) -> list[str]:
    if data.dtype.kind == "f":
        kind, numbers = "float", [NOT_FINITE.get(str(x), f"{x:.8e}f") for x in as_float32(data).ravel().tolist()]
    else:
        kind, numbers = "long", list(map(str, data))
    rows = textwrap.wrap(", ".join(numbers), 112, break_on_hyphens=False)
    start = f"static const {kind} {name}[{data.size}] = {{"
    return [f"{start}{rows[0]}}};"] if len(rows) == 1 else [start, *(f"    {row}" for row in rows), "};"]


def _loop(size: int, statement: str, index: str = "i") -> str:
    return f"for (long {index} = 0; {index} < {size}; {index}++) {statement}"


def _statements(node: Node, names: dict[Node, str]) -> list[str]:
    name, operands = names[node], [names[operand] for operand in node.operands]
    if node.operation == "constant":
        return _array(name, node.data)
    lines = [] if node.data is None else _array(f"{name}_data", node.data)
    lines.append(f"float {name}[{node.size}]{' = {0}' * (node.operation in ('matmul', 'argmax'))};")
    x, size = operands[0], node.operands[0].size
    if node.operation == "take":
        lines.append(_loop(node.size, f"{name}[i] = {x}[{name}_data[i]];"))
    elif node.operation == "matmul":
        lines.append(_loop(size, _loop(node.size, f"{name}[i] += {x}[j] * {name}_data[j * {node.size} + i];"), "j"))
    elif node.operation == "argmax":
        lines.append(_loop(size, f"if ({x}[i] > {x}[(long){name}[0]]) {name}[0] = (float)i;"))
    elif node.operation == "concatenate":
        offset = 0
        for part in node.operands:
            lines.append(_loop(part.size, f"{name}[{offset} + i] = {names[part]}[i];"))
            offset += part.size
    else:
        elements = [f"{names[operand]}[{'i' if operand.size > 1 else 0}]" for operand in node.operands]
        lines.append(_loop(node.size, f"{name}[i] = {ELEMENTWISE[node.operation].format(*elements)};"))
    return lines


def render(decision: Decision, stem: str) -> bytes:
    prefix = re.sub(r"[^A-Za-z0-9]", "_", stem)
    prefix = prefix if prefix[0].isalpha() else f"policy_{prefix.lstrip('_')}".rstrip("_")
    sizes: dict[str, int] = {}  # of the arguments
    labels: dict[Input, str] = {}
    names, body = named_in_order(decision.outputs), []
    for given in decision.inputs:
        first = sizes.get(given.name, 0)
        sizes[given.name] = first + given.size
        labels[given] = f"{given.name}[{first}]" if given.size == 1 else f"{given.name}[{first}..{first + given.size - 1}]"
        body.append(f"const float *{names[given]} = {given.name} + {first};")
    sizes["action"] = decision.action.size
    for node in names:
        body += [] if isinstance(node, Input) else _statements(node, names)
    for argument, node in zip(["action", "state"], decision.outputs, strict=False):
        body.append(_loop(node.size, f"{argument}[i] = {names[node]}[i];"))

    arguments = ", ".join(f"{'const ' * (name not in ('state', 'action'))}float *{name}" for name in sizes)
    signature = f"void {prefix}_act({arguments})"
    usage = [f"Call {prefix}_act, declared below, and link with -lm. Arrays are flat, in C's order."]
    comment = header(decision, labels, [*usage, on_bad_input(decision)], "state, in place")
    # Without these two signs, nothing can end the comment or be a trigraph.
    comment = [" * " + line.replace("*", r"\x2a").replace("?", r"\x3f") for line in comment]
    lines = ["/*", *(line.rstrip() for line in comment), " */", "", "#include <math.h>", ""]
    lines += [f"#define {prefix.upper()}_{name.upper()}_SIZE {size}" for name, size in sizes.items()]
    lines += ["", f"{signature};", "", signature, "{", *(f"    {line}" for line in body), "}", ""]
    return "\n".join(lines).encode()
