"""Every reader makes its ONNX graph with this builder, one node at a time.

Each value has its type and shape as soon as it exists, and each node records the user's layers that it came from.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from vaikit.ir import limits
from vaikit.ir.analysis.evaluate import evaluate
from vaikit.ir.analysis.facts import SHAPE_LIKE_SIZE, stated_fact
from vaikit.ir.analysis.shapes import infer_node
from vaikit.ir.metadata import set_layers
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import (
    IR_VERSION,
    OPSET,
    constant_of,
    constant_value,
    fix_point_node,
    opset_of,
    remove_dead_nodes,
    sizes_or,
)

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
Size = int | ir.Value
"""The length of an axis is a number, or an int64 vector of one element where it is known only at run time."""

# Readers compute settings with these operators, and need the results as constants at once.
_SHAPE_ARITHMETIC = {"Add", "Cast", "Concat", "Div", "Floor", "Gather", "Mul", "Reshape", "Slice", "Squeeze", "Sub"}
_SHAPE_ARITHMETIC |= {"Unsqueeze", "ReduceProd", "Sqrt", "Max", "Min", "Mod"}


def dims(value: ir.Value) -> list[int | None]:
    if value.shape is None:
        raise ValueError("the rank of its input is unknown")
    return sizes_or(value, None)


def rank(value: ir.Value) -> int:
    return len(dims(value))


def axis_index(axis: int, axes: int) -> int:
    if not -axes <= axis < axes:
        raise ValueError(f"axis {axis} is outside a tensor of rank {axes}")
    return axis % axes


def integers(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


class GraphBuilder:
    """Appends nodes to `graph`. A reader with its own rules for names or shapes overrides `name` or `infer`."""

    folds_shape_arithmetic = True

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        """The `reserved` names are kept free, for values that the reader names itself."""
        self.main = self.graph = ir.Graph([], [], nodes=[])
        self.layers: tuple[str, ...] = ()
        """New nodes belong to these layers of the user's."""
        self.names = UniqueNames(reserved)
        self._node_count = self._weight_bytes = 0

    @property
    def layer(self) -> str:
        """New nodes and constants are named after this layer."""
        return self.layers[0] if self.layers else "node"

    @layer.setter
    def layer(self, name: str) -> None:
        self.layers = (name,)

    @contextlib.contextmanager
    def inside(self, body: ir.Graph) -> Iterator[None]:
        """Sends new nodes to the body of a loop or a branch. Constants always live in the main graph."""
        outer, layers, self.graph = self.graph, self.layers, body
        try:
            yield
        finally:
            self.graph, self.layers = outer, layers

    def initializer(self, array: np.ndarray, name: str) -> ir.Value:
        """Makes a constant of exactly the array's type."""
        self._weight_bytes += array.nbytes
        limits.check_weight_bytes(self._weight_bytes)
        value = constant_value(array, self.names.claim(name))
        self.main.register_initializer(value)
        return value

    def constant(self, data: Any, role: str = "constant") -> ir.Value:
        """Makes a constant from numbers. Floats of any width become float32."""
        array = np.asarray(data)
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{data!r} is not a number")
        array = np.asarray(array, np.float32 if array.dtype.kind == "f" else None, order="C")
        return self.initializer(array, f"{self.layer}/{role}")

    def value(self, item: Any) -> ir.Value:
        return item if isinstance(item, ir.Value) else self.constant(item)

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.multi_op(op_type, 1, *inputs, **attributes)[0]

    def multi_op(self, op_type: str, outputs: int, *inputs: Any, **attributes: Any) -> Sequence[ir.Value]:
        """Adds a standard operator. An input may be a value, numbers, or None if it is left out."""
        values = [None if item is None else self.value(item) for item in inputs]
        while values and values[-1] is None:
            values.pop()
        node = ir.Node("", op_type, values, _attributes(op_type, attributes), num_outputs=outputs)
        self.infer(node)
        if self.folds_shape_arithmetic and op_type in _SHAPE_ARITHMETIC and (results := _folded(node)):
            return [self.constant(result) for result in results]
        return self.add(node).outputs

    def infer(self, node: ir.Node) -> None:
        """Gives a standard node's outputs their types and shapes, or raises ValueError if its inputs do not fit."""
        given = [value for value in node.inputs if value is not None]
        problem = infer_node(node)
        if problem or (node.outputs[0].type is None and all(value.type is not None for value in given)):
            operands = ", ".join(f"{value.dtype} {value.shape}" for value in given)
            raise ValueError(f"{node.op_type} cannot take {operands}: {problem or 'ONNX has no such form of it'}")

    def name(self, node: ir.Node) -> None:
        """Names a node and its outputs after the current layer."""
        node.name = self.names.claim(f"{self.layer}/{node.op_type}")
        for index, value in enumerate(node.outputs):
            value.name = self.names.claim(f"{node.name}:{index}")

    def add(self, node: ir.Node) -> ir.Node:
        """Appends a node that was made elsewhere, with the types and shapes that its outputs state."""
        self._node_count += 1
        limits.check_node_count(self._node_count)
        self.name(node)
        set_layers(node, self.layers)
        for value in node.outputs:
            if value.shape is not None:
                limits.check_tensor_size(f"An output of layer {self.layer!r}", dims(value))
        self.graph.append(node)
        return node

    def finish(self, name: str, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
        """Makes the model, with only the nodes and constants that its outputs need."""
        graph = self.main
        graph.name = name
        graph.inputs.extend(inputs)
        graph.outputs.extend(outputs)
        remove_dead_nodes(graph)
        for node in graph.all_nodes():
            for value in node.inputs:  # A node that was made elsewhere may bring constants with it.
                if value is not None and value.const_value is not None and value.graph is None:
                    graph.register_initializer(value)
        graph.opset_imports.update({"": OPSET} | {node.domain: opset_of(node.domain) for node in graph.all_nodes()})
        return ir.Model(graph, ir_version=IR_VERSION, producer_name="vaikit")

    def fix_point(self, x: ir.Value, position: int) -> ir.Value:
        return self.add(fix_point_node(x, position)).outputs[0]

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        constant = constant_of(x)
        if x.dtype == dtype:
            return x
        return self.op("Cast", x, to=int(dtype)) if constant is None else self.constant(constant.astype(dtype.numpy()))

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        """Reorders the axes. A transpose of a transpose becomes one node, or none."""
        if sorted(order) != list(range(rank(x))):
            raise ValueError(f"{list(order)} does not reorder {rank(x)} axes")
        source = x.producer()
        if source is not None and source.op_type == "Transpose" and "perm" in source.attributes:
            earlier = source.attributes["perm"].as_ints()
            x, order = source.inputs[0] or x, [earlier[axis] for axis in order]
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def move_axis(self, x: ir.Value, source: int, destination: int) -> ir.Value:
        order = list(range(rank(x)))
        order.insert(axis_index(destination, rank(x)), order.pop(source))
        return self.transpose(x, order)

    def sizes(self, x: ir.Value) -> list[Size]:
        return [
            self.op("Shape", x, start=axis, end=axis + 1) if size is None else size for axis, size in enumerate(dims(x))
        ]

    def product(self, sizes: Sequence[Size]) -> Size:
        total: Size = 1
        for size in sizes:
            total = total * size if isinstance(total, int) and isinstance(size, int) else self.op("Mul", total, size)
        return total

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(integers(sizes))
        return self.op("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0)

    def reshape(self, x: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        known = [size if isinstance(size, int) else -1 for size in sizes]
        if known.count(-1) > 1:
            return self.with_sizes(self.op("Reshape", x, self.vector(sizes)), sizes)
        return self.op("Reshape", x, integers(known))

    def fill(self, sizes: Sequence[Size], value: np.generic) -> ir.Value:
        filler = onnx.numpy_helper.from_array(np.array([value]))
        return self.with_sizes(self.op("ConstantOfShape", self.vector(sizes), value=filler), sizes)

    def positions(self, size: Size) -> ir.Value:
        """Counts 0, 1, ... up to `size`."""
        return self.op("Range", 0, size if isinstance(size, int) else self.op("Squeeze", size), 1)

    def with_sizes(self, x: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        """States the sizes that the reader knows and shape inference cannot find."""
        x.shape = ir.Shape([size if isinstance(size, int) and size >= 0 else None for size in sizes])
        return x


def _attributes(op_type: str, given: dict[str, Any]) -> list[ir.Attr]:
    """Converts Python values, and raises TypeError for one that is not of the type that the operator declares."""
    declared: Any = onnx.defs.get_schema(op_type, OPSET).attributes
    attributes = []
    for name, value in given.items():
        if isinstance(value, ir.Graph | ir.TensorProtocol):
            attributes.append(ir.convenience.convert_attribute(name, value))
        elif value is not None:
            attributes.append(ir.serde.deserialize_attribute(onnx.helper.make_attribute(name, value)))
            if name not in declared or attributes[-1].type != int(declared[name].type):
                raise TypeError(f"its {name} is {value!r}")
    return attributes


def _folded(node: ir.Node) -> list[np.ndarray] | None:
    """Computes the node's outputs if all of its inputs are small constants."""
    inputs = [stated_fact(value) for value in node.inputs]
    for value, fact in zip(node.inputs, inputs, strict=True):
        if value is not None and (fact.constant is None or fact.constant.size > SHAPE_LIKE_SIZE):
            return None
    results = evaluate(node, inputs, [stated_fact(value) for value in node.outputs])
    for index in range(len(node.inputs) if results else 0):
        node.replace_input_with(index, None)
    return results
