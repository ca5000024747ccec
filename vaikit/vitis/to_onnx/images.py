"""Translates XIR's convolutions, pools and resampling operators to standard ONNX."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.ir.ops import AveragePool
from vaikit.vitis.to_onnx.call import OnnxCall
from vaikit.xmodel import conventions
from vaikit.xmodel.conventions import UnsupportedFormError

_LARGEST_WINDOW = 2**16


def _sizes(call: OnnxCall, name: str, *, default: int, count: int) -> list[int]:
    """Returns an attribute with `count` numbers for each axis of the image, width first."""
    length = count * (len(call.source_shape) - 2)
    sizes = list(call.op.get(name) or [default] * length)
    if len(sizes) != length or not all(default <= abs(size) <= _LARGEST_WINDOW for size in sizes):
        raise UnsupportedFormError(f"its {name} is {sizes}")
    return sizes


def _per_axis(call: OnnxCall, name: str) -> list[int]:
    return _sizes(call, name, default=1, count=1)[::-1]


def _declared_pads(call: OnnxCall) -> tuple[list[int], list[int]]:
    pads = _sizes(call, "pad", default=0, count=2)
    return pads[-2::-2], pads[::-2]


def _window_pads(call: OnnxCall, extents: Sequence[int]) -> list[int]:
    """Returns ONNX pads that give the declared size, whatever the `pad_mode`."""
    before, after = _declared_pads(call)
    for axis, (extent, stride) in enumerate(zip(extents, _per_axis(call, "stride"), strict=True)):
        reach = (call.shape[1 + axis] - 1) * stride + extent
        missing = max(reach - call.source_shape[1 + axis] - before[axis] - after[axis], 0)
        leading = missing // 2 if call.op.get("pad_mode") == "SAME" else 0
        before[axis] += leading
        after[axis] += missing - leading
    return before + after


def _extents(call: OnnxCall, weights: np.ndarray) -> list[int]:
    return [(taps - 1) * step + 1 for taps, step in zip(weights.shape[1:-1], _per_axis(call, "dilation"), strict=True)]


def _convolve(call: OnnxCall, op_type: str, kernel: np.ndarray, **attributes: Any) -> ir.Value:
    bias = call.weights("bias")
    bias = None if bias is None else bias.reshape(call.shape[-1])
    steps = {"strides": _per_axis(call, "stride"), "dilations": _per_axis(call, "dilation")}
    return call.channels_first(op_type, kernel, bias, **steps, **attributes)


def _convolution(call: OnnxCall) -> ir.Value:
    weights = call.required_weights("weights")
    if "depthwise" in call.op.type:
        kernel = np.moveaxis(weights, -1, 0).reshape(-1, 1, *weights.shape[1:-1])
    else:
        kernel = np.moveaxis(weights, -1, 1)
    pads = _window_pads(call, _extents(call, weights))
    return _convolve(call, "Conv", kernel, pads=pads, group=call.source_shape[-1] // kernel.shape[1])


def _transposed_convolution(call: OnnxCall) -> ir.Value:
    weights, strides = call.required_weights("weights"), _per_axis(call, "stride")
    before, _ = _declared_pads(call)
    after = []
    for axis, extent in enumerate(_extents(call, weights)):
        if call.op.get("pad_mode") == "SAME":
            before[axis] = max(extent - strides[axis], 0) // 2
        after.append((call.source_shape[1 + axis] - 1) * strides[axis] + extent - before[axis] - call.shape[1 + axis])
    # A negative crop lengthens the result, which ONNX says with another attribute.
    crops, beyond = before + [max(crop, 0) for crop in after], [max(-crop, 0) for crop in after]
    if any(extra >= stride for extra, stride in zip(beyond, strides, strict=True)):
        raise UnsupportedFormError("its result is a whole stride larger than its taps reach")
    kernel = np.moveaxis(conventions.flipped(weights), -1, 0)
    groups = call.source_shape[-1] if "depthwise" in call.op.type else 1
    return _convolve(call, "ConvTranspose", kernel, pads=crops, output_padding=beyond, group=groups)


def _pool(call: OnnxCall) -> ir.Value:
    op = call.op
    kernel = list(call.source_shape[1:-1]) if op.get("global") else _per_axis(call, "kernel")
    pads = _window_pads(call, kernel)
    window = {"kernel_shape": kernel, "strides": _per_axis(call, "stride")}
    if op.type in ("maxpool1d", "maxpool2d") or op.get("type") == "MAX":
        return call.channels_first("MaxPool", pads=pads, **window)
    counts_pads, counts_overhang = op.get("count_include_pad", True), op.get("count_include_invalid", True)
    declared = [pad for side in _declared_pads(call) for pad in side]
    if op.get("pad_mode") == "CEIL" and pads != declared and counts_pads != counts_overhang:
        if any(declared):
            raise UnsupportedFormError("it counts its padding and the overhang of its last window differently")
        counts_pads = counts_overhang
    average = call.channels_first("AveragePool", pads=pads, count_include_pad=int(counts_pads), **window)
    if op.type != "pool-fix":
        return average
    return call.emit("Mul", average, AveragePool((kernel[0], kernel[1])).gain)


def _resize(call: OnnxCall) -> ir.Value:
    op = call.op
    if op.get("mode") not in ("NEAREST", "BILINEAR"):
        raise UnsupportedFormError(f"its mode is {op.get('mode')}")
    coordinates = "half_pixel" if op.get("half_pixel_centers") else "asymmetric"
    coordinates = "align_corners" if op.get("align_corners") else coordinates
    batch, rows, columns, channels = call.shape
    return call.channels_first(
        "Resize",
        None,
        None,
        [batch, channels, rows, columns],
        mode="nearest" if op.get("mode") == "NEAREST" else "linear",
        coordinate_transformation_mode=coordinates,
        nearest_mode="floor" if coordinates == "asymmetric" else "round_prefer_ceil",
    )


def _downsample(call: OnnxCall) -> ir.Value:
    steps = [int(scale) for scale in conventions.pair(call.op, "scale")]
    return call.emit("Slice", call.source, [0, 0], call.source_shape[1:3], [1, 2], steps)


def _tile(call: OnnxCall) -> ir.Value:
    block = call.op.get("stride") or call.op.get("block_size")
    return call.channels_first("DepthToSpace" if call.op.get("reverse") else "SpaceToDepth", blocksize=block)


def _pixel_shuffle(call: OnnxCall) -> ir.Value:
    block = call.op.get("scale")
    if call.op.get("upscale"):
        return call.channels_first("DepthToSpace", blocksize=block, mode="CRD")
    return _shuffled(call, call.channels_first("SpaceToDepth", blocksize=block), block**2)


def _shuffled(call: OnnxCall, image: ir.Value, groups: int) -> ir.Value:
    order = np.arange(call.shape[-1], dtype=np.int64).reshape(groups, -1).T.ravel()
    return call.emit("Gather", image, order, axis=len(call.shape) - 1)


def _instance_norm(call: OnnxCall) -> ir.Value:
    ones, scale, bias = np.ones(call.shape[-1], np.float32), call.weights("weights"), call.weights("bias")
    scale, bias = ones if scale is None else scale, 0 * ones if bias is None else bias
    return call.channels_first("InstanceNormalization", scale, bias, epsilon=call.op.get("eps"))


# By operator type, less its "-fix".
IMAGE_TRANSLATORS: dict[str, Callable[[OnnxCall], ir.Value]] = {
    **dict.fromkeys(("conv1d", "conv2d", "depthwise-conv1d", "depthwise-conv2d"), _convolution),
    **dict.fromkeys(("transposed-conv2d", "transposed-depthwise-conv2d"), _transposed_convolution),
    **dict.fromkeys(("maxpool1d", "maxpool2d", "avgpool2d", "pool"), _pool),
    **dict.fromkeys(("resize", "upsample"), _resize),
    **dict.fromkeys(("gstiling", "tile", "space_to_depth"), _tile),
    "downsample": _downsample,
    "pixel-shuffle": _pixel_shuffle,
    "channel-shuffle": lambda call: _shuffled(call, call.source, call.op.get("group")),
    "instancenorm": _instance_norm,
}
