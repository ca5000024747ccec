"""Converts convolutions in one to three dimensions. Keras's kernels are (*window, inputs, outputs)."""

from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters import UnsupportedError, images
from vaikit.frontends.keras.call import LayerCall, handles
from vaikit.frontends.keras.layers.activations import activate
from vaikit.frontends.keras.layers.windows import data_format, spatial_rank, window_attributes
from vaikit.ir.builder import dims


def _geometry(call: LayerCall) -> tuple[list[int], list[int], list[int], list[int]]:
    """Returns the window, strides, dilations, and the extents of the dilated window."""
    count = spatial_rank(call)
    window, strides = call.sizes("kernel_size", count), call.sizes("strides", count, 1)
    dilations = call.sizes("dilation_rate", count, 1)
    return window, strides, dilations, [(size - 1) * gap + 1 for size, gap in zip(window, dilations, strict=True)]


def _bias(call: LayerCall, channels: int) -> list[ir.Value]:
    bias = call.bias(channels)
    return [] if bias is None else [call.graph.constant(bias, "bias")]


def _convolve(call: LayerCall, kernel: np.ndarray, bias: list[ir.Value], groups: int | None = None) -> ir.Value:
    """With no `groups`, the convolution is depthwise."""
    x, (_, strides, dilations, extents) = call.input, _geometry(call)
    attributes = window_attributes(call, x, extents, strides)
    channels = dims(x)[1 if call.channels_first else -1]
    if channels not in (None, kernel.shape[-2] * (groups or 1)) or kernel.shape[-1] % (groups or 1):
        raise ValueError(f"its kernel {kernel.shape} does not fit {channels} channels in {groups or channels} groups")
    return images.convolution(call.graph, x, kernel, *bias, depthwise=not groups, dilations=dilations, **attributes)


def _depthwise_kernel(call: LayerCall) -> tuple[np.ndarray, int]:
    """Returns the kernel and the number of channels that it makes."""
    call.choice("groups", (1,), 1)
    kernel = call.weight(*_geometry(call)[0], None, call.option("depth_multiplier", 1))
    return kernel, kernel.shape[-2] * kernel.shape[-1]


@handles("Conv1D", "Conv2D", "Conv3D")
def convolution(call: LayerCall) -> ir.Value:
    filters = call.option("filters")
    kernel = call.weight(*_geometry(call)[0], None, filters)
    return activate(call, _convolve(call, kernel, _bias(call, filters), call.sizes("groups", 1, 1)[0]))


@handles("DepthwiseConv1D", "DepthwiseConv2D")
def depthwise(call: LayerCall) -> ir.Value:
    kernel, channels = _depthwise_kernel(call)
    return activate(call, _convolve(call, kernel, _bias(call, channels)))


@handles("SeparableConv1D", "SeparableConv2D")
def separable(call: LayerCall) -> ir.Value:
    kernel, channels = _depthwise_kernel(call)
    y, filters, point = _convolve(call, kernel, []), call.option("filters"), [1] * spatial_rank(call)
    weights = [call.weight(*point, channels, filters), *_bias(call, filters)]
    attributes: dict[str, Any] = {"strides": point, "padding": "VALID", "data_format": data_format(call, y)}
    return activate(call, images.convolution(call.graph, y, *weights, **attributes))


@handles("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose")
def transposed(call: LayerCall) -> ir.Value:
    window, strides, dilations, extents = _geometry(call)
    call.choice("groups", (1,), 1)
    same = call.choice("padding", ("valid", "same")) == "same"
    extras = call.option("output_padding", None)
    extras = extras if isinstance(extras, list) else [extras] * len(window)
    crops = np.array([_crop(same, *axis) for axis in zip(extents, strides, extras, strict=True)]).T
    x, filters = call.input, call.option("filters")
    axes = images.ImageAxes(call.graph, data_format(call, x), strides=strides, dilations=dilations, padding="VALID")
    weights, _ = images.onnx_kernel(call.graph, call.weight(*window, filters, dims(x)[axes.order[1]]), depthwise=False)
    return activate(call, images.spread(axes, x, weights, *_bias(call, filters), crops=crops))


def _crop(same: bool, extent: int, stride: int, output_padding: int | None) -> tuple[int, int]:
    """Returns what TensorFlow takes off each end of the full result. A negative end is added instead."""
    if output_padding is None:
        total = extent - stride if same else min(extent - stride, 0)
    else:
        total = (extent // 2 * 2 if same else 0) - output_padding
    if -total >= stride:
        raise UnsupportedError("its output_padding is not below its stride")
    before = max(total, 0) // 2
    return before, total - before
