"""Restates a part of a graph as a row program, which `vaikit.runtime.frames.decoder` runs on a few rows at a time.

The tracer goes backwards from a matrix of flat indices into a value, one row for each candidate or pixel. Operators
that only move data change the indices, and leave nothing to run. Arithmetic becomes a node. The trace ends at constants
and at the values that the DPU or the user gives.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.evaluate import MOVEMENTS, move_as_stated
from vaikit.ir.matching import RESHAPES, optional_operand
from vaikit.ir.metadata import real_constant
from vaikit.ir.nodes import constant_of, static_shape
from vaikit.ir.traversal import reachable
from vaikit.runtime.frames.decoder import GROUPWISE, POINTWISE

_MOST_COLUMNS = 2048


class NotByRow(Exception):
    """The graph mixes rows, or has an operator that a row program lacks."""


class RowsDiffer(NotByRow):
    """The rows come from several inputs of a Concat. Those that are `like_first` can be traced together."""

    def __init__(self, like_first: np.ndarray) -> None:
        self.like_first = like_first


class RowTracer:
    """A RowTracer builds one row program. It ends at the values in `leaves`, each of which has 256 levels.

    A leaf's function is given the flat indices that are read, and returns the levels of each column.
    """

    def __init__(self, leaves: Mapping[ir.Value, Callable[[np.ndarray], np.ndarray]]) -> None:
        self._leaves = leaves
        self.nodes: list[dict[str, Any]] = []
        self._widths: list[int] = []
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
        """Adds a node or, where it is a function of one Read alone, folds it into that Read's levels."""
        width, operands = max(self._widths[each] for each in inputs), [self.nodes[each] for each in inputs]
        varying = {each for each in inputs if len(self.nodes[each].get("table", ())) != 1}
        if len(varying) != 1 or (read := self.nodes[min(varying)])["op"] != "Read" or len(read["columns"]) < width:
            return self._add(op, inputs, width)
        with np.errstate(all="ignore"):
            levels = POINTWISE[op](*(each["levels" if each is read else "table"] for each in operands))
        return self._read(read["value"], read["offsets"], read["columns"], levels)

    def program(self, results: Sequence[int]) -> tuple[list[dict[str, Any]], dict[int, int]]:
        """Returns the nodes that `results` need, and the new number of each."""
        needed = reachable(results, lambda number: self.nodes[number]["inputs"])
        numbers = {old: new for new, old in enumerate(sorted(needed))}
        nodes = (self.nodes[old] for old in numbers)
        return [node | {"inputs": [numbers[each] for each in node["inputs"]]} for node in nodes], numbers

    def _add(self, op: str, inputs: Sequence[int], width: int, **fields: Any) -> int:
        self.nodes.append({"op": op, "inputs": list(inputs), **fields})
        self._widths.append(width)
        return len(self.nodes) - 1

    def _read(self, name: str | None, offsets: np.ndarray, columns: list[int], levels: np.ndarray) -> int:
        levels = levels[:, :1] if (levels == levels[:, :1]).all() else levels
        return self._add("Read", (), len(columns), value=name, offsets=offsets, columns=columns, levels=levels)

    def _trace(self, value: ir.Value, index: np.ndarray) -> int:
        node = value.producer()
        if value in self._leaves:
            return self._read(value.name, *_offsets_and_columns(index), self._leaves[value](index))
        if constant_of(value) is not None:
            return self._constant(real_constant(value).ravel()[index])
        if node is None or node.domain:
            raise NotByRow
        op, first = node.op_type, node.inputs[0]
        if op in (*RESHAPES, "Identity") or (op == "Cast" and value.dtype == ir.DataType.FLOAT):
            return self.trace(first, index)
        if op == "Concat":
            return self._concat(node, index)
        if op in (*POINTWISE, "Clip") and value.dtype == ir.DataType.FLOAT:
            return self._arithmetic(node, index)
        if op in (*GROUPWISE, "Conv", "MatMul"):
            return self._along_axis(node, index)
        if op in MOVEMENTS and (moved := move_as_stated(node, flat_indices(first))):
            return self.trace(first, moved[node.outputs.index(value)].ravel()[index])
        raise NotByRow

    def _constant(self, table: np.ndarray) -> int:
        table = table.astype(np.float32)
        return self._add("Constant", (), table.shape[1], table=table[:1] if (table == table[:1]).all() else table)

    def _arithmetic(self, node: ir.Node, index: np.ndarray) -> int:
        result, *others = (None if each is None else self._operand(node, each, index) for each in node.inputs)
        assert result is not None
        ops = ("Max", "Min") if node.op_type == "Clip" else [node.op_type] * len(others)
        for op, other in zip(ops, others, strict=False):
            result = result if other is None else self.pointwise(op, result, other)
        return result if others or node.op_type in ("Clip", "Max", "Min") else self.pointwise(node.op_type, result)

    def _operand(self, node: ir.Node, value: ir.Value, index: np.ndarray) -> int:
        """Traces the elements of an operand that are broadcast to `index` in the node's result."""
        if _shape(value) != (shape := _shape(node.outputs[0])):
            index = np.broadcast_to(flat_indices(value), shape).ravel()[index]
        return self.trace(value, index)

    def _columns(self, inputs: list[int], order: np.ndarray) -> int:
        """Puts nodes side by side, and takes their columns in `order`."""
        if len(inputs) == 1 and order.tolist() == list(range(self._widths[inputs[0]])):
            return inputs[0]
        reads = [self.nodes[each] for each in inputs]
        if all(read["op"] == "Read" and read["value"] == reads[0]["value"] for read in reads):
            # They stay one Read if they lie alike in every row, so that later arithmetic is still folded.
            index = np.hstack([read["offsets"][:, None] + read["columns"] for read in reads])[:, order]
            levels = np.hstack([np.broadcast_to(read["levels"], (256, len(read["columns"]))) for read in reads])
            with contextlib.suppress(NotByRow):
                return self._read(reads[0]["value"], *_offsets_and_columns(index), levels[:, order])
        return self._add("Columns", inputs, len(order), columns=order.tolist())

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
        result = self._add(op, [lines], width * (length if op == "Softmax" else 1), length=length)
        if op == "Softmax":
            return self._columns([result], line * length + place)
        if node.op_type == "Conv" and optional_operand(node, 2):
            return self.pointwise("Add", result, self._constant(_constant(node, 2)[None, place]))
        return result


def _shape(value: ir.Value | None) -> tuple[int, ...]:
    if (shape := static_shape(value)) is None:
        raise NotByRow
    return tuple(shape)


def _constant(node: ir.Node, index: int, default: Any = None) -> Any:
    value = optional_operand(node, index)
    if value is not None and constant_of(value) is None:
        raise NotByRow
    return default if value is None else constant_of(value)


def _in_every_row(matrix: np.ndarray) -> np.ndarray:
    if (matrix != matrix[0]).any():
        raise NotByRow
    return matrix[0]


def _offsets_and_columns(index: np.ndarray) -> tuple[np.ndarray, list[int]]:
    offsets = index.min(1)
    return offsets, _in_every_row(index - offsets[:, None]).tolist()


def flat_indices(value: ir.Value | None) -> np.ndarray:
    return np.arange(math.prod(_shape(value)), dtype=np.int32).reshape(_shape(value))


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
