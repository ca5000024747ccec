"""These operators rearrange, pick, pad or repeat elements.

Where a reader knows the result's shape better than the inputs tell it, it passes that as `result_dims`.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters.registry import UnsupportedError, emits, int64, is_known, setting, widened
from vaikit.frontends.emitters.slicing import END
from vaikit.ir.builder import BOOL, GraphBuilder, dims, integers, rank
from vaikit.ir.nodes import constant_of, static_shape


def _result_sizes(graph: GraphBuilder, sizes: ir.Value, result_dims: list[int | None] | None) -> ir.Value:
    if result_dims is not None and None not in result_dims:
        return graph.constant(integers(result_dims))
    sizes = int64(graph, sizes)
    return sizes if sizes.shape is not None and rank(sizes) == 1 else graph.op("Reshape", sizes, [-1])


@emits("Rank")
def count_axes(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    return graph.op("Size", graph.op("Shape", x))


@emits("Reshape")
def reshape(graph: GraphBuilder, x: ir.Value, shape: ir.Value, *, result_dims: Any = None) -> ir.Value:
    """To ONNX a size of 0 means "as before", unless it is told otherwise."""
    sizes = _result_sizes(graph, shape, result_dims)
    return graph.op("Reshape", x, sizes, allowzero=1 if not is_known(sizes) or 0 in setting(sizes, "shape") else None)


@emits("Squeeze")
def squeeze(graph: GraphBuilder, x: ir.Value, *, squeeze_dims: list[int]) -> ir.Value:
    if not squeeze_dims and static_shape(x) is None:
        return graph.op("Squeeze", x)
    axes = squeeze_dims or [axis for axis, size in enumerate(dims(x)) if size == 1]
    return graph.op("Squeeze", x, axes) if axes else x


@emits("ExpandDims")
def expand_dims(graph: GraphBuilder, x: ir.Value, axis: Any) -> ir.Value:
    return graph.op("Unsqueeze", x, np.ravel(setting(axis, "axis")).tolist())


@emits("Transpose", "ConjugateTranspose")
def transpose(graph: GraphBuilder, x: ir.Value, perm: Any) -> ir.Value:
    order = setting(perm, "perm")
    return graph.transpose(x, [axis + len(order) if axis < 0 else axis for axis in order])


@emits("ConcatV2")
def concat(graph: GraphBuilder, *inputs: Any) -> ir.Value:
    """The last input is the axis. TensorFlow takes an empty vector beside parts of any rank."""
    parts = [part for part in inputs[:-1] if static_shape(part) != (0,)]
    return graph.op("Concat", *(parts or inputs[:1]), axis=setting(inputs[-1], "axis"))


@emits("Pack")
def stack(graph: GraphBuilder, *parts: ir.Value, axis: int = 0) -> ir.Value:
    rows = [graph.op("Unsqueeze", part, [axis]) for part in parts]
    return graph.op("Concat", *rows, axis=axis) if len(rows) > 1 else rows[0]


@emits("Tile")
def tile(graph: GraphBuilder, x: ir.Value, multiples: ir.Value) -> ir.Value:
    return graph.op("Tile", x, int64(graph, multiples))


@emits("BroadcastTo")
def broadcast(graph: GraphBuilder, x: ir.Value, shape: ir.Value, *, result_dims: Any = None) -> ir.Value:
    return graph.op("Expand", x, _result_sizes(graph, shape, result_dims))


@emits("Fill")
def fill(graph: GraphBuilder, shape: ir.Value, value: ir.Value, *, result_dims: Any = None) -> ir.Value:
    if (known := constant_of(value)) is None:
        return broadcast(graph, value, shape, result_dims=result_dims)
    return graph.op("ConstantOfShape", _result_sizes(graph, shape, result_dims), value=ir.tensor(known.reshape(1)))


@emits("Range")
@widened
def count_up(graph: GraphBuilder, *limits: ir.Value) -> ir.Value:
    return graph.op("Range", *(graph.op("Reshape", limit, integers([])) for limit in limits))


@emits("Pad", "PadV2", "MirrorPad")
@widened
def pad(graph: GraphBuilder, x: ir.Value, paddings: Any, *filler: Any, mode: str = "CONSTANT") -> ir.Value:
    """`paddings` has a (before, after) pair for each axis. `mode` may also be NumPy's "edge"."""
    mode = mode.lower()
    if not is_known(paddings) and mode != "symmetric":
        pads = graph.op("Reshape", graph.transpose(int64(graph, paddings), [1, 0]), [-1])
        return graph.op("Pad", x, pads, *filler, mode=mode)
    margins = integers(setting(paddings, "paddings"))
    if not margins.any():
        return x
    if mode != "symmetric" or margins.max() == 1:  # Mirroring one value repeats the edge.
        return graph.op("Pad", x, margins.T.ravel(), *filler, mode="edge" if mode == "symmetric" else mode)
    for axis, (before, after) in enumerate(margins.tolist()):
        head = [graph.op("Slice", x, [before - 1], [-END], [axis], [-1])] if before else []
        tail = [graph.op("Slice", x, [-1], [-1 - after], [axis], [-1])] if after else []
        x = graph.op("Concat", *head, x, *tail, axis=axis) if head or tail else x
    return x


@emits("GatherV2")
def gather(graph: GraphBuilder, table: ir.Value, indices: ir.Value, axis: Any, *, batch_dims: int = 0) -> ir.Value:
    axis, indices = setting(axis, "axis"), int64(graph, indices)
    if batch_dims == 0:
        return graph.op("Gather", table, indices, axis=axis)
    # GatherND indexes the axis right after the batch axes, so those in between move behind it and then back.
    table_rank, index_rank = rank(table), rank(indices)
    axis, batch = axis % table_rank, batch_dims + index_rank if batch_dims < 0 else batch_dims
    leading, between = list(range(batch)), list(range(batch, axis))
    table = graph.transpose(table, [*leading, axis, *between, *range(axis + 1, table_rank)])
    found = graph.op("GatherND", table, graph.op("Unsqueeze", indices, [-1]), batch_dims=batch)
    rest = index_rank + len(between)
    order = [*leading, *range(index_rank, rest), *range(batch, index_rank), *range(rest, rest + table_rank - axis - 1)]
    return graph.transpose(found, order)


@emits("GatherNd")
def gather_points(graph: GraphBuilder, table: ir.Value, indices: ir.Value) -> ir.Value:
    return graph.op("GatherND", table, int64(graph, indices))


@emits("TensorScatterUpdate")
@emits("TensorScatterAdd", how="add")
@widened
def scatter(graph: GraphBuilder, x: ir.Value, indices: ir.Value, updates: ir.Value, *, how: str = "none") -> ir.Value:
    return graph.op("ScatterND", x, int64(graph, indices), updates, reduction=how)


@emits("Where")
def coordinates(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    if not dims(x):
        raise UnsupportedError("it is applied to a scalar; give that an axis")
    return graph.transpose(graph.op("NonZero", graph.cast(x, BOOL)), [1, 0])
