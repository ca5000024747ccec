"""A compiled xmodel as a partitioned, quantized model, so that its CPU operators run like any other model's."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from vaikit import xmodel
from vaikit.ir.dpu_graph import DpuGraph, Tensor
from vaikit.ir.nodes import DOMAIN, PYTHON, dpu_node, is_python, set_layers, set_position, set_subgraph, subgraph_of
from vaikit.records import Note
from vaikit.vitis.model_reader import ModelReader, PythonNodeMaker, bind_advice, is_custom, unread_ops


def read_compiled(
    graph: xmodel.Graph,
    dpu_parts: Mapping[str, DpuGraph],
    *,
    bindings: Mapping[str, str],
    python_node: PythonNodeMaker,
) -> tuple[ir.Model, list[Note]]:
    """`dpu_parts` has, by subgraph name, the graph to put in its place; the nodes are tagged with that graph's name.

    A custom operator that is not bound becomes a function that fails with the advice to bind it.
    """
    reader = ModelReader(graph, bindings, python_node)
    places = {op.name: place for place, op in enumerate(graph.sorted_ops())}
    by_name = graph.ops_by_name()
    producers = {op.output.name: op.name for op in graph.ops}
    members = {
        child.name: [by_name[name] for name in sorted(child.all_op_names(), key=places.__getitem__)]
        for child in graph.sorted_subgraphs()
    }
    cpu_ops = [op for name, ops in members.items() if name not in dpu_parts for op in ops]
    unbound = [op for op in cpu_ops if is_custom(op) and not reader.binding(op)]
    advice = bind_advice(unbound)
    for name, ops in members.items():
        if name in dpu_parts:
            _add_dpu_part(reader, dpu_parts[name], producers)
            continue
        for op in ops:
            reader.add(op, functools.partial(_failing_node, op, advice))
    model = reader.finish(unread_ops(graph))
    _tag_cpu_nodes(model.graph)
    text = f"The rebuilt xmodel is complete, but `vaikit run` and run.py cannot run all of it yet. {advice}"
    return model, [Note(text, "warning")] if unbound else []


def _add_dpu_part(reader: ModelReader, part: DpuGraph, producers: Mapping[str, str]) -> None:
    values = {tensor: reader.values[producers[tensor.name]] for tensor in part.inputs}

    def value_of(tensor: Tensor) -> ir.Value:
        if tensor.data is not None and tensor not in values:
            values[tensor] = reader.builder.constant(tensor.data, f"{tensor.name}/int8")
        return values[tensor]

    for step in part.steps:
        node = dpu_node(step.op, [value_of(tensor) for tensor in step.inputs])
        values[step.output] = reader.builder.append(node, step.name)
        set_layers(node, step.layers)
        set_subgraph(node, part.name)
    for tensor, value in values.items():
        set_position(value, tensor.position)
    for tensor in part.outputs:
        values[tensor].name = tensor.name
        reader.values[producers[tensor.name]] = values[tensor]


def _failing_node(op: xmodel.Op, advice: str, inputs: Sequence[ir.Value]) -> ir.Node:
    source = f"def unbound(*inputs):\n    raise NotImplementedError({advice!a})\n"
    node = ir.Node(DOMAIN, PYTHON, inputs, [ir.AttrString("function", "unbound"), ir.AttrString("source", source)])
    node.outputs[0].dtype, node.outputs[0].shape = ir.DataType.FLOAT, ir.Shape(op.output.shape)
    return node


def _tag_cpu_nodes(graph: ir.Graph) -> None:
    counters = {"cpu": itertools.count(), "python": itertools.count()}
    for key, run in itertools.groupby(list(graph), lambda node: subgraph_of(node) or (is_python(node) and node)):
        if not isinstance(key, str):
            kind = "python" if key else "cpu"
            name = f"{kind}_{next(counters[kind])}"
            for node in run:
                set_subgraph(node, name)
