"""Any chain of reshapes and transposes is a layout: one order in which a tensor's memory is read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vaikit.ir.ops import Shape


class Run(NamedTuple):
    """A run is one of the nested loops over memory."""

    size: int
    stride: int


@dataclass(frozen=True)
class Layout:
    """A layout is a nest of loops, outermost first, that visits every element once. A reshape leaves it as it is."""

    runs: tuple[Run, ...]

    @staticmethod
    def of(runs: Iterable[Run]) -> Layout:
        """Returns the one form that equal orders share, which has as few loops as possible."""
        merged: list[Run] = []
        for size, stride in runs:
            if merged and merged[-1].stride == size * stride:
                merged[-1] = Run(merged[-1].size * size, stride)
            elif size > 1:
                merged.append(Run(size, stride))
        return Layout(tuple(merged))

    @staticmethod
    def plain(shape: Sequence[int]) -> Layout:
        return Layout.of([Run(math.prod(shape), 1)])

    @staticmethod
    def transposing(shape: Sequence[int], order: Sequence[int]) -> Layout:
        return Layout.of(Run(shape[axis], math.prod(shape[axis + 1 :])) for axis in order)

    @property
    def is_plain(self) -> bool:
        return len(self.runs) <= 1

    def by_axis(self, shape: Sequence[int]) -> list[list[Run]] | None:
        """Returns the loops of each axis of the result, or None where the axes cut across them."""
        remaining = list(reversed(self.runs))
        axes: list[list[Run]] = []
        for needed in shape:
            axes.append([])
            while needed > 1:
                size, stride = remaining.pop()
                if size > needed and size % needed == 0:
                    remaining.append(Run(size // needed, stride))
                    size, stride = needed, stride * size // needed
                if needed % size:
                    return None
                axes[-1].append(Run(size, stride))
                needed //= size
        return axes

    def transposed(self, shape: Sequence[int], order: Sequence[int]) -> Layout | None:
        """Returns the layout after the result is read as `shape` and transposed."""
        # Axes that stay side by side may cut across loops.
        sizes, permutation = Layout.transposing(shape, order).as_transpose()
        axes = self.by_axis(sizes)
        return None if axes is None else Layout.of(run for axis in permutation for run in axes[axis])

    def as_transpose(self) -> tuple[Shape, Shape]:
        """Returns the shape to read memory as, and the transpose of it that gives this layout."""
        in_memory = sorted(self.runs, key=lambda run: -run.stride)
        return tuple(run.size for run in in_memory), tuple(in_memory.index(run) for run in self.runs)

    def inverse(self) -> Layout:
        _, order = self.as_transpose()
        return Layout.transposing([run.size for run in self.runs], inverse_order(order))

    def memory_order(self, shape: Sequence[int]) -> Shape | None:
        """Returns the axes of the result from the slowest in memory to the fastest, if each is one loop."""
        axes = self.by_axis(shape)
        if axes is None or any(len(runs) > 1 for runs in axes):
            return None
        order = sorted((axis for axis, runs in enumerate(axes) if runs), key=lambda axis: -axes[axis][0].stride)
        for axis, runs in enumerate(axes):
            if not runs:
                order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
        return tuple(order)

    def read(self, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        sizes, order = self.as_transpose()
        return array.reshape(sizes).transpose(order).reshape(shape)


def inverse_order(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permuted(shape: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


def with_axis_last(rank: int, axis: int) -> Shape:
    return (*range(axis), *range(axis + 1, rank), axis)
