"""Writes quantized DPU graphs as the XIR that AMD's compiler takes: float operators, each followed by a `fix`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vaikit import xmodel
from vaikit.ir import ops
from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor
from vaikit.ir.ops import Shape
from vaikit.xmodel import DataType, conventions, infer_attributes
from vaikit.xmodel.names import Names, safe_name
from vaikit.xmodel.operations import Operation, operations

_ACTIVATION_TYPES = {"RELU": "relu", "RELU6": "relu6", "LEAKYRELU": "leaky-relu"}
_FIXED_POINT_ONLY = ("type", "nonlinear", "LEAKYRELU_alpha", "hsigmoid_in", "shift_hsigmoid", "constant_values")


@dataclass
class Export:
    graph: xmodel.Graph
    port_names: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each graph's name, this has the names of its rounded inputs and outputs in the file."""
    steps: dict[str, Step] = field(default_factory=dict)
    """This has the step behind each operator that computes, by the operator's name."""


def export_quantized(name: str, graphs: Sequence[DpuGraph]) -> Export:
    """Writes one file, in which each graph has inputs and outputs of its own."""
    writer = _XirWriter(Export(xmodel.Graph(safe_name(name))))
    for graph in graphs:
        writer.write(graph)
    export = writer.export
    returned = [export.port_names[graph.name][tensor.name] for graph in graphs for tensor in graph.outputs]
    export.graph.attributes = infer_attributes(return_ops=returned)
    export.graph.root = xmodel.XirSubgraph("root", [op.name for op in export.graph.ops])
    return export


class _XirWriter:
    """Operators and their tensors share names, so a name stands for both."""

    def __init__(self, export: Export) -> None:
        self.export = export
        self._names = Names()
        self._rounded: dict[Tensor, str] = {}
        self._ports: dict[Tensor, str] = {}

    def write(self, graph: DpuGraph) -> None:
        ports = (*graph.inputs, *graph.outputs)
        self._rounded = {}
        self._ports = dict(zip(ports, self._names.for_ports([f"{port.name}_fix" for port in ports]), strict=True))
        self.export.port_names[graph.name] = {port.name: name for port, name in self._ports.items()}
        for tensor in graph.inputs:
            self._round(self._add(tensor.name, "data", tensor.shape, shape=tensor.shape, data_type="FLOAT32"), tensor)
        for step in graph.steps:
            first = len(self.export.graph.ops)
            for part in _with_one_position_each(step):
                for operation in operations(part):
                    self._round(self._compute(part, operation), operation.output)
            self.export.steps |= {op.name: step for op in self.export.graph.ops[first:]}

    def _compute(self, step: Step, operation: Operation) -> str:
        arguments = {name: list(map(self._operand, tensors)) for name, tensors in operation.arguments.items()}
        op_type, attributes = _float_form(step.op, operation)
        shape = operation.output.shape
        result = self._add(step.name, op_type, shape, arguments, **attributes) if op_type else arguments["input"][0]
        if activation := _ACTIVATION_TYPES.get(operation.attributes.get("nonlinear", "")):
            slope = {"alpha": ops.LEAKY_SLOPE} if activation == "leaky-relu" else {}
            result = self._add(f"{step.name}_{activation}", activation, shape, {"input": [result]}, **slope)
        # AMD's quantizer writes the DPU's own gain into the graph, and its compiler looks for it there.
        gain = conventions.HARD_SIGMOID_GAIN if isinstance(step.op, ops.HardSigmoid) else 1
        gain = step.op.gain if isinstance(step.op, ops.AveragePool) else gain
        if gain != 1:
            factor = self._constant(f"{step.name}_gain", np.array([gain], np.float32))
            result = self._add(f"{step.name}_scaled", "mul", shape, {"input": [result, factor]})
        return result

    def _operand(self, tensor: Tensor) -> str:
        if tensor.data is not None and tensor not in self._rounded:
            values = np.ldexp(tensor.data.astype(np.float32), -tensor.position)
            self._round(self._constant(tensor.name, values), tensor)
        return self._rounded[tensor]

    def _constant(self, name: str, values: np.ndarray) -> str:
        data = values.astype("<f4", copy=False).tobytes()
        return self._add(name, "const", values.shape, shape=values.shape, data_type="FLOAT32", data=data)

    def _round(self, source: str, tensor: Tensor) -> None:
        name = self._rounded[tensor] = self._ports.get(tensor) or self._names.new(f"{source}_fix")
        self._append(name, "fix", tensor.shape, {"input": [source]}, conventions.fix_attributes(tensor.position))

    def _add(
        self, wanted: str, op_type: str, dims: Shape, arguments: dict[str, list[str]] | None = None, **attributes: Any
    ) -> str:
        name = self._names.new(wanted)
        self._append(name, op_type, dims, arguments or {}, attributes)
        return name

    def _append(
        self, name: str, op_type: str, shape: Shape, arguments: dict[str, list[str]], attributes: dict[str, Any]
    ) -> None:
        output, typed = xmodel.XirTensor(name, shape, DataType.FLOAT, 32), infer_attributes(**attributes)
        self.export.graph.ops.append(xmodel.Op(name, op_type, output, arguments, attributes=typed))


def _with_one_position_each(step: Step) -> list[Step]:
    """XIR gives a tensor one position. A convolution whose output channels have several is cut where they change."""
    if not any(tensor.extra_bits for tensor in step.inputs):
        return [step]
    image, *constants = step.inputs
    extras = list(zip(*(tensor.extra_bits or [0] * tensor.shape[0] for tensor in constants), strict=True))
    parts: list[Step] = []
    for bits, run in itertools.groupby(range(len(extras)), extras.__getitem__):
        channels, suffix = list(run), f"_part{len(parts)}"
        own = [
            Tensor(each.name + suffix, (len(channels), *each.shape[1:]), each.position + more, each.data[channels])
            for each, more in zip(constants, bits, strict=True)
            if each.data is not None
        ]
        output = Tensor(step.output.name + suffix, (*step.output.shape[:3], len(channels)), step.output.position)
        parts.append(Step(step.name + suffix, step.op, (image, *own), output))
    if len(parts) == 1:
        return [replace(parts[0], output=step.output)]
    return [*parts, Step(step.name, ops.Concat(), tuple(part.output for part in parts), step.output)]


def _float_form(op: ops.DpuOp, operation: Operation) -> tuple[str | None, dict[str, Any]]:
    """Returns the type and attributes of the float operator; no type for a plain copy."""
    attributes = {name: value for name, value in operation.attributes.items() if name not in _FIXED_POINT_ONLY}
    match op:
        case ops.Identity():
            return None, {}
        case ops.Add():
            return "add", {}
        case ops.Mul() | ops.ChannelMul():
            return "mul", {}
        case ops.MaxPool():
            return "maxpool2d", attributes | {"pad_mode": "FLOOR", "global": False}
        case ops.AveragePool():
            counting = {"count_include_pad": True, "count_include_invalid": True}
            return "avgpool2d", attributes | {"pad_mode": "FLOOR", "global": False, **counting}
        case ops.Pad():
            return "pad", attributes | {"constant_values": [0.0] * 8}
        case ops.Upsample():
            return "resize", attributes
        case ops.DepthToSpace() | ops.SpaceToDepth():
            return "gstiling", attributes
        case ops.Convolution() | ops.BatchMatMul() | ops.HardSigmoid() | ops.Movement():
            return operation.type.removesuffix("-fix"), attributes
    raise NotImplementedError(op)
