"""Follows the samples' axis through the operators that read a shape or are given one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.axes import NotFollowed, Operands, SampleAxis
from vaikit.ir.analysis.batch_sizes import Multiple, product
from vaikit.ir.analysis.facts import Dims, quotient
from vaikit.ir.analysis.shapes import ShapeAnalysis

# Exporters write a slice to the end of an axis with a bound of at least this.
_END = 2**31 - 1


class TakesOneSize(NotFollowed):
    """A reshape's target has no size that could grow with the batch, so the node runs at one batch size only."""


class BatchOperands(Operands):
    """Adds the states of a node's inputs, and the batch size for which the facts were found."""

    def __init__(self, node: ir.Node, facts: ShapeAnalysis, states: Sequence[Any], batch: int, is_open: bool) -> None:
        super().__init__(node, facts)
        self.states, self.batch, self.is_open = states, batch, is_open

    def setting(self, index: int) -> list:
        """Gives the elements of an input, with a Multiple for each that comes from the batch size."""
        state = self.states[index] if self.has(index) else None
        return state.tolist() if isinstance(state, np.ndarray) else self.elements(index)


def sizes_of(x: BatchOperands, source: SampleAxis) -> np.ndarray | None:
    """Follows Shape and Size. Gives None for sizes that the batch has no part in."""
    sizes: list = list(x.facts[x.node.inputs[0]].dims or [None] * x.rank())
    del sizes[source.axis]
    if x.node.op_type == "Size":
        return np.array(Multiple(product((*source.outer, *source.inner, *sizes))), object)
    sizes.insert(source.axis, Multiple(product((*source.outer, *source.inner))))
    kept = sizes[x.get("start", 0) : x.get("end")]
    return np.array(kept, object) if any(isinstance(size, Multiple) for size in kept) else None


def filled(x: BatchOperands, sizes: list) -> SampleAxis:
    """Follows an operator that repeats a value for each sample, such as an initial state or a class token."""
    ((place, multiple),) = ((place, size) for place, size in enumerate(sizes) if isinstance(size, Multiple))
    if x.node.op_type == "ConstantOfShape":
        return SampleAxis(place, (), multiple.factors)
    rank = max(x.rank(), len(sizes))
    result = SampleAxis(place + rank - len(sizes), (), multiple.factors)
    source, axis = x.states[0], result.axis - (rank - x.rank())
    if isinstance(source, SampleAxis) and source.axis == axis and x.node.op_type == "Expand":
        return dataclasses.replace(source, axis=result.axis)
    if source is not None:
        raise NotFollowed
    size = (x.facts[x.node.inputs[0]].dims or ())[axis] if axis >= 0 else 1
    if size != 1 and x.node.op_type == "Expand":
        raise NotFollowed
    return dataclasses.replace(result, inner=product((*result.inner, size)))


def resized(x: BatchOperands, source: SampleAxis) -> SampleAxis:
    """Follows Expand, Resize, Slice and Tile, which must leave the samples' axis as it is."""
    axis, name = source.axis, x.node.op_type
    settings = [x.setting(index) for index in range(1, 5)]
    whole: list = [Multiple(product((*source.outer, *source.inner)))]
    if not x.is_open:
        whole += [size for size in (x.facts[x.node.inputs[0]].dims or ())[axis:][:1] if isinstance(size, int)]
    if name == "Expand":
        return dataclasses.replace(source, axis=axis + max(len(settings[0]) - x.rank(), 0))
    if name == "Tile":
        return dataclasses.replace(source, outer=product((settings[0][axis], *source.outer)))
    if name == "Resize":
        region, scales, sizes = settings[:3]
        is_cropped = x.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        is_kept = sizes.pop(axis) in whole if sizes else scales[axis] == 1
        is_kept &= not is_cropped or region[axis :: x.rank()] == [0, 1]
    else:
        starts, ends, axes, steps = settings
        axes, is_kept = [each % x.rank() for each in x.axes(3) or range(len(starts))], True
        if axis in axes:
            start, end, step = (each.pop(axes.index(axis)) for each in (starts, ends, steps or [1] * len(axes)))
            is_far = isinstance(end, int) and end >= min([_END, *whole[1:]])
            is_kept = start == 0 and step == 1 and (is_far or end in whole)
    if not is_kept or any(isinstance(size, Multiple) for sizes in settings for size in sizes):
        raise NotFollowed
    return source


def reshaped(x: BatchOperands, source: SampleAxis) -> SampleAxis:
    """A reshape keeps the order of elements, so the sizes before and after the samples must keep their products."""
    dims = x.facts[x.node.inputs[0]].dims or (None,) * x.rank()
    before, after = (*dims[: source.axis], *source.outer), (*source.inner, *dims[source.axis + 1 :])
    outer: Dims | None
    inner: Dims | None
    if x.node.op_type == "Flatten":
        cut = len(dims[: x.get("axis", 1)])
        outer, inner = (before, after[: len(after) - len(dims[cut:])]) if source.axis < cut else (before[cut:], after)
        return SampleAxis(int(source.axis >= cut), product(outer), product(inner))
    wanted = x.setting(1)
    result = x.facts[x.node.outputs[0]].dims or (None,) * len(wanted)
    # These axes grow with the batch: one that is computed from its size or copied from it, or else the -1.
    copied = None if x.get("allowzero") else (source.axis, 0)
    places = [place for place, size in enumerate(wanted) if isinstance(size, Multiple) or (place, size) == copied]
    places = places or [place for place, size in enumerate(wanted) if size == -1]
    if x.is_open and not places and all(size is not None for size in wanted):
        raise TakesOneSize
    if x.is_open and len(places) != 1:
        raise NotFollowed
    for place in places if x.is_open else [*places, *range(len(wanted))]:
        outer, inner = quotient(before, result[:place]), quotient(after, result[place + 1 :])
        if outer is not None and inner is not None:
            return SampleAxis(place, outer, inner)
        # Where open sizes hide one of the two products, the other one and the axis's own size settle it.
        size = wanted[place]
        factors = size.factors if isinstance(size, Multiple) else quotient([result[place]], [x.batch])
        if outer == () and (factors is not None or (size == -1 and not isinstance(result[place], int))):
            return SampleAxis(place, (), product([None]) if factors is None else factors)
        if inner == () and factors is not None:
            return SampleAxis(place, factors, ())
    raise NotFollowed
