"""Operators that measure, rearrange, pick or repeat elements."""

from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from vaikit.frontends.tensorflow.translations.site import FAR, Site, translates
from vaikit.frontends.tensorflow.values import UnsupportedError

_SCATTERS = {"TensorScatterUpdate": "none", "TensorScatterAdd": "add"}


def _result_sizes(site: Site, index: int) -> Any:
    """The result's shape: as inferred, or else from the input that holds it."""
    shape = site.operation.outputs[0].shape
    if shape.is_fully_defined():
        return shape.as_list()
    sizes = site.int64(index)
    return site.op("Reshape", sizes, [-1]) if site.operation.inputs[index].shape.rank != 1 else sizes


@translates("Shape", "Size")
def measure(site: Site) -> ir.Value:
    return site.from_int64(site.op(site.operation.type, site.inputs[0]))


@translates("Rank")
def rank(site: Site) -> ir.Value:
    return site.from_int64(site.op("Size", site.op("Shape", site.inputs[0])))


@translates("Reshape")
def reshape(site: Site) -> ir.Value:
    sizes = _result_sizes(site, 1)
    may_hold_zero = 0 in sizes if isinstance(sizes, list) else site.known(1) is None or 0 in np.ravel(site.setting(1))
    return site.op("Reshape", site.inputs[0], sizes, **({"allowzero": 1} if may_hold_zero else {}))


@translates("Squeeze")
def squeeze(site: Site) -> ir.Value:
    axes = site.attribute("squeeze_dims")
    if not axes and site.operation.inputs[0].shape.is_fully_defined():
        axes = [axis for axis, size in enumerate(site.dims()) if size == 1]
        return site.op("Squeeze", site.inputs[0], axes) if axes else site.inputs[0]
    return site.op("Squeeze", site.inputs[0], *([axes] if axes else []))


@translates("ExpandDims")
def expand_dims(site: Site) -> ir.Value:
    return site.op("Unsqueeze", site.inputs[0], np.ravel(site.setting(1)).tolist())


@translates("Transpose", "ConjugateTranspose")
def transpose(site: Site) -> ir.Value:
    order = site.setting(1)
    return site.transposed(site.inputs[0], [axis % len(order) for axis in order])


@translates("ConcatV2")
def concat(site: Site) -> ir.Value:
    # TensorFlow takes an empty part of any rank.
    parts = [part for part, x in zip(site.inputs[:-1], site.operation.inputs, strict=False) if x.shape != [0]]
    return site.op("Concat", *(parts or site.inputs[:1]), axis=site.setting(len(site.inputs) - 1))


@translates("Pack")
def pack(site: Site) -> ir.Value:
    axis = site.attribute("axis")
    parts = [site.op("Unsqueeze", part, [axis]) for part in site.inputs]
    return site.op("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]


@translates("Unpack")
def unpack(site: Site) -> list[ir.Value]:
    axis, count = site.attribute("axis"), site.attribute("num")
    parts = site.ops(count, "Split", site.inputs[0], axis=axis) if count > 1 else site.inputs[:count]
    return [site.op("Squeeze", part, [axis]) for part in parts]


@translates("Split")
def split(site: Site) -> list[ir.Value]:
    count = site.attribute("num_split")
    return site.ops(count, "Split", site.inputs[1], axis=site.setting(0)) if count > 1 else [site.inputs[1]]


@translates("SplitV")
def split_unevenly(site: Site) -> list[ir.Value]:
    axis = site.setting(2)
    sizes: Any = [None if result.shape.rank is None else result.shape[axis] for result in site.operation.outputs]
    if None in sizes:
        given = site.int64(1)
        length = site.op("Gather", site.op("Shape", site.inputs[0]), axis)
        rest = site.op("Sub", length, site.op("ReduceSum", site.op("Max", given, 0)))
        sizes = site.op("Where", site.op("Less", given, 0), rest, given)
    return site.ops(site.attribute("num_split"), "Split", site.inputs[0], sizes, axis=axis)


@translates("Slice")
def slice_by_size(site: Site) -> ir.Value:
    starts, sizes = site.known(1), site.known(2)
    if starts is not None and sizes is not None:
        return site.op("Slice", site.inputs[0], site.int64(1), np.where(sizes < 0, FAR, (starts + sizes).astype(int)))
    first, counts = site.int64(1), site.int64(2)
    ends = site.op("Where", site.op("Less", counts, 0), FAR, site.op("Add", first, counts))
    return site.op("Slice", site.inputs[0], first, ends)


@translates("StridedSlice")
def strided_slice(site: Site) -> ir.Value:
    """Axes after an ellipsis count from the end, so the input's rank is not needed."""
    steps = site.setting(3)

    def flags(mask: str) -> np.ndarray:
        return (site.attribute(f"{mask}_mask") >> np.arange(len(steps))) & 1 == 1

    dots = flags("ellipsis")
    added = flags("new_axis") & ~dots
    removed = flags("shrink_axis") & ~dots & ~added
    from_start, to_end = flags("begin") & ~removed, flags("end") & ~removed

    def axes(present: np.ndarray) -> np.ndarray:
        """Each item's axis, in a tensor that has an axis for the items that are `present`."""
        counts = np.cumsum(present & ~dots)
        return counts - 1 - np.where(np.cumsum(dots) > 0, counts[-1:], 0)

    strides = np.where(removed, 1, steps).astype(np.int64)
    cuts = np.flatnonzero(~dots & ~added & ~(from_start & to_end & (strides == 1)))
    x = site.inputs[0]
    if len(cuts):
        # The ends are never the extremes of int64, which onnxruntime treats specially when it steps backwards.
        far = np.where(strides > 0, FAR - 1, 1 - FAR)
        begin, end = site.known(1), site.known(2)
        if begin is not None and end is not None:
            starts: Any = np.where(from_start, np.where(strides > 0, 0, -1), begin.astype(np.int64))
            ends: Any = np.where(removed, starts + 1, end)
            starts, ends = starts[cuts], np.where(to_end | (removed & (starts == -1)), far, ends)[cuts]
        else:
            starts = site.op("Where", from_start, np.where(strides > 0, 0, -1), site.int64(1))
            ends = site.op("Where", to_end, far, site.int64(2))
            if removed.any():
                after = site.op("Where", site.op("Equal", starts, -1), far, site.op("Add", starts, 1))
                ends = site.op("Where", removed, after, ends)
            starts, ends = site.op("Gather", starts, cuts), site.op("Gather", ends, cuts)
        x = site.op("Slice", x, starts, ends, axes(~added)[cuts], strides[cuts])
    if removed.any():
        x = site.op("Squeeze", x, axes(~added)[removed])
    return site.op("Unsqueeze", x, axes(~removed)[added]) if added.any() else x


@translates("ReverseV2")
def reverse(site: Site) -> ir.Value:
    axes = site.setting(1)
    if not axes:
        return site.inputs[0]
    return site.op("Slice", site.inputs[0], [-1] * len(axes), [1 - FAR] * len(axes), axes, [-1] * len(axes))


@translates("Tile")
def tile(site: Site) -> ir.Value:
    return site.op("Tile", site.inputs[0], site.int64(1))


@translates("BroadcastTo")
def broadcast(site: Site) -> ir.Value:
    return site.op("Expand", site.inputs[0], _result_sizes(site, 1))


@translates("Fill")
def fill(site: Site) -> ir.Value:
    sizes, value = _result_sizes(site, 0), site.known(1)
    if value is None:
        return site.op("Expand", site.inputs[1], sizes)
    return site.op("ConstantOfShape", sizes, value=ir.tensor(value.reshape(1)))


@translates("Range")
def count_up(site: Site) -> ir.Value:
    return site.narrow(site.op("Range", *(site.op("Reshape", site.wide(index), []) for index in range(3))))


@translates("Pad", "PadV2", "MirrorPad")
def pad(site: Site) -> ir.Value:
    known, mode = site.known(1), site.attribute("mode")
    if known is not None and not known.any():
        return site.inputs[0]
    if mode == "SYMMETRIC":
        return _pad_symmetrically(site)
    if known is None:
        pads: Any = site.op("Reshape", site.transposed(site.int64(1), [1, 0]), [-1])
    else:
        pads = known.T.ravel().tolist()
    value = [site.wide(2)] if len(site.inputs) > 2 else []
    return site.narrow(site.op("Pad", site.wide(), pads, *value, mode="reflect" if mode else "constant"))


def _pad_symmetrically(site: Site) -> ir.Value:
    x = site.inputs[0]
    for axis, (before, after) in enumerate(site.setting(1)):
        head = [site.op("Slice", x, [before - 1], [1 - FAR], [axis], [-1])] if before else []
        tail = [site.op("Slice", x, [-1], [-1 - after], [axis], [-1])] if after else []
        x = site.op("Concat", *head, x, *tail, axis=axis) if head or tail else x
    return x


@translates("GatherV2")
def gather(site: Site) -> ir.Value:
    axis, batch = site.setting(2), site.attribute("batch_dims")
    if batch == 0:
        return site.op("Gather", site.inputs[0], site.int64(1), axis=axis)
    rank, index_rank = len(site.dims(0)), len(site.dims(1))
    axis, batch = axis % rank, batch + index_rank if batch < 0 else batch
    leading, between = list(range(batch)), list(range(batch, axis))
    table = site.transposed(site.inputs[0], [*leading, axis, *between, *range(axis + 1, rank)])
    found = site.op("GatherND", table, site.op("Unsqueeze", site.int64(1), [-1]), batch_dims=batch)
    rest = index_rank + len(between)
    order = [*leading, *range(index_rank, rest), *range(batch, index_rank), *range(rest, rest + rank - axis - 1)]
    return site.transposed(found, order)


@translates("GatherNd")
def gather_points(site: Site) -> ir.Value:
    return site.op("GatherND", site.inputs[0], site.int64(1))


@translates(*_SCATTERS)
def scatter(site: Site) -> ir.Value:
    reduction = _SCATTERS[site.operation.type]
    return site.narrow(site.op("ScatterND", site.wide(0), site.int64(1), site.wide(2), reduction=reduction))


@translates("Where")
def coordinates(site: Site) -> ir.Value:
    if not site.dims():
        raise UnsupportedError("it is applied to a scalar; give that an axis")
    return site.transposed(site.op("NonZero", site.cast(site.inputs[0], tf.bool)), [1, 0])
