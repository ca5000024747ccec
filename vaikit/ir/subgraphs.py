"""A partitioned model is cut into its subgraphs, and each is given in the form that its device takes."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor
from vaikit.ir.export import export_nodes
from vaikit.ir.nodes import (
    computed_inputs,
    constant_of,
    dpu_op,
    is_on_dpu,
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
    """These computed values come from outside, in order of first use. Constants are not among them."""
    outputs: tuple[ir.Value, ...]
    calls: int = 1
    """The DPU is called this often in one run, once for each index of axis 0."""


def subgraphs(model: ir.Model) -> list[Subgraph]:
    """Returns the subgraphs in execution order."""
    groups = {name or "": tuple(nodes) for name, nodes in itertools.groupby(model.graph, subgraph_of)}
    inputs = {name: _read_from_outside(nodes) for name, nodes in groups.items()}
    needed = {*model.graph.outputs, *itertools.chain.from_iterable(inputs.values())}
    result = []
    for name, nodes in groups.items():
        outputs = tuple(value for node in nodes for value in node.outputs if value in needed)
        calls = known_shape(nodes[0].outputs[0])[0] if is_on_dpu(nodes[0]) else 1
        result.append(Subgraph(name, "DPU" if is_on_dpu(nodes[0]) else "CPU", nodes, inputs[name], outputs, calls))
    return result


def _read_from_outside(nodes: Sequence[ir.Node]) -> tuple[ir.Value, ...]:
    made = {value for node in nodes for value in node.outputs}
    return tuple(dict.fromkeys(value for node in nodes for value in computed_inputs(node) if value not in made))


def cpu_model(subgraph: Subgraph) -> onnx.ModelProto:
    return export_nodes(subgraph.nodes, subgraph.inputs, subgraph.outputs, subgraph.name)


def dpu_graph(subgraph: Subgraph) -> DpuGraph:
    """Returns one call of a quantized DPU subgraph."""
    tensor, steps = functools.cache(_tensor), []
    for node in subgraph.nodes:
        op, inputs = dpu_op(node), tuple(map(tensor, filter(None, node.inputs)))
        assert op is not None
        steps.append(Step(node.name or "", op, inputs, tensor(node.outputs[0]), layers_of(node)))
    inputs, outputs = (tuple(map(tensor, values)) for values in (subgraph.inputs, subgraph.outputs))
    return DpuGraph(subgraph.name, inputs, outputs, tuple(steps))


def _tensor(value: ir.Value) -> Tensor:
    position, data = position_of(value), constant_of(value)
    assert position is not None
    return Tensor(value.name or "", (1, *known_shape(value)[1:]) if data is None else data.shape, position, data)
