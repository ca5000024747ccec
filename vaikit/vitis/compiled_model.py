"""Reads a compiled xmodel as a partitioned, quantized model, so that its CPU operators run like any other model's."""

import itertools
from collections.abc import Mapping

import onnx_ir as ir

from vaikit import xmodel
from vaikit.constraints.fallbacks import Fallback, set_fallback
from vaikit.constraints.standard import has_dpu_form
from vaikit.errors import ModelError
from vaikit.ir.dpu_graph import DpuGraph, Tensor
from vaikit.ir.matching import VIEWS, is_op, operand, sole_producer
from vaikit.ir.metadata import (
    is_on_dpu,
    is_read_off_dpu,
    position_of,
    set_extra_bits,
    set_layers,
    set_position,
    set_subgraph,
    subgraph_of,
)
from vaikit.ir.nodes import FIX_POINT, dpu_node, is_python, remove_node
from vaikit.records import Note
from vaikit.vitis.model_reader import ModelReader, PythonNodeMaker, bind_advice, needed_ops, unread_ops


def read_compiled(
    graph: xmodel.Graph,
    dpu_parts: Mapping[str, DpuGraph],
    *,
    bindings: Mapping[str, str],
    python_node: PythonNodeMaker,
) -> tuple[ir.Model, list[Note]]:
    """`dpu_parts` has, by subgraph name, the graph to put in its place; the nodes are tagged with that graph's name.

    A CPU operator that vaikit cannot run does not stop a rebuild: it becomes a function that fails with advice.
    """
    reader = ModelReader(graph, bindings, python_node)
    results = unread_ops(graph)
    home = {name: child.name for child in graph.sorted_subgraphs() for name in child.all_op_names()}
    members: dict[str, list[xmodel.Op]] = {name: [] for name in home.values()}
    for op in needed_ops(graph, results):
        if op.name not in home:
            raise ModelError(f"The xmodel is damaged: {op.name!r} is in no subgraph. Copy or download it again.")
        members[home[op.name]].append(op)
    producers = {op.output.name: op.name for op in graph.ops}
    unknown = []
    for name, ops in members.items():
        if name in dpu_parts:
            _add_dpu_part(reader, dpu_parts[name], producers)
        else:
            unknown += [op for op in ops if not _add_cpu_op(reader, op)]
    model = reader.finish(results)
    for node in list(model.graph):
        _leave_rounding_to_dpu_call(node)
    _tag_cpu_nodes(model.graph)
    text = f"The rebuilt xmodel is complete, but `vaikit run` and run.py cannot run it yet. {bind_advice(unknown)}"
    return model, [Note(text, "warning")] if unknown else []


def _add_cpu_op(reader: ModelReader, op: xmodel.Op) -> bool:
    """Adds the operator, and tells whether it can run."""
    try:
        reader.add(op)
    except ModelError:
        if reader.binding(op) or not op.inputs:
            raise
        reader.add_stand_in(op)
        return False
    return True


def _add_dpu_part(reader: ModelReader, part: DpuGraph, producers: Mapping[str, str]) -> None:
    values = {tensor: reader.values[producers[tensor.name]] for tensor in part.inputs}

    def value_of(tensor: Tensor) -> ir.Value:
        if tensor.data is not None and tensor not in values:
            values[tensor] = reader.builder.initializer(tensor.data, f"{tensor.name}/int8")
        return values[tensor]

    for step in part.steps:
        node = dpu_node(step.op, [value_of(tensor) for tensor in step.inputs])
        reader.builder.layer = step.name
        (values[step.output],) = reader.builder.add(node).outputs
        set_layers(node, step.layers)
        set_subgraph(node, part.name, "DPU")
    for tensor, value in values.items():
        set_position(value, tensor.position)
        set_extra_bits(value, tensor.extra_bits)
    for tensor in part.outputs:
        values[tensor].name = tensor.name
        reader.values[producers[tensor.name]] = values[tensor]


def _leave_rounding_to_dpu_call(node: ir.Node) -> None:
    """Whatever enters a DPU subgraph is rounded on the way in, so the CPU need not do it first."""
    if not is_op(node, FIX_POINT):
        return
    source, rounded = operand(node), node.outputs[0]
    position, maker = position_of(rounded), sole_producer(source)
    if position is not None and maker is not None and not is_on_dpu(maker) and not is_read_off_dpu(rounded):
        rounded.replace_all_uses_with(source)
        remove_node(node)
        source.name = rounded.name
        set_position(source, position)


def _tag_cpu_nodes(graph: ir.Graph) -> None:
    counters = {"cpu": itertools.count(), "python": itertools.count()}
    for key, run in itertools.groupby(list(graph), lambda node: subgraph_of(node) or (is_python(node) and node)):
        if not isinstance(key, str):
            kind = "python" if key else "cpu"
            name = f"{kind}_{next(counters[kind])}"
            for node in run:
                set_subgraph(node, name)
                if has_dpu_form(node) and node.op_type not in VIEWS:
                    set_fallback(node, Fallback.COMPILED_SO)
