"""Presents one XIR operator to the function that translates it to standard ONNX."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit import xmodel
from vaikit.ir.builder import GraphBuilder
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import constant_of, known_shape
from vaikit.ir.ops import Shape
from vaikit.xmodel.conventions import UnsupportedFormError

Operand = ir.Value | np.ndarray | Sequence[int] | float | None


class XirBuilder(GraphBuilder):
    """Names each node as the XIR operator that it comes from."""

    folds_shape_arithmetic = False

    def __init__(self, reserved: list[str]) -> None:
        super().__init__(reserved)
        self._node_names = UniqueNames()

    def name(self, node: ir.Node) -> None:
        node.name = self._node_names.claim(self.layer)
        node.outputs[0].name = self.names.claim(f"{self.layer}/{node.op_type}")


@dataclass(frozen=True)
class OnnxCall:
    op: xmodel.Op
    arguments: dict[str, list[ir.Value]]
    builder: XirBuilder

    @property
    def inputs(self) -> list[ir.Value]:
        return self.arguments["input"]

    @property
    def operands(self) -> list[ir.Value]:
        """Returns the values of every argument."""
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
        """Returns an optional argument, which must be constant."""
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
        return self.builder.op(op_type, *operands, **attributes)

    def channels_first(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Applies an ONNX image operator to the source, whose channels are last."""
        last = len(self.source_shape) - 1
        image = self.emit("Transpose", self.source, perm=[0, last, *range(1, last)])
        result = self.emit(op_type, image, *operands, **attributes)
        return self.emit("Transpose", result, perm=[0, *range(2, last + 1), 1])
