"""Convolutions, pools and resizing. ONNX wants their channels first."""

from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from vaikit.frontends.tensorflow.translations.site import Site, translates
from vaikit.frontends.tensorflow.values import UnsupportedError


class _Layout:
    def __init__(self, site: Site, image: int = 0) -> None:
        self._site, self._image = site, image
        name = site.attribute("data_format", "NHWC")
        if name == "NCHW_VECT_C":
            raise UnsupportedError("its layout is NCHW_VECT_C; save the model with NHWC")
        rank = len(name)
        self.order = list(range(rank)) if name.startswith("NC") else [0, rank - 1, *range(1, rank - 1)]

    def spatial(self, values: Any) -> list[Any]:
        return [values[axis] for axis in self.order[2:]]

    def image(self) -> ir.Value:
        return self._site.transposed(self._site.inputs[self._image], self.order)

    def restored(self, value: ir.Value) -> ir.Value:
        return self._site.transposed(value, np.argsort(self.order).tolist())

    def geometry(self, window: list[int], sizes: list[Any], strides: Any = None) -> dict[str, Any]:
        """The attributes of a window that slides over an image of these sizes. `pads` is left out if unknown."""
        site = self._site
        strides = self.spatial(strides or site.attribute("strides"))
        dilations = self.spatial(site.attribute("dilations") or [1] * len(self.order))
        attributes = {"kernel_shape": window, "strides": strides, "dilations": dilations}
        padding = site.attribute("padding")
        if padding == "VALID":
            pads = [(0, 0)] * len(window)
        elif padding == "EXPLICIT":
            pads = self.spatial(np.reshape(site.attribute("explicit_paddings"), (-1, 2)).tolist())
        elif any(size is None and stride > 1 for size, stride in zip(sizes, strides, strict=True)):
            return attributes
        else:
            totals = [
                max((extent - 1) * gap - ((size or 1) - 1) % stride, 0)
                for extent, gap, size, stride in zip(window, dilations, sizes, strides, strict=True)
            ]
            pads = [(total // 2, total - total // 2) for total in totals]
        return attributes | {"pads": [pad[end] for end in (0, 1) for pad in pads]}


def _kernel_dims(site: Site) -> list[int]:
    if None in site.dims(1):
        raise UnsupportedError("the shape of its kernel is unknown; fix the model's input shapes with --shape")
    return site.dims(1)


def _onnx_kernel(site: Site, kernel: ir.Value) -> ir.Value:
    """From (*window, a, b) to (b, a, *window)."""
    rank = len(site.dims(1))
    return site.transposed(kernel, [rank - 1, rank - 2, *range(rank - 2)])


def _same_padding(site: Site, x: ir.Value, geometry: dict[str, Any]) -> ir.Value:
    """For sizes known only at run time: the pads that `geometry` lacks, as Pad takes them."""
    strides = geometry["strides"]
    spans = (np.array(geometry["kernel_shape"]) - 1) * geometry["dilations"]
    rest = site.op("Mod", site.op("Sub", site.op("Shape", x, start=2), 1), strides)
    total = site.op("Max", site.op("Sub", spans, rest), 0)
    before = site.op("Div", total, 2)
    return site.op("Concat", [0, 0], before, [0, 0], site.op("Sub", total, before), axis=0)


@translates("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolution(site: Site) -> ir.Value:
    layout, kernel = _Layout(site), site.inputs[1]
    *window, depth, count = _kernel_dims(site)
    groups = (site.dims()[layout.order[1]] or depth) // depth
    if site.operation.type == "DepthwiseConv2dNative":
        groups, shape, known = depth, [*window, 1, depth * count], site.known(1)
        kernel = site.op("Reshape", kernel, shape) if known is None else site.constant(known.reshape(shape))
    x, geometry = layout.image(), layout.geometry(window, layout.spatial(site.dims()))
    if "pads" not in geometry:
        x = site.op("Pad", x, _same_padding(site, x, geometry))
    return layout.restored(site.op("Conv", x, _onnx_kernel(site, kernel), group=groups, **geometry))


@translates("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def transposed_convolution(site: Site) -> ir.Value:
    layout, kernel = _Layout(site, image=2), site.inputs[1]
    *window, depth, count = _kernel_dims(site)
    result = site.operation.outputs[0].shape.with_rank(len(layout.order)).as_list()
    groups = (result[layout.order[1]] or depth) // depth
    if site.operation.type.startswith("Depthwise"):
        groups, kernel = depth, site.op("Reshape", kernel, [*window, 1, depth * count])
    wanted, given = layout.spatial(result), layout.spatial(site.dims(2))
    x, kernel, geometry = layout.image(), _onnx_kernel(site, kernel), layout.geometry(window, wanted)
    pads, strides = geometry.pop("pads", None), np.array(geometry["strides"])
    spans = (np.array(window) - 1) * geometry["dilations"]
    if pads is not None and None not in wanted + given:
        before = np.array(pads[: len(window)])
        after = (np.array(given) - 1) * strides + spans + 1 - before - wanted
        ends = {"pads": [*before.tolist(), *after.clip(0).tolist()], "output_padding": (-after).clip(0).tolist()}
        return layout.restored(site.op("ConvTranspose", x, kernel, group=groups, **geometry, **ends))
    # The largest result that any size could need, cut at run time.
    full = site.op("ConvTranspose", x, kernel, group=groups, output_padding=(strides - 1).tolist(), **geometry)
    sizes = site.int64(0) if site.dims(0) == [len(window)] else site.op("Gather", site.int64(0), layout.order[2:])
    if pads is None:
        total = site.op("Sub", spans, site.op("Mod", site.op("Sub", sizes, 1), strides))
        starts: Any = site.op("Div", site.op("Max", total, 0), 2)
    else:
        starts = pads[: len(window)]
    axes = list(range(2, len(layout.order)))
    return layout.restored(site.op("Slice", full, starts, site.op("Add", starts, sizes), axes))


@translates("MaxPool", "MaxPoolV2", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(site: Site) -> ir.Value:
    layout = _Layout(site)
    if site.operation.type == "MaxPoolV2":
        window, strides = site.setting(1), site.setting(2)
    else:
        window, strides = site.attribute("ksize"), site.attribute("strides")
    if any(window[axis] != 1 or strides[axis] != 1 for axis in layout.order[:2]):
        raise UnsupportedError("it pools across channels or samples; use a reshape and a reduction")
    x, geometry = layout.image(), layout.geometry(layout.spatial(window), layout.spatial(site.dims()), strides)
    x = x if site.dtype().is_floating else site.cast(x, tf.float32)
    pads = None if "pads" in geometry else _same_padding(site, x, geometry)
    del geometry["dilations"]
    if site.operation.type.startswith("Max"):
        y = site.op("MaxPool", x if pads is None else site.op("Pad", x, pads, np.float32(-np.inf)), **geometry)
    elif pads is None:
        y = site.op("AveragePool", x, **geometry)
    else:
        ones = site.op("Expand", np.float32(1), site.op("Shape", x))
        y = site.op("Div", *(site.op("AveragePool", site.op("Pad", each, pads), **geometry) for each in (x, ones)))
    return layout.restored(y if site.dtype().is_floating else site.cast(y, site.dtype()))


@translates("MaxPoolWithArgmax")
def pool_with_positions(site: Site) -> list[ir.Value]:
    layout, (_, height, width, depth) = _Layout(site), site.dims()
    if None in (height, width, depth):
        raise UnsupportedError("the size of its image is unknown; fix the model's input shapes with --shape")
    geometry = layout.geometry(layout.spatial(site.attribute("ksize")), [height, width])
    values, places = map(layout.restored, site.ops(2, "MaxPool", layout.image(), **geometry))
    # ONNX counts places in NCHW order, and TensorFlow in NHWC.
    within = site.op("Add", site.op("Mul", site.op("Mod", places, height * width), depth), np.arange(depth))
    if site.attribute("include_batch_in_index"):
        within = site.op("Add", within, site.op("Sub", places, site.op("Mod", places, height * width * depth)))
    return [values, site.from_int64(within, 1)]


@translates("DepthToSpace", "SpaceToDepth")
def shuffle_pixels(site: Site) -> ir.Value:
    layout = _Layout(site)
    x = layout.image() if site.dtype().is_floating else site.cast(layout.image(), tf.float64)
    y = site.op(site.operation.type, x, blocksize=site.attribute("block_size"))
    return layout.restored(y if site.dtype().is_floating else site.cast(y, site.dtype()))


@translates("LRN")
def local_response_normalization(site: Site) -> ir.Value:
    layout, size = _Layout(site), 2 * site.attribute("depth_radius") + 1
    options = {"alpha": site.attribute("alpha") * size, "beta": site.attribute("beta"), "bias": site.attribute("bias")}
    return layout.restored(site.op("LRN", layout.image(), size=size, **options))


@translates("ResizeBilinear", "ResizeNearestNeighbor")
def resize(site: Site) -> ir.Value:
    layout, op = _Layout(site), site.operation.type
    corners, centres = site.attribute("align_corners"), site.attribute("half_pixel_centers")
    places = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    options: dict[str, Any] = {"mode": "linear"}
    if op == "ResizeNearestNeighbor":
        options = {"mode": "nearest", "nearest_mode": "round_prefer_ceil" if corners or centres else "floor"}
    x = layout.image() if site.dtype().is_floating else site.cast(layout.image(), tf.float32)
    sizes = site.op("Concat", site.op("Shape", x, end=2), site.int64(1), axis=0)
    y = layout.restored(site.op("Resize", x, None, None, sizes, coordinate_transformation_mode=places, **options))
    return y if site.operation.outputs[0].dtype.is_floating else site.cast(y, site.dtype())
