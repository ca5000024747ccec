"""Decodes only those of a detector's candidates that can reach the threshold, straight from the DPU's int8.

The compiler restates the end of the graph as a row program for each group of candidates, such as one level of a
feature pyramid. Every node of a row program gives a matrix with one row for each candidate, so the program can be run
on any few of them. A Read node takes int8 values through a table of their 256 levels, into which the compiler has
folded the sigmoid and the like. A gate is a Read that bounds the score, and so picks those few.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..cpu import NUMPY_OPERATORS
from ..int8 import Fixed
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
                with np.errstate(all="ignore"):
                    results = self._run(group["nodes"], values, rows)
                found.append((numbers[rows], results[group["boxes"]], results[group["scores"]]))
        return tuple(np.concatenate(parts) for parts in zip(*(found[1:] or found)))

    def _passing(self, group: Json, values: Mapping[str, Fixed], score: float) -> np.ndarray:
        # The margin allows for float rounding: it can only let more candidates through.
        reaching = np.flatnonzero(self._tables[group["gate"]["bounds"]] >= score * 0.999)
        if not len(reaching):
            return reaching
        integers = self._gathered(group["nodes"][group["gate"]["node"]], values, slice(None))
        largest = integers[:, 0] if integers.shape[1] == 1 else integers.max(1)
        return np.flatnonzero(largest >= reaching.astype(np.int8).min())

    def _run(self, nodes: Sequence[Json], values: Mapping[str, Fixed], rows: np.ndarray) -> list[np.ndarray]:
        results: list[np.ndarray] = []
        for node in nodes:
            op, inputs = node["op"], [results[index] for index in node["inputs"]]
            if op == "Read":
                levels, places = self._tables[node["levels"]], self._gathered(node, values, rows).view(np.uint8)
                result = levels.take(places) if levels.shape[1] == 1 else np.take_along_axis(levels, places, 0)
            elif op == "Constant":
                result = self._tables[node["table"]].take(rows, 0, mode="clip")  # A single row serves all.
            elif op == "Columns":
                result = np.concatenate(inputs, 1).take(node["columns"], 1)
            elif op in GROUPWISE:
                result = GROUPWISE[op](inputs[0].reshape(len(rows), -1, node["length"]), -1).reshape(len(rows), -1)
            else:
                result = POINTWISE[op](*inputs)
            results.append(result)
        return results

    def _gathered(self, node: Json, values: Mapping[str, Fixed], rows: Any) -> np.ndarray:
        """Reads the int8 at each row's offset plus each column's."""
        flat, columns = values[node["value"]].integers.ravel(), node["columns"]
        offsets, width = self._tables[node["offsets"]][rows], len(columns)
        if width > 1 and columns == list(range(width)):  # Whole runs are copied far faster than single bytes.
            return np.ndarray((len(flat) - width + 1, width), np.int8, flat, strides=(1, 1))[offsets]
        return flat.take(offsets[:, None] + columns if width > 1 else offsets[:, None])
