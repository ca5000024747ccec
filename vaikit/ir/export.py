"""Writes a model, at any stage, or any run of its nodes, as standard ONNX that onnxruntime can run."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from vaikit.ir.expansions import Operand, expand, expand_quantized, expand_steps, round_to_position
from vaikit.ir.matching import is_op
from vaikit.ir.metadata import is_on_dpu, position_of, real_constant, subgraph_of
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import FIX_POINT, IR_VERSION, OPSET, dpu_op, known_shape, opset_of, rounding_position
from vaikit.ir.ops import DpuOp
from vaikit.ir.steps import dpu_tensor, has_parts, steps_of


def to_standard_onnx(model: ir.Model) -> onnx.ModelProto:
    """Values that have a position are rounded as the DPU would. Python nodes, having no standard form, stay."""
    graph = model.graph
    return export_nodes(graph, graph.inputs, graph.outputs, graph.name or "model")


def export_nodes(
    nodes: Iterable[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], name: str = "part"
) -> onnx.ModelProto:
    """Returns a model of these nodes and the constants that they read. Inputs and outputs keep their names."""
    proto = onnx.ModelProto(ir_version=IR_VERSION, producer_name="vaikit")
    writer = _Writer(proto.graph, inputs, outputs)
    writer.write_main(nodes, name)
    proto.opset_import.add(domain="", version=OPSET)
    for domain, version in sorted(writer.domains.items()):
        proto.opset_import.add(domain=domain, version=version)
    return proto


class _Writer:
    """Gives out its own names, so the result is valid even where nested graphs repeat a name."""

    def __init__(self, main: onnx.GraphProto, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> None:
        self.domains: dict[str, int] = {}
        self._main = self._graph = main
        self._inputs, self._outputs = list(inputs), outputs
        self._name_of = {value: value.name for value in (*inputs, *outputs) if value.name}
        self._tensor_names = UniqueNames(self._name_of.values())
        self._node_names = UniqueNames()
        self._stored: dict[ir.Value, str] = {}
        self._rounded: dict[ir.Value, str] = {}
        self._stem = ""

    def write_main(self, nodes: Iterable[ir.Node], name: str) -> None:
        self._write_nodes(nodes, self._inputs, name)
        for value in self._outputs:
            if value.const_value is not None and value.producer() is None:
                self._stem = self._name(value)
                self._emit("Identity", self._read(value))
                self._graph.node[-1].output[0] = self._name(value)
            _describe(self._graph.output.add(), self._name(value), value)

    def _write_nodes(self, nodes: Iterable[ir.Node], inputs: Sequence[ir.Value], name: str) -> None:
        self._graph.name = name
        for value in inputs:
            _describe(self._graph.input.add(), self._name(value), value)
        for node in nodes:
            self._stem = node.name or node.op_type
            op = dpu_op(node)
            if op is not None:
                self._write_dpu_op(node, op)
            elif is_op(node, FIX_POINT):
                round_to_position(self._read(node.inputs[0]), rounding_position(node), self._emit)
            else:
                self._copy(node)
                continue
            self._graph.node[-1].output[0] = self._name(node.outputs[0])

    def _write_body(self, proto: onnx.GraphProto, body: ir.Graph) -> None:
        outer, self._graph = self._graph, proto
        self._write_nodes(body, body.inputs, body.name or "body")
        unclaimed = {value for node in body for value in node.outputs}
        for value in body.outputs:
            # onnxruntime wants each output of a body to have a node of its own there.
            name = self._name(value) if value in unclaimed else self._emit("Identity", self._read(value))
            unclaimed.discard(value)
            _describe(proto.output.add(), name, value)
        self._graph = outer

    def _copy(self, node: ir.Node) -> None:
        inputs = [self._read(value) for value in node.inputs]
        outputs = [self._name(value) if value.name != "" else "" for value in node.outputs]
        proto = self._graph.node.add(
            op_type=node.op_type, input=inputs, output=outputs, name=self._node_names.claim(self._stem)
        )
        if node.domain:
            proto.domain = node.domain
            self.domains[node.domain] = opset_of(node.domain)
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                written = proto.attribute.add(name=attribute.name, type=onnx.AttributeProto.GRAPH)
                self._write_body(written.g, attribute.value)
            else:
                ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)

    def _write_dpu_op(self, node: ir.Node, op: DpuOp) -> None:
        inputs = [value for value in node.inputs if value is not None]
        rounds = _rounds(node)
        operands = [self._operand(value, rounds) for value in inputs]
        shapes = [known_shape(value) for value in inputs]
        position = position_of(node.outputs[0]) if rounds else None
        if position is None:
            expand(op, operands, shapes, self._emit)
            return
        positions = [own for value in inputs if (own := position_of(value)) is not None]
        if len(positions) < len(inputs):
            round_to_position(expand(op, operands, shapes, self._emit), position, self._emit)
        elif has_parts(node):
            tensor = functools.cache(dpu_tensor)
            expand_steps(steps_of(node, tensor), {tensor(inputs[0]): operands[0]}, self._emit)
        else:
            round_to_position(expand_quantized(op, operands, shapes, positions, self._emit), position, self._emit)
        self._rounded[node.outputs[0]] = self._name(node.outputs[0])

    def _operand(self, value: ir.Value, rounds: bool) -> Operand:
        if value.const_value is not None:
            return real_constant(value)
        position = position_of(value)
        if position is None or not rounds:
            return self._name(value)
        if value not in self._rounded:
            self._rounded[value] = round_to_position(self._name(value), position, self._emit)
        return self._rounded[value]

    def _emit(self, op_type: str, *inputs: Operand | None, **attributes: Any) -> str:
        names = [self._store(operand) if isinstance(operand, np.ndarray) else operand or "" for operand in inputs]
        name = f"{self._stem}/{op_type}"
        output = self._tensor_names.claim(name)
        self._graph.node.append(
            onnx.helper.make_node(op_type, names, [output], self._node_names.claim(name), **attributes)
        )
        return output

    def _store(self, data: np.ndarray | ir.TensorProtocol, name: str | None = None) -> str:
        proto = self._main.initializer.add()
        ir.serde.serialize_tensor_into(proto, ir.tensor(data) if isinstance(data, np.ndarray) else data)
        proto.name = self._tensor_names.claim(name or f"{self._stem}/constant")
        return proto.name

    def _read(self, value: ir.Value | None) -> str:
        if value is None:
            return ""
        if value.const_value is None or value.producer() is not None or value in self._inputs:
            return self._name(value)
        if value not in self._stored:
            data = value.const_value if position_of(value) is None else real_constant(value)
            self._stored[value] = self._store(data, value.name)
        return self._stored[value]

    def _name(self, value: ir.Value) -> str:
        if value not in self._name_of:
            self._name_of[value] = self._tensor_names.claim(value.name or self._stem)
        return self._name_of[value]


def _rounds(node: ir.Node) -> bool:
    """A DPU operator that was placed on the CPU computes in float."""
    return subgraph_of(node) is None or is_on_dpu(node)


def _describe(proto: onnx.ValueInfoProto, name: str, value: ir.Value) -> None:
    """Unknown dimensions go unnamed, since onnxruntime takes equal names as a promise of equal sizes."""
    proto.name = name
    if value.type is not None:
        ir.serde.serialize_type_into(proto.type, value.type)
    if value.shape is not None and isinstance(value.type, ir.TensorType):
        proto.type.tensor_type.shape.SetInParent()
        for size in value.shape:
            proto.type.tensor_type.shape.dim.add(dim_value=size if isinstance(size, int) else None)
