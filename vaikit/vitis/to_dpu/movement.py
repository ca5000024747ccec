"""Reads the operators that only move values."""

from typing import Any

import numpy as np

from vaikit.ir import ops
from vaikit.ir.dpu_graph import Tensor
from vaikit.ir.ops import Pair
from vaikit.vitis.to_dpu.call import DpuCall, Reader
from vaikit.xmodel import conventions
from vaikit.xmodel.conventions import UnsupportedFormError, pair

_MOST_DISPLACEMENTS = 1024


def _concat(call: DpuCall) -> Tensor:
    axis, images = call.image_axis(call.op.get("axis")), call.images()
    if all(image is images[0] for image in images):
        rows, columns, channels = (len(images) if axis == each else 1 for each in (1, 2, 3))
        return call.add(ops.Tile((rows, columns, channels)), images[0])
    if len({image.shape[:axis] + image.shape[axis + 1 :] for image in images}) > 1:
        raise UnsupportedFormError("its inputs differ in shape")
    return call.add(ops.Concat(axis), *images)


def _reshape(call: DpuCall) -> Tensor:
    return call.steps.rescaled(call.steps.reshaped(call.source, call.op.output.shape), call.position)


def _slice(call: DpuCall) -> Tensor:
    ranges = conventions.slice_ranges(call.op, call.source.shape)
    if any(indices.step < 0 for indices in ranges):
        raise UnsupportedFormError("it steps backwards")
    return call.steps.part(call.image(), [range(1), range(1), *ranges][-3:], call.position)


def _pad(call: DpuCall) -> Tensor:
    *batch, top, bottom, left, right, front, back = [0] * 8 + call.op.get("paddings")
    mode: Any = conventions.PAD_MODES[call.op.get("mode")]
    if any(batch) or min(top, bottom, left, right, front, back) < 0 or ((front or back) and mode != "zero"):
        raise UnsupportedFormError(f"it pads by {call.op.get('paddings')}")
    if mode == "zero" and any(call.op.get("constant_values", b"")):
        raise UnsupportedFormError("it pads with a value other than 0")
    image = call.image()
    if not (front or back):
        return call.add(ops.Pad((top, left, bottom, right), mode), image)
    if top or bottom or left or right:
        image = call.steps.add(ops.Pad((top, left, bottom, right)), [image])
    zeros = [np.zeros((*image.shape[:3], count), np.int8) for count in (front, back)]
    first, last = (Tensor(f"{call.op.name}:zeros{end}", z.shape, call.position, z) for end, z in enumerate(zeros))
    return call.add(ops.Concat(), *(part for part in (first, image, last) if part.shape[3]))


def _whole_scales(call: DpuCall) -> Pair:
    rows, columns = pair(call.op, "scale")
    if rows % 1 or columns % 1:
        raise UnsupportedFormError(f"its scale {call.op.get('scale')} is not whole")
    return (int(rows), int(columns))


def _upsample(call: DpuCall) -> Tensor:
    if call.op.get("mode") != "NEAREST":
        raise UnsupportedFormError(f"its mode is {call.op.get('mode')}")
    return call.add(ops.Upsample(_whole_scales(call)))


def _downsample(call: DpuCall) -> Tensor:
    """AMD's code picks pixels, even where the mode says BILINEAR."""
    picked = [range(0, size * step, step) for size, step in zip(call.shape[1:], (*_whole_scales(call), 1), strict=True)]
    return call.steps.part(call.image(), picked, call.position)


def _tile(call: DpuCall) -> Tensor:
    kind = ops.DepthToSpace if call.op.get("reverse") else ops.SpaceToDepth
    return call.add(kind(call.op.get("stride")))


def _pixel_shuffle(call: DpuCall) -> Tensor:
    """The channels are in PyTorch's order: (channel, block row, block column)."""
    block, image = call.op.get("scale"), call.image()
    if call.op.get("upscale"):
        order = np.arange(image.shape[3]).reshape(-1, block**2).T.ravel()
        return call.add(ops.DepthToSpace(block), call.steps.picked_channels(image, order.tolist()))
    order = np.arange(image.shape[3] * block**2).reshape(block**2, -1).T.ravel()
    return call.steps.picked_channels(call.steps.add(ops.SpaceToDepth(block), [image]), order.tolist(), call.position)


def _reorg(call: DpuCall) -> Tensor:
    """Darknet's space-to-depth first transposes each group of block x block rows."""
    if call.op.get("reverse"):
        raise UnsupportedFormError("it is reversed")
    block, image = call.op.get("scale"), call.image()
    _, rows, columns, channels = image.shape
    groups = call.steps.reshaped(image, (1, rows // block**2, block**2 * columns, channels))
    starts = np.arange(block**2).reshape(block, block).T.ravel() * columns
    pieces = [
        call.steps.part(groups, [range(groups.shape[1]), range(start, start + columns), range(channels)])
        for start in starts.tolist()
    ]
    shuffled = call.steps.reshaped(call.steps.add(ops.Concat(axis=2), pieces), image.shape)
    return call.add(ops.SpaceToDepth(block), shuffled)


def _transpose(call: DpuCall) -> Tensor:
    if call.op.get("order") != [0, 2, 1, 3]:
        raise UnsupportedFormError(f"its order is {call.op.get('order')}")
    return call.add(ops.SwapRowsAndColumns())


def stereo_pair(call: DpuCall, displacements: int) -> list[Tensor]:
    """Returns the two images of an operator that has an axis of displacements before its channels."""
    first, second = call.images()
    if first.shape != second.shape or call.op.output.shape[:4] != (*first.shape[:3], displacements):
        raise UnsupportedFormError("its shapes do not fit each other")
    if displacements > _MOST_DISPLACEMENTS:
        raise UnsupportedFormError(f"it has more than {_MOST_DISPLACEMENTS} displacements")
    return [first, second]


def displaced(call: DpuCall, image: Tensor, offset: Pair) -> Tensor:
    """Pixel (y, x) of the result is the image's pixel (y, x) + offset, or zero beyond its edge."""
    if offset == (0, 0):
        return image
    _, rows, columns, channels = image.shape
    top, left, bottom, right = (max(sign * distance, 0) for sign in (-1, 1) for distance in offset)
    padded = call.steps.add(ops.Pad((top, left, bottom, right)), [image])
    return call.steps.part(padded, [range(bottom, bottom + rows), range(right, right + columns), range(channels)])


def _cost_volume(call: DpuCall) -> Tensor:
    """For each disparity, puts the left image beside the right one moved by it; both are zero left of the disparity."""
    disparities = call.op.get("maxdisp") // 4
    left, right = (call.steps.relabelled(image, call.position) for image in stereo_pair(call, disparities))
    parts = []
    for disparity in range(disparities):
        masked = displaced(call, displaced(call, left, (0, disparity)), (0, -disparity))
        parts += [masked, displaced(call, right, (0, -disparity))]
    return call.steps.reshaped(call.add(ops.Concat(), *parts), call.op.output.shape)


READERS: dict[str, Reader] = {
    **dict.fromkeys(("reshape", "identity", "squeeze", "flatten"), _reshape),
    "concat": _concat,
    "strided_slice": _slice,
    "pad": _pad,
    "upsample": _upsample,
    "downsample": _downsample,
    "tile": _tile,
    "pixel-shuffle": _pixel_shuffle,
    "reorg": _reorg,
    "transpose": _transpose,
    "cost_volume": _cost_volume,
}
