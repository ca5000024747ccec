"""Collects the converted model as one flat graph of real-valued TensorFlow operators, whose shapes TensorFlow infers.

What TensorFlow has no plain operator for is an ONNX node, whose outputs stand in that graph as placeholders.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from vaikit.frontends.tensorflow.graph_def import narrowed
from vaikit.frontends.tensorflow.nodes import TfNode
from vaikit.ir.traversal import reachable

Tensor = Any
DType = Any
Shape = Any
Spec = tuple[DType, Shape]


@dataclass(eq=False)
class Scope:
    """A scope is the main graph, or the body of a loop or a branch."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)


@dataclass(eq=False)
class OnnxNode:
    op_type: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    attributes: dict[str, Any]
    domain: str


class RawGraph:
    def __init__(self) -> None:
        self.graph = tf.Graph()
        self.main = self.scope = Scope()
        self.onnx_nodes: dict[Any, OnnxNode] = {}
        self.constants: dict[Any, np.ndarray] = {}
        self.batch_size: Tensor | None = None
        """This is set only where the graph is built to prove that samples do not mix, and will never run."""
        self.source = TfNode("model", "")
        """New operators come from this node of the user's."""
        self._origins: list[tuple[Scope, TfNode]] = []
        self._tensors: dict[int, tuple[np.ndarray, Tensor]] = {}

    @contextlib.contextmanager
    def at(self, scope: Scope | None = None, node: TfNode | None = None) -> Iterator[None]:
        """Operators made inside belong to this scope, and come from this node of the user's."""
        outer = self.scope, self.source
        self.scope, self.source = scope or self.scope, node or self.source
        self._origins.append((self.scope, self.source))
        try:
            with self.graph.as_default(), self.graph.name_scope(f"{len(self._origins) - 1}/"):
                yield
        finally:
            self.scope, self.source = outer

    def is_open_in_batch(self, shape: Shape) -> bool:
        """Guesses whether the shape's one unknown size is the batch. If it is not, the proof merely fails."""
        return self.batch_size is not None and shape.rank is not None and shape.as_list().count(None) == 1

    def origin(self, operation: Any) -> tuple[Scope, TfNode]:
        return self._origins[int(operation.name.partition("/")[0])]

    def needed(self, tensors: Sequence[Tensor]) -> set[Any]:
        """Returns the operations that these tensors depend on. The graph also holds discarded trials of loop bodies."""

        def sources(operation: Any) -> list[Any]:
            read = list(operation.inputs)
            if node := self.onnx_nodes.get(operation):
                read += [tensor for tensor in node.inputs if tensor is not None]
                read += [t for scope in node.attributes.values() if isinstance(scope, Scope) for t in scope.outputs]
            return [tensor.op for tensor in read]

        return reachable((tensor.op for tensor in tensors), sources)

    def tensor(self, value: Any) -> Tensor:
        if not isinstance(value, np.ndarray):
            return tf.convert_to_tensor(value)
        if id(value) not in self._tensors:
            array = value.astype(narrowed(value.dtype).as_numpy_dtype, copy=False)
            constant = tf.constant(array)
            self._tensors[id(value)] = value, constant
            self.constants[constant.op] = array
        return self._tensors[id(value)][1]

    def placeholder(self, dtype: DType, shape: Shape) -> Tensor:
        return tf.raw_ops.Placeholder(dtype=dtype, shape=shape)

    def node(
        self, op_type: str, inputs: Sequence[Any], outputs: Sequence[Spec], domain: str = "", **attributes: Any
    ) -> list[Tensor]:
        """Adds an ONNX node. An attribute that is a graph is given as a Scope."""
        tensors = [None if value is None else self.tensor(value) for value in inputs]
        node = OnnxNode(op_type, tensors, [self.placeholder(*spec) for spec in outputs], attributes, domain)
        self.onnx_nodes |= {output.op: node for output in node.outputs}
        return node.outputs

    def onnx(self, op_type: str, inputs: Sequence[Any], shape: Shape, dtype: DType = None, **attributes: Any) -> Tensor:
        """Adds an ONNX node with one output, by default of its first input's type."""
        return self.node(op_type, inputs, [(dtype or self.tensor(inputs[0]).dtype, shape)], **attributes)[0]


def size_of(value: Any, axis: int) -> Any:
    """Returns an int where it is known, and otherwise a tensor."""
    size = value.shape[axis]
    return tf.shape(value)[axis] if size is None else size


def sizes_of(value: Any) -> list[Any]:
    return [size_of(value, axis) for axis in range(len(value.shape))]


def assume_shape(tensor: Tensor, shape: Shape) -> Tensor:
    """Tells TensorFlow of sizes that its inference cannot find, and returns the same tensor."""
    tensor.set_shape(shape)
    return tensor


def zero_like(value: Any) -> Tensor:
    return tf.zeros([], value.dtype)


def filled_like(x: Tensor, value: Any = 0.0) -> Tensor:
    """Unlike `tf.zeros_like`, this needs only operators that have emitters."""
    return assume_shape(tf.fill(tf.shape(x), value), x.shape)
