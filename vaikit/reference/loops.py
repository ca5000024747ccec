"""onnxruntime cannot run DPU operators or Python nodes, so a Loop or an If that holds one is stepped through here."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.ir.nodes import bodies_of, computed_inputs, constant_of, numpy_type, sizes_or

# It runs one body on its inputs and captured values, and returns its outputs. All go by name.
BodyRunner = Callable[[ir.Graph, Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


def run_control(node: ir.Node, arrays: Sequence[np.ndarray], run_body: BodyRunner, seconds: float) -> list[np.ndarray]:
    """Runs the node on one sample of its computed inputs."""
    scope = {value.name or "": array for value, array in zip(computed_inputs(node), arrays, strict=True)}

    def call(body: ir.Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        feeds = scope | {value.name or "": array for value, array in zip(body.inputs, arguments, strict=True)}
        results = {**feeds, **run_body(body, feeds)}
        return [results[value.name or ""] for value in body.outputs]

    operands: list[Any] = [value and scope.get(value.name or "", constant_of(value)) for value in node.inputs]
    if node.op_type == "If":
        return call(node.attributes["then_branch" if operands[0] else "else_branch"].as_graph(), ())
    (body,), (trip_count, condition, *carried) = bodies_of(node), operands
    condition = np.array(True) if condition is None else condition
    stacked_values = body.outputs[1 + len(carried) :]
    stacks: list[list[np.ndarray]] = [[] for _ in stacked_values]
    # Stepping from Python is slower than onnxruntime's own loop, so it gets longer before it counts as endless.
    deadline = time.monotonic() + 5 * seconds
    for index in itertools.count() if trip_count is None else range(trip_count.item()):
        if not condition:
            break
        if time.monotonic() > deadline:
            raise endless_loop(repr(node.name), 5 * seconds)
        counter = np.full((1,) * len(body.inputs[0].shape or ()), index, np.int64)
        condition, *results = call(body, [counter, condition, *carried])
        carried = results[: len(carried)]
        for stack, array in zip(stacks, results[len(carried) :], strict=True):
            stack.append(array)
    return [
        *carried,
        *(np.stack(stack) if stack else _empty(value) for stack, value in zip(stacks, stacked_values, strict=True)),
    ]


def endless_loop(names: str, seconds: float) -> ModelError:
    return ModelError(
        f"The loop {names} was still running after {seconds:g} s. Give it a greatest number of iterations, or give "
        "data on which it ends."
    )


def _empty(value: ir.Value) -> np.ndarray:
    return np.zeros([0, *sizes_or(value, 0)], numpy_type(value))
