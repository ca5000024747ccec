"""Builds the imported graph, knowing each value's type and shape as it goes, and presents one node to its converter."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.onnx.alone import state_outputs
from vaikit.ir.analysis.facts import LARGEST_SETTING, Dims, Fact
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import DOMAIN, OPSET, constant_value, set_layers

Operand = ir.Value | np.ndarray | None


class NoStandardForm(Exception):
    """Opset 17 cannot say this. The text completes "The node ..."."""


class Builder:
    def __init__(self) -> None:
        self.main = self._graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET})
        self.facts = ShapeAnalysis(largest_folded=LARGEST_SETTING)
        self.layers: tuple[str, ...] = ()
        self._constant_names = UniqueNames()

    @contextlib.contextmanager
    def inside(self, body: ir.Graph) -> Iterator[None]:
        outer, layers, self._graph = self._graph, self.layers, body
        yield
        self._graph, self.layers = outer, layers

    def constant(self, array: np.ndarray, name: str | None = None) -> ir.Value:
        value = constant_value(array, self._constant_names.claim(name or f"{self._stem}/constant"))
        self.main.register_initializer(value)
        return value

    def add(self, node: ir.Node) -> Sequence[ir.Value]:
        node.name = self._stem
        set_layers(node, self.layers)
        for value in node.outputs:
            if value.name is None:
                value.name = f"{self._stem}/{node.op_type}"
        self._graph.append(node)
        if node.domain not in ("", DOMAIN):
            state_outputs(node, self.facts)
        self.facts.visit(node)
        return node.outputs

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.add(ir.node(op_type, self.values(inputs), attributes))[0]

    def values(self, operands: Sequence[Operand]) -> list[ir.Value | None]:
        values = [self.constant(each) if isinstance(each, np.ndarray) else each for each in operands]
        while values and values[-1] is None:
            values.pop()
        return values

    @property
    def _stem(self) -> str:
        return self.layers[0] if self.layers else "node"


@dataclass
class Call:
    """A node of the file, on imported inputs. A converter changes it into its opset 17 form."""

    builder: Builder
    op_type: str
    domain: str
    opset: int
    inputs: list[Operand]
    attributes: dict[str, ir.Attr]
    outputs: list[bool]
    """Whether each output is present."""

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.builder.op(op_type, *inputs, **attributes)

    def emit(self) -> Sequence[ir.Value]:
        outputs = [ir.Value(name=None if present else "") for present in self.outputs]
        inputs = self.builder.values(self.inputs)
        return self.builder.add(ir.Node(self.domain, self.op_type, inputs, self.attributes.values(), outputs=outputs))

    def input(self, index: int) -> Operand:
        return self.inputs[index] if index < len(self.inputs) else None

    def fact(self, index: int) -> Fact:
        value = self.input(index)
        assert not isinstance(value, np.ndarray), "facts are asked for before the inputs are changed"
        return self.builder.facts[value]

    def dims(self, index: int = 0) -> Dims:
        dims = self.fact(index).dims
        if dims is None:
            raise NoStandardForm("reads a tensor of unknown rank")
        return dims

    def dtype(self, index: int = 0) -> np.dtype:
        return (self.fact(index).dtype or ir.DataType.FLOAT).numpy()

    def setting(self, index: int, what: str) -> np.ndarray | None:
        """An optional input that must be a constant."""
        if self.input(index) is None:
            return None
        constant = self.fact(index).constant
        if constant is None:
            raise NoStandardForm(f"computes its {what} at run time")
        return constant

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes[name].value if name in self.attributes else default

    def take(self, name: str, default: Any = None) -> Any:
        return self.attributes.pop(name).value if name in self.attributes else default

    def set(self, **attributes: Any) -> None:
        self.attributes.update({each.name: each for each in ir.convenience.convert_attributes(attributes)})


# Gives the node's results, or None once it has changed the call into one that opset 17 has.
Converter = Callable[[Call], ir.Value | None]


def integers(values: Any) -> np.ndarray:
    return np.array(values, np.int64)
