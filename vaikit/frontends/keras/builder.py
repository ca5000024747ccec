"""Builds the ONNX graph one node at a time, knowing each value's type and shape as soon as it exists."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from vaikit.frontends import limits
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import DOMAIN, IR_VERSION, OPSET, bodies_of, constant_of, fix_point_node, set_layers
from vaikit.records import Note

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
Size = int | ir.Value
"""The length of an axis: a number, or an int64 vector of one element where it is known only at run time."""

_OPSETS = [onnx.helper.make_opsetid("", OPSET)]
_SMALL = 64
_SHAPE_ARITHMETIC = {"Add", "Cast", "Concat", "Div", "Floor", "Gather", "Mul", "Reshape", "Slice", "Squeeze", "Sub"}
_SHAPE_ARITHMETIC |= {"Unsqueeze", "ReduceProd", "Sqrt", "Max", "Min", "Mod"}


def dims(value: ir.Value) -> list[int | None]:
    if value.shape is None:
        raise ValueError("the rank of its input is unknown")
    return [size if isinstance(size, int) else None for size in value.shape]


def rank(value: ir.Value) -> int:
    return len(dims(value))


def axis_index(axis: int, axes: int) -> int:
    if not -axes <= axis < axes:
        raise ValueError(f"axis {axis} is outside a tensor of rank {axes}")
    return axis % axes


class Builder:
    def __init__(self) -> None:
        self.layer = ""
        """The user's layer that new nodes belong to."""
        self.notes: list[Note] = []
        self.may_mix_samples = False
        self._nodes: list[ir.Node] = []
        self._names = UniqueNames()
        self._weight_bytes = 0

    def note(self, text: str, warning: bool = False) -> None:
        note = Note(text, "warning" if warning else "info")
        if note not in self.notes:
            self.notes.append(note)

    def unique(self, name: str) -> str:
        return self._names.claim(name)

    def constant(self, data: Any, role: str = "constant") -> ir.Value:
        """Floats of any width become float32."""
        array = np.asarray(data)
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{data!r} is not a number")
        array = np.asarray(array, np.float32 if array.dtype.kind == "f" else None, order="C")
        self._weight_bytes += array.nbytes
        limits.check_weight_bytes(self._weight_bytes)
        name = self.unique(f"{self.layer}/{role}")
        tensor = ir.Tensor(array, name=name)
        return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)

    def value(self, item: Any) -> ir.Value:
        return item if isinstance(item, ir.Value) else self.constant(item)

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.multi_op(op_type, 1, *inputs, **attributes)[0]

    def multi_op(self, op_type: str, outputs: int, *inputs: Any, **attributes: Any) -> Sequence[ir.Value]:
        """Inputs may be numbers or arrays, and None for one that is left out."""
        values = [None if item is None else self.value(item) for item in inputs]
        input_names = ["" if value is None else f"in{index}" for index, value in enumerate(values)]
        proto = onnx.helper.make_node(op_type, input_names, [f"out{index}" for index in range(outputs)], **attributes)
        given = {name: value for name, value in zip(input_names, values, strict=True) if value is not None}
        arrays = {name: constant_of(value) for name, value in given.items()}
        small = {name: array for name, array in arrays.items() if array is not None and array.size <= _SMALL}
        types = _infer(proto, given, small)
        if op_type in _SHAPE_ARITHMETIC and len(small) == len(given):
            from onnx.reference import ReferenceEvaluator

            with np.errstate(all="ignore"):
                results: Any = ReferenceEvaluator(proto, opsets={"": OPSET}).run(None, small)
            return [self.constant(result) for result in results]
        node_attributes = [ir.serde.deserialize_attribute(attribute) for attribute in proto.attribute]
        node = ir.Node("", op_type, values, node_attributes, num_outputs=outputs)
        for name, value in zip(proto.output, node.outputs, strict=True):
            value.type = ir.serde.deserialize_type_proto_for_type(types[name])
            value.shape = ir.serde.deserialize_type_proto_for_shape(types[name])
        return self.add(node).outputs

    def add(self, node: ir.Node) -> ir.Node:
        """Takes a node whose outputs have their types, and names it after the current layer."""
        limits.check_node_count(len(self._nodes) + 1)
        node.name = self.unique(f"{self.layer}/{node.op_type}")
        set_layers(node, [self.layer])
        for index, value in enumerate(node.outputs):
            value.name = self.unique(f"{node.name}:{index}")
            if value.shape is not None:
                limits.check_tensor_size(f"An output of layer {self.layer!r}", dims(value))
        self._nodes.append(node)
        return node

    def fix_point(self, x: ir.Value, position: int) -> ir.Value:
        return self.add(fix_point_node(x, position)).outputs[0]

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        constant = constant_of(x)
        if x.dtype == dtype:
            return x
        return self.op("Cast", x, to=int(dtype)) if constant is None else self.constant(constant.astype(dtype.numpy()))

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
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
            if isinstance(total, int) and isinstance(size, int):
                total *= size
            else:
                total = self.op("Mul", total, size)
        return total

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        return self.op("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0)

    def reshape(self, x: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        known = [size if isinstance(size, int) else -1 for size in sizes]
        if known.count(-1) > 1:
            return self.with_sizes(self.op("Reshape", x, self.vector(sizes)), sizes)
        if None not in dims(x):
            np.broadcast_to(False, dims(x)).reshape(known)  # type: ignore[arg-type]  # ONNX does not check the count.
        return self.op("Reshape", x, np.array(known, np.int64))

    def fill(self, sizes: Sequence[Size], value: np.generic) -> ir.Value:
        filler = onnx.numpy_helper.from_array(np.array([value]))
        return self.with_sizes(self.op("ConstantOfShape", self.vector(sizes), value=filler), sizes)

    def positions(self, size: Size) -> ir.Value:
        """0, 1, ... up to `size`."""
        return self.op("Range", 0, size if isinstance(size, int) else self.op("Squeeze", size), 1)

    def with_sizes(self, x: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        x.shape = ir.Shape([size if isinstance(size, int) and size >= 0 else None for size in sizes])
        return x

    def finish(self, name: str, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
        """The model, with only the nodes that its outputs need."""
        needed = dict.fromkeys(outputs)
        kept = []
        for node in reversed(self._nodes):
            if not any(value in needed for value in node.outputs):
                for index in range(len(node.inputs)):
                    node.replace_input_with(index, None)
                continue
            kept.append(node)
            for user in (node, *(inner for body in bodies_of(node) for inner in body.all_nodes())):
                needed.update((value, None) for value in user.inputs if value is not None)
        constants = [value for value in needed if value.const_value is not None and value.graph is None]
        opsets = {"": OPSET, DOMAIN: 1} if any(node.domain == DOMAIN for node in kept) else {"": OPSET}
        graph = ir.Graph(
            inputs,
            outputs,
            nodes=reversed(kept),
            initializers=[value for value in reversed(constants) if value.producer() is None],
            opset_imports=opsets,
            name=name,
        )
        return ir.Model(graph, ir_version=IR_VERSION, producer_name="vaikit")


def _infer(
    node: onnx.NodeProto, inputs: dict[str, ir.Value], constants: dict[str, np.ndarray]
) -> dict[str, onnx.TypeProto]:
    types = {
        name: onnx.helper.make_tensor_type_proto(
            int(value.dtype or FLOAT),
            None if value.shape is None else [size if isinstance(size, int) else size.value for size in value.shape],
        )
        for name, value in inputs.items()
    }
    data = {name: onnx.numpy_helper.from_array(array) for name, array in constants.items()}
    try:
        schema = onnx.defs.get_schema(node.op_type, OPSET)
        return onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=_OPSETS)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        shapes = ", ".join(str(value.shape) for value in inputs.values())
        raise ValueError(f"{node.op_type} cannot take {shapes}: {error}") from error
