"""This module converts between XIR's conventions and vaikit's. XIR puts width first, and flips transposed weights."""

import math
from typing import Any

import numpy as np

from vaikit import xmodel
from vaikit.errors import ModelError
from vaikit.ir import ops
from vaikit.ir.limits import MAX_TENSOR_ELEMENTS
from vaikit.ir.ops import Pads, Pair, Shape
from vaikit.ir.shift_limits import FARTHEST

CONVOLUTIONS: dict[str, type[ops.Convolution]] = {
    "conv2d": ops.Conv,
    "depthwise-conv2d": ops.DepthwiseConv,
    "transposed-conv2d": ops.ConvTranspose,
    "transposed-depthwise-conv2d": ops.DepthwiseConvTranspose,
}
ACTIVATIONS: dict[str, ops.Activation] = {"NONE": "none", "RELU": "relu", "RELU6": "relu6", "LEAKYRELU": "leaky_relu"}
PAD_MODES = {"CONSTANT": "zero", "REFLECT": "reflect", "SYMMETRIC": "symmetric"}


HARD_SIGMOID_GAIN = 6 * ops.HARD_SIGMOID_SLOPE

# What a malformed operator raises when its attributes are used.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class UnsupportedFormError(Exception):
    """An operator is used in a way that vaikit does not read. The reader adds which operator it is."""


def unreadable(op: xmodel.Op, error: Exception) -> ModelError:
    cause = str(error) if isinstance(error, UnsupportedFormError) else f"it is malformed ({error!r})"
    return ModelError(
        f"Cannot read operator {op.name!r} ({op.type}) of the xmodel: {cause}. "
        "Compile the model that this file was made from instead."
    )


def checked_shape(shape: Shape) -> Shape:
    if min(shape, default=1) < 1 or math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise UnsupportedFormError(f"it makes a tensor {shape}, and vaikit takes 1 to {MAX_TENSOR_ELEMENTS:,} values")
    return shape


def stated_position(element: xmodel.Op | xmodel.XirTensor) -> int:
    position = element.get("fix_point")
    if not isinstance(position, int) or abs(position) > FARTHEST:
        raise UnsupportedFormError(f"it has the impossible position {position}")
    return position


def pair(op: xmodel.Op, name: str) -> Pair:
    """Returns a kernel, stride or dilation as (rows, columns)."""
    width, height = op.get(name, (1, 1))
    if min(width, height) < 1:
        raise UnsupportedFormError(f"its {name} is {[width, height]}")
    return (height, width)


def pads(op: xmodel.Op) -> Pads:
    left, right, top, bottom = op.get("pad", (0, 0, 0, 0))
    return (top, left, bottom, right)


def xir_pads(padding: Pads) -> list[int]:
    top, left, bottom, right = padding
    return [left, right, top, bottom]


def flipped(weights: np.ndarray) -> np.ndarray:
    """Turns a transposed convolution's weights from XIR's form into the scatter form, and back."""
    return weights[:, ::-1, ::-1]


def slice_ranges(op: xmodel.Op, shape: Shape) -> list[range]:
    """Returns the indices that a strided slice keeps of each axis, by TensorFlow's rules."""
    if op.get("ellipsis_mask") or op.get("new_axis_mask"):
        raise UnsupportedFormError("it has an ellipsis or a new axis")
    ranges = [range(size) for size in shape]
    for axis, (begin, end, step) in enumerate(zip(op.get("begin"), op.get("end"), op.get("strides"), strict=True)):
        open_begin, open_end, shrunk = (
            op.get(mask, 0) >> axis & 1 for mask in ("begin_mask", "end_mask", "shrink_axis_mask")
        )
        if shrunk:
            ranges[axis] = ranges[axis][begin:][:1]
        else:
            ranges[axis] = ranges[axis][None if open_begin else begin : None if open_end else end : step]
    return ranges


def fix_attributes(position: int) -> dict[str, Any]:
    return {"fix_point": int(position), "bit_width": 8, "if_signed": True, "round_mode": "DPU_ROUND"}
