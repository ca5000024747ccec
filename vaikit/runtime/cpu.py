"""Runs the steps of a deployment that belong to the CPU: in NumPy, in onnxruntime, or by a bound function."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .data.arrays import read_arrays
from .functions import call_function, run_source
from .int8 import Fixed, StepFunction, Values, integers, look_up, real, require_numbers
from .manifest import INT8_SUFFIX, Json
from .sessions import open_session
from .softmax import SOFTMAX_OPERATORS


def _softmax(values: np.ndarray, axis: int = -1) -> np.ndarray:
    powers = np.exp(values - values.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _sigmoid(values: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(values))
    return np.where(values >= 0, 1 / (1 + small), small / (1 + small))


# ONNX operators that run without onnxruntime. Keyword arguments are the operator's attributes.
NUMPY_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    "Softmax": _softmax,
    "Sigmoid": _sigmoid,
    "Tanh": np.tanh,
    "Identity": lambda values: values,
    "Reshape": lambda values, shape: values.reshape(shape),
    "Transpose": lambda values, perm=None: values.transpose(perm),
    "Concat": lambda *values, axis: np.concatenate(values, axis),
}
LOOKUP = "Lookup"
_VIEWS = ("Identity", "Reshape", "Transpose")


def numpy_step(step: Json) -> StepFunction:
    def run(feeds: Values) -> Values:
        values = dict(feeds)
        for node in step["numpy"]:
            values[node["output"]] = _compute(node, [values[name] for name in node["inputs"]])
        return {name: values[name] for name in step["outputs"]}

    return run


def _compute(node: Json, operands: list[Any]) -> Any:
    op, attributes, source = node["op"], node["attributes"], operands[0]
    if op == LOOKUP:
        indices = integers(source, attributes["from"], node["inputs"][0])
        return Fixed(look_up(indices, bytes.fromhex(attributes["table"])), attributes["to"])
    if op in SOFTMAX_OPERATORS:
        return SOFTMAX_OPERATORS[op](*operands, **attributes)
    if op in _VIEWS and isinstance(source, Fixed):
        return Fixed(NUMPY_OPERATORS[op](source.integers, **attributes), source.position)
    return NUMPY_OPERATORS[op](*map(real, operands), **attributes)


def onnx_step(step: Json, folder: Path) -> StepFunction:
    session = open_session(
        (folder / step["file"]).read_bytes(), share_memory=True, fast_gelu=step.get("fast_gelu", False)
    )
    int8_inputs, int8_outputs = step.get("int8_inputs", {}), step.get("int8_outputs", {})
    float_inputs = [name for name in step["inputs"] if name not in int8_inputs]

    def run(feeds: Values) -> Values:
        given = {name: real(feeds[name]) for name in float_inputs}
        for name, position in int8_inputs.items():
            given[name + INT8_SUFFIX] = integers(feeds[name], position, name)
        results = session.run(None, given)
        values = dict(zip(step["outputs"], results))
        # After the step's outputs, the model gives a sum for each int8 one, in which a NaN would show.
        for (name, position), total in zip(int8_outputs.items(), results[len(step["outputs"]) :]):
            require_numbers(total, name)
            values[name] = Fixed(values[name], position)
        return values

    return run


def python_step(step: Json, folder: Path) -> StepFunction:
    path, one_at_a_time = folder / step["file"], threading.Lock()
    function = run_source(path.read_bytes(), str(path))[step["function"]]
    constants = read_arrays(folder / step["constants"]) if step["constants"] else {}

    def run(feeds: Values) -> Values:
        values = {**constants, **feeds}
        with one_at_a_time:
            results = call_function(function, [real(values[name]) for name in step["arguments"]], step["dtypes"])
        return dict(zip(step["outputs"], results))

    return run
