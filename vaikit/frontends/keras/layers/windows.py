"""What convolutions and pools share: ONNX's channel order, and TensorFlow's padding."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from vaikit.frontends.keras.builder import dims, rank
from vaikit.frontends.keras.call import LayerCall, UnsupportedError


def spatial_rank(call: LayerCall) -> int:
    """From a name such as Conv2DTranspose."""
    return next(int(letter) for letter in call.layer.kind if letter.isdigit())


def to_channels_first(call: LayerCall, x: ir.Value) -> ir.Value:
    if rank(x) > spatial_rank(call) + 2 and "Conv" in call.layer.kind:
        raise UnsupportedError("its input has several batch axes")
    if rank(x) != spatial_rank(call) + 2:
        raise ValueError(f"its input has the shape {x.shape}, where {spatial_rank(call) + 2} axes are needed")
    return x if call.channels_first else call.graph.move_axis(x, -1, 1)


def from_channels_first(call: LayerCall, x: ir.Value) -> ir.Value:
    return x if call.channels_first else call.graph.move_axis(x, 1, -1)


def padding(call: LayerCall, x: ir.Value, extents: Sequence[int], strides: Sequence[int]) -> dict[str, Any]:
    """The ONNX attributes for the layer's `padding`. `x` has its channels first."""
    mode = call.choice("padding", ("valid", "same", "causal"))
    sizes = dims(x)[2:]
    if mode == "valid":
        if any(size is not None and size < extent for size, extent in zip(sizes, extents, strict=True)):
            raise ValueError(f"its window {list(extents)} is larger than its input {sizes}")
        return {"pads": [0] * 2 * len(sizes)}
    if mode == "causal":
        return {"pads": [extents[0] - 1, 0]}
    if any(size is None and stride > 1 for size, stride in zip(sizes, strides, strict=True)):
        return {"auto_pad": "SAME_UPPER"}
    totals = [
        max(extent - ((size or 0) % stride or stride), 0)
        for size, extent, stride in zip(sizes, extents, strides, strict=True)
    ]
    return {"pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}
