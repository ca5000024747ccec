"""An NHWC mapping turns a tensor of any rank into the image that DPU operators take, and back."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir.matching import computed_operands
from vaikit.ir.nodes import known_shape
from vaikit.ir.ops import Shape
from vaikit.transforms.building.layout import Layout, inverse_order, permuted, with_axis_last
from vaikit.transforms.building.views import materialize, on_dpu, rearrange, view_of
from vaikit.transforms.driver import Edit


@dataclass(frozen=True)
class NhwcMapping:
    """Four groups of the tensor's axes make up the image's calls, rows, columns and channels."""

    groups: tuple[Shape, ...]

    @property
    def order(self) -> Shape:
        return tuple(axis for group in self.groups for axis in group)

    def image_axis(self, axis: int) -> int:
        return next(index for index, group in enumerate(self.groups) if axis in group)

    def image_shape(self, shape: Sequence[int]) -> Shape:
        return tuple(math.prod(permuted(shape, group)) for group in self.groups)

    def spread(self, values: dict[int, int], default: int) -> list[int]:
        """Returns a value for each of the image's four axes, from those given for the tensor's axes."""
        by_image_axis = {self.image_axis(axis): value for axis, value in values.items()}
        return [by_image_axis.get(axis, default) for axis in range(4)]

    def enter(self, edit: Edit, value: ir.Value) -> ir.Value:
        shape = known_shape(value)
        return rearrange(edit, value, Layout.transposing(shape, self.order), self.image_shape(shape))

    def leave(self, edit: Edit, image: ir.Value, shape: Sequence[int]) -> ir.Value:
        return materialize(
            edit, image, Layout.transposing(permuted(shape, self.order), inverse_order(self.order)), shape
        )

    def lay(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.order).reshape(self.image_shape(array.shape))


def window_mapping(rank: int, *, one_row: bool) -> NhwcMapping:
    """ONNX's convolutions and pools have their channels on axis 1. A 1-D signal lies along the rows."""
    if rank == 3:
        return NhwcMapping(((0,), (2,), (), (1,)))
    return NhwcMapping(((0,), (3,), (2,), (1,)) if one_row else ((0,), (2,), (3,), (1,)))


def calls_for(edit: Edit, value: ir.Value) -> int:
    """Returns the size of axis 0 on the DPU: that of the operator before, or else of the next convolution."""
    source = view_of(value).source
    return known_shape(source)[0] if on_dpu(source) else edit.preference.calls


def leading_input(node: ir.Node) -> ir.Value:
    """The other inputs follow the layout of the largest, and of one from the DPU if there is one."""
    return max(
        computed_operands(node), key=lambda value: (math.prod(known_shape(value)), on_dpu(view_of(value).source))
    )


def axis_order(edit: Edit, value: ir.Value) -> Shape:
    """Returns the order of axes in which the value lies on the DPU already, or else the one that later layers want."""
    shape, view = known_shape(value), view_of(value)
    rank, preference = len(shape), edit.preference
    wanted = [preference.channel_axis] if preference.channel_axis is not None and preference.rank == rank else []
    orders = [with_axis_last(rank, axis) for axis in (*wanted, rank - 1, min(1, rank - 1))]
    if wanted and not on_dpu(view.source):
        return orders[0]
    # An order is free if the value's memory is in it already. Of those, one that keeps the channels comes first.
    free = [order for order in orders if (moved := view.layout.transposed(shape, order)) and moved.is_plain]
    channels = known_shape(view.source)[-1:]
    free.sort(key=lambda order: (shape[order[-1]],) != channels)
    return free[0] if free else view.layout.memory_order(shape) or orders[0]


def find_mapping(
    edit: Edit, value: ir.Value, axes: Collection[int], *, spatial: bool = False, calls: int | None = None
) -> NhwcMapping | None:
    """Returns a mapping in which each of `axes` is an image axis by itself: rows or columns, if `spatial`.

    There always is one for a single axis.
    """
    shape = known_shape(value)
    rest = list(axis_order(edit, value))
    leading = _call_axes(shape, rest, axes, calls or calls_for(edit, value))
    groups: list[Shape] = [(axis,) for axis in rest[len(leading) :]]
    if not groups or (spatial and groups[-1][0] in axes):
        groups.append(())

    def is_free(group: Shape) -> bool:
        return not any(axis in axes for axis in group)

    # An image has three axes beside its calls, so neighbours on which the operator does not act are merged.
    while len(groups) > 3:
        pairs = [index for index in range(len(groups) - 1) if is_free(groups[index] + groups[index + 1])]
        if not pairs:
            return _without_single_axes(shape, leading, groups, axes)
        groups[pairs[0] : pairs[0] + 2] = [groups[pairs[0]] + groups[pairs[0] + 1]]
    rows, columns = [*groups[:-1], (), ()][:2]
    # The engines work on several rows at once, so a lone spatial axis is better there than in the columns.
    if math.prod(permuted(shape, rows)) == 1 and is_free(rows):
        rows, columns = columns, rows
    return NhwcMapping((leading, rows, columns, groups[-1]))


def axis_mapping(
    edit: Edit, value: ir.Value, axis: int, *, spatial: bool = False, calls: int | None = None
) -> NhwcMapping:
    nhwc = find_mapping(edit, value, [axis], spatial=spatial, calls=calls)
    if nhwc is None:
        raise ValueError(f"no NHWC mapping for axis {axis} of {value}")
    return nhwc


def _call_axes(shape: Shape, order: list[int], axes: Collection[int], calls: int) -> Shape:
    for count in range(1, len(order)):
        if order[count - 1] in axes:
            break
        if math.prod(permuted(shape, order[:count])) == calls:
            return tuple(order[:count])
    return ()


def _without_single_axes(
    shape: Shape, leading: Shape, groups: list[Shape], axes: Collection[int]
) -> NhwcMapping | None:
    """Axes of size 1 can lie anywhere, so they can make room by joining the calls."""
    single = [group for group in groups[:-1] if all(shape[axis] == 1 and axis not in axes for axis in group)]
    kept = [group for group in groups if group not in single]
    if len(kept) > 3:
        return None
    rows, columns = [*kept[:-1], (), ()][:2]
    return NhwcMapping((leading + sum(single, ()), rows, columns, kept[-1]))


@dataclass(frozen=True)
class ElementwiseMapping:
    """Element-wise work can be done in whatever order the elements lie, so this mapping takes any layout."""

    shape: Shape
    image_shape: Shape
    layout: Layout
    """The tensor is the image, read in this layout."""

    @staticmethod
    def of(edit: Edit, value: ir.Value) -> "ElementwiseMapping":
        shape, view = known_shape(value), view_of(value)
        if on_dpu(view.source) and len(known_shape(view.source)) == 4:
            return ElementwiseMapping(shape, known_shape(view.source), view.layout)
        nhwc = find_mapping(edit, value, ()) or axis_mapping(edit, value, 0)
        return ElementwiseMapping(shape, nhwc.image_shape(shape), Layout.transposing(shape, nhwc.order).inverse())

    @staticmethod
    def for_constants(edit: Edit, value: ir.Value, *constants: np.ndarray) -> "ElementwiseMapping":
        """All calls of the DPU share its constants, so where those differ along axis 0 there is one call."""
        nhwc = ElementwiseMapping.of(edit, value)
        calls, rows, *rest = nhwc.image_shape
        if calls > 1 and any(len(nhwc.lay(constant)) > 1 for constant in constants):
            return ElementwiseMapping(nhwc.shape, (1, calls * rows, *rest), nhwc.layout)
        return nhwc

    def enter(self, edit: Edit, value: ir.Value) -> ir.Value:
        return rearrange(edit, value, self.layout.inverse(), self.image_shape)

    def leave(self, edit: Edit, image: ir.Value) -> ir.Value:
        return materialize(edit, image, self.layout, known_shape(edit.node.outputs[0]))

    def lay(self, array: np.ndarray) -> np.ndarray:
        """Returns a broadcast constant as an image, with size 1 on all axes but the channels where it allows."""
        channels = self.image_shape[3]
        if array.size == 1:
            return array.reshape(1, 1, 1, 1)
        axes = self.layout.by_axis(self.shape)
        varying = [axis for axis, size in enumerate(array.shape, -array.ndim) if size > 1]
        if axes is not None and [axes[axis] for axis in varying] == [[(channels, 1)]]:
            return array.reshape(1, 1, 1, channels)
        image = self.layout.inverse().read(np.broadcast_to(array, self.shape), self.image_shape)
        return next(part for part in (image[:1, :1, :1], image[:1], image) if (image == part).all())
