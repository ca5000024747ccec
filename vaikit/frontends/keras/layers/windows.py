"""Convolutions and pools describe their windows to the emitters with TensorFlow's attributes."""

from typing import Any

import onnx_ir as ir

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.emitters.images import ImageAxes
from vaikit.frontends.keras.call import LayerCall
from vaikit.ir.builder import dims, rank


def spatial_rank(call: LayerCall) -> int:
    """The class's name tells it, as in Conv2DTranspose."""
    return next(int(letter) for letter in call.layer.kind if letter.isdigit())


def data_format(call: LayerCall, x: ir.Value) -> str:
    """Returns TensorFlow's name for the layout of the layer's input `x`, whose rank it checks."""
    count = spatial_rank(call)
    if rank(x) > count + 2 and "kernel_size" in call.layer.config:
        raise UnsupportedError("its input has several batch axes")
    if rank(x) != count + 2:
        raise ValueError(f"its input has the shape {x.shape}, where {count + 2} axes are needed")
    return f"NC{'DHW'[-count:]}" if call.channels_first else f"N{'DHW'[-count:]}C"


def window_attributes(call: LayerCall, x: ir.Value, extents: list[int], strides: list[int]) -> dict[str, Any]:
    """`extents` are the window's sizes with its dilation."""
    attributes = {"data_format": data_format(call, x), "strides": strides}
    mode = call.choice("padding", ("valid", "same", "causal"))
    sizes = ImageAxes(call.graph, data_format(call, x)).spatial(dims(x))
    if mode == "valid" and any(size is not None and size < extent for size, extent in zip(sizes, extents, strict=True)):
        raise ValueError(f"its window {extents} is larger than its input {sizes}")
    if mode == "causal":
        return attributes | {"padding": "EXPLICIT", "explicit_paddings": [extents[0] - 1, 0]}
    return attributes | {"padding": mode.upper()}
