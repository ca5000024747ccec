"""This module runs ONNX's Loop and If on the CPU, where their bodies hold steps for the DPU or for Python."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .data.arrays import read_arrays
from .int8 import StepFunction, Values, real
from .manifest import Json

Execute = Callable[[Sequence[Json], Values, Sequence[str]], Values]


def control_step(step: Json, folder: Path, execute: Execute) -> StepFunction:
    """Prepares a step of kind `loop` or `branch`. `execute` runs a body's steps."""
    constants = read_arrays(folder / step["constants"]) if step["constants"] else {}

    def run(feeds: Values) -> Values:
        scope = {**constants, **feeds}

        def call(body: Json, arguments: Sequence[Any]) -> list[Any]:
            values = execute(body["steps"], {**scope, **dict(zip(body["inputs"], arguments))}, body["outputs"])
            return [values[name] for name in body["outputs"]]

        operands = [None if name is None else scope[name] for name in step["operands"]]
        if step["kind"] == "branch":
            results = call(step["bodies"][0 if operands[0] else 1], ())
        else:
            results = _loop(step, operands, call)
        return dict(zip(step["results"], results))

    return run


def _loop(step: Json, operands: Sequence[Any], call: Callable[[Json, Sequence[Any]], list[Any]]) -> list[Any]:
    """Returns the last carried values, and then the others of the body's outputs, stacked over the iterations."""
    trip_count, condition, *carried = operands
    # As in onnxruntime, the body's condition ends the loop even where the loop was given none.
    condition = np.array(True) if condition is None else condition
    stacks: list[list[np.ndarray]] = [[] for _ in step["stacked"]]
    for index in itertools.count() if trip_count is None else range(trip_count.item()):
        if not condition:
            break
        counter = np.full(step["counter_shape"], index, np.int64)
        condition, *results = call(step["bodies"][0], [counter, condition, *carried])
        carried = results[: len(carried)]
        for stack, value in zip(stacks, results[len(carried) :]):
            stack.append(real(value))
    return carried + [
        np.stack(stack) if stack else np.zeros([0, *item["shape"]], item["dtype"])
        for stack, item in zip(stacks, step["stacked"])
    ]
