"""A frozen graph or a traced function becomes a pruned GraphDef, with its inputs, outputs and variables."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from vaikit.errors import ModelError
from vaikit.frontends.explanations import explained
from vaikit.frontends.options import Dims, ReadOptions
from vaikit.frontends.tensorflow import graph_def, switches
from vaikit.frontends.tensorflow.fix_neuron import replace_fix_neurons
from vaikit.frontends.tensorflow.graph_def import GraphDef, NodeDef, node_name
from vaikit.frontends.tensorflow.nodes import Linker, TfNode, structure_checked
from vaikit.frontends.tensorflow.program import ASSERTIONS, VARIABLES, WRITES, Program, build_program
from vaikit.ir.names import natural_key, suggestion
from vaikit.ir.traversal import reachable
from vaikit.records import Note

_RESULT = re.compile(r"Identity(_\d+)?")
_LEFTOVERS = {"Placeholder", "Const", "VarIsInitializedOp", "IsVariableInitialized"} | VARIABLES | WRITES | ASSERTIONS


@dataclass
class PrunedGraph:
    graph: GraphDef
    inputs: dict[str, str]
    """This maps each port's name to its placeholder's."""
    outputs: dict[str, str]
    """This maps each port's name to its tensor's."""
    variables: dict[str, np.ndarray] = field(default_factory=dict)
    targets: tuple[str, ...] = ()
    """These are nodes that run for their effect on variables."""
    notes: list[Note] = field(default_factory=list)

    @functools.cached_property
    def program(self) -> Program:
        """The graph must not change once this has been read."""
        return build_program(self.graph, list(self.outputs.values()), self.targets)


def read_frozen(path: Path, options: ReadOptions) -> PrunedGraph:
    graph = graph_def.parse(path, tf.compat.v1.GraphDef())
    notes = replace_fix_neurons(graph, options.bindings)
    graph_def.complete_attributes(graph)
    outputs = options.outputs or _find_outputs(graph)
    source = select(graph, {}, {name: name for name in outputs}, options.inputs)
    unfrozen = [node.name for node in source.graph.node if node.op in VARIABLES]
    if unfrozen:
        raise ModelError(
            f"{path} is not frozen: it holds no values for its variables ({listing(unfrozen)}). "
            "Give the SavedModel, or freeze the graph with its checkpoint."
        )
    source.notes += notes
    return source


def listing(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def select(graph: GraphDef, inputs: Mapping[str, str], outputs: Mapping[str, str], cuts: Sequence[str]) -> PrunedGraph:
    """Returns the part of the graph that leads to `outputs`.

    It starts at `inputs`, at `cuts`, and at any other placeholder.
    """
    nodes = {node.name: node for node in graph.node}

    def locate(tensor: str, option: str) -> tuple[NodeDef, int]:
        name, _, index = graph_def.tensor_name(tensor).partition(":")
        if name not in nodes or not index.isdecimal():
            known = [*inputs, *outputs, *nodes] if option == "--inputs" else nodes
            raise ModelError(f"The graph has no tensor {tensor!r}.{suggestion(tensor, known)} Check {option}.")
        return nodes[name], int(index)

    for tensor in outputs.values():
        node, index = locate(tensor, "--outputs")
        if graph_def.op_def(node.op) and index >= len(graph_def.output_types(node)):
            raise ModelError(f"The node {node.name!r} ({node.op}) has no output {index}. Check --outputs.")
    wanted = {name.removesuffix(":0"): inputs.get(name, name) for name in cuts}
    wanted |= {name: tensor for name, tensor in inputs.items() if name not in wanted}
    ports = {name: graph_def.cut(graph, *locate(tensor, "--inputs")).name for name, tensor in wanted.items()}
    placeholders = {node.name for node in graph.node if node.op == "Placeholder"}
    for node in list(graph.node):
        if node.op == "DecodeWav" and node.input and node_name(node.input[0]) not in placeholders:
            graph_def.cut(graph, node, 0)
    graph = graph_def.pruned(graph, outputs.values())
    reached = [node.name for node in graph.node if node.op == "Placeholder"]
    for name in cuts:
        if ports[name.removesuffix(":0")] not in reached:
            raise ModelError(f"No output depends on {name!r}. Check --inputs and --outputs.")
    ports = {name: placeholder for name, placeholder in ports.items() if placeholder in reached}
    ports |= {name: name for name in reached if name not in ports.values()}
    if not ports:
        raise ModelError(
            f"The outputs ({listing(list(outputs))}) depend on no input. "
            "Name the model's ends with --inputs and --outputs."
        )
    return PrunedGraph(graph, ports, {name: graph_def.tensor_name(tensor) for name, tensor in outputs.items()})


def _find_outputs(graph: GraphDef) -> list[str]:
    """Returns what is computed from an input, outside all loops and branches, and read by nothing."""
    nodes = list(Linker(graph.node).nodes.values())
    read = {node_name(reference) for node in graph.node for reference in node.input}
    readers: dict[TfNode, list[TfNode]] = {node: [] for node in nodes}
    for node in nodes:
        for ref in node.inputs:
            readers[ref.node].append(node)
    fed = reachable((node for node in nodes if node.op == "Placeholder"), readers.__getitem__)
    with structure_checked():
        guards = switches.ControlFlow(nodes).guards
    ends = [node for node in nodes if node.name not in read and node.op not in _LEFTOVERS and not guards[node]]
    # Freezing a tf.function names its results Identity, Identity_1 and so on, and then shuffles them.
    results = sorted((node for node in ends if _RESULT.fullmatch(node.name)), key=lambda node: natural_key(node.name))
    if results and all(node in results or node not in fed or node.op in switches.EXITS for node in ends):
        return [node.name for node in results]
    # Queues and iterators are no placeholders, but a graph that they feed still has ends.
    ends = [node for node in ends if node in fed or not fed]
    ends = [node for node in ends if node.op not in switches.EXITS] or ends
    outputs = []
    for node in ends:
        count = len(graph_def.output_types(node.definition)) if graph_def.op_def(node.op) else 1
        if node.op.startswith("FusedBatchNorm") or node.op in switches.OPERATORS:
            count = 1
        outputs += [f"{node.name}:{index}" if index else node.name for index in range(count)]
    if not outputs:
        raise ModelError("Cannot tell the graph's outputs: every node is read by another. Name them with --outputs.")
    return outputs


def trace_function(function: Callable[..., Any], input_specs: Sequence[tuple[Dims, Any]], name: str) -> PrunedGraph:
    specs = [tf.TensorSpec(shape, tf.as_dtype(dtype)) for shape, dtype in input_specs]
    with explained(f"{name!r} fails on its inputs in TensorFlow", "Check --shape."):
        traced = tf.function(lambda *tensors: function(*tensors)).get_concrete_function(*specs)
    targets = tuple(operation.name for operation in traced.graph.control_outputs)
    graph = traced.graph.as_graph_def()
    nodes = {node.name: node for node in graph.node}
    held = {id(variable.handle): variable for variable in traced.variables}
    variables = {}
    for captured, placeholder in traced.graph.captures:
        node = nodes[placeholder.op.name]
        if id(captured) in held:
            value = variables[node.name] = np.asarray(held[id(captured)].numpy())
            graph_def.make_placeholder(node, tf.as_dtype(value.dtype).as_datatype_enum, value.shape)
            node.op = "VarHandleOp"
        elif captured.dtype != tf.resource:
            graph_def.make_constant(node, np.asarray(captured.numpy()))
    graph_def.complete_attributes(graph)
    inputs = {f"{name}/input_{index}": tensor.op.name for index, tensor in enumerate(traced.inputs[: len(specs)])}
    outputs = {f"{name}/output_{index}": tensor.name for index, tensor in enumerate(traced.outputs)}
    graph = graph_def.pruned(graph, [*outputs.values(), *inputs.values(), *targets])
    return PrunedGraph(graph, inputs, outputs, variables, targets)
