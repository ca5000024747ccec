"""These operators take parts of a tensor by position."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters.registry import elements, emits, int64, is_known, setting
from vaikit.ir.builder import GraphBuilder, Size, dims
from vaikit.ir.nodes import static_shape

# This lies beyond the end of any axis. It is not int64's extreme, which onnxruntime treats specially in reverse.
END = np.iinfo(np.int64).max - 1
SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def subscript(graph: GraphBuilder, x: ir.Value, items: Sequence[Any]) -> ir.Value:
    """Applies NumPy's basic indexing. An index or a slice's bound is a Size, and a slice's step is a number."""
    cuts: list[tuple[Size, Size, int, int]] = []
    dropped = []
    for axis, item in _with_axes([item for item in items if item is not None]):
        if not isinstance(item, slice):
            cuts.append((item, _after(graph, item), axis, 1))
            dropped.append(axis)
            continue
        step = item.step or 1
        start = (0 if step > 0 else -1) if item.start is None else item.start
        stop = (END if step > 0 else -END) if item.stop is None else item.stop
        if (start, stop, step) != (0, END, 1):
            cuts.append((start, stop, axis, step))
    kept = [item for item in items if not isinstance(item, int | ir.Value)]
    added = [axis for axis, item in _with_axes(kept) if item is None]
    if cuts:
        whole, x = x, graph.op("Slice", x, *map(graph.vector, zip(*cuts, strict=True)))
        if whole.shape is not None and static_shape(x) is None:
            x.shape = ir.Shape(_sliced_dims(dims(whole), cuts, dropped))
    x = graph.op("Squeeze", x, dropped) if dropped else x
    return graph.op("Unsqueeze", x, added) if added else x


def _with_axes(items: list[Any]) -> list[tuple[int, Any]]:
    """Pairs items with axes. Those after an ellipsis count from the end, so the tensor's rank is not needed."""
    dots = items.index(...) if ... in items else len(items)
    return [(index if index < dots else index - len(items), item) for index, item in enumerate(items) if index != dots]


def _after(graph: GraphBuilder, index: Size) -> Size:
    """Returns where a slice of one element ends. After -1 comes the axis's end, and not 0."""
    if isinstance(index, int):
        return index + 1 or END
    return graph.op("Where", graph.op("Equal", index, -1), END, graph.op("Add", index, 1))


def _sliced_dims(sizes: list[int | None], cuts: list[tuple[Size, Size, int, int]], dropped: list[int]) -> list[Any]:
    """ONNX's inference gives up on the whole shape as soon as one bound is computed, so this finds the rest."""
    for start, stop, axis, step in cuts:
        size = sizes[axis]
        if size is not None and isinstance(start, int) and isinstance(stop, int):
            sizes[axis] = len(range(size)[start:stop:step])
        else:
            sizes[axis] = 1 if axis in dropped else None
    return sizes


@emits("StridedSlice")
def strided_slice(graph: GraphBuilder, x: ir.Value, *bounds: ir.Value, **masks: Any) -> ir.Value:
    return subscript(graph, x, slice_items(graph, *bounds, **masks))


def slice_items(graph: GraphBuilder, begin: Any, end: Any, strides: Any, **masks: Any) -> list[Any]:
    """Bit i of each mask says what item i of the subscript was in Python."""
    steps = setting(strides, "strides")
    bounds = zip(elements(graph, begin, len(steps)), elements(graph, end, len(steps)), steps, strict=True)
    items: list[Any] = []
    for index, (start, stop, step) in enumerate(bounds):
        from_start, to_end, is_ellipsis, is_new, is_index = (masks[name] >> index & 1 for name in SLICE_MASKS)
        if is_ellipsis or is_new:
            items.append(... if is_ellipsis else None)
        elif is_index:
            items.append(start)
        else:
            items.append(slice(None if from_start else start, None if to_end else stop, step))
    return items


@emits("Slice")
def slice_by_size(graph: GraphBuilder, x: ir.Value, begin: ir.Value, size: ir.Value) -> ir.Value:
    """A size of -1 means the rest of the axis."""
    starts, counts = int64(graph, begin), int64(graph, size)
    if is_known(starts) and is_known(counts):
        lengths = np.array(setting(counts, "size"), np.int64)
        return graph.op("Slice", x, starts, np.where(lengths < 0, END, lengths + setting(starts, "begin")))
    ends = graph.op("Where", graph.op("Less", counts, 0), END, graph.op("Add", starts, counts))
    return graph.op("Slice", x, starts, ends)


@emits("ReverseV2")
def reverse(graph: GraphBuilder, x: ir.Value, axis: Any) -> ir.Value:
    axes = setting(axis, "axis")
    return graph.op("Slice", x, [-1] * len(axes), [-END] * len(axes), axes, [-1] * len(axes)) if axes else x


@emits("Unpack")
def unstack(graph: GraphBuilder, x: ir.Value, *, num: int, axis: int) -> list[ir.Value]:
    return [graph.op("Squeeze", part, [axis]) for part in split(graph, axis, x, num_split=num)]


@emits("Split")
def split(graph: GraphBuilder, axis: Any, x: ir.Value, *, num_split: int) -> list[ir.Value]:
    return list(graph.multi_op("Split", num_split, x, axis=setting(axis, "axis"))) if num_split > 1 else [x] * num_split


@emits("SplitV")
def split_unevenly(graph: GraphBuilder, x: ir.Value, lengths: Any, axis: Any, *, num_split: int) -> list[ir.Value]:
    """One length may be -1, which means what the others leave."""
    axis = setting(axis, "axis")
    size, known = None if x.shape is None else dims(x)[axis], setting(lengths, "size") if is_known(lengths) else None
    if known is not None and (size is not None or -1 not in known):
        lengths = [(size or 0) - sum(known) - 1 if length == -1 else length for length in known]
    else:
        given, whole = int64(graph, lengths), graph.op("Gather", graph.op("Shape", x), axis)
        rest = graph.op("Sub", whole, graph.op("ReduceSum", graph.op("Max", given, 0)))
        lengths = graph.op("Where", graph.op("Less", given, 0), rest, given)
    return list(graph.multi_op("Split", num_split, x, lengths, axis=axis))
