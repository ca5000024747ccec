"""Converts the layers that reshape, pad, crop or resize."""

from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters import UnsupportedError, images
from vaikit.frontends.emitters.resizing import INTERPOLATIONS
from vaikit.frontends.emitters.resizing import resize as resize_image
from vaikit.frontends.emitters.slicing import END
from vaikit.frontends.keras.call import LayerCall, handles
from vaikit.frontends.keras.layers.windows import data_format, spatial_rank
from vaikit.ir.builder import FLOAT, dims, rank

_REPEAT = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}


@handles("Flatten")
def flatten(call: LayerCall) -> ir.Value:
    x = call.raw_input
    if call.channels_first and rank(x) > 2:
        x = call.graph.move_axis(x, 1, -1)
    return x if rank(x) == 2 else call.graph.op("Flatten", x, axis=1)


@handles("Reshape")
def reshape(call: LayerCall) -> ir.Value:
    x = call.raw_input
    return call.graph.reshape(x, [call.graph.sizes(x)[0], *map(int, call.option("target_shape"))])


@handles("Permute")
def permute(call: LayerCall) -> ir.Value:
    return call.graph.transpose(call.raw_input, [0, *call.option("dims")])


@handles("RepeatVector")
def repeat_vector(call: LayerCall) -> ir.Value:
    return call.graph.op("Tile", call.graph.op("Unsqueeze", call.raw_input, [1]), [1, *call.sizes("n", 1), 1])


def _margins(call: LayerCall, name: str) -> tuple[np.ndarray, list[int]]:
    """Returns what a layer adds or removes before and after each spatial axis, and those axes."""
    count = spatial_rank(call)
    margins = np.broadcast_to(np.array(call.option(name), np.int64), (count, 2))
    if (margins < 0).any() or rank(call.raw_input) != count + 2:
        raise ValueError(f"{name}={margins.tolist()} does not fit an input of shape {call.raw_input.shape}")
    return margins, [axis + (2 if call.channels_first else 1) for axis in range(count)]


@handles("ZeroPadding1D", "ZeroPadding2D", "ZeroPadding3D")
def zero_padding(call: LayerCall) -> ir.Value:
    margins, axes = _margins(call, "padding")
    pads = np.zeros((2, rank(call.raw_input)), np.int64)
    pads[:, axes] = margins.T
    return call.graph.op("Pad", call.raw_input, pads.ravel())


@handles("Cropping1D", "Cropping2D", "Cropping3D")
def cropping(call: LayerCall) -> ir.Value:
    margins, axes = _margins(call, "cropping")
    return call.graph.op("Slice", call.raw_input, margins[:, 0], [-after or END for after in margins[:, 1]], axes)


@handles("CenterCrop")
def center_crop(call: LayerCall) -> ir.Value:
    graph, x, axes = call.graph, call.input, [-2, -1] if call.channels_first else [-3, -2]
    wanted = np.array([call.option("height"), call.option("width")])
    spare = np.array([dims(x)[axis] or 0 for axis in axes]) - wanted
    if (spare >= 0).all():
        return graph.op("Slice", x, spare // 2, spare // 2 + wanted, axes)
    # From an image that is too small, Keras cuts the largest box of the wanted proportions, and enlarges that. In
    # any other image that box is at least the crop, so one formula serves all sizes.
    return resize(call, _crop_to_proportions(call, x, wanted, at_most=True), wanted.tolist(), "bilinear")


def _crop_to_proportions(call: LayerCall, x: ir.Value, wanted: np.ndarray, at_most: bool = False) -> ir.Value:
    """Cuts out the largest central box that has the proportions of `wanted` and, if asked, no more than its size."""
    graph, axes = call.graph, [rank(x) - back for back in ((2, 1) if call.channels_first else (3, 2))]
    height, width = (graph.sizes(x)[axis] for axis in axes)
    sizes, turned = graph.vector([height, width]), graph.vector([width, height])
    box = graph.op("Max", graph.op("Min", sizes, graph.op("Div", graph.op("Mul", turned, wanted), wanted[::-1])), 1)
    box = graph.op("Min", box, wanted) if at_most else box
    start = graph.op("Div", graph.op("Sub", sizes, box), 2)
    cropped = graph.op("Slice", x, start, graph.op("Add", start, box), axes)
    if start.const_value is None:
        cropped.shape = ir.Shape([None if axis in axes else size for axis, size in enumerate(dims(x))])
    return cropped


@handles("UpSampling1D", "UpSampling2D", "UpSampling3D")
def upsampling(call: LayerCall) -> ir.Value:
    scales = np.array([1, 1, *call.sizes("size", spatial_rank(call))], np.float32)
    method = call.choice("interpolation", tuple(INTERPOLATIONS), "nearest")
    attributes = _REPEAT if method == "nearest" else INTERPOLATIONS[method]
    x = call.raw_input
    axes = images.ImageAxes(call.graph, data_format(call, x))
    if method == "bicubic":
        pairs = zip(axes.spatial(call.graph.sizes(x)), call.sizes("size", 2), strict=True)
        return resize(call, x, [call.graph.product(pair) for pair in pairs], method)
    y = axes.from_onnx(call.graph.op("Resize", axes.to_onnx(call.input), None, scales, **attributes))
    return _rounded(call, y, method, x.dtype)


def resize(call: LayerCall, x: ir.Value, size: list[Any], method: str) -> ir.Value:
    if method not in INTERPOLATIONS or rank(x) != 4:
        raise UnsupportedError(f"it resizes a tensor of rank {rank(x)} by the method {method!r}")
    y = resize_image(call.graph, x, size, method=method, data_format="NCHW" if call.channels_first else "NHWC")
    return _rounded(call, y, method, x.dtype)


def _rounded(call: LayerCall, y: ir.Value, method: str, dtype: ir.DataType | None) -> ir.Value:
    """Keras 3 rounds an interpolated image of integers back to its type. Keras 2 leaves it in float."""
    graph = call.graph
    if method == "nearest":
        return graph.cast_back(y, dtype)
    if not call.keras3 or dtype is None or not dtype.is_integer():
        return y
    return graph.cast(graph.op("Clip", graph.op("Round", y), float(dtype.min), float(dtype.max)), dtype)


@handles("Resizing")
def resizing(call: LayerCall) -> ir.Value:
    for name in ("pad_to_aspect_ratio", "antialias"):
        call.choice(name, (False,), False)
    call.ignore("fill_mode", "fill_value")
    size = [*call.sizes("height", 1), *call.sizes("width", 1)]
    x = call.raw_input
    x = _crop_to_proportions(call, x, np.array(size)) if call.option("crop_to_aspect_ratio", False) else x
    y = resize(call, x, size, call.option("interpolation"))
    return y if call.keras3 else call.graph.cast(y, FLOAT)
