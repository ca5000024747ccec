"""Layers that reshape, pad, crop or resize."""

from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.keras.builder import FLOAT, Builder, dims, rank
from vaikit.frontends.keras.call import LayerCall, UnsupportedError, handles
from vaikit.frontends.keras.layers.windows import from_channels_first, spatial_rank, to_channels_first

END = 2**63 - 1

# TensorFlow's resizing, which puts pixel centres at half-integers.
INTERPOLATIONS: dict[str, dict[str, Any]] = {
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
}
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
    """What a layer adds or removes before and after each spatial axis, and those axes."""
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
    x, axes = call.input, [-2, -1] if call.channels_first else [-3, -2]
    wanted = np.array([call.option("height"), call.option("width")])
    spare = np.array([dims(x)[axis] or 0 for axis in axes]) - wanted
    if (spare < 0).any():
        raise UnsupportedError("its input is smaller than the crop, or of unknown size")
    return call.graph.op("Slice", x, spare // 2, spare // 2 + wanted, axes)


@handles("UpSampling1D", "UpSampling2D", "UpSampling3D")
def upsampling(call: LayerCall) -> ir.Value:
    scales = np.array([1, 1, *call.sizes("size", spatial_rank(call))], np.float32)
    method = call.choice("interpolation", tuple(INTERPOLATIONS), "nearest")
    attributes = _REPEAT if method == "nearest" else INTERPOLATIONS[method]
    y = call.graph.op("Resize", to_channels_first(call, call.input), None, scales, **attributes)
    return from_channels_first(call, y)


def resize(graph: Builder, x: ir.Value, size: list[Any], method: str, channels_first: bool = False) -> ir.Value:
    if method not in INTERPOLATIONS or rank(x) != 4:
        raise UnsupportedError(f"it resizes a tensor of rank {rank(x)} by the method {method!r}")
    x = graph.cast(x if channels_first else graph.move_axis(x, -1, 1), FLOAT)
    sizes = [*graph.sizes(x)[:2], *size]
    y = graph.with_sizes(graph.op("Resize", x, None, None, graph.vector(sizes), **INTERPOLATIONS[method]), sizes)
    return y if channels_first else graph.move_axis(y, 1, -1)


@handles("Resizing")
def resizing(call: LayerCall) -> ir.Value:
    for name in ("crop_to_aspect_ratio", "pad_to_aspect_ratio", "antialias"):
        call.choice(name, (False,), False)
    call.ignore("fill_mode", "fill_value")
    size = [*call.sizes("height", 1), *call.sizes("width", 1)]
    return resize(call.graph, call.raw_input, size, call.option("interpolation"), call.channels_first)
