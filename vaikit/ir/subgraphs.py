"""A partitioned model is cut into its subgraphs, and each is given in the form that its device takes."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from vaikit.ir.dpu_graph import DpuGraph
from vaikit.ir.export import export_nodes
from vaikit.ir.metadata import is_on_dpu, subgraph_of
from vaikit.ir.nodes import bodies_of, dpu_op, is_python, known_shape, read_from_outside
from vaikit.ir.steps import dpu_tensor, steps_of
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
    bodies: tuple[tuple["Subgraph", ...], ...] = ()
    """A loop or a conditional that the runtime steps through is a subgraph by itself. These are its bodies' own."""


def is_stepped(node: ir.Node) -> bool:
    """Tells whether the node's bodies hold something that onnxruntime cannot run: DPU operators or Python nodes."""
    return any(is_python(inner) or dpu_op(inner) for body in bodies_of(node) for inner in body.all_nodes())


def subgraphs(model: ir.Model) -> list[Subgraph]:
    """Returns the main graph's subgraphs in execution order."""
    return _subgraphs_of(model.graph)


def all_subgraphs(model: ir.Model) -> list[Subgraph]:
    """Returns each subgraph, followed by those in its bodies."""

    def walk(parts: Sequence[Subgraph]) -> list[Subgraph]:
        return [each for part in parts for each in (part, *walk(sum(part.bodies, ())))]

    return walk(subgraphs(model))


def _subgraphs_of(graph: ir.Graph) -> list[Subgraph]:
    groups = {name or "": tuple(nodes) for name, nodes in itertools.groupby(graph, subgraph_of)}
    inputs = {name: read_from_outside(nodes) for name, nodes in groups.items()}
    needed = {*graph.outputs, *itertools.chain.from_iterable(inputs.values())}
    result = []
    for name, nodes in groups.items():
        first, outputs = nodes[0], tuple(value for node in nodes for value in node.outputs if value in needed)
        if is_on_dpu(first):
            result.append(Subgraph(name, "DPU", nodes, inputs[name], outputs, known_shape(first.outputs[0])[0]))
        else:
            bodies = tuple(tuple(_subgraphs_of(body)) for body in bodies_of(first)) if is_stepped(first) else ()
            result.append(Subgraph(name, "CPU", nodes, inputs[name], outputs, bodies=bodies))
    return result


def cpu_model(subgraph: Subgraph) -> onnx.ModelProto:
    return export_nodes(subgraph.nodes, subgraph.inputs, subgraph.outputs, subgraph.name)


def dpu_graph(subgraph: Subgraph) -> DpuGraph:
    """Returns one call of a quantized DPU subgraph."""
    tensor = functools.cache(dpu_tensor)
    steps = tuple(step for node in subgraph.nodes for step in steps_of(node, tensor))
    return DpuGraph(subgraph.name, tuple(map(tensor, subgraph.inputs)), tuple(map(tensor, subgraph.outputs)), steps)
