"""Presents one node of the file to its converter, with the builder of the imported graph, and lists the converters."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.facts import LARGEST_SETTING, Dims, Fact
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.builder import GraphBuilder
from vaikit.ir.nodes import DOMAIN
from vaikit.ir.sessions import probe_session

Operand = ir.Value | np.ndarray | np.generic | None


class NoStandardForm(Exception):
    """Opset 17 cannot say this. The text completes "The node ..."."""


class ImportBuilder(GraphBuilder):
    """Keeps shapes in one analysis of the whole graph, since a file computes its sizes across many nodes.

    A node that does not fit is no error yet: the model's outputs may not need it.
    """

    folds_shape_arithmetic = False

    def __init__(self) -> None:
        super().__init__()
        self.facts = ShapeAnalysis(largest_folded=LARGEST_SETTING)

    def constant(self, data: Any, role: str = "constant") -> ir.Value:
        return self.initializer(np.asarray(data), f"{self.layer}/{role}")

    def infer(self, node: ir.Node) -> None:
        """Leaves that to `add`, which every node passes through."""

    def name(self, node: ir.Node) -> None:
        node.name = self.layer
        for value in node.outputs:
            if value.name is None:
                value.name = f"{self.layer}/{node.op_type}"

    def add(self, node: ir.Node) -> ir.Node:
        super().add(node)
        if node.domain not in ("", DOMAIN):
            self._state_outputs(node)
        self.facts.visit(node)
        return node

    def _state_outputs(self, node: ir.Node) -> None:
        """Asks onnxruntime for the types and shapes that one of its own operators gives."""
        facts = [self.facts[value] for value in node.inputs]
        facts = [fact if (fact.size or 0) <= LARGEST_SETTING else Fact(fact.type, fact.dims) for fact in facts]
        try:
            found = probe_session(node, facts).get_outputs()
        except Exception:  # onnxruntime's errors have no common base. The node is refused later, if it is needed.
            return
        for value, output in zip((value for value in node.outputs if value.name), found, strict=True):
            if tensor := re.fullmatch(r"tensor\((\w+)\)", output.type):
                value.type = ir.TensorType(ir.DataType[tensor[1].upper()])
                if output.shape:  # An unknown rank looks like a scalar.
                    value.shape = ir.Shape(size if isinstance(size, int) else None for size in output.shape)


@dataclass
class SourceNode:
    """This is a node of the file, on imported inputs. A converter changes it into its opset 17 form."""

    builder: ImportBuilder
    op_type: str
    domain: str
    opset: int
    inputs: list[Operand]
    attributes: dict[str, ir.Attr]
    outputs: list[bool]
    """This tells whether each output is present."""

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.builder.op(op_type, *inputs, **attributes)

    def emit(self) -> Sequence[ir.Value]:
        outputs = [ir.Value(name=None if present else "") for present in self.outputs]
        self.builder.add(ir.Node(self.domain, self.op_type, self.values(), self.attributes.values(), outputs=outputs))
        return outputs

    def values(self) -> list[ir.Value | None]:
        values = [None if each is None else self.builder.value(each) for each in self.inputs]
        while values and values[-1] is None:
            values.pop()
        return values

    def input(self, index: int) -> Operand:
        return self.inputs[index] if index < len(self.inputs) else None

    def fact(self, index: int) -> Fact:
        value = self.input(index)
        assert value is None or isinstance(value, ir.Value), "facts are asked for before the inputs are changed"
        return self.builder.facts[value]

    def dims(self, index: int = 0) -> Dims:
        dims = self.fact(index).dims
        if dims is None:
            raise NoStandardForm("reads a tensor of unknown rank")
        return dims

    def dtype(self, index: int = 0) -> np.dtype:
        return (self.fact(index).dtype or ir.DataType.FLOAT).numpy()

    def setting(self, index: int, what: str) -> np.ndarray | None:
        """Returns an optional input that must be a constant."""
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
Converter = Callable[[SourceNode], ir.Value | None]

# By domain and operator, each converter with the first opset that needs it and the first that no longer does.
_CONVERTERS: dict[tuple[str, str], list[tuple[int, float, Converter]]] = {}


def converts(*ops: str, since: int = 0, before: float = math.inf, domains: Sequence[str] = ("",)) -> Callable:
    """Registers a converter for these operators, in files whose opset is at least `since` and less than `before`."""

    def register(converter: Converter) -> Converter:
        for key in itertools.product(domains, ops):
            _CONVERTERS.setdefault(key, []).append((since, before, converter))
        return converter

    return register


def converter_for(call: SourceNode) -> Converter | None:
    listed = _CONVERTERS.get((call.domain, call.op_type), ())
    return next((converter for since, before, converter in listed if since <= call.opset < before), None)
