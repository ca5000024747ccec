"""This module writes the files of a deployment, and the manifest entries that describe them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from vaikit import errors, runtime
from vaikit.constraints.fallbacks import Fallback, fallback_of
from vaikit.deployment.crossings import cross_in_int8
from vaikit.deployment.fusions import fuse_conversions
from vaikit.deployment.softmax import softmax_nodes
from vaikit.deployment.tables import lookup_nodes
from vaikit.errors import ModelError
from vaikit.ir.dpu_graph import DpuGraph, Tensor
from vaikit.ir.interface import Port, interface_of
from vaikit.ir.matching import RESHAPES, is_op
from vaikit.ir.metadata import is_on_dpu, is_read_off_dpu, position_of
from vaikit.ir.nodes import bodies_of, constant_of, is_python, numpy_type, sizes_or, static_shape
from vaikit.ir.subgraphs import Subgraph, cpu_model
from vaikit.runtime import Arrays, Json
from vaikit.transforms.transformers.editing import is_scaled

REPORT = "report.html"
PARTITION = "partition.json"
HOST = "host"
RUNTIME = "_vaikit_runtime"


def write_runner(folder: Path) -> None:
    """Writes run.py, and beside it a copy of `vaikit.runtime`."""
    copy_sources(Path(runtime.__file__).parent, folder / RUNTIME)
    (folder / RUNTIME / "errors.py").write_bytes(Path(errors.__file__).read_bytes())
    (folder / "run.py").touch(0o777)
    (folder / "run.py").write_bytes((Path(__file__).parent / "templates/run.py").read_bytes())


def copy_sources(package: Path, destination: Path) -> None:
    for source in package.rglob("*.py"):
        copy = destination / source.relative_to(package)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source.read_bytes())


def selftest_arrays(graph: DpuGraph, inputs: Arrays, outputs: Arrays) -> Arrays:
    """Returns one call's tensors, under the keys that the runner looks for."""
    sides = (("tensors_in", graph.inputs, inputs), ("tensors_out", graph.outputs, outputs))
    return {
        runtime.selftest_key(graph.name, side, index): arrays[tensor.name]
        for side, tensors, arrays in sides
        for index, tensor in enumerate(tensors)
    }


def describe_interface(model: ir.Model) -> Json:
    """Describes a variant's inputs, outputs and states."""
    interface = interface_of(model)
    values = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}

    def port(port: Port) -> Json:
        return dataclasses.asdict(port) | {"graph_dtype": numpy_type(values[port.name]).name}

    states = []
    for state in interface.states:
        shape = static_shape(values[state.input])
        if shape is None:
            raise ModelError(f"The state {state.input!r} has no fixed shape. Fix the model's inputs with --shape.")
        states.append(dataclasses.asdict(state) | {"shape": shape, "dtype": numpy_type(values[state.input]).name})
    return {"inputs": [*map(port, interface.inputs)], "outputs": [*map(port, interface.outputs)], "states": states}


def dpu_step(graph: DpuGraph, subgraph: str, name_in_file: Callable[[str], str], calls: int, cycles: int) -> Json:
    def tensor(tensor: Tensor) -> Json:
        shape = (calls, *tensor.shape[1:])
        return {"name": name_in_file(tensor.name), "value": tensor.name, "shape": shape, "position": tensor.position}

    return {
        "kind": "dpu",
        "name": graph.name,
        "inputs": [tensor.name for tensor in graph.inputs],
        "outputs": [tensor.name for tensor in graph.outputs],
        "subgraph": subgraph,
        "cycles": cycles * calls,
        "tensors_in": [*map(tensor, graph.inputs)],
        "tensors_out": [*map(tensor, graph.outputs)],
    }


def write_steps(folder: Path, subgraphs: Sequence[Subgraph], on_dpu: Callable[[Subgraph], Json]) -> list[Json]:
    """Writes the files of some subgraphs, and returns their steps. `on_dpu` gives the step of a DPU subgraph."""
    steps = []
    for subgraph in subgraphs:
        first = subgraph.nodes[0]
        step = {"name": subgraph.name, "inputs": _names(subgraph.inputs), "outputs": _names(subgraph.outputs)}
        if subgraph.device == "DPU":
            steps.append(on_dpu(subgraph))
        elif bodies := subgraph.bodies:
            inner = [write_steps(folder, body, on_dpu) for body in bodies]
            steps.append(step | _write_control_node(folder, subgraph.name, first, inner))
        elif is_python(first):
            steps.append({"kind": "python", **step, **_write_python_node(folder, subgraph.name, first)})
        else:
            steps.append({"kind": "cpu", **step, **_write_onnx(folder, subgraph)})
    return steps


def _write_onnx(folder: Path, subgraph: Subgraph) -> Json:
    model = cpu_model(subgraph)
    shapes = {value.name: static_shape(value) for node in subgraph.nodes for value in node.outputs}
    # A value from outside a loop stays float in its body: it is then converted once, not on every iteration.
    scope = subgraph.nodes[0].graph
    inputs = _positions(x for x in subgraph.inputs if is_on_dpu(x.producer()) and x.graph is scope)
    outputs = _positions(x for x in subgraph.outputs if not is_read_off_dpu(x))
    numpy = softmax_nodes(subgraph, inputs) or lookup_nodes(model, inputs, outputs) or _numpy_nodes(model.graph, shapes)
    entries: dict[str, Any] = {"file": f"{subgraph.name}.onnx", "numpy": numpy}
    if not numpy:
        entries |= {"int8_inputs": inputs, "int8_outputs": outputs}
        scaled = [str(x.name) for x in subgraph.outputs if is_scaled(x)]
        cross_in_int8(model.graph, inputs, outputs, scaled)
        if scaled and any(is_op(node, "Erf") for node in subgraph.nodes):
            entries["fast_gelu"] = True  # Its error is lost in the rounding that follows.
        if any(fallback_of(node) is Fallback.SCALING for node in subgraph.nodes):
            model = fuse_conversions(model)
    (folder / entries["file"]).write_bytes(model.SerializeToString(deterministic=True))
    return entries


def _positions(values: Iterable[ir.Value]) -> dict[str, int]:
    """Returns the positions of the values whose scale float32 holds with room to spare."""
    positions = {str(value.name): position_of(value) for value in values if value.dtype == ir.DataType.FLOAT}
    return {name: position for name, position in positions.items() if position is not None and abs(position) <= 64}


def _write_control_node(folder: Path, name: str, node: ir.Node, steps: Sequence[list[Json]]) -> dict[str, Any]:
    """Describes a Loop or an If, given the steps of its bodies."""
    graphs = bodies_of(node)
    bodies = [
        {"inputs": _names(graph.inputs), "outputs": _names(graph.outputs), "steps": inner}
        for graph, inner in zip(graphs, steps, strict=True)
    ]
    operands = [*filter(None, node.inputs), *(value for graph in graphs for value in graph.outputs)]
    entries = {
        "operands": [value and value.name for value in node.inputs],
        "results": _names(node.outputs),
        "constants": _write_constants(folder, name, operands),
    }
    if node.op_type == "If":
        is_then_first = graphs[0] is node.attributes["then_branch"].as_graph()
        return {"kind": "branch", **entries, "bodies": bodies if is_then_first else bodies[::-1]}
    (body,) = graphs
    # A loop that never runs gives empty stacks, in which an unknown size counts as 0.
    stacked = [
        {"shape": sizes_or(value, 0), "dtype": numpy_type(value).name} for value in body.outputs[len(body.inputs) - 1 :]
    ]
    counter_shape = [1] * len(body.inputs[0].shape or ())
    return {"kind": "loop", **entries, "counter_shape": counter_shape, "stacked": stacked, "bodies": bodies}


def _write_constants(folder: Path, name: str, values: Sequence[ir.Value]) -> str | None:
    constants = {str(value.name): array for value in values if (array := constant_of(value)) is not None}
    if not constants:
        return None
    runtime.write_arrays(folder / f"{name}.npz", constants)
    return f"{name}.npz"


def _write_python_node(folder: Path, name: str, node: ir.Node) -> Json:
    (folder / f"{name}.py").write_text(node.attributes["source"].as_string(), encoding="utf-8")
    arguments = [value for value in node.inputs if value is not None]
    return {
        "outputs": _names(node.outputs),
        "file": f"{name}.py",
        "function": node.attributes["function"].as_string(),
        "arguments": _names(arguments),
        "constants": _write_constants(folder, name, arguments),
        "dtypes": [numpy_type(value).name for value in node.outputs],
    }


def _numpy_nodes(graph: onnx.GraphProto, shapes: dict[Any, Any]) -> list[Json] | None:
    """Restates a subgraph in the runtime's NumPy operators if they suffice, so that the board needs no onnxruntime."""
    known = {value.name for value in graph.input}
    nodes: list[Json] = []
    for node in graph.node:
        if node.op_type == "Constant":
            continue
        op, inputs, output = node.op_type, list(node.input), node.output[0]
        if op in RESHAPES and shapes.get(output) is not None:
            op, inputs, attributes = "Reshape", inputs[:1], {"shape": shapes[output]}
        elif op in runtime.NUMPY_OPERATORS and op != "Reshape":
            attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        else:
            return None
        if not known.issuperset(inputs):
            return None
        known.add(output)
        nodes.append({"op": op, "inputs": inputs, "output": output, "attributes": attributes})
    return nodes if known.issuperset(value.name for value in graph.output) else None


def _names(values: Sequence[ir.Value]) -> list[str | None]:
    return [value.name for value in values]
