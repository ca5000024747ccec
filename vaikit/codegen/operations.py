"""Engine operations are the few things that an engine can do to an image. Every operator is lowered to some of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from vaikit.codegen.views import Buffer, ImageView
from vaikit.isa import Engine


class Kind(Enum):
    CONV = auto()
    DIAGONAL_CONV = auto()
    """This is a depthwise convolution on the conv engine, whose matrix of weights is diagonal."""
    ALU = auto()
    ELEW = auto()


class KernelWindow(NamedTuple):
    """Output (y, x) reads from input (y*stride - top, x*stride - left) on. What lies outside the input is padding."""

    kernel: tuple[int, int] = (1, 1)
    strides: tuple[int, int] = (1, 1)
    top: int = 0
    left: int = 0

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    def reach(self, axis: int, outputs: range) -> range:
        """Returns the input rows (axis 0) or columns (1) under some outputs, padding included."""
        pad = self.left if axis else self.top
        stride = self.strides[axis]
        return range(outputs.start * stride - pad, outputs[-1] * stride - pad + self.kernel[axis])


POINT = KernelWindow()


@dataclass(frozen=True, eq=False)
class Parameters:
    """The weights are OHWI, or HWC for a depthwise operation. Operations that share them load them once."""

    weights: np.ndarray
    bias: np.ndarray
    shifts: np.ndarray | None = None
    """Each output channel adds one row of these to `shift_cut` and `shift_bias`. None stands for zeros."""

    def swapped(self) -> Parameters:
        """Returns them with the kernel's rows and columns exchanged."""
        return replace(self, weights=self.weights.swapaxes(-3, -2))

    def for_channels(self, channels: range) -> Parameters:
        which = slice(channels.start, channels.stop)
        weights = self.weights[which] if self.weights.ndim == 4 else self.weights[..., which]
        return Parameters(weights, self.bias[which], None if self.shifts is None else self.shifts[which])


@dataclass(frozen=True, eq=False)
class EngineOp:
    step: int
    """The index of the graph's step that it serves."""
    kind: Kind
    inputs: tuple[ImageView, ...]
    output: ImageView
    arithmetic: dict[str, int]
    """The instruction fields that say what is computed: mode, activation and shifts."""
    window: KernelWindow = POINT
    parameters: Parameters | None = field(default=None, repr=False)
    read_shifts: tuple[int, ...] = ()
    """For each operand of an ELEW."""
    computed_weights: ImageView | None = None
    """The ALU's are one pixel, with no `parameters`. A CONV's have a row for each output channel, and take the place of
    the weights in its `parameters`."""
    mirrors: tuple[ImageView, ...] = ()
    """Further places that the output is saved to."""

    @property
    def engine(self) -> Engine:
        return Engine.CONV if self.kind in (Kind.CONV, Kind.DIAGONAL_CONV) else Engine.MISC

    @property
    def is_pointwise(self) -> bool:
        return self.window == POINT and self.inputs[0].shape[:2] == self.output.shape[:2]

    @property
    def reads(self) -> tuple[ImageView, ...]:
        return (*self.inputs, self.computed_weights) if self.computed_weights else self.inputs

    @property
    def writes(self) -> tuple[ImageView, ...]:
        return (self.output, *self.mirrors)

    def on_conv_engine(self, kind: Kind = Kind.CONV) -> EngineOp:
        """Returns a convolution with the same shifts and activation for the conv engine, which has no modes."""
        return replace(self, kind=kind, arithmetic={k: v for k, v in self.arithmetic.items() if k != "exec_mode"})

    def writing(
        self, rows: range | None = None, columns: range | None = None, channels: range | None = None
    ) -> EngineOp:
        """Returns the operation with only this part of its output; the caller adjusts what it reads."""
        output, *mirrors = (view.part(rows, columns, channels) for view in self.writes)
        return replace(self, output=output, mirrors=tuple(mirrors))

    def with_channels(self, channels: range) -> EngineOp:
        """Returns the operation that computes only these output channels."""
        is_dense, computed = self.kind == Kind.CONV, self.computed_weights
        return replace(
            self.writing(channels=channels),
            inputs=self.inputs if is_dense else tuple(view.part(channels=channels) for view in self.inputs),
            parameters=self.parameters and self.parameters.for_channels(channels),
            computed_weights=computed and computed.along(0 if is_dense else 2, channels),
        )


class Reading(NamedTuple):
    op: EngineOp
    operand: int
    """An index into the operation's `reads`."""


def producers_of(ops: Sequence[EngineOp]) -> dict[EngineOp, list[list[EngineOp]]]:
    """Returns, for each of each operation's `reads`, the earlier operations that may have written it."""
    writers: dict[Buffer, list[EngineOp]] = defaultdict(list)
    producers = {}
    for op in ops:
        producers[op] = [
            [writer for writer in writers[view.buffer] if any(view.may_overlap(part) for part in writer.writes)]
            for view in op.reads
        ]
        writers[op.output.buffer].append(op)
    return producers


def readers_of(producers: dict[EngineOp, list[list[EngineOp]]]) -> dict[EngineOp, list[Reading]]:
    readers: dict[EngineOp, list[Reading]] = {op: [] for op in producers}
    for op, found in producers.items():
        for operand, sources in enumerate(found):
            for source in sources:
                readers[source].append(Reading(op, operand))
    return readers
