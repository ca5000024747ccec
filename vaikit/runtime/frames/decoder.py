"""Decodes only those of a detector's candidates that can reach the threshold, straight from the DPU's int8.

The compiler restates the end of the graph as a row program for each group of candidates, such as one level of a
feature pyramid. Every node of a row program gives a matrix with one row for each candidate, so the program can be run
on any few of them. A gate bounds a candidate's score by a table of its int8 values, which picks those few.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..cpu import NUMPY_OPERATORS
from ..int8 import Fixed, dequantize
from ..manifest import Arrays, Json

POINTWISE: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Max": np.maximum,
    "Min": np.minimum,
    "Neg": np.negative,
    "Exp": np.exp,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "Relu": lambda values: np.maximum(values, 0),
    "Sigmoid": NUMPY_OPERATORS["Sigmoid"],
}
# These work on each run of `length` columns.
GROUPWISE: dict[str, Callable[..., np.ndarray]] = {
    "Softmax": NUMPY_OPERATORS["Softmax"],
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceMax": np.max,
}


def run_rows(nodes: Sequence[Json], leaf: Callable[[Json], np.ndarray]) -> list[np.ndarray]:
    """Runs a row program, and returns every node's matrix. `leaf` gives those of the nodes that have no inputs."""
    results: list[np.ndarray] = []
    with np.errstate(all="ignore"):
        for node in nodes:
            op, inputs = node["op"], [results[index] for index in node["inputs"]]
            if op in POINTWISE:
                result = POINTWISE[op](*inputs)
            elif op in GROUPWISE:
                count = len(inputs[0])
                result = GROUPWISE[op](inputs[0].reshape(count, -1, node["length"]), -1).reshape(count, -1)
            else:
                result = np.concatenate(inputs, 1)[:, node["columns"]] if inputs else leaf(node)
            results.append(result)
    return results


class SparseDecoder:
    """A SparseDecoder runs the manifest's row programs. `tables` holds the arrays that they name."""

    def __init__(self, groups: Sequence[Json], tables: Arrays) -> None:
        self._groups, self._tables = groups, tables
        self.reads = list({node["value"]: 0 for group in groups for node in group["nodes"] if node["op"] == "Read"})

    def candidates(self, values: Mapping[str, Fixed], score: float) -> tuple[np.ndarray, ...]:
        """Returns the numbers, the boxes and the class scores of all candidates that may reach `score`."""
        found = [(np.zeros(0, np.intp), np.zeros((0, 4), np.float32), np.zeros((0, 1), np.float32))]
        for group in self._groups:
            numbers = self._tables[group["numbers"]]
            rows = self._passing(group, values, score) if group["gate"] else np.arange(len(numbers))
            if len(rows):
                results = run_rows(group["nodes"], lambda node, rows=rows: self._leaf(node, values, rows))  # type: ignore[misc]
                found.append((numbers[rows], results[group["boxes"]], results[group["scores"]]))
        return tuple(np.concatenate(parts) for parts in zip(*(found[1:] or found)))

    def _passing(self, group: Json, values: Mapping[str, Fixed], score: float) -> np.ndarray:
        # The margin allows for float rounding: it can only let more candidates through.
        reaching = np.flatnonzero(self._tables[group["gate"]["bounds"]] >= score * 0.999)
        if not len(reaching):
            return reaching
        integers = self._gathered(group["nodes"][group["gate"]["node"]], values, slice(None))
        largest = integers[:, 0] if integers.shape[1] == 1 else integers.max(1)
        return np.flatnonzero(largest >= int(reaching[0]) - 128)

    def _leaf(self, node: Json, values: Mapping[str, Fixed], rows: np.ndarray) -> np.ndarray:
        if node["op"] == "Read":
            return dequantize(self._gathered(node, values, rows), values[node["value"]].position)
        return self._tables[node["table"]].take(rows, 0, mode="clip")  # A single row serves every candidate.

    def _gathered(self, node: Json, values: Mapping[str, Fixed], rows: Any) -> np.ndarray:
        """Reads the int8 at each row's offset plus each column's."""
        flat, columns = values[node["value"]].integers.ravel(), node["columns"]
        offsets = self._tables[node["table"]][rows]
        if len(columns) > 1 and columns == list(range(len(columns))):  # Whole runs are copied far faster than bytes.
            return as_strided(flat, (len(flat) - len(columns) + 1, len(columns)), (1, 1))[offsets]
        return flat.take(offsets[:, None] + columns)
