"""One XIR operator on its way to standard ONNX, and the graph that it is written into."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from vaikit import xmodel
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import DOMAIN, OPSET, constant_of, constant_value, fix_point_node, known_shape, set_layers
from vaikit.ir.ops import Shape
from vaikit.transforms.simplify import infer_node
from vaikit.xmodel.conventions import UnsupportedFormError

Operand = ir.Value | np.ndarray | float | None


class GraphBuilder:
    """`reserved` names are kept free for the values that stand for the file's own tensors."""

    def __init__(self, name: str, reserved: list[str]) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET, DOMAIN: 1}, name=name)
        self.value_names = UniqueNames(reserved)
        self._node_names = UniqueNames()

    def append(self, node: ir.Node, layer: str) -> ir.Value:
        node.name = self._node_names.claim(layer)
        node.outputs[0].name = self.value_names.claim(f"{layer}/{node.op_type}")
        set_layers(node, [layer])
        for value in node.inputs:
            if value is not None and value.const_value is not None and not value.is_initializer():
                self.graph.register_initializer(value)
        self.graph.append(node)
        return node.outputs[0]

    def constant(self, array: np.ndarray, name: str) -> ir.Value:
        return constant_value(array, self.value_names.claim(name))

    def fix_point(self, value: ir.Value, position: int, layer: str) -> ir.Value:
        return self.append(fix_point_node(value, position), layer)


@dataclass(frozen=True)
class OnnxCall:
    op: xmodel.Op
    arguments: dict[str, list[ir.Value]]
    builder: GraphBuilder

    @property
    def inputs(self) -> list[ir.Value]:
        return self.arguments["input"]

    @property
    def operands(self) -> list[ir.Value]:
        """Those of every argument."""
        return [value for values in self.arguments.values() for value in values]

    @property
    def source(self) -> ir.Value:
        return self.inputs[0]

    @property
    def source_shape(self) -> Shape:
        return known_shape(self.source)

    @property
    def shape(self) -> Shape:
        return self.op.output.shape

    def weights(self, name: str) -> np.ndarray | None:
        """An optional argument, which must be constant."""
        if not self.arguments.get(name):
            return None
        values = constant_of(self.arguments[name][0])
        if values is None:
            raise UnsupportedFormError(f"its {name} are computed")
        return values

    def required_weights(self, name: str) -> np.ndarray:
        values = self.weights(name)
        if values is None:
            raise UnsupportedFormError(f"it has no {name}")
        return values

    def emit(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        if [] in attributes.values():
            raise ValueError("a list of sizes or axes is empty")
        node = ir.node(op_type, [self._value(operand) for operand in operands], attributes)
        declared: Any = onnx.defs.get_schema(op_type, OPSET).attributes
        if wrong := [name for name, given in node.attributes.items() if given.type != int(declared[name].type)]:
            raise TypeError(f"its {wrong[0]} is {attributes[wrong[0]]!r}")
        result = self.builder.append(node, self.op.name)
        infer_node(node)
        return result

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        return self.emit("Reshape", value, integers(*shape))

    def channels_first(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Applies an ONNX image operator to the source, whose channels are last."""
        last = len(self.source_shape) - 1
        image = self.emit("Transpose", self.source, perm=[0, last, *range(1, last)])
        result = self.emit(op_type, image, *operands, **attributes)
        return self.emit("Transpose", result, perm=[0, *range(2, last + 1), 1])

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        array = np.ascontiguousarray(operand) if isinstance(operand, np.ndarray) else np.array(operand, np.float32)
        return self.builder.constant(array, f"{self.op.name}/constant")


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)
