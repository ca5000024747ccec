"""Converts the operations that move values: reshaping, slicing, joining and padding."""

from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters import UnsupportedError, emit
from vaikit.frontends.emitters.registry import is_known, scalar_like, setting
from vaikit.frontends.emitters.slicing import SLICE_MASKS, slice_items, subscript
from vaikit.frontends.keras.call import LayerCall
from vaikit.frontends.keras.layers.merging import common_type
from vaikit.frontends.keras.layers.operations import axes_of, operand, operation, tensor
from vaikit.frontends.keras.layers.reshaping import resize
from vaikit.frontends.keras.network import Dialect, leaves, subscript_items
from vaikit.ir.builder import FLOAT, INT64, Size, dims, rank

# On the result of tf.shape: the sizes that are known even though others are not.
_KNOWN_SIZES = "keras.sizes"


def _size(call: LayerCall, item: Any) -> Size:
    if not is_known(item):
        return call.graph.op("Reshape", call.graph.cast(item, INT64), [1])
    return int(setting(item, "size"))


def _sizes(call: LayerCall, given: Any) -> list[Size]:
    if not is_known(given):
        known = given.meta.get(_KNOWN_SIZES) or [None] * (dims(given)[0] or 0)
        return [size or _size(call, call.graph.op("Gather", given, index)) for index, size in enumerate(known)]
    return [_size(call, item) for item in (given if isinstance(given, list) else leaves(setting(given, "size")))]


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
    return emit(call.graph, "Transpose", x, call.argument(1, "axes", "perm", default=None) or [*range(rank(x))][::-1])


@operation("ops.Swapaxes tf.linalg.matrix_transpose")
def swap_axes(call: LayerCall) -> ir.Value:
    x = operand(call)
    order, first, second = list(range(rank(x))), call.option("axis1", -2), call.option("axis2", -1)
    order[first], order[second] = order[second], order[first]
    return call.graph.transpose(x, order)


@operation("ops.ExpandDims tf.expand_dims raw.ExpandDims")
def expand_dims(call: LayerCall) -> ir.Value:
    return emit(call.graph, "ExpandDims", operand(call), call.argument(1, "axis"))


@operation("ops.Squeeze tf.squeeze tf.compat.v1.squeeze raw.Squeeze")
def squeeze(call: LayerCall) -> ir.Value:
    x = operand(call)
    axes = leaves(setting(call.argument(1, "axis", "squeeze_dims", default=[]), "axis"))
    # An unknown batch has become 1 here, but Keras built the next layers with it in place.
    axes = axes or [axis for axis, size in enumerate(dims(x)) if size == 1 and axis]
    return emit(call.graph, "Squeeze", x, squeeze_dims=axes_of(x, axes)) if axes else x


def _parts(call: LayerCall, count: int) -> list[ir.Value]:
    """A TensorFlow node takes its tensors one by one, and a function takes their list."""
    if call.layer.dialect is Dialect.TF_NODE:
        given = [call.argument(index) for index in range(count)]
    else:
        given = call.argument(0, "values", "xs", "x")
    return common_type(call, [tensor(call, part) for part in (given if isinstance(given, list) else [given])])


@operation("ops.Concatenate tf.concat raw.ConcatV2")
def concatenate(call: LayerCall) -> ir.Value:
    last = max(len(call.args) - 1, 1)
    parts = _parts(call, last)
    return emit(call.graph, "ConcatV2", *parts, *axes_of(parts[0], call.argument(last, "axis")))


@operation("ops.Stack tf.stack raw.Pack")
def stack(call: LayerCall) -> ir.Value:
    return emit(call.graph, "Pack", *_parts(call, len(call.args)), axis=call.keyword("axis", 0))


@operation("ops.Split tf.split")
def split(call: LayerCall) -> list[ir.Value]:
    """A list has the parts' lengths in TensorFlow, and the places to cut at in Keras 3."""
    x = operand(call)
    (axis,) = axes_of(x, call.argument(2, "axis", default=0))
    cuts, size = setting(call.argument(1, "indices_or_sections", "num_or_size_splits"), "size"), dims(x)[axis]
    if size is None:
        raise UnsupportedError("it splits an axis of unknown size")
    if isinstance(cuts, int):
        if not 0 < cuts <= size or size % cuts:
            raise ValueError(f"{size} values do not make {cuts} equal parts")
        cuts = [size // cuts] * cuts
    elif call.keras3:
        cuts = np.diff([0, *cuts, size]).tolist()
    return emit(call.graph, "SplitV", x, cuts, axis, num_split=len(cuts))


@operation("ops.Unstack tf.unstack")
def unstack(call: LayerCall) -> list[ir.Value]:
    x = operand(call)
    call.ignore("num")
    (axis,) = axes_of(x, call.keyword("axis", 0))
    if dims(x)[axis] is None:
        raise UnsupportedError("it unstacks an axis of unknown size")
    return emit(call.graph, "Unpack", x, num=dims(x)[axis], axis=axis)


@operation("ops.Tile tf.tile raw.Tile")
def tile(call: LayerCall) -> ir.Value:
    graph, x = call.graph, operand(call)
    repeats = _sizes(call, call.argument(1, "repeats", "multiples"))
    repeats = [*[1] * (rank(x) - len(repeats)), *repeats]
    if len(repeats) != rank(x):
        raise UnsupportedError("it adds axes")
    sizes = [graph.product(pair) for pair in zip(graph.sizes(x), repeats, strict=True)]
    return graph.with_sizes(emit(graph, "Tile", x, graph.vector(repeats)), sizes)


@operation("ops.BroadcastTo tf.broadcast_to")
def broadcast_to(call: LayerCall) -> ir.Value:
    graph, x = call.graph, operand(call)
    given = call.argument(1, "shape")
    sizes = _sizes(call, [size or 1 for size in given] if isinstance(given, list) else given)
    return emit(graph, "BroadcastTo", x, graph.vector(sizes))


@operation("ops.OnesLike ops.ZerosLike tf.ones_like tf.zeros_like")
def filled_like(call: LayerCall) -> ir.Value:
    x = operand(call)
    dtype = call.kwargs.get("dtype") or (call.layer.config.get("dtype") if call.keras3 else None)
    own = (x.dtype or FLOAT).numpy() if dtype is None else np.dtype("float32" if "float" in dtype else dtype)
    return call.graph.fill(call.graph.sizes(x), own.type("ones" in call.layer.kind.lower()))


@operation("ops.Pad tf.pad tf.compat.v1.pad raw.Pad")
def pad(call: LayerCall) -> ir.Value:
    x = operand(call)
    margins = np.broadcast_to(setting(call.argument(1, "pad_width", "paddings"), "paddings"), (rank(x), 2))
    mode = call.keyword("mode", "constant").lower()
    if mode not in ("constant", "reflect", "symmetric", "edge"):
        raise UnsupportedError(f"ONNX lacks {mode} padding")
    filler = setting(call.argument(2, "constant_values", default=0), "filler")
    fillers = [call.graph.constant(scalar_like(x, filler))] if filler else []
    return emit(call.graph, "Pad", x, margins, *fillers, mode=mode)


@operation("ops.Resize tf.image.resize")
def resize_images(call: LayerCall) -> ir.Value:
    for name in ("antialias", "preserve_aspect_ratio", "crop_to_aspect_ratio", "pad_to_aspect_ratio"):
        if call.keyword(name):
            raise UnsupportedError(f"it resizes with {name}")
    call.ignore("fill_mode", "fill_value")
    method = call.argument(2, "interpolation", "method", default="bilinear")
    return resize(call, operand(call), _sizes(call, call.argument(1, "size")), method)


@operation("tf.nn.depth_to_space tf.nn.space_to_depth raw.DepthToSpace raw.SpaceToDepth")
def shuffle_pixels(call: LayerCall) -> ir.Value:
    if call.keyword("data_format", "NHWC") not in ("NHWC", "TkhXQw=="):  # A node's strings are in base 64.
        raise UnsupportedError("its channels come first")
    op = "DepthToSpace" if call.layer.kind in ("tf.nn.depth_to_space", "raw.DepthToSpace") else "SpaceToDepth"
    return emit(call.graph, op, operand(call), block_size=setting(call.argument(1, "block_size"), "block_size"))


@operation("ops.GetItem tf.__operators__.getitem")
def get_item(call: LayerCall) -> ir.Value:
    x, given = operand(call), call.argument(1, "key", "slice_spec", default=None)
    return _subscript(call, x, [_subscript_item(call, item) for item in subscript_items(given)])


def _subscript(call: LayerCall, x: ir.Value, items: list[Any]) -> ir.Value:
    """Picking known sizes out of a shape gives constants, even though other sizes in it are unknown."""
    if len(items) == 1 and _KNOWN_SIZES in x.meta and all(map(is_known, leaves(items))) and items[0] not in (None, ...):
        known = x.meta[_KNOWN_SIZES][items[0]]
        if None not in leaves(known):
            return call.graph.cast(call.graph.constant(known), x.dtype or INT64)
    return subscript(call.graph, x, items)


def _subscript_item(call: LayerCall, item: Any) -> Any:
    if isinstance(item, slice):
        start, stop = (None if bound is None else _size(call, bound) for bound in (item.start, item.stop))
        return slice(start, stop, setting(item.step, "step"))
    if isinstance(item := setting(item, "index"), list):
        raise UnsupportedError("it is indexed by an array")
    return item


@operation("raw.StridedSlice")
def strided_slice(call: LayerCall) -> ir.Value:
    x, bounds = operand(call), [_sizes(call, call.argument(position)) for position in (1, 2, 3)]
    masks = {name: call.keyword(name, 0) for name in SLICE_MASKS}
    return _subscript(call, x, slice_items(call.graph, *bounds, **masks))
