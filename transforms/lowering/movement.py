"""These rules lower what only moves values: concatenation, slices, padding, tiling and depth-to-space."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from vaikit.constraints.sampling import MAX_RUNS, MAX_SELECTED_CHANNELS, ascending_runs, selected_indices
from vaikit.ir import ops
from vaikit.ir.matching import operand, parameter
from vaikit.ir.nodes import constant_of, known_shape
from vaikit.transforms.building.images import concat, crop, four_pads, mix_channels, select_channels, with_item
from vaikit.transforms.building.nhwc import NhwcMapping, axis_mapping, find_mapping, leading_input, window_mapping
from vaikit.transforms.building.views import reshaped
from vaikit.transforms.driver import Edit, rule

_PAD_MODES: dict[str, Literal["zero", "edge", "reflect"]] = {"constant": "zero", "edge": "edge", "reflect": "reflect"}


def _join(edit: Edit, parts: Sequence[ir.Value | np.ndarray], axis: int, leader: ir.Value) -> ir.Value:
    nhwc = axis_mapping(edit, leader, axis)
    constants = [nhwc.lay(part) for part in parts if isinstance(part, np.ndarray)]
    if any((constant != constant[:1]).any() for constant in constants):
        nhwc = axis_mapping(edit, leader, axis, calls=1)
    images = [nhwc.lay(part)[:1] if isinstance(part, np.ndarray) else nhwc.enter(edit, part) for part in parts]
    length = sum((part.shape if isinstance(part, np.ndarray) else known_shape(part))[axis] for part in parts)
    return nhwc.leave(edit, concat(edit, images, nhwc.image_axis(axis)), with_item(known_shape(leader), axis, length))


@rule("Concat")
def concatenation(node: ir.Node, edit: Edit) -> ir.Value:
    """A concatenation along any axis, with or without constants, becomes a Concat."""
    values = [value for value in node.inputs if value is not None and 0 not in known_shape(value)]
    parts = [value if (array := constant_of(value)) is None else array for value in values]
    axis = node.attributes.get_int("axis", 0) % len(known_shape(node.outputs[0]))
    return _join(edit, parts, axis, leading_input(node))


def take(edit: Edit, value: ir.Value, axis: int, indices: np.ndarray) -> ir.Value:
    shape, runs = known_shape(value), ascending_runs(indices)
    nhwc = axis_mapping(edit, value, axis)
    result_shape = with_item(shape, axis, len(indices))
    if len(runs) > MAX_RUNS and nhwc.image_axis(axis) != 3:
        nhwc = NhwcMapping(
            (nhwc.groups[0], tuple(a for group in nhwc.groups[1:] for a in group if a != axis), (), (axis,))
        )
    if nhwc.image_axis(axis) == 3 and (len(runs) > 1 or runs[0].step > 1):
        if max(shape[axis], len(indices)) <= MAX_SELECTED_CHANNELS:
            return nhwc.leave(edit, select_channels(edit, nhwc.enter(edit, value), indices), result_shape)
        nhwc = axis_mapping(edit, value, axis, spatial=True)
    image, image_axis = nhwc.enter(edit, value), nhwc.image_axis(axis)
    parts = [crop(edit, image, {image_axis: run}) for run in runs]
    return nhwc.leave(edit, concat(edit, parts, image_axis), result_shape)


@rule("Slice", "Gather")
def selection(node: ir.Node, edit: Edit) -> ir.Value:
    """Crops, strided slices and constant gathers become Slices; reordered channels become a 1x1 Conv of ones."""
    value = operand(node)
    for axis, indices in selected_indices(node).items():
        value = take(edit, value, axis, indices)
    return reshaped(edit, value, known_shape(node.outputs[0]))


@rule("Split")
def split(node: ir.Node, edit: Edit) -> list[ir.Value]:
    """A split becomes a Slice for each part."""
    value = operand(node)
    axis = node.attributes.get_int("axis", 0) % len(known_shape(value))
    ends = np.cumsum([known_shape(part)[axis] for part in node.outputs])
    return [take(edit, value, axis, indices) for indices in np.split(np.arange(ends[-1]), ends[:-1])]


@rule("Pad")
def padding(node: ir.Node, edit: Edit) -> ir.Value:
    """Zero, edge and reflect padding become a Pad. Other values, and zero channels, are concatenated."""
    value = operand(node)
    rank = len(known_shape(value))
    amounts, fill = np.asarray(parameter(node, 1)).tolist(), parameter(node, 2)
    mode = _PAD_MODES[node.attributes.get_string("mode", "constant")]
    fill_value = fill.item() if mode == "zero" and fill is not None else 0
    for axis in range(rank):
        size = known_shape(value)[axis]
        kept = np.arange(max(-amounts[axis], 0), size + min(amounts[axis + rank], 0))
        value = take(edit, value, axis, kept) if len(kept) < size else value
    for axis in range(rank):
        before, after = max(amounts[axis], 0), max(amounts[axis + rank], 0)
        if not before and not after:
            continue
        shape = known_shape(value)
        if fill_value or (mode == "zero" and axis_mapping(edit, value, axis).image_axis(axis) == 3):
            borders = [np.full(with_item(shape, axis, count), fill_value) for count in (before, after)]
            value = _join(edit, [*borders[: bool(before)], value, *borders[1 : 1 + bool(after)]], axis, value)
        else:
            nhwc = axis_mapping(edit, value, axis, spatial=True)
            pads = four_pads(nhwc.spread({axis: before}, 0)[1:3] + nhwc.spread({axis: after}, 0)[1:3])
            padded = edit.dpu(ops.Pad(pads, mode), nhwc.enter(edit, value))
            value = nhwc.leave(edit, padded, with_item(shape, axis, before + shape[axis] + after))
    return value


def _tile(edit: Edit, value: ir.Value, repeats: dict[int, int], like: ir.Value | None = None) -> ir.Value:
    nhwc = find_mapping(edit, like or value, repeats)
    if nhwc is None:
        for axis, count in repeats.items():
            value = _tile(edit, value, {axis: count})
        return value
    image = nhwc.enter(edit, value)
    _, rows, columns, channels = nhwc.spread(repeats, 1)
    if channels > 1 and known_shape(image)[3] == 1:
        # The convolution engine writes many copies of a byte at once.
        image, channels = mix_channels(edit, image, np.ones((channels, 1))), 1
    if (rows, columns, channels) != (1, 1, 1):
        image = edit.dpu(ops.Tile((rows, columns, channels)), image)
    return nhwc.leave(edit, image, [size * repeats.get(axis, 1) for axis, size in enumerate(known_shape(value))])


def broadcast(edit: Edit, value: ir.Value, shape: ops.Shape, like: ir.Value | None = None) -> ir.Value:
    """Returns the value repeated to fill a shape, in the layout of `like` if a tensor of that shape is given."""
    own_shape = known_shape(value)
    if own_shape == shape:
        return value
    value = reshaped(edit, value, (1,) * (len(shape) - len(own_shape)) + own_shape)
    repeats = {axis: size for axis, size in enumerate(shape) if size != known_shape(value)[axis]}
    return _tile(edit, value, repeats, like) if repeats else value


@rule("Tile", "Expand")
def tiling(node: ir.Node, edit: Edit) -> ir.Value:
    """Tiling and broadcasting become a Tile."""
    value, shape = operand(node), known_shape(node.outputs[0])
    if node.op_type == "Expand":
        return broadcast(edit, value, shape)
    counts = np.floor_divide(shape, known_shape(value)).tolist()
    return _tile(edit, value, {axis: count for axis, count in enumerate(counts) if count > 1})


@rule("DepthToSpace", "SpaceToDepth")
def depth_and_space(node: ir.Node, edit: Edit) -> ir.Value:
    """Depth-to-space and its inverse become the DPU's; PyTorch's order of channels goes into the Conv before."""
    nhwc, block = window_mapping(4, one_row=False), node.attributes.get_int("blocksize", 1)
    image = nhwc.enter(edit, operand(node))
    if node.attributes.get_string("mode", "DCR") == "CRD":
        image = select_channels(edit, image, np.arange(known_shape(image)[3]).reshape(-1, block**2).T.ravel())
    op = ops.DepthToSpace(block) if node.op_type == "DepthToSpace" else ops.SpaceToDepth(block)
    return nhwc.leave(edit, edit.dpu(op, image), known_shape(node.outputs[0]))


RULES = (concatenation, selection, split, padding, tiling, depth_and_space)
