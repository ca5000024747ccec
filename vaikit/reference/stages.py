"""A model of any stage as a list of things to call: vaikit's own operators one by one, and the rest on onnxruntime.

A stage works on many samples at once. A value's Stack has one entry for each sample, and is a list only where their
shapes differ.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx_ir as ir
import onnxruntime

from vaikit.errors import ModelError
from vaikit.ir.export import export_nodes
from vaikit.ir.memory import LARGE_BYTES
from vaikit.ir.metadata import position_of, real_constant
from vaikit.ir.nodes import (
    DOMAIN,
    FIX_POINT,
    bodies_of,
    computed_inputs,
    dpu_op,
    numpy_type,
    read_from_outside,
    rounding_position,
)
from vaikit.ir.subgraphs import is_stepped
from vaikit.reference.kernels import compute_float
from vaikit.reference.loops import BodyRunner, endless_loop, run_control
from vaikit.runtime import dequantize, quantize
from vaikit.runtime.functions import call_function, run_source
from vaikit.runtime.sessions import open_session

Stack = np.ndarray | list[np.ndarray]


@dataclass(frozen=True, eq=False)
class Stage:
    inputs: tuple[ir.Value, ...]
    """Constants are not among the inputs."""
    outputs: tuple[ir.Value, ...]
    run: Callable[[Sequence[Stack], int], list[Stack]]
    """It takes the inputs and the number of samples."""
    dpu_node: ir.Node | None = None
    """This is set where the stage is one DPU operator, wherever that is placed."""


def stack(arrays: Sequence[np.ndarray]) -> Stack:
    shapes = {getattr(array, "shape", None) for array in arrays}  # An ONNX sequence is a list, with no shape.
    return np.stack(arrays) if len(shapes) == 1 and None not in shapes else list(arrays)


def as_batch(samples: Stack) -> np.ndarray:
    """Joins all samples along axis 0, as DPU operators take them."""
    array = np.asarray(samples)
    return array.reshape(-1, *array.shape[2:])


def as_stack(batch: np.ndarray, count: int) -> np.ndarray:
    return batch.reshape(count, -1, *batch.shape[1:])


def plan_stages(graph: ir.Graph, seconds: float, run_body: BodyRunner) -> list[Stage]:
    last_reader = {value: node for node in graph for value in computed_inputs(node)}
    stages = []
    for is_own, group in itertools.groupby(graph, lambda node: node.domain == DOMAIN or is_stepped(node)):
        nodes = list(group)
        if is_own:
            stages += [
                _control_stage(node, run_body, seconds) if bodies_of(node) else _own_stage(node) for node in nodes
            ]
            continue
        inside = {*nodes, None}
        made = (value for node in nodes for value in node.outputs)
        outputs = [value for value in made if value.is_graph_output() or last_reader.get(value) not in inside]
        if outputs:
            stages.append(_onnx_stage(nodes, outputs, seconds))
    return stages


def _control_stage(node: ir.Node, run_body: BodyRunner, seconds: float) -> Stage:
    run = _one_by_one(lambda arrays: run_control(node, arrays, run_body, seconds))
    return Stage(tuple(computed_inputs(node)), tuple(node.outputs), run)


def _own_stage(node: ir.Node) -> Stage:
    inputs = tuple(computed_inputs(node))

    constant = cache(real_constant)

    def with_constants(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = dict(zip(inputs, arrays, strict=True))
        return [given[value] if value in given else constant(value) for value in node.inputs if value is not None]

    op = dpu_op(node)
    if op is None:
        function = partial(_fix_point, node) if node.op_type == FIX_POINT else _python_function(node)
        return Stage(inputs, tuple(node.outputs), _one_by_one(lambda arrays: function(with_constants(arrays))))

    pin = position_of(node.outputs[0])

    def run(stacks: Sequence[Stack], count: int) -> list[Stack]:
        result = compute_float(op, with_constants([as_batch(samples) for samples in stacks]))
        if pin is not None:  # A quantized source may have been trained to saturate there.
            result = result.clip(-128 * 2.0**-pin, 127 * 2.0**-pin)
        return [as_stack(result, count) if stacks else np.stack([result] * count)]

    return Stage(inputs, tuple(node.outputs), run, node)


def _one_by_one(
    function: Callable[[list[np.ndarray]], list[np.ndarray]],
) -> Callable[[Sequence[Stack], int], list[Stack]]:
    def run(stacks: Sequence[Stack], count: int) -> list[Stack]:
        results = [
            function([samples[index] if isinstance(samples, list) else samples[index, ...] for samples in stacks])
            for index in range(count)
        ]
        return [stack(arrays) for arrays in zip(*results, strict=True)]

    return run


def _fix_point(node: ir.Node, arrays: list[np.ndarray]) -> list[np.ndarray]:
    position = rounding_position(node)
    return [dequantize(quantize(arrays[0], position), position)]


def _python_function(node: ir.Node) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    name = node.attributes["function"].as_string()
    try:
        function = run_source(node.attributes["source"].as_string(), f"<{name}>")[name]
    except Exception as error:
        raise ModelError(f"The file bound to {node.name!r} fails to load: {error!r}. Mend that file.") from error

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        try:
            return call_function(function, arrays, [numpy_type(value) for value in node.outputs])
        except Exception as error:
            raise ModelError(f"The function {name!r}, bound to {node.name!r}, failed: {error!r}. Mend it.") from error

    return call


def _is_large_constant(value: ir.Value) -> bool:
    return value.const_value is not None and value.producer() is None and value.const_value.nbytes > LARGE_BYTES


def _onnx_stage(nodes: list[ir.Node], outputs: list[ir.Value], seconds: float) -> Stage:
    inputs = read_from_outside(nodes)
    # onnxruntime would hold several copies of a large constant, but reads an input where it lies.
    large = list(dict.fromkeys(x for node in nodes for x in filter(None, node.inputs) if _is_large_constant(x)))
    proto = export_nodes(nodes, [*inputs, *large], outputs)
    try:
        session = open_session(proto.SerializeToString(), share_memory=True)
    except Exception as error:
        raise ModelError(f"onnxruntime cannot load the part of the model from {nodes[0].name!r} on: {error}") from error
    names = [value.name for value in proto.graph.input]
    loops = ", ".join(repr(node.name) for node in nodes if bodies_of(node))

    def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
        control = onnxruntime.RunOptions()
        timer = threading.Timer(seconds, setattr, (control, "terminate", True))
        if loops:
            timer.start()
        try:
            return session.run(None, dict(zip(names, [*arrays, *map(real_constant, large)], strict=True)), control)
        except Exception as error:
            if control.terminate:
                raise endless_loop(loops, seconds) from error
            raise ModelError(
                f"The model fails on this data: {error}\nCheck the inputs' sizes, and the range of any indices."
            ) from error
        finally:
            timer.cancel()

    return Stage(inputs, tuple(outputs), _one_by_one(call))
