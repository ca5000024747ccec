"""These operators sum, search or multiply along axes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters.registry import emits, int64, is_known, setting, wide, widened
from vaikit.ir.builder import FLOAT, INT64, GraphBuilder, axis_index, integers, rank

# Any is a sum, which is true again once it is cast back to bool.
REDUCTIONS = {op: f"Reduce{op}" for op in ("Max", "Mean", "Min", "Prod", "Sum")}
REDUCTIONS |= {"Any": "ReduceSum", "EuclideanNorm": "ReduceL2"}
# Each operand of a product is transposed under any of these names. Real numbers have no conjugate.
TRANSPOSE_FLAGS = (("transpose_a", "adjoint_a", "adj_x"), ("transpose_b", "adjoint_b", "adj_y"))


@widened
def _reduce(graph: GraphBuilder, x: ir.Value, axis: Any, *, keep_dims: bool, op_type: str) -> ir.Value:
    """An `axis` of None means all axes, and an empty list none."""
    axes = [] if axis is None else np.ravel(setting(axis, "axis")).tolist()
    if axis is not None and not axes:
        return graph.op("Abs", x) if op_type == "ReduceL2" else x
    # onnxruntime ignores negative axes of an empty tensor.
    axes = sorted({axis_index(each, rank(x)) if x.shape else each for each in axes})
    if op_type == "ReduceSum":
        return graph.op(op_type, x, integers(axes), keepdims=int(keep_dims))
    return graph.op(op_type, x, axes=axes or None, keepdims=int(keep_dims))


for _op, _op_type in REDUCTIONS.items():
    emits(_op, op_type=_op_type)(_reduce)


@emits("All")
def all_true(graph: GraphBuilder, x: ir.Value, axis: Any, *, keep_dims: bool) -> ir.Value:
    return graph.op("Not", _reduce(graph, graph.op("Not", x), axis, keep_dims=keep_dims, op_type="ReduceSum"))


@emits("ArgMax", op_type="ArgMax")
@emits("ArgMin", op_type="ArgMin")
def find_extreme(graph: GraphBuilder, x: ir.Value, axis: Any, *, op_type: str, keep_dims: bool = False) -> ir.Value:
    """onnxruntime cannot search int64 values, so those become doubles."""
    x = wide(graph, x)
    x = graph.cast(x, ir.DataType.DOUBLE) if x.dtype == INT64 else x
    return graph.op(op_type, x, axis=setting(axis, "axis"), keepdims=int(keep_dims))


@emits("TopKV2")
def top_k(graph: GraphBuilder, x: ir.Value, k: ir.Value) -> list[ir.Value]:
    count = [setting(k, "k")] if is_known(k) else graph.op("Reshape", int64(graph, k), [1])
    return list(graph.multi_op("TopK", 2, wide(graph, x), count))


@emits("Cumsum")
@widened
def running_sum(graph: GraphBuilder, x: ir.Value, axis: ir.Value, *, exclusive: bool, reverse: bool) -> ir.Value:
    return graph.op("CumSum", x, int64(graph, axis), exclusive=int(exclusive), reverse=int(reverse))


@emits("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def matmul(graph: GraphBuilder, a: ir.Value, b: ir.Value, **attributes: Any) -> ir.Value:
    dtype, operands = attributes.get("Tout") or a.dtype or FLOAT, []
    for x, flags in zip((a, b), TRANSPOSE_FLAGS, strict=True):
        x = wide(graph, graph.cast(x, dtype))
        operands.append(graph.move_axis(x, -1, -2) if any(map(attributes.get, flags)) else x)
    return graph.cast(graph.op("MatMul", *operands), dtype)


@emits("Einsum")
@widened
def einsum(graph: GraphBuilder, *operands: ir.Value, equation: str) -> ir.Value:
    given, _, wanted = equation.partition("->")
    if not (given.isalpha() and len(set(given)) == len(given)):
        return graph.op("Einsum", *operands, equation=equation)
    # The onnxruntime of the boards' Python fails on one operand.
    summed = [axis for axis, letter in enumerate(given) if letter not in wanted]
    x = graph.op("ReduceSum", operands[0], summed, keepdims=0) if summed else operands[0]
    kept = [letter for letter in given if letter in wanted]
    return graph.transpose(x, [kept.index(letter) for letter in wanted])


@emits("Unique", "UniqueWithCounts")
def unique(graph: GraphBuilder, x: ir.Value) -> list[ir.Value]:
    values, _, places, counts = graph.multi_op("Unique", 4, x if x.dtype == FLOAT else int64(graph, x), sorted=0)
    return [values, places, counts]
