"""Asks onnxruntime about one node, for what ONNX's schemas cannot tell."""

from typing import Any

import onnx_ir as ir

from vaikit.ir.analysis.facts import LARGEST_SETTING, Fact, state_fact, static_only
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.export import export_nodes
from vaikit.ir.nodes import constant_value
from vaikit.ir.sessions import plain_session


def probe_session(node: ir.Node, facts: ShapeAnalysis, *, with_shapes: bool) -> Any:
    """Without shapes, nothing but the operator itself can object to the inputs, which are named in0, in1 and so on."""

    def stand_in(name: str, fact: Fact) -> ir.Value:
        if with_shapes and fact.constant is not None and fact.constant.size <= LARGEST_SETTING:
            return constant_value(fact.constant, name)
        value = ir.Value(name=name)
        state_fact(value, Fact(fact.type, static_only(fact.dims) if with_shapes else None))
        return value

    inputs = [value and stand_in(f"in{index}", facts[value]) for index, value in enumerate(node.inputs)]
    outputs = [ir.Value(name=value.name and f"out{index}") for index, value in enumerate(node.outputs)]
    probed = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs)
    fed = [value for value in inputs if value is not None and value.const_value is None]
    return plain_session(export_nodes([probed], fed, [value for value in outputs if value.name]))


def state_outputs(node: ir.Node, facts: ShapeAnalysis) -> None:
    """Gives the outputs of one of onnxruntime's own operators their types and shapes."""
    try:
        found = probe_session(node, facts, with_shapes=True).get_outputs()
    except Exception:  # onnxruntime's errors have no common base. The node is refused later, if it is needed.
        return
    for value, output in zip((value for value in node.outputs if value.name), found, strict=True):
        if output.type.startswith("tensor("):
            value.type = ir.TensorType(ir.DataType[output.type.removeprefix("tensor(").removesuffix(")").upper()])
            if output.shape:  # An unknown rank looks like a scalar.
                value.shape = ir.Shape(size if isinstance(size, int) else None for size in output.shape)
