"""A convolution with too many input channels can read some of them as further pixels, under a larger kernel.

Image and weights keep their order in memory, so both are only reshaped, and every sum stays what it was.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from vaikit.arch import Target
from vaikit.constraints.hardware import MAX_CHANNEL_GROUPS, MAX_CONV_KERNEL, MAX_CONV_STRIDE
from vaikit.ir import ops
from vaikit.ir.ops import Shape


class Refolding(NamedTuple):
    """Both shapes are rows, columns and channels."""

    op: ops.Conv
    image: Shape
    kernel: Shape


def pixels_as_rows(op: ops.Conv, image: Shape, target: Target) -> Refolding | None:
    """Gives each pixel of a 1x1 convolution a row, as wide as fills the fewest bank lines. The result changes shape."""
    rows, columns, channels = image
    lanes = target.channel_parallel

    def lines(taps: int) -> int:
        return taps * math.ceil(channels // taps / lanes)

    fitting = [
        taps
        for taps in range(2, MAX_CONV_KERNEL + 1)
        if channels % taps == 0 and channels // taps <= MAX_CHANNEL_GROUPS * lanes
    ]
    taps = min(fitting, key=lines, default=None)
    if taps is None or lines(taps) > target.bank_depth:
        return None
    row = (taps, channels // taps)
    return Refolding(ops.Conv(activation=op.activation), (rows * columns, *row), (1, *row))


def same_shape_refoldings(op: ops.Conv, image: Shape, kernel: Shape) -> Iterator[Refolding]:
    """Yields the refoldings of any kernel whose result keeps its shape. They may or may not fit a given target."""
    rows, columns, channels = kernel
    if op.dilations != (1, 1):
        return
    if kernel == image and not any(op.pads):
        # The kernel covers the image, so any shape of that size will do for both.
        count, sides = math.prod(kernel), range(1, MAX_CONV_KERNEL + 1)
        for shape in [(h, w, count // (h * w)) for h in sides for w in sides if count % (h * w) == 0]:
            yield Refolding(ops.Conv(activation=op.activation), shape, shape)
        return
    # Otherwise each pixel becomes several columns, and the kernel, the stride and the pads grow alike.
    for folds in range(2, MAX_CONV_STRIDE // op.strides[1] + 1):
        if channels % folds == 0:
            top, left, bottom, right = op.pads
            strides, pads = (op.strides[0], op.strides[1] * folds), (top, left * folds, bottom, right * folds)
            wide = (image[0], image[1] * folds, channels // folds)
            yield Refolding(ops.Conv(strides, pads, op.activation), wide, (rows, columns * folds, wide[2]))
