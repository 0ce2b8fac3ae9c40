"""A decision as an ONNX model, in which every array has one more axis, for the batch."""

import json
from typing import Any

import numpy as np

from sb3_hybrid_grpo.errors import needs_extra
from sb3_hybrid_grpo.export.decision import Decision, Input
from sb3_hybrid_grpo.export.graph import Node, as_float32, named_in_order
from sb3_hybrid_grpo.export.header import header, on_bad_input

# Old ones, which the runtimes of small devices have too.
OPSET, IR_VERSION = 13, 7
FLOAT, INT64, BOOL = 1, 7, 9  # of onnx.TensorProto
# Each operation is a chain of operators. The first gets the operands.
TO_FLOAT = ("Cast", {"to": FLOAT})
CHAINS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    **{name: [(name[:3].title(), {})] for name in ("add", "subtract", "multiply", "divide", "minimum", "maximum")},
    **{name: [(name.title(), {})] for name in ("abs", "sign", "tanh", "exp", "log", "erf", "where")},
    "arcsinh": [("Asinh", {})],
    "equal": [("Equal", {}), TO_FLOAT],
    "greater": [("Greater", {}), TO_FLOAT],
    "argmax": [("ArgMax", {"axis": 1}), TO_FLOAT],
    "truncate": [("Cast", {"to": INT64}), TO_FLOAT],
    "float32": [("Identity", {})],
    "take": [("Gather", {"axis": 1})],
    "matmul": [("MatMul", {})],
    "concatenate": [("Concat", {"axis": 1})],
}


def _input_names(decision: Decision) -> dict[Input, str]:
    """A part of a dict goes by its key, unless a key cannot be a name here."""
    taken = {"", "action", "next_state", *(given.name for given in decision.inputs if given.key is None)}
    keys = [given.key for given in decision.inputs if given.key is not None]
    prefix = "observation." * any(key in taken or key.startswith("/") for key in keys)
    return {given: given.name if given.key is None else prefix + given.key for given in decision.inputs}


def render(decision: Decision, stem: str) -> bytes:
    with needs_extra("onnx"):
        from onnx import helper, numpy_helper

    operators: list[Any] = []
    arrays: list[Any] = []
    labels = _input_names(decision)

    def operator(kind: str, operands: list[str], name: str = "", **attributes: Any) -> str:
        name = name or f"/value{len(operators)}"
        operators.append(helper.make_node(kind, operands, [name], **attributes))
        return name

    def array(data: np.ndarray) -> str:
        data = as_float32(data) if data.dtype.kind == "f" else data.astype(np.int64)
        arrays.append(numpy_helper.from_array(data, f"/array{len(arrays)}"))
        return arrays[-1].name

    def port(name: str, kind: int, shape: Any) -> Any:
        return helper.make_tensor_value_info(name, kind, ["batch", *map(int, shape)])

    names: dict[Node, str] = {}
    for node in named_in_order(decision.outputs):
        operands = [names[operand] for operand in node.operands] + ([] if node.data is None else [array(node.data)])
        if isinstance(node, Input):
            operands = [operator("Reshape", [labels[node], array(np.array([-1, node.size]))])]
        elif node.operation == "where":
            operands[0] = operator("Cast", operands[:1], to=BOOL)
        for kind, attributes in [] if node.operation in ("input", "constant") else CHAINS[node.operation]:
            operands = [operator(kind, operands, **attributes)]
        names[node] = operands[0]

    shape, action_type = decision.space.shape, FLOAT if decision.is_continuous else INT64
    operator("Cast", [operator("Reshape", [names[decision.action], array(np.array([-1, *shape]))])], "action", to=action_type)
    outputs = [port("action", action_type, shape)]
    if decision.next_state is not None:
        outputs.append(
            port(operator("Identity", [names[decision.next_state]], "next_state"), FLOAT, [decision.next_state.size])
        )
    inputs = [port(name, FLOAT, given.shape) for given, name in labels.items()]
    usage = ["Each input and output has a first axis for the batch. All are float32, but a discrete action is int64."]
    comment = header(
        decision, {given: ascii(name) for given, name in labels.items()}, [*usage, on_bad_input(decision)], "next_state"
    )
    model = helper.make_model(
        helper.make_graph(operators, "policy", inputs, outputs, arrays),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="sb3_hybrid_grpo",
        doc_string="\n".join(comment),
    )
    if decision.proposal is not None:
        helper.set_model_props(model, {"tuned": json.dumps(decision.tuned)})
    return model.SerializeToString()
