"""These emitters write convolutions, pools and other operators on images. ONNX wants their channels first."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters.registry import UnsupportedError, emits, int64, setting
from vaikit.ir.builder import FLOAT, GraphBuilder, dims
from vaikit.ir.nodes import constant_of, known_shape


class ImageAxes:
    """Moves images between one of TensorFlow's data formats and ONNX's, and reads a sliding window's attributes."""

    def __init__(self, graph: GraphBuilder, data_format: str = "NHWC", **attributes: Any) -> None:
        if data_format == "NCHW_VECT_C":
            raise UnsupportedError("its layout is NCHW_VECT_C; save the model with NHWC")
        rank = len(data_format)
        self.graph, self.attributes = graph, attributes
        self.order = list(range(rank)) if data_format[1] == "C" else [0, rank - 1, *range(1, rank - 1)]

    def spatial(self, values: Sequence[Any]) -> list[Any]:
        """As in `tf.nn`, `values` may have an item for every axis or for the spatial ones alone."""
        return [values[axis] for axis in self.order[2:]] if len(values) == len(self.order) else list(values)

    def to_onnx(self, x: ir.Value) -> ir.Value:
        y = self.graph.transpose(x, self.order)
        return self.graph.with_sizes(y, [-1] * len(self.order)) if y.shape is None else y

    def from_onnx(self, y: ir.Value) -> ir.Value:
        return self.graph.transpose(y, np.argsort(self.order).tolist())

    def geometry(self, window: Sequence[int], sizes: Sequence[int | None]) -> dict[str, Any]:
        """Returns ONNX's attributes for a window on an image of these sizes, without `pads` if those are unknown."""
        strides, padding = self.spatial(self.attributes["strides"]), self.attributes["padding"]
        dilations = self.spatial(self.attributes.get("dilations") or [1] * len(window))
        attributes = {"kernel_shape": list(window), "strides": strides, "dilations": dilations}
        if padding == "VALID":
            pads = [(0, 0)] * len(window)
        elif padding == "EXPLICIT":
            pads = self.spatial(np.reshape(self.attributes["explicit_paddings"], (-1, 2)).tolist())
        elif any(size is None and stride > 1 for size, stride in zip(sizes, strides, strict=True)):
            return attributes
        else:
            totals = [
                max((extent - 1) * gap - ((size or 1) - 1) % stride, 0)
                for extent, gap, size, stride in zip(window, dilations, sizes, strides, strict=True)
            ]
            pads = [(total // 2, total - total // 2) for total in totals]
        return attributes | {"pads": [pad[end] for end in (0, 1) for pad in pads]}


def _spans(geometry: dict[str, Any]) -> np.ndarray:
    """Returns the distance from the window's first pixel to its last, along each axis."""
    return (np.array(geometry["kernel_shape"]) - 1) * geometry["dilations"]


def _same_padding(graph: GraphBuilder, sizes: ir.Value, geometry: dict[str, Any]) -> tuple[ir.Value, ir.Value]:
    """Computes SAME padding at run time. onnxruntime's `auto_pad` would crop where a stride exceeds the window."""
    rest = graph.op("Mod", graph.op("Sub", sizes, 1), geometry["strides"])
    total = graph.op("Max", graph.op("Sub", _spans(geometry), rest), 0)
    before = graph.op("Div", total, 2)
    return before, graph.op("Sub", total, before)


def _padded(graph: GraphBuilder, x: ir.Value, geometry: dict[str, Any], filler: float | None = None) -> ir.Value:
    """Pads the image if the window's own attributes cannot."""
    if "pads" in geometry:
        return x
    before, after = _same_padding(graph, graph.op("Shape", x, start=2), geometry)
    y = graph.op("Pad", x, graph.op("Concat", [0, 0], before, [0, 0], after, axis=0), *filter(None, [filler]))
    return graph.with_sizes(y, [*(size or -1 for size in dims(x)[:2]), *[-1] * len(geometry["strides"])])


def onnx_kernel(graph: GraphBuilder, kernel: ir.Value | np.ndarray, depthwise: bool) -> tuple[ir.Value, list[Any]]:
    """Turns (*window, a, b) into (b, a, *window), and also returns the shape that the kernel had."""
    array = constant_of(kernel) if isinstance(kernel, ir.Value) else kernel
    given: list[Any] = dims(graph.value(kernel)) if array is None else list(array.shape)
    if None in given:
        raise UnsupportedError("the shape of its kernel is unknown; fix the model's input shapes with --shape")
    shape = [*given[:-2], 1, given[-2] * given[-1]] if depthwise else given
    order = [len(shape) - 1, len(shape) - 2, *range(len(shape) - 2)]
    if array is not None:
        return graph.constant(array.reshape(shape).transpose(order), "kernel"), given
    computed = graph.value(kernel)
    return graph.transpose(graph.reshape(computed, shape) if depthwise else computed, order), given


@emits("Conv2D", "Conv3D")
@emits("DepthwiseConv2dNative", depthwise=True)
def convolution(
    graph: GraphBuilder, x: ir.Value, kernel: Any, *bias: ir.Value, depthwise: bool = False, **attributes: Any
) -> ir.Value:
    axes = ImageAxes(graph, **attributes)
    x, (weights, (*window, depth, _)) = axes.to_onnx(x), onnx_kernel(graph, kernel, depthwise)
    groups, geometry = depth if depthwise else (dims(x)[1] or depth) // depth, axes.geometry(window, dims(x)[2:])
    return axes.from_onnx(graph.op("Conv", _padded(graph, x, geometry), weights, *bias, group=groups, **geometry))


def spread(
    axes: ImageAxes, x: ir.Value, weights: ir.Value, *bias: ir.Value, crops: np.ndarray, groups: int = 1
) -> ir.Value:
    """Adds a transposed convolution, with weights from `onnx_kernel`.

    `crops` has what comes off the full result: a row before and a row after.
    """
    graph, window = axes.graph, known_shape(weights)[2:]
    # A negative crop lengthens the result, which ONNX says with another attribute.
    ends = {"pads": crops.clip(0).ravel().tolist(), "output_padding": (-crops[1]).clip(0).tolist()}
    geometry = axes.geometry(window, [None] * len(window)) | ends
    return axes.from_onnx(graph.op("ConvTranspose", axes.to_onnx(x), weights, *bias, group=groups, **geometry))


@emits("Conv2DBackpropInput", "Conv3DBackpropInputV2")
@emits("DepthwiseConv2dNativeBackpropInput", depthwise=True)
def transposed_convolution(
    graph: GraphBuilder, sizes: ir.Value, kernel: ir.Value, x: ir.Value, *, depthwise: bool = False, **attributes: Any
) -> ir.Value:
    """TensorFlow describes it by the convolution that it undoes, whose input has these `sizes`."""
    axes = ImageAxes(graph, **attributes)
    weights, (*window, depth, _) = onnx_kernel(graph, kernel, depthwise)
    result = attributes["result_dims"] or [None] * len(axes.order)
    groups = depth if depthwise else (result[axes.order[1]] or depth) // depth
    wanted, given = axes.spatial(result), axes.spatial(dims(x))
    geometry = axes.geometry(window, wanted)
    strides, starts = np.array(geometry["strides"]), geometry.get("pads", [])[: len(window)]
    if None not in wanted + given:
        after = (np.array(given) - 1) * strides + _spans(geometry) + 1 - starts - wanted
        return spread(axes, x, weights, crops=np.array([starts, after]), groups=groups)
    # The largest result that any size could need is cut at run time.
    full = spread(axes, x, weights, crops=np.array([0 * strides, 1 - strides]), groups=groups)
    sizes = int64(graph, sizes)
    sizes = sizes if dims(sizes) == [len(window)] else graph.op("Gather", sizes, axes.order[2:])
    starts = starts or _same_padding(graph, sizes, geometry)[0]
    return graph.op("Slice", full, starts, graph.op("Add", starts, sizes), axes.order[2:])


@emits("MaxPool", "MaxPool3D")
@emits("AvgPool", "AvgPool3D", averages=True)
def pool(graph: GraphBuilder, x: ir.Value, *, ksize: list[int], averages: bool = False, **attributes: Any) -> ir.Value:
    axes = ImageAxes(graph, **attributes)
    if any(np.prod(sizes) != np.prod(axes.spatial(sizes)) for sizes in (ksize, attributes["strides"])):
        raise UnsupportedError("it pools across channels or samples; use a reshape and a reduction")
    x = graph.cast(axes.to_onnx(x), FLOAT)
    geometry = axes.geometry(axes.spatial(ksize), dims(x)[2:])
    window = geometry | {"dilations": None}
    if not averages:
        return axes.from_onnx(graph.op("MaxPool", _padded(graph, x, geometry, -np.inf), **window))
    y = graph.op("AveragePool", _padded(graph, x, geometry), **window)
    if "pads" not in geometry:  # The padding must not count, so each mean is divided by the share that is image.
        ones = graph.with_sizes(graph.op("Expand", 1.0, graph.op("Shape", x)), [size or -1 for size in dims(x)])
        y = graph.op("Div", y, graph.op("AveragePool", _padded(graph, ones, geometry), **window))
    return axes.from_onnx(y)


@emits("MaxPoolV2")
def pool_by_inputs(graph: GraphBuilder, x: ir.Value, ksize: ir.Value, strides: ir.Value, **attributes: Any) -> ir.Value:
    return pool(graph, x, ksize=setting(ksize, "ksize"), strides=setting(strides, "strides"), **attributes)


@emits("MaxPoolWithArgmax")
def pool_with_positions(graph: GraphBuilder, x: ir.Value, *, ksize: list[int], **attributes: Any) -> list[ir.Value]:
    axes, (_, height, width, depth) = ImageAxes(graph, **attributes), dims(x)
    if height is None or width is None or depth is None:
        raise UnsupportedError("the size of its image is unknown; fix the model's input shapes with --shape")
    geometry = axes.geometry(axes.spatial(ksize), [height, width])
    values, places = map(axes.from_onnx, graph.multi_op("MaxPool", 2, axes.to_onnx(x), **geometry))
    # ONNX counts places in NCHW order, and TensorFlow in NHWC.
    within = graph.op("Add", graph.op("Mul", graph.op("Mod", places, height * width), depth), np.arange(depth))
    if attributes["include_batch_in_index"]:
        within = graph.op("Add", within, graph.op("Sub", places, graph.op("Mod", places, height * width * depth)))
    return [values, within]


@emits("DepthToSpace", op_type="DepthToSpace")
@emits("SpaceToDepth", op_type="SpaceToDepth")
def shuffle(graph: GraphBuilder, x: ir.Value, *, op_type: str, block_size: int, data_format: str = "NHWC") -> ir.Value:
    """onnxruntime shuffles only floats, and doubles hold integers exactly."""
    axes = ImageAxes(graph, data_format)
    image = axes.to_onnx(x if x.dtype == FLOAT else graph.cast(x, ir.DataType.DOUBLE))
    return graph.cast(axes.from_onnx(graph.op(op_type, image, blocksize=block_size)), x.dtype or FLOAT)


@emits("LRN")
def normalize_locally(graph: GraphBuilder, x: ir.Value, *, depth_radius: int, **attributes: Any) -> ir.Value:
    axes, size = ImageAxes(graph), 2 * depth_radius + 1
    options = {"alpha": attributes["alpha"] * size, "beta": attributes["beta"], "bias": attributes["bias"]}
    return axes.from_onnx(graph.op("LRN", axes.to_onnx(x), size=size, **options))
