"""Convolutions in one to three dimensions. Keras's kernels are (*window, inputs, outputs)."""

import numpy as np
import onnx_ir as ir

from vaikit.frontends.keras.builder import dims
from vaikit.frontends.keras.call import LayerCall, UnsupportedError, handles
from vaikit.frontends.keras.layers.activations import activate
from vaikit.frontends.keras.layers.windows import from_channels_first, padding, spatial_rank, to_channels_first


def _geometry(call: LayerCall) -> tuple[list[int], list[int], list[int], list[int]]:
    """The window, strides, dilations, and the extents of the dilated window."""
    count = spatial_rank(call)
    window, strides = call.sizes("kernel_size", count), call.sizes("strides", count, 1)
    dilations = call.sizes("dilation_rate", count, 1)
    return window, strides, dilations, [(size - 1) * gap + 1 for size, gap in zip(window, dilations, strict=True)]


def _constants(call: LayerCall, kernel: np.ndarray, bias: np.ndarray | None) -> list[ir.Value]:
    """ONNX wants the window last, and the two channel axes swapped."""
    constants = [call.graph.constant(np.moveaxis(kernel, (-1, -2), (0, 1)), "kernel")]
    return constants if bias is None else [*constants, call.graph.constant(bias, "bias")]


def _convolve(call: LayerCall, x: ir.Value, kernel: np.ndarray, bias: np.ndarray | None, groups: int) -> ir.Value:
    window, strides, dilations, extents = _geometry(call)
    if dims(x)[1] not in (None, kernel.shape[-2] * groups) or kernel.shape[-1] % groups:
        raise ValueError(f"its kernel {kernel.shape} does not fit {dims(x)[1]} channels in {groups} groups")
    return call.graph.op(
        "Conv",
        x,
        *_constants(call, kernel, bias),
        kernel_shape=window,
        strides=strides,
        dilations=dilations,
        group=groups,
        **padding(call, x, extents, strides),
    )


def _depthwise_kernel(call: LayerCall) -> tuple[np.ndarray, int]:
    """The kernel of the equal grouped convolution, and its number of groups."""
    window = _geometry(call)[0]
    call.choice("groups", (1,), 1)
    kernel = call.weight(*window, None, call.option("depth_multiplier", 1))
    return kernel.reshape(*window, 1, -1), kernel.shape[-2]


@handles("Conv1D", "Conv2D", "Conv3D")
def convolution(call: LayerCall) -> ir.Value:
    filters = call.option("filters")
    kernel = call.weight(*_geometry(call)[0], None, filters)
    y = _convolve(call, to_channels_first(call, call.input), kernel, call.bias(filters), call.sizes("groups", 1, 1)[0])
    return activate(call, from_channels_first(call, y))


@handles("DepthwiseConv1D", "DepthwiseConv2D")
def depthwise(call: LayerCall) -> ir.Value:
    kernel, groups = _depthwise_kernel(call)
    y = _convolve(call, to_channels_first(call, call.input), kernel, call.bias(kernel.shape[-1]), groups)
    return activate(call, from_channels_first(call, y))


@handles("SeparableConv1D", "SeparableConv2D")
def separable(call: LayerCall) -> ir.Value:
    kernel, groups = _depthwise_kernel(call)
    y = _convolve(call, to_channels_first(call, call.input), kernel, None, groups)
    filters, point = call.option("filters"), [1] * spatial_rank(call)
    pointwise = call.weight(*point, kernel.shape[-1], filters)
    y = call.graph.op("Conv", y, *_constants(call, pointwise, call.bias(filters)), kernel_shape=point)
    return activate(call, from_channels_first(call, y))


@handles("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose")
def transposed(call: LayerCall) -> ir.Value:
    window, strides, dilations, extents = _geometry(call)
    call.choice("groups", (1,), 1)
    same = call.choice("padding", ("valid", "same")) == "same"
    extras = call.option("output_padding", None)
    extras = extras if isinstance(extras, list) else [extras] * len(window)
    crops = [_crop(same, *axis) for axis in zip(extents, strides, extras, strict=True)]
    x = to_channels_first(call, call.input)
    filters = call.option("filters")
    kernel = call.weight(*window, filters, dims(x)[1])
    y = call.graph.op(
        "ConvTranspose",
        x,
        *_constants(call, kernel, call.bias(filters)),
        kernel_shape=window,
        strides=strides,
        dilations=dilations,
        pads=[before for before, _ in crops] + [max(after, 0) for _, after in crops],
        output_padding=[max(-after, 0) for _, after in crops],
    )
    return activate(call, from_channels_first(call, y))


def _crop(same: bool, extent: int, stride: int, output_padding: int | None) -> tuple[int, int]:
    """What TensorFlow takes off each end of the full result. A negative end is added instead."""
    if output_padding is None:
        total = extent - stride if same else min(extent - stride, 0)
    else:
        total = (extent // 2 * 2 if same else 0) - output_padding
    if -total >= stride:
        raise UnsupportedError("its output_padding is not below its stride")
    before = max(total, 0) // 2
    return before, total - before
