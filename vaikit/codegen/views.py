"""Describes buffers in DDR, and the strided images that operations see in them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vaikit.ir.dpu_graph import CONSTANT_REGION, WORKSPACE_REGION

ImageShape = tuple[int, int, int]


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def image_shape(shape: tuple[int, ...]) -> ImageShape:
    """Returns a tensor of any rank as rows, columns and channels. Axis 0 is 1 and is dropped."""
    inner = shape[1:] or (1,)
    if len(inner) <= 2:
        return (math.prod(inner[:-1]), 1, inner[-1])
    return (math.prod(inner[:-2]), inner[-2], inner[-1])


@dataclass(eq=False)
class Buffer:
    """A buffer's bytes are dense and written once.

    A workspace buffer gets DDR only if some of it has to leave the banks.
    """

    shape: ImageShape
    region: int = WORKSPACE_REGION
    data: np.ndarray | None = field(default=None, repr=False)

    @classmethod
    def constant(cls, image: np.ndarray) -> Buffer:
        rows, columns, channels = image.shape
        return cls((rows, columns, channels), CONSTANT_REGION, image)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def view(self) -> ImageView:
        rows, columns, channels = self.shape
        return ImageView(self, 0, rows, columns, channels, columns * channels, channels).canonical()


class ImageView(NamedTuple):
    """The image's pixel (y, x) is the `channels` bytes at `offset + y*row_stride + x*column_stride`."""

    buffer: Buffer
    offset: int
    rows: int
    columns: int
    channels: int
    row_stride: int
    column_stride: int
    bounds: tuple[int, int] | None = None
    """Pixels that are not wholly within these bytes do not exist: a sequence laid across rows has ragged ends."""
    fill: int | None = None
    """What such a pixel reads as, where that matters."""
    row_bounds: tuple[int, int] | None = None
    """Bytes of row 0 outside these read as zero, and likewise in each later row."""

    @property
    def shape(self) -> ImageShape:
        return (self.rows, self.columns, self.channels)

    @property
    def pixels(self) -> int:
        return self.rows * self.columns

    @property
    def gaps(self) -> int:
        """A transfer of one row jumps this often in DDR."""
        return (self.columns - 1) * (self.column_stride > self.channels)

    @property
    def span(self) -> tuple[int, int]:
        """The view reaches from its first byte to just past its last."""
        end = self.offset + (self.rows - 1) * self.row_stride + (self.columns - 1) * self.column_stride + self.channels
        return max(self.offset, 0), min(end, self.buffer.size)

    @property
    def pixel_stride(self) -> int | None:
        """This is the distance from each pixel to the next in reading order, if it is always the same."""
        if self.bounds or self.row_bounds:
            return None
        if self.columns == 1:
            return (self.row_stride or None) if self.rows > 1 else self.channels
        return self.column_stride if self.rows == 1 or self.row_stride == self.columns * self.column_stride else None

    def canonical(self) -> ImageView:
        """Strides that are never taken become 0, so that equal images compare equal."""
        return self._replace(
            row_stride=self.row_stride * (self.rows > 1), column_stride=self.column_stride * (self.columns > 1)
        )

    def part(self, rows: range | None = None, columns: range | None = None, channels: range | None = None) -> ImageView:
        rows = range(self.rows) if rows is None else rows
        columns = range(self.columns) if columns is None else columns
        channels = range(self.channels) if channels is None else channels
        down = rows.start * self.row_stride
        return self._replace(
            offset=self.offset + down + columns.start * self.column_stride + channels.start,
            rows=len(rows),
            columns=len(columns),
            channels=len(channels),
            row_stride=self.row_stride * rows.step,
            column_stride=self.column_stride * columns.step,
            row_bounds=self.row_bounds and (self.row_bounds[0] + down, self.row_bounds[1] + down),
        ).canonical()

    def along(self, axis: int, which: range) -> ImageView:
        """Returns the part that has these rows (axis 0), columns (1) or channels (2)."""
        return self.part(*(which if candidate == axis else None for candidate in range(3)))

    def swapped(self) -> ImageView:
        return self._replace(
            rows=self.columns, columns=self.rows, row_stride=self.column_stride, column_stride=self.row_stride
        )

    def joined(self, count: int) -> ImageView:
        """Returns the image with each `count` neighbouring pixels as one. They must touch in DDR."""
        channels = self.channels * count
        return self._replace(columns=self.columns // count, channels=channels, column_stride=channels).canonical()

    def reshaped(self, shape: ImageShape) -> ImageView | None:
        """Returns the same bytes in the same order, if strides can express that."""
        if shape == self.shape:
            return self
        rows, columns, channels = shape
        if self.pixel_stride == self.channels:
            stride = channels
        elif self.pixel_stride and channels == self.channels:
            stride = self.pixel_stride
        else:
            return None
        return ImageView(self.buffer, self.offset, rows, columns, channels, columns * stride, stride).canonical()

    def channel_range(self) -> range | None:
        """Returns which of the buffer's channels it has, if its pixels are the buffer's pixels."""
        pitch = self.buffer.shape[2]
        first = self.offset % pitch
        if self.row_stride % pitch or self.column_stride % pitch or first + self.channels > pitch:
            return None
        return range(first, first + self.channels)

    def may_overlap(self, other: ImageView) -> bool:
        if self.buffer is not other.buffer or self.span[1] <= other.span[0] or other.span[1] <= self.span[0]:
            return False
        mine, theirs = self.channel_range(), other.channel_range()
        return mine is None or theirs is None or (mine.start < theirs.stop and theirs.start < mine.stop)

    def present_columns(self, row: int) -> range:
        """Returns the pixels of a row that lie within `bounds`."""
        if self.bounds is None:
            return range(self.columns)
        start, stride = self.offset + row * self.row_stride, self.column_stride or self.buffer.size
        first = min(max(0, ceil_div(self.bounds[0] - start, stride)), self.columns)
        last = min((self.bounds[1] - self.channels - start) // stride, self.columns - 1)
        return range(first, max(first, last + 1))


def constant_image(value: int, shape: ImageShape) -> ImageView:
    """Returns an image of one value, which stores a single row."""
    return Buffer.constant(np.full((1, *shape[1:]), value, np.int8)).view._replace(rows=shape[0])
