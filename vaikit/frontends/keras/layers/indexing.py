"""Operations that move values: reshaping, slicing, joining and padding."""

from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.keras.builder import FLOAT, INT64, Size, axis_index, dims, rank
from vaikit.frontends.keras.call import LayerCall, UnsupportedError
from vaikit.frontends.keras.layers.merging import common_type
from vaikit.frontends.keras.layers.operations import axes_of, literal, operand, operation, tensor
from vaikit.frontends.keras.layers.reshaping import END, resize
from vaikit.frontends.keras.network import Dialect, leaves

# On the result of tf.shape: the sizes that are known even though others are not.
_KNOWN_SIZES = "keras.sizes"


def _size(call: LayerCall, item: Any) -> Size:
    if isinstance(item, ir.Value) and item.const_value is None:
        return call.graph.op("Reshape", call.graph.cast(item, INT64), [1])
    return int(literal(item))


def _sizes(call: LayerCall, given: Any) -> list[Size]:
    if isinstance(given, ir.Value) and given.const_value is None:
        known = given.meta.get(_KNOWN_SIZES) or [None] * (dims(given)[0] or 0)
        return [size or _size(call, call.graph.op("Gather", given, index)) for index, size in enumerate(known)]
    return [_size(call, item) for item in (given if isinstance(given, list) else leaves(literal(given)))]


@operation("tf.shape tf.compat.v1.shape raw.Shape")
def shape(call: LayerCall) -> ir.Value:
    graph, x = call.graph, operand(call)
    dtype = ir.DataType.from_numpy(np.dtype(call.keyword("out_type", "int32")))
    y = graph.cast(graph.op("Shape", x) if None in dims(x) else graph.constant(dims(x)), dtype)
    y.meta[_KNOWN_SIZES] = dims(x)
    return y


@operation("ops.Reshape tf.reshape raw.Reshape")
def reshape(call: LayerCall) -> ir.Value:
    return call.graph.reshape(operand(call), _sizes(call, call.argument(1, "shape", "newshape")))


@operation("ops.Transpose tf.transpose tf.compat.v1.transpose raw.Transpose")
def transpose(call: LayerCall) -> ir.Value:
    x = operand(call)
    call.ignore("conjugate")
    order = literal(call.argument(1, "axes", "perm", default=None)) or range(rank(x))[::-1]
    return _reorder(call, x, [axis_index(axis, rank(x)) for axis in order])


@operation("ops.Swapaxes tf.linalg.matrix_transpose")
def swap_axes(call: LayerCall) -> ir.Value:
    x = operand(call)
    order, first, second = list(range(rank(x))), call.option("axis1", -2), call.option("axis2", -1)
    order[first], order[second] = order[second], order[first]
    return _reorder(call, x, order)


def _reorder(call: LayerCall, x: ir.Value, order: list[int]) -> ir.Value:
    call.graph.may_mix_samples |= order[0] != 0
    return call.graph.transpose(x, order)


@operation("ops.ExpandDims tf.expand_dims raw.ExpandDims")
def expand_dims(call: LayerCall) -> ir.Value:
    x, axes = operand(call), leaves(literal(call.argument(1, "axis")))
    call.graph.may_mix_samples |= x.dtype == FLOAT and any(axis in (0, -rank(x) - 1) for axis in axes)
    return call.graph.op("Unsqueeze", x, axes)


@operation("ops.Squeeze tf.squeeze tf.compat.v1.squeeze raw.Squeeze")
def squeeze(call: LayerCall) -> ir.Value:
    x = operand(call)
    axes = leaves(literal(call.argument(1, "axis", "squeeze_dims", default=[])))
    # An unknown batch has become 1 here, but Keras built the next layers with it in place.
    axes = axes or [axis for axis, size in enumerate(dims(x)) if size == 1 and axis]
    return call.graph.op("Squeeze", x, axes_of(call, x, axes)) if axes else x


def _parts(call: LayerCall, count: int) -> list[ir.Value]:
    """A TensorFlow node takes its tensors one by one, and a function takes their list."""
    if call.layer.dialect is Dialect.TF_NODE:
        given = [call.argument(index) for index in range(count)]
    else:
        given = call.argument(0, "values", "xs", "x")
    return common_type(call.graph, [tensor(call, part) for part in (given if isinstance(given, list) else [given])])


@operation("ops.Concatenate tf.concat raw.ConcatV2")
def concatenate(call: LayerCall) -> ir.Value:
    last = max(len(call.args) - 1, 1)
    parts = _parts(call, last)
    (axis,) = axes_of(call, parts[0], call.argument(last, "axis"))
    return call.graph.op("Concat", *parts, axis=axis)


@operation("ops.Stack tf.stack raw.Pack")
def stack(call: LayerCall) -> ir.Value:
    axis = call.keyword("axis", 0)
    parts = [call.graph.op("Unsqueeze", part, [axis]) for part in _parts(call, len(call.args))]
    return call.graph.op("Concat", *parts, axis=axes_of(call, parts[0], axis)[0])


@operation("ops.Split tf.split")
def split(call: LayerCall) -> list[ir.Value]:
    x = operand(call)
    (axis,) = axes_of(call, x, call.argument(2, "axis", default=0))
    cuts, size = literal(call.argument(1, "indices_or_sections", "num_or_size_splits")), dims(x)[axis]
    if size is None:
        raise UnsupportedError("it splits an axis of unknown size")
    if isinstance(cuts, int):
        if not 0 < cuts <= size or size % cuts:
            raise ValueError(f"{size} values do not make {cuts} equal parts")
        lengths = [size // cuts] * cuts
    elif call.keras3:
        lengths = np.diff([0, *cuts, size]).tolist()
    else:
        lengths = [size - sum(cuts) - 1 if length == -1 else length for length in cuts]
    return list(call.graph.multi_op("Split", len(lengths), x, lengths, axis=axis))


@operation("ops.Unstack tf.unstack")
def unstack(call: LayerCall) -> list[ir.Value]:
    graph, x = call.graph, operand(call)
    call.ignore("num")
    (axis,) = axes_of(call, x, call.keyword("axis", 0))
    count = dims(x)[axis]
    if count is None:
        raise UnsupportedError("it unstacks an axis of unknown size")
    return [graph.op("Squeeze", part, [axis]) for part in graph.multi_op("Split", count, x, [1] * count, axis=axis)]


@operation("ops.Tile tf.tile raw.Tile")
def tile(call: LayerCall) -> ir.Value:
    graph, x = call.graph, operand(call)
    repeats = _sizes(call, call.argument(1, "repeats", "multiples"))
    repeats = [*[1] * (rank(x) - len(repeats)), *repeats]
    if len(repeats) != rank(x):
        raise UnsupportedError("it adds axes")
    sizes = [graph.product(pair) for pair in zip(graph.sizes(x), repeats, strict=True)]
    return graph.with_sizes(graph.op("Tile", x, graph.vector(repeats)), sizes)


@operation("ops.BroadcastTo tf.broadcast_to")
def broadcast_to(call: LayerCall) -> ir.Value:
    graph, x = call.graph, operand(call)
    given = call.argument(1, "shape")
    sizes = _sizes(call, [size or 1 for size in given] if isinstance(given, list) else given)
    return graph.op("Expand", x, graph.vector(sizes))


@operation("ops.OnesLike ops.ZerosLike tf.ones_like tf.zeros_like")
def filled_like(call: LayerCall) -> ir.Value:
    x = operand(call)
    dtype = call.kwargs.get("dtype") or (call.layer.config.get("dtype") if call.keras3 else None)
    own = (x.dtype or FLOAT).numpy() if dtype is None else np.dtype("float32" if "float" in dtype else dtype)
    return call.graph.fill(call.graph.sizes(x), own.type("ones" in call.layer.kind.lower()))


@operation("ops.Pad tf.pad tf.compat.v1.pad raw.Pad")
def pad(call: LayerCall) -> ir.Value:
    x = operand(call)
    margins = np.broadcast_to(literal(call.argument(1, "pad_width", "paddings")), (rank(x), 2))
    mode = call.keyword("mode", "constant").lower()
    # Mirroring one value repeats the edge.
    mode = "edge" if mode == "symmetric" and margins.max() <= 1 else mode
    if mode not in ("constant", "reflect", "edge"):
        raise UnsupportedError(f"ONNX lacks {mode} padding")
    filler = literal(call.argument(2, "constant_values", default=0)) or 0
    fillers = [np.array(filler, (x.dtype or FLOAT).numpy())] if filler else []
    return call.graph.op("Pad", x, margins.T.ravel(), *fillers, mode=mode)


@operation("ops.Resize tf.image.resize")
def resize_images(call: LayerCall) -> ir.Value:
    for name in ("antialias", "preserve_aspect_ratio", "crop_to_aspect_ratio", "pad_to_aspect_ratio"):
        if call.keyword(name):
            raise UnsupportedError(f"it resizes with {name}")
    call.ignore("fill_mode", "fill_value")
    method = call.argument(2, "interpolation", "method", default="bilinear")
    return resize(call.graph, operand(call), _sizes(call, call.argument(1, "size")), method, call.channels_first)


@operation("tf.nn.depth_to_space tf.nn.space_to_depth raw.DepthToSpace raw.SpaceToDepth")
def shuffle_pixels(call: LayerCall) -> ir.Value:
    graph = call.graph
    if call.keyword("data_format", "NHWC") not in ("NHWC", "TkhXQw=="):  # A node's strings are in base 64.
        raise UnsupportedError("its channels come first")
    op_type = "DepthToSpace" if call.layer.kind.lower().endswith("space") else "SpaceToDepth"
    y = graph.op(op_type, graph.move_axis(operand(call), -1, 1), blocksize=literal(call.argument(1, "block_size")))
    return graph.move_axis(y, 1, -1)


@operation("ops.GetItem tf.__operators__.getitem")
def get_item(call: LayerCall) -> ir.Value:
    given = call.argument(1, "key", "slice_spec", default=None)
    items = given if isinstance(given, list) else [given]
    items = [slice(item["start"], item["stop"], item["step"]) if isinstance(item, dict) else item for item in items]
    return _subscript(call, operand(call), items)


@operation("raw.StridedSlice")
def strided_slice(call: LayerCall) -> ir.Value:
    starts, stops, steps = (_sizes(call, call.argument(position)) for position in (1, 2, 3))
    masks = {name: call.keyword(f"{name}_mask", 0) for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
    items: list[Any] = []
    for index, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        chosen = {name for name, bits in masks.items() if bits >> index & 1}
        if chosen & {"ellipsis", "new_axis"}:
            items.append(Ellipsis if "ellipsis" in chosen else None)
        elif "shrink_axis" in chosen:
            items.append(start)
        else:
            items.append(slice(None if "begin" in chosen else start, None if "end" in chosen else stop, step))
    return _subscript(call, operand(call), items)


def _subscript(call: LayerCall, x: ir.Value, items: list[Any]) -> ir.Value:
    """NumPy's basic indexing."""
    graph = call.graph
    if len(items) == 1 and isinstance(items[0], int | slice) and _KNOWN_SIZES in x.meta:
        known = x.meta[_KNOWN_SIZES][items[0]]
        if None not in leaves(known):
            return graph.cast(graph.constant(known), x.dtype or INT64)
    named = sum(item is not None and item is not Ellipsis for item in items)
    whole = [slice(None)] * (rank(x) - named)
    items = [part for item in items for part in (whole if item is Ellipsis else [item])]
    bounds: list[tuple[Size, Size, int, int]] = []
    dropped = []
    for axis, item in enumerate(item for item in items if item is not None):
        if isinstance(item, slice):
            step = literal(item.step) or 1
            start = (0 if step > 0 else -1) if item.start is None else _size(call, item.start)
            stop = (END if step > 0 else -END) if item.stop is None else _size(call, item.stop)
            bounds += [] if (start, stop, step) == (0, END, 1) else [(start, stop, axis, step)]
        elif isinstance(index := literal(item), int):
            bounds.append((index, index + 1 or END, axis, 1))
            dropped.append(axis)
        else:
            raise UnsupportedError("it is indexed by an array")
    added = [axis for axis, item in enumerate(i for i in items if i is None or isinstance(i, slice)) if item is None]
    if bounds:
        axes_of(call, x, [axis for _, _, axis, _ in bounds])
        sliced = graph.op("Slice", x, *(graph.vector(column) for column in zip(*bounds, strict=True)))
        if sliced.shape is None or None in dims(sliced):
            sliced.shape = ir.Shape(_sliced_shape(dims(x), bounds, dropped))
        x = sliced
    x = graph.op("Squeeze", x, dropped) if dropped else x
    return graph.op("Unsqueeze", x, added) if added else x


def _sliced_shape(sizes: list[int | None], bounds: list[tuple[Size, Size, int, int]], dropped: list[int]) -> list[Any]:
    """ONNX gives up on the whole shape as soon as one bound is computed."""
    for start, stop, axis, step in bounds:
        size = sizes[axis]
        if size is not None and isinstance(start, int) and isinstance(stop, int):
            sizes[axis] = len(range(size)[start:stop:step])
        else:
            sizes[axis] = 1 if axis in dropped else None
    return sizes
