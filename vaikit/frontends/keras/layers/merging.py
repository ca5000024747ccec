"""Converts the layers that merge several tensors."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.keras.call import LayerCall, handles, mask_of, with_mask
from vaikit.frontends.keras.network import leaves
from vaikit.ir.builder import BOOL, FLOAT, INT64, GraphBuilder, axis_index, rank
from vaikit.ir.composites import l2_normalize

_OPERATORS = {"Add": "Add", "Average": "Add", "Subtract": "Sub", "Multiply": "Mul", "Maximum": "Max", "Minimum": "Min"}


def common_type(call: LayerCall, values: list[ir.Value]) -> list[ir.Value]:
    """Casts to float if any value is, and else to the narrowest type that holds the others, as Keras 3 does."""
    types = [value.dtype for value in values if value.dtype is not None]
    strong = [dtype for value in values if (dtype := _strong_type(call, value)) not in (None, BOOL)]
    common = np.result_type(*(dtype.numpy() for dtype in strong or types))
    if FLOAT in types or common.kind == "f":
        return [call.graph.cast(value, FLOAT) for value in values]
    if call.keras3 and common == np.int64 and INT64 not in strong:  # It goes to 64 bits only if an operand has them.
        common = np.dtype(np.int32)
    return [call.graph.cast(value, ir.DataType.from_numpy(common)) for value in values]


def _strong_type(call: LayerCall, x: ir.Value) -> Any:
    """A literal takes the type of the other operands, and in Keras 2 so does any constant. A list holds int32."""
    if x.const_value is None or (call.keras3 and x.dtype != INT64):
        return x.dtype
    return ir.DataType.INT32 if call.keras3 and rank(x) else None


def _inputs(call: LayerCall) -> tuple[list[ir.Value], list[ir.Value | None]]:
    call.ignore("mask")
    given = call.argument(0, "inputs")
    parts = given if isinstance(given, list) else leaves(given)
    masks = [None if call.layer.before_3_4 else mask_of(part) for part in parts]  # Those versions lose them here.
    return common_type(call, [call.graph.value(part) for part in parts]), masks


def combined(graph: GraphBuilder, op_type: str, values: list[ir.Value]) -> ir.Value:
    """Applies an operator of two inputs to any number of values, from the left."""
    return functools.reduce(functools.partial(graph.op, op_type), values)


def _join_masks(call: LayerCall, masks: list[ir.Value]) -> ir.Value:
    return combined(call.graph, "Or" if call.keras3 else "And", masks)


@handles(*_OPERATORS, mask="own")
def elementwise(call: LayerCall) -> ir.Value:
    graph, kind = call.graph, call.layer.kind
    values, masks = _inputs(call)
    present = [mask for mask in masks if mask is not None]
    if present and call.keras3 and kind in ("Multiply", "Maximum", "Minimum"):
        raise UnsupportedError("its inputs have masks")
    # Keras adds missing axes after the batch, where NumPy would add them before it.
    full = max(map(rank, values))
    for index, x in enumerate(values):
        if 0 < rank(x) < full and x.const_value is None:
            values[index] = graph.op("Unsqueeze", x, list(range(1, 1 + full - rank(x))))
    y = combined(graph, _OPERATORS[kind], values)
    if kind == "Average":
        y = graph.op("Mul", graph.cast(y, FLOAT), 1 / len(values))
    if not present or (call.keras3 and len(present) < len(masks)):
        return with_mask(graph, y, None)
    return with_mask(graph, y, _join_masks(call, present))


@handles("Concatenate", mask="own")
def concatenate(call: LayerCall) -> ir.Value:
    graph = call.graph
    values, masks = _inputs(call)
    axis = axis_index(call.option("axis", -1), rank(values[0]))
    y = graph.op("Concat", *values, axis=axis)
    if all(mask is None for mask in masks):
        return y
    filled = [mask or graph.fill(graph.sizes(x)[:-1], np.True_) for x, mask in zip(values, masks, strict=True)]
    if axis < rank(y) - 1:
        return with_mask(graph, y, graph.op("Concat", *filled, axis=axis))
    return with_mask(graph, y, _join_masks(call, filled))


@handles("Dot")
def dot(call: LayerCall) -> ir.Value:
    graph = call.graph
    first, second = (graph.cast(x, FLOAT) for x in _inputs(call)[0])
    axes = call.option("axes")
    axes = axes if isinstance(axes, list) else [axes, axes]
    first, second = graph.move_axis(first, axes[0], -1), graph.move_axis(second, axes[1], 1)
    if call.option("normalize", False):
        first, second = l2_normalize(graph, first, [-1]), l2_normalize(graph, second, [1])
    if rank(first) == rank(second) == 3:
        return graph.op("MatMul", first, second)
    (batch, *rows, depth), columns = graph.sizes(first), graph.sizes(second)[2:]
    first = graph.reshape(first, [batch, graph.product(rows), depth])
    second = graph.reshape(second, [batch, depth, graph.product(columns)])
    return graph.reshape(graph.op("MatMul", first, second), [batch, *([*rows, *columns] or [1])])
