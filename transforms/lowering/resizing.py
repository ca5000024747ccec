"""This rule lowers nearest and linear resizing."""

import math

import numpy as np
import onnx_ir as ir

from vaikit.constraints.sampling import Drift, Interpolate, Repeat, resampling
from vaikit.ir import ops
from vaikit.ir.matching import operand
from vaikit.ir.nodes import known_shape
from vaikit.transforms.building.images import affine, concat, crop, four_pads, pair, with_item
from vaikit.transforms.building.nhwc import axis_mapping, find_mapping
from vaikit.transforms.building.views import reshaped
from vaikit.transforms.driver import Edit, rule

_UNCHANGED = Interpolate(1, 0, 1)
_MAX_PACKED_CHANNELS = 64


@rule("Resize")
def resize(node: ir.Node, edit: Edit) -> ir.Value:
    """Nearest resizing becomes Upsample and Slice; linear, a convolution that is transposed to grow."""
    value, final_shape = operand(node), known_shape(node.outputs[0])
    patterns = resampling(node)
    for axes in [list(patterns)] if find_mapping(edit, value, patterns, spatial=True) else [[a] for a in patterns]:
        nhwc = find_mapping(edit, value, axes, spatial=True) or axis_mapping(edit, value, axes[0], spatial=True)
        shape = [final_shape[axis] if axis in axes else size for axis, size in enumerate(known_shape(value))]
        counts = nhwc.image_shape(shape)
        wanted = {nhwc.image_axis(axis): patterns[axis] for axis in axes}
        linear = {axis: pattern for axis, pattern in wanted.items() if isinstance(pattern, Interpolate)}
        image = nhwc.enter(edit, value)
        if _suits_phases(image, linear):
            image, linear = _by_phases(edit, image, linear, counts), {}
        image = _shrink(edit, image, {a: p for a, p in linear.items() if p.times == 1}, counts)
        image = _grow(edit, image, {axis: pattern for axis, pattern in linear.items() if pattern.times > 1}, counts)
        for axis, pattern in wanted.items():
            image = _drift(edit, image, axis, pattern) if isinstance(pattern, Drift) else image
        image = _repeat(edit, image, {a: p for a, p in wanted.items() if isinstance(p, Repeat)}, counts)
        value = nhwc.leave(edit, image, shape)
    return value


def _repeat(edit: Edit, image: ir.Value, patterns: dict[int, Repeat], counts: ops.Shape) -> ir.Value:
    scales = pair([patterns[axis].times if axis in patterns else 1 for axis in (1, 2)])
    if scales != (1, 1):
        image = edit.dpu(ops.Upsample(scales), image)
    return crop(edit, image, {a: range(p.start, p.start + counts[a] * p.step, p.step) for a, p in patterns.items()})


def _filter(edit: Edit, op: ops.DpuOp, image: ir.Value, taps: dict[int, np.ndarray]) -> ir.Value:
    channels = known_shape(image)[3]
    kernel = np.outer(taps.get(1, 1), taps.get(2, 1))
    return edit.dpu(op, image, np.tile(kernel[None, :, :, None], channels), np.zeros(channels))


def _shrink(edit: Edit, image: ir.Value, patterns: dict[int, Interpolate], counts: ops.Shape) -> ir.Value:
    """Each output mixes two neighbours, in the same proportion."""
    if not patterns:
        return image
    taps, ranges = {}, {}
    for axis, pattern in patterns.items():
        first = math.floor(pattern.offset)
        taps[axis] = np.array([1 + first - pattern.offset, pattern.offset - first])
        ranges[axis] = range(first, min(first + counts[axis] * pattern.step + 1, known_shape(image)[axis]))
    strides = pair([patterns[axis].step if axis in patterns else 1 for axis in (1, 2)])
    return _filter(edit, ops.DepthwiseConv(strides), crop(edit, image, ranges), taps)


def _grow(edit: Edit, image: ir.Value, patterns: dict[int, Interpolate], counts: ops.Shape) -> ir.Value:
    """Each input spreads as a triangle. One more pixel at each edge gives the border its true values."""
    if not patterns:
        return image
    taps, before, after = {}, [0, 0], [0, 0]
    fine = {axis: range((counts[axis] - 1) * pattern.step + 1) for axis, pattern in patterns.items()}
    for axis, pattern in patterns.items():
        times, first = pattern.times, math.ceil(pattern.offset)
        taps[axis] = 1 - np.abs(np.arange(2 * times) + pattern.offset - first - times + 1) / times
        before[axis - 1] = first + 2 * times - 1
        after[axis - 1] = (known_shape(image)[axis] + 3) * times - before[axis - 1] - len(fine[axis])
    padded = edit.dpu(ops.Pad(four_pads([axis in patterns for axis in (1, 2, 1, 2)]), "edge"), image)
    strides = pair([patterns[axis].times if axis in patterns else 1 for axis in (1, 2)])
    grown = _filter(edit, ops.DepthwiseConvTranspose(strides, four_pads(before + after)), padded, taps)
    return crop(edit, grown, {axis: fine[axis][:: pattern.step] for axis, pattern in patterns.items()})


def _suits_phases(image: ir.Value, patterns: dict[int, Interpolate]) -> bool:
    """Growing by p and then keeping every q-th pixel computes q times too many, along each axis."""
    is_fractional = any(pattern.times > 1 and pattern.step > 1 for pattern in patterns.values())
    return is_fractional and patterns.get(2, _UNCHANGED).step * known_shape(image)[3] <= _MAX_PACKED_CHANNELS


def _by_phases(edit: Edit, image: ir.Value, patterns: dict[int, Interpolate], counts: ops.Shape) -> ir.Value:
    """Resizes a thin image by p/q with a polyphase filter, which computes only the pixels that are kept.

    Each q columns become the channels of one pixel, which a Conv mixes into p columns. Each of the p phases of the
    rows has its own such Conv, with a stride of q, and their results are interleaved.
    """
    calls, height, width, channels = known_shape(image)
    down, across = (patterns.get(axis, _UNCHANGED) for axis in (1, 2))
    wanted = [counts[axis] if axis in patterns else size for axis, size in ((1, height), (2, width))]
    (top, row_taps), (left, column_taps) = _phase_taps(down), _phase_taps(across)
    rows, columns = math.ceil(wanted[0] / down.times), math.ceil(wanted[1] / across.times)
    reach = math.ceil(column_taps.shape[1] / across.step)
    needed = ((rows - 1) * down.step + row_taps.shape[1], (columns + reach - 1) * across.step)
    pads = four_pads([top, left, max(needed[0] - top - height, 0), max(needed[1] - left - width, 0)])
    image = edit.dpu(ops.Pad(pads, "edge"), image) if any(pads) else image
    image = crop(edit, image, {2: range(needed[1])})
    packed = reshaped(edit, image, (calls, known_shape(image)[1], columns + reach - 1, across.step * channels))

    column_taps = np.pad(column_taps, [(0, 0), (0, reach * across.step - column_taps.shape[1])])
    mixing = np.einsum("pkq,cd->pckqd", column_taps.reshape(across.times, reach, -1), np.eye(channels))
    mixing = mixing.reshape(across.times * channels, 1, reach, -1)
    phases = []
    for taps in row_taps:
        first, last = np.flatnonzero(taps)[[0, -1]].tolist()
        read = crop(edit, packed, {1: range(first, last + 1 + (rows - 1) * down.step)})
        weights = mixing * taps[first : last + 1, None, None]
        phases.append(edit.dpu(ops.Conv((down.step, 1)), read, weights, np.zeros(len(weights))))
    whole = reshaped(edit, concat(edit, phases, 2), (calls, rows * down.times, columns * across.times, channels))
    return crop(edit, whole, {1: range(wanted[0]), 2: range(wanted[1])})


def _phase_taps(pattern: Interpolate) -> tuple[int, np.ndarray]:
    """Returns the padding before the first input, and each phase's weights on the padded inputs from there on."""
    places = (pattern.offset + np.arange(pattern.times) * pattern.step) / pattern.times
    before = max(math.ceil(-places[0]), 0)
    inputs = np.arange(-before, math.ceil(places[-1]) + 1)
    return before, np.maximum(1 - np.abs(places[:, None] - inputs), 0)


def _drift(edit: Edit, image: ir.Value, axis: int, pattern: Drift) -> ir.Value:
    """Each output is the nearest input, plus the slope on the output's side of it times their distance."""
    edit.adds_rounding = True
    times, count = pattern.times, len(pattern.offsets)
    along = with_item((0, 0), axis - 1, 1)
    enlarge = ops.Upsample(pair([times if wanted else 1 for wanted in along]))
    differences = _filter(edit, ops.DepthwiseConv(), image, {axis: np.array([-1, 1])})
    slopes = edit.dpu(enlarge, edit.dpu(ops.Pad(four_pads(along * 2)), differences))
    nearest = edit.dpu(enlarge, image)
    terms = []
    for start, distances in ((0, pattern.offsets.clip(max=0)), (times, pattern.offsets.clip(min=0))):
        by_pixel = distances.reshape(with_item((1, 1, 1, 1), axis, count))
        side = crop(edit, slopes, {axis: range(start, start + count)})
        terms.append(affine(edit, side, np.broadcast_to(by_pixel, (1, *known_shape(nearest)[1:]))))
    return edit.dpu(ops.Add(), nearest, edit.dpu(ops.Add(), *terms))


RULES = (resize,)
