"""This module writes the files of a deployment, and the manifest entries that describe them."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from vaikit import errors, runtime
from vaikit.errors import ModelError
from vaikit.ir.dpu_graph import DpuGraph, Tensor
from vaikit.ir.interface import Port, interface_of
from vaikit.ir.nodes import constant_of, is_python, static_shape
from vaikit.ir.subgraphs import Subgraph, cpu_model
from vaikit.runtime import Arrays, Json

REPORT = "report.html"
PARTITION = "partition.json"
HOST = "host"
RUNTIME = "_vaikit_runtime"

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def write_runner(folder: Path) -> None:
    """Writes run.py, and beside it a copy of `vaikit.runtime`."""
    package = Path(runtime.__file__).parent
    for source in package.rglob("*.py"):
        copy = folder / RUNTIME / source.relative_to(package)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source.read_bytes())
    (folder / RUNTIME / "errors.py").write_bytes(Path(errors.__file__).read_bytes())
    (folder / "run.py").touch(0o777)
    (folder / "run.py").write_bytes((Path(__file__).parent / "templates/run.py").read_bytes())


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
        return dataclasses.asdict(port) | {"graph_dtype": _dtype(values[port.name])}

    states = []
    for state in interface.states:
        shape = static_shape(values[state.input])
        if shape is None:
            raise ModelError(f"The state {state.input!r} has no fixed shape. Fix the model's inputs with --shape.")
        states.append(dataclasses.asdict(state) | {"shape": shape, "dtype": _dtype(values[state.input])})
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


def write_cpu_step(folder: Path, subgraph: Subgraph) -> Json:
    """Write a CPU subgraph's files, and give its step."""
    step = {
        "name": subgraph.name,
        "inputs": [value.name for value in subgraph.inputs],
        "outputs": [value.name for value in subgraph.outputs],
    }
    first = subgraph.nodes[0]
    if is_python(first):
        return {"kind": "python", **step, **_write_python_node(folder, subgraph.name, first)}
    model = cpu_model(subgraph)
    filename = f"{subgraph.name}.onnx"
    (folder / filename).write_bytes(model.SerializeToString(deterministic=True))
    shapes = {value.name: static_shape(value) for node in subgraph.nodes for value in node.outputs}
    return {"kind": "cpu", **step, "file": filename, "numpy": _numpy_nodes(model.graph, shapes)}


def _write_python_node(folder: Path, name: str, node: ir.Node) -> Json:
    (folder / f"{name}.py").write_text(node.attributes["source"].as_string(), encoding="utf-8")
    arguments = [value for value in node.inputs if value is not None]
    constants = {str(value.name): array for value in arguments if (array := constant_of(value)) is not None}
    if constants:
        runtime.write_arrays(folder / f"{name}.npz", constants)
    return {
        "outputs": [value.name for value in node.outputs],
        "file": f"{name}.py",
        "function": node.attributes["function"].as_string(),
        "arguments": [value.name for value in arguments],
        "constants": f"{name}.npz" if constants else None,
        "dtypes": [_dtype(value) for value in node.outputs],
    }


def _numpy_nodes(graph: onnx.GraphProto, shapes: dict[Any, Any]) -> list[Json] | None:
    """Restates a subgraph in the runtime's NumPy operators if they suffice, so that the board needs no onnxruntime."""
    known = {value.name for value in graph.input}
    nodes: list[Json] = []
    for node in graph.node:
        if node.op_type == "Constant":
            continue
        op, inputs, output = node.op_type, list(node.input), node.output[0]
        if op in _RESHAPES and shapes.get(output) is not None:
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


def _dtype(value: ir.Value) -> str:
    return np.dtype((value.dtype or ir.DataType.FLOAT).numpy()).name
