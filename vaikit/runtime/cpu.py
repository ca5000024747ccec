"""Runs the steps of a deployment that belong to the CPU: in NumPy, in onnxruntime, or by a bound function."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .data.arrays import read_arrays
from .functions import call_function, run_source
from .manifest import Arrays, Json
from .sessions import open_session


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


def numpy_step(step: Json) -> Callable[[Arrays], Arrays]:
    def run(feeds: Arrays) -> Arrays:
        values = dict(feeds)
        for node in step["numpy"]:
            operands = [values[name] for name in node["inputs"]]
            values[node["output"]] = NUMPY_OPERATORS[node["op"]](*operands, **node["attributes"])
        return {name: values[name] for name in step["outputs"]}

    return run


def onnx_step(step: Json, folder: Path) -> Callable[[Arrays], Arrays]:
    session = open_session((folder / step["file"]).read_bytes())
    wanted = [value.name for value in session.get_inputs()]
    return lambda feeds: dict(
        zip(step["outputs"], session.run(step["outputs"], {name: feeds[name] for name in wanted}))
    )


def python_step(step: Json, folder: Path) -> Callable[[Arrays], Arrays]:
    path, one_at_a_time = folder / step["file"], threading.Lock()
    function = run_source(path.read_bytes(), str(path))[step["function"]]
    constants = read_arrays(folder / step["constants"]) if step["constants"] else {}

    def run(feeds: Arrays) -> Arrays:
        values = {**constants, **feeds}
        with one_at_a_time:
            results = call_function(function, [values[name] for name in step["arguments"]], step["dtypes"])
        return dict(zip(step["outputs"], results))

    return run
