"""Restates a part of a graph as a row program, which `vaikit.runtime.frames.decoder` runs on a few rows at a time.

The tracer goes backwards from a matrix of flat indices into a value, one row for each candidate or pixel. Operators
that only move data change the indices, and leave nothing to run. Arithmetic becomes a node. The trace ends at constants
and at the values that the DPU or the user gives.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.ir.nodes import constant_of, real_constant, static_shape
from vaikit.runtime import Json
from vaikit.runtime.frames.decoder import GROUPWISE, POINTWISE, run_rows

_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOST_COLUMNS = 2048

Source = tuple[int, int]
"""A source is a column of a Read node."""


class NotByRow(Exception):
    """The graph mixes rows, or has an operator that a row program lacks."""


class RowsDiffer(Exception):
    """The rows come from several inputs of a Concat. Those that are `like_first` can be traced together."""

    def __init__(self, like_first: np.ndarray) -> None:
        self.like_first = like_first


class RowTracer:
    """A RowTracer builds one row program. Each of its nodes has its array, if it needs one, under "table"."""

    def __init__(self, leaves: Collection[ir.Value | None]) -> None:
        self._leaves = leaves
        self.nodes: list[dict[str, Any]] = []
        self._sources: list[list[frozenset[Source | None]]] = []
        """Each column of each node depends on these. None stands for whatever else differs from row to row."""
        self._traced: dict[tuple[ir.Value, tuple[int, ...], int], int] = {}

    def trace(self, value: ir.Value | None, index: np.ndarray) -> int:
        """Returns the node that gives `value.ravel()[index]`."""
        if value is None or index.shape[1] > _MOST_COLUMNS:
            raise NotByRow
        key = value, index.shape, hash(index.tobytes())
        if key not in self._traced:
            self._traced[key] = self._trace(value, index)
        return self._traced[key]

    def pointwise(self, op: str, *inputs: int) -> int:
        width = max(len(self._sources[each]) for each in inputs)
        spread = [self._sources[each] * (width // len(self._sources[each])) for each in inputs]
        return self._add(op, inputs, [frozenset().union(*column) for column in zip(*spread, strict=True)])

    def tabulate(self, node: int, levels: Callable[[Json], np.ndarray]) -> tuple[list[Source], np.ndarray]:
        """Runs a node on the 256 `levels` of each Read. Each of its columns must depend on a single source."""
        sources = [next(iter(column)) if len(column) == 1 else None for column in self._sources[node]]
        if None in sources:
            raise NotByRow
        results = run_rows(self.nodes, lambda leaf: levels(leaf) if leaf["op"] == "Read" else leaf["table"][[0] * 256])
        return [source for source in sources if source], results[node]

    def _add(self, op: str, inputs: Collection[int], sources: list[frozenset[Source | None]], **fields: Any) -> int:
        self.nodes.append({"op": op, "inputs": list(inputs), **fields})
        self._sources.append(sources)
        return len(self.nodes) - 1

    def _trace(self, value: ir.Value, index: np.ndarray) -> int:
        node = value.producer()
        if value in self._leaves:
            offsets = index.min(1)
            columns = _in_every_row(index - offsets[:, None]).tolist()
            sources = [frozenset[Source | None]([(len(self.nodes), column)]) for column in range(len(columns))]
            return self._add("Read", (), sources, value=value.name, table=offsets, columns=columns)
        if constant_of(value) is not None:
            return self._constant(real_constant(value).ravel()[index])
        if node is None or node.domain:
            raise NotByRow
        op, first = node.op_type, node.inputs[0]
        if op in _RESHAPES or (op == "Cast" and value.dtype == ir.DataType.FLOAT):
            return self.trace(first, index)
        if op == "Concat":
            return self._concat(node, index)
        if op in (*POINTWISE, "Clip") and value.dtype == ir.DataType.FLOAT:
            return self._arithmetic(node, index)
        if op in (*GROUPWISE, "Conv", "MatMul"):
            return self._along_axis(node, index)
        return self.trace(first, _moved(node, value).ravel()[index])

    def _constant(self, table: np.ndarray) -> int:
        table = table.astype(np.float32)
        varies = not (table == table[:1]).all()
        return self._add(
            "Constant", (), [frozenset([None] * varies)] * table.shape[1], table=table if varies else table[:1]
        )

    def _arithmetic(self, node: ir.Node, index: np.ndarray) -> int:
        shape = _shape(node.outputs[0])
        operands = [
            None
            if value is None
            else self.trace(value, index if _shape(value) == shape else _spread(value, shape)[index])
            for value in node.inputs
        ]
        result, *others = operands
        assert result is not None
        ops = ("Max", "Min") if node.op_type == "Clip" else [node.op_type] * len(others)
        for op, other in zip(ops, others, strict=False):
            result = result if other is None else self.pointwise(op, result, other)
        return result if others or node.op_type in ("Clip", "Max", "Min") else self.pointwise(node.op_type, result)

    def _columns(self, inputs: list[int], order: np.ndarray) -> int:
        """Puts nodes side by side, and takes their columns in `order`."""
        joined = [column for each in inputs for column in self._sources[each]]
        if len(inputs) == 1 and order.tolist() == list(range(len(joined))):
            return inputs[0]
        return self._add("Columns", inputs, [joined[column] for column in order], columns=order.tolist())

    def _concat(self, node: ir.Node, index: np.ndarray) -> int:
        shape, axis = _shape(node.outputs[0]), node.attributes.get_int("axis", 0)
        sizes, inner = np.array([_shape(value)[axis] for value in node.inputs]), math.prod(shape[axis:][1:])
        outer, rest = np.divmod(index, shape[axis] * inner)
        which = np.searchsorted(np.cumsum(sizes) * inner, rest, "right")
        if not (like_first := (which == which[0]).all(1)).all():
            raise RowsDiffer(like_first)
        local = (outer * sizes[which[0]] - (np.cumsum(sizes) - sizes)[which[0]]) * inner + rest
        parts = [self.trace(node.inputs[each], local[:, which[0] == each]) for each in np.unique(which[0])]
        return self._columns(parts, np.argsort(np.argsort(which[0], kind="stable")))

    def _along_axis(self, node: ir.Node, index: np.ndarray) -> int:
        """Traces an operator each of whose results needs a whole line of its input, along one axis."""
        shape = _shape(node.inputs[0])
        axis, weights = _axis_and_weights(node, len(shape))
        length, inner = shape[axis], math.prod(shape[axis + 1 :])
        results = length if node.op_type == "Softmax" else 1 if weights is None else len(weights)
        outer, rest = np.divmod(index, results * inner)
        place, starts = _in_every_row(rest // inner), outer * length * inner + rest % inner
        if node.op_type == "Softmax":  # The results on one line share it.
            _, firsts, line = np.unique(starts[0], return_index=True, return_inverse=True)
            if (starts != starts[:, firsts[line]]).any():
                raise NotByRow
            starts = starts[:, firsts]
        if starts.shape[1] * length > _MOST_COLUMNS:
            raise NotByRow
        lines = self.trace(node.inputs[0], (starts[..., None] + np.arange(length) * inner).reshape(len(index), -1))
        if weights is not None:
            lines = self.pointwise("Mul", lines, self._constant(weights[place].reshape(1, -1)))
        op, width = node.op_type if weights is None else "ReduceSum", starts.shape[1]
        result = self._add(
            op, [lines], [frozenset[Source | None]([None])] * width * (length if op == "Softmax" else 1), length=length
        )
        if op == "Softmax":
            return self._columns([result], line * length + place)
        if node.op_type == "Conv" and node.inputs[2:] and node.inputs[2]:
            return self.pointwise("Add", result, self._constant(_constant(node, 2)[None, place]))
        return result


def _shape(value: ir.Value | None) -> tuple[int, ...]:
    if (shape := static_shape(value)) is None:
        raise NotByRow
    return tuple(shape)


def _constant(node: ir.Node, operand: int, default: Any = None) -> Any:
    value = node.inputs[operand] if operand < len(node.inputs) else None
    if value is not None and constant_of(value) is None:
        raise NotByRow
    return default if value is None else constant_of(value)


def _in_every_row(matrix: np.ndarray) -> np.ndarray:
    if (matrix != matrix[0]).any():
        raise NotByRow
    return matrix[0]


def flat_indices(value: ir.Value | None) -> np.ndarray:
    return np.arange(math.prod(_shape(value)), dtype=np.int32).reshape(_shape(value))


def _spread(value: ir.Value, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(flat_indices(value), shape).ravel()


def _moved(node: ir.Node, output: ir.Value) -> np.ndarray:
    """Applies an operator that only moves data to the flat indices of its input."""
    indices, axis = flat_indices(node.inputs[0]), node.attributes.get_int("axis", 0)
    match node.op_type:
        case "Transpose":
            return indices.transpose(node.attributes.get_ints("perm"))
        case "Expand":
            return np.broadcast_to(indices, _shape(output))
        case "Gather":
            return indices.take(_constant(node, 1), axis)
        case "Split":
            ends = np.cumsum([_shape(value)[axis] for value in node.outputs])
            return np.split(indices, ends, axis)[list(node.outputs).index(output)]
        case "Slice":
            starts, ends = _constant(node, 1), _constant(node, 2)
            axes, steps = _constant(node, 3, range(len(starts))), _constant(node, 4, [1] * len(starts))
            slices = [slice(None)] * indices.ndim
            for each, *bounds in zip(axes, starts, ends, steps, strict=True):
                slices[each] = slice(*map(int, bounds))
            return indices[tuple(slices)]
    raise NotByRow


def _axis_and_weights(node: ir.Node, rank: int) -> tuple[int, np.ndarray | None]:
    """Returns the axis that a node works along and, for a weighted sum, one row of weights for each result."""
    if node.op_type == "Softmax":
        return node.attributes.get_int("axis", -1) % rank, None
    if node.op_type in GROUPWISE:
        axes = _constant(node, 1, node.attributes.get_ints("axes", ()))
        if len(axes) == 1:
            return int(axes[0]) % rank, None
    elif node.op_type == "MatMul" and (weights := _constant(node, 1)).ndim <= 2:
        return rank - 1, weights.reshape(len(weights), -1).T
    elif node.op_type == "Conv":
        weights, before, after = _constant(node, 1), _shape(node.inputs[0]), _shape(node.outputs[0])
        is_pointwise = weights[0].size == weights.shape[1] == before[1] and before[2:] == after[2:]
        if is_pointwise and not any(node.attributes.get_ints("pads", ())):
            return 1, weights.reshape(len(weights), -1)
    raise NotByRow
