"""Cuts a partitioned model into its subgraphs, and gives each in the form that its device takes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor
from vaikit.ir.export import export_nodes
from vaikit.ir.nodes import (
    computed_inputs,
    constant_of,
    dpu_op,
    is_on_dpu,
    is_python,
    known_shape,
    layers_of,
    position_of,
    subgraph_of,
)
from vaikit.records import Device


@dataclass(frozen=True, eq=False)
class Subgraph:
    name: str
    device: Device
    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    """Computed values from outside, in order of first use. Constants are not among them."""
    outputs: tuple[ir.Value, ...]
    calls: int = 1
    """How often the DPU is called in one run: the size of axis 0."""


def subgraphs(model: ir.Model) -> list[Subgraph]:
    """In execution order."""
    groups: list[tuple[str, Sequence[ir.Node]]] = []
    for name, nodes in itertools.groupby(model.graph, subgraph_of):
        if name is None:
            raise ValueError("A node is in no subgraph: partition the model first")
        groups.append((name, tuple(nodes)))
    if len(dict(groups)) < len(groups):
        raise ValueError("A subgraph's nodes are not together: partition the model again")
    return _cut(groups, model.graph.outputs)


def split_at_python_nodes(model: ir.Model) -> list[Subgraph]:
    """The model, at any stage, as pieces for `cpu_model` with each Python node alone between them."""
    runs = itertools.groupby(model.graph, lambda node: node if is_python(node) else None)
    groups = [(f"{'python' if key else 'cpu'}_{index}", tuple(nodes)) for index, (key, nodes) in enumerate(runs)]
    return _cut(groups, model.graph.outputs)


def _cut(groups: Sequence[tuple[str, Sequence[ir.Node]]], model_outputs: Sequence[ir.Value]) -> list[Subgraph]:
    inputs = []
    for _, nodes in groups:
        made = {value for node in nodes for value in node.outputs}
        read = (value for node in nodes for value in computed_inputs(node) if value not in made)
        inputs.append(tuple(dict.fromkeys(read)))
    needed = {*model_outputs, *itertools.chain.from_iterable(inputs)}
    result = []
    for (name, nodes), read_values in zip(groups, inputs, strict=True):
        outputs = tuple(value for node in nodes for value in node.outputs if value in needed)
        on_dpu = name == subgraph_of(nodes[0]) and is_on_dpu(nodes[0])
        calls = known_shape(nodes[0].outputs[0])[0] if on_dpu else 1
        result.append(Subgraph(name, "DPU" if on_dpu else "CPU", tuple(nodes), read_values, outputs, calls))
    return result


def cpu_model(subgraph: Subgraph) -> onnx.ModelProto:
    return export_nodes(subgraph.nodes, subgraph.inputs, subgraph.outputs, subgraph.name)


def dpu_graph(subgraph: Subgraph) -> DpuGraph:
    """One call of a quantized DPU subgraph."""
    tensors: dict[ir.Value, Tensor] = {}

    def tensor(value: ir.Value) -> Tensor:
        if value not in tensors:
            tensors[value] = _tensor(value)
        return tensors[value]

    steps = []
    for node in subgraph.nodes:
        op = dpu_op(node)
        if op is None:
            raise ValueError(f"Node {node.name!r} of {subgraph.name} is not a DPU operator")
        inputs = tuple(tensor(value) for value in node.inputs if value is not None)
        steps.append(Step(node.name or "", op, inputs, tensor(node.outputs[0]), layers_of(node)))
    return DpuGraph(
        subgraph.name, tuple(map(tensor, subgraph.inputs)), tuple(map(tensor, subgraph.outputs)), tuple(steps)
    )


def _tensor(value: ir.Value) -> Tensor:
    position, data = position_of(value), constant_of(value)
    if position is None or (data is not None and data.dtype != np.int8):
        raise ValueError(f"{value.name!r} is not quantized")
    shape = (1, *known_shape(value)[1:]) if data is None else data.shape
    return Tensor(value.name or "", shape, position, data)
