"""A computation on flat vectors of floats, in a few operations that every writer knows. A flag is 0 or 1."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(eq=False, repr=False)
class Node:
    """:param data: the array of a "constant", the indices of a "take", or the matrix of a "matmul", inputs by outputs"""

    operation: str
    size: int
    operands: tuple["Node", ...] = ()
    data: Any = None

    __array_ufunc__ = None  # So an array on the left leaves the arithmetic to the node.

    def __add__(self, other: Any) -> "Node":
        return each("add", self, other)

    def __sub__(self, other: Any) -> "Node":
        return each("subtract", self, other)

    def __mul__(self, other: Any) -> "Node":
        return each("multiply", self, other)

    def __truediv__(self, other: Any) -> "Node":
        return each("divide", self, other)

    __rmul__ = __mul__

    def __getitem__(self, indices: Any) -> "Node":
        indices = np.arange(self.size)[indices].ravel()
        return Node("take", len(indices), (self,), indices)

    def __matmul__(self, matrix: np.ndarray) -> "Node":
        return Node("matmul", matrix.shape[1], (self,), matrix.astype(np.float32))

    def clip(self, low: Any, high: Any) -> "Node":
        return each("minimum", each("maximum", self, low), high)

    def argmax(self) -> "Node":
        return Node("argmax", 1, (self,))


def each(operation: str, *operands: Any) -> Node:
    """Element by element. An operand may be a number or an array, and one of size 1 serves all elements."""
    nodes = tuple(operand if isinstance(operand, Node) else _constant(operand) for operand in operands)
    return Node(operation, max(node.size for node in nodes), nodes)


def _constant(value: Any) -> Node:
    """An array of float64 stays one, for the writer that can use it."""
    is_double = isinstance(value, np.ndarray) and value.dtype == np.float64
    data = np.asarray(value, np.float64 if is_double else np.float32).ravel()
    return Node("constant", data.size, data=data)


def joined(nodes: Iterable[Node]) -> Node:
    parts = tuple(nodes)
    return parts[0] if len(parts) == 1 else Node("concatenate", sum(part.size for part in parts), parts)


def sums(node: Node, sizes: Any) -> Node:
    """Of consecutive runs of these sizes."""
    return node @ np.eye(len(sizes)).repeat(sizes, axis=0)


def named_in_order(outputs: Iterable[Node]) -> dict[Node, str]:
    """All that the outputs need, each after its operands."""
    names: dict[Node, str] = {}

    def visit(node: Node) -> None:
        if node not in names:
            for operand in node.operands:
                visit(operand)
            names[node] = f"v{len(names)}"

    for output in outputs:
        visit(output)
    return names


def as_float32(data: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # A bound may be the largest float64.
        return data.astype(np.float32)
