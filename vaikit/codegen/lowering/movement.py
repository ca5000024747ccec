"""Expresses operators that only move values as pairs of views. Where a pair is one view, nothing has to be copied."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

from vaikit.codegen.views import Buffer, ImageShape, ImageView, constant_image
from vaikit.errors import MachineCodeError
from vaikit.ir import ops


class Move(NamedTuple):
    operand: int | None
    """The input whose values are rescaled; None where they need not be."""
    source: ImageView
    destinations: tuple[ImageView, ...]


def input_places(op: ops.DpuOp, output: ImageView, shapes: Sequence[ImageShape]) -> list[ImageView | None]:
    """Returns where each input could be written in the first place, so that it is already part of the output."""
    match op:
        case ops.Concat(axis=axis):
            ends = accumulate(shape[axis - 1] for shape in shapes)
            return [
                output.along(axis - 1, range(end - shape[axis - 1], end))
                for shape, end in zip(shapes, ends, strict=True)
            ]
        case ops.Pad(pads=(top, left, _, _)):
            return [output.part(range(top, top + shapes[0][0]), range(left, left + shapes[0][1]))]
        case ops.Reshape() | ops.Identity(activation="none"):
            return [output.reshaped(shapes[0])]
        case ops.SwapRowsAndColumns():
            return [output.swapped()]
    return [None] * len(shapes)


def output_view(op: ops.DpuOp, source: ImageView, shape: ImageShape) -> ImageView | None:
    """Returns the output as a view of the input, if it is one."""
    match op:
        case ops.Slice():
            return source.part(*(range(*bounds) for bounds in zip(op.starts, op.ends, op.steps, strict=True)))
        case ops.Reshape() | ops.Identity():
            return source.reshaped(shape)
        case ops.SwapRowsAndColumns():
            return source.swapped()
    return None


def moves(op: ops.DpuOp, inputs: Sequence[ImageView], output: ImageView) -> Iterator[Move]:
    source = inputs[0]
    places = input_places(op, output, [view.shape for view in inputs])
    if viewed := output_view(op, source, output.shape):
        yield Move(0, viewed, (output,))
        return
    yield from (Move(index, inputs[index], (place,)) for index, place in enumerate(places) if place)
    match op:
        case ops.Reshape() if not places[0]:
            dense = Buffer(source.shape).view
            yield Move(None, source, (dense,))
            yield from moves(op, [dense], output)
        case ops.Pad():
            yield from _borders(op, source, output)
        case ops.Upsample(scales=scales):
            yield from _repeats(source, output, (*scales, 1), interleaved=True)
        case ops.Tile(repeats=repeats):
            yield from _repeats(source, output, repeats, interleaved=False)
        case ops.DepthToSpace(block=block):
            yield from (Move(0, deep, (wide,)) for deep, wide in _block_parts(source, output, block))
        case ops.SpaceToDepth(block=block):
            yield from (Move(0, wide, (deep,)) for deep, wide in _block_parts(output, source, block))
        case _ if not any(places):
            raise MachineCodeError(f"The code generator does not know how {type(op).__name__} moves its values.")


def _borders(op: ops.Pad, source: ImageView, output: ImageView) -> Iterator[Move]:
    rows = _border_runs(op.mode, source.rows, op.pads[0], op.pads[2])
    columns = _border_runs(op.mode, source.columns, op.pads[1], op.pads[3])
    for (to_rows, from_rows), (to_columns, from_columns) in list(product(rows, columns))[1:]:
        border = output.part(to_rows, to_columns)
        if op.mode == "zero":
            yield Move(None, constant_image(0, border.shape), (border,))
        else:
            yield Move(0, source.part(from_rows, from_columns), (border,))


def _border_runs(mode: str, size: int, before: int, after: int) -> list[tuple[range, range]]:
    """Runs of the padded axis, each with the run of the input that it repeats. The first is the inside."""
    inside = (range(before, before + size), range(size))
    borders = (range(before), range(before + size, before + size + after))
    if mode == "zero":
        return [inside, *((border, range(0)) for border in borders if border)]
    origins = ((index, _mirrored(mode, index - before, size)) for border in borders for index in border)
    return [inside, *((range(index, index + 1), range(origin, origin + 1)) for index, origin in origins)]


def _mirrored(mode: str, index: int, size: int) -> int:
    if mode == "edge" or size == 1:
        return min(max(index, 0), size - 1)
    repeats_edge = mode == "symmetric"
    period = 2 * size if repeats_edge else 2 * size - 2
    index %= period
    return index if index < size else period - index - repeats_edge


def _repeats(source: ImageView, output: ImageView, counts: ImageShape, *, interleaved: bool) -> Iterator[Move]:
    if counts[0] > 2 and counts[1] * counts[2] > 2:
        # Widening first leaves whole rows to repeat, which takes far fewer instructions.
        wide = Buffer((source.rows, output.columns, output.channels)).view
        yield from (
            move._replace(operand=None) for move in _repeats(source, wide, (1, *counts[1:]), interleaved=interleaved)
        )
        source, counts = wide, (counts[0], 1, 1)
    copies = [
        [
            range(copy, size * count, count) if interleaved else range(copy * size, (copy + 1) * size)
            for copy in range(count)
        ]
        for size, count in zip(source.shape, counts, strict=True)
    ]
    yield Move(0, source, tuple(output.part(*ranges) for ranges in product(*copies)))


def _block_parts(deep: ImageView, wide: ImageView, block: int) -> Iterator[tuple[ImageView, ImageView]]:
    """Yields matching parts of the two sides of a depth-to-space."""
    if wide.column_stride == wide.channels:
        wide = wide.joined(block)
    across = wide.columns // deep.columns
    for index, (row, column) in enumerate(product(range(block), range(across))):
        yield (
            deep.part(channels=range(index * wide.channels, (index + 1) * wide.channels)),
            wide.part(range(row, wide.rows, block), range(column, wide.columns, across)),
        )
