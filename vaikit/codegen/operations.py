"""Engine operations are the few things that an engine can do to an image. Every operator is lowered to some of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vaikit.arch import Target, UnprovenForm
from vaikit.codegen.geometry import block_numbers, groups, pieces
from vaikit.codegen.views import Buffer, ImageView, ceil_div
from vaikit.constraints.hardware import MAX_BANK_LAPS, MAX_CHANNEL_GROUPS, MAX_CONV_KERNEL, MAX_CONV_STRIDE
from vaikit.ir.dpu_graph import Step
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
    """An operation serves one step on one target, and so knows how it divides into instructions and what they cost."""

    step: Step = field(repr=False)
    target: Target = field(repr=False)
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

    @cached_property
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

    @cached_property
    def groups(self) -> int:
        """Each output pixel has this many bank lines."""
        return groups(self.output, self.target)

    @cached_property
    def stripes(self) -> int:
        return ceil_div(self.output.rows, self.target.pixel_parallel)

    def stripe_rows(self, stripe: int) -> range:
        first = stripe * self.target.pixel_parallel
        return range(first, min(first + self.target.pixel_parallel, self.output.rows))

    def laps(self, rows: range) -> int:
        """Returns how many blocks lie under some output rows, padding included."""
        return len(block_numbers(self.window.reach(0, rows), self.target.pixel_parallel * self.window.strides[0]))

    @cached_property
    def rows_at_once(self) -> int:
        """One instruction makes this many output rows. It is 0 if the window is too tall even for one."""
        most = self.target.pixel_parallel if self.engine == Engine.CONV else self.target.alu_parallel
        for count in range(most, 0, -1):
            if all(self.laps(rows) <= MAX_BANK_LAPS for rows in pieces(self.stripe_rows(0), count)):
                return count
        return 0

    @property
    def window_fits(self) -> bool:
        """The banks have room for the input under a stripe that is one pixel wide."""
        source, stride = self.inputs[0], self.window.strides[0]
        blocks = min(self.laps(self.stripe_rows(0)), ceil_div(source.rows, self.target.pixel_parallel * stride))
        row = min(self.window.kernel[1], source.columns) * groups(source, self.target)
        return blocks * stride * row <= self.target.bank_depth

    @property
    def fits_banks(self) -> bool:
        return self.rows_at_once > 0 and self.window_fits

    @property
    def fits_engine(self) -> bool:
        """Its window and weights suit its engine. Where they do not, no cut by rows or by output channels helps."""
        if self.engine == Engine.MISC:
            return not self.parameters or self.window.taps <= self.target.bank_depth
        in_fields = max(self.window.kernel) <= MAX_CONV_KERNEL and max(self.window.strides) <= MAX_CONV_STRIDE
        return in_fields and self.read_groups <= MAX_CHANNEL_GROUPS and self.weight_lines <= self.target.bank_depth

    @cached_property
    def read_groups(self) -> int:
        """A CONV reads this many lines of each input pixel.

        A diagonal one needs only its own line, but AMD's code always reads whole pixels.
        """
        if self.kind == Kind.DIAGONAL_CONV and UnprovenForm.WIDE_CONV_PITCH in self.target.unlocked:
            return 1
        return groups(self.inputs[0], self.target)

    @cached_property
    def weight_lines(self) -> int:
        """One group of output channels takes this many lines in each conv weight bank."""
        return self.window.taps * self.read_groups if self.engine == Engine.CONV else 0

    @property
    def weight_cycles(self) -> int:
        """Loading all of a CONV's weights at once takes this long."""
        lines, lanes = self.weight_lines * self.groups, self.target.channel_parallel
        size = lines * min(self.inputs[0].channels, lanes)
        return self.target.costs.dpu.loads_cycles(min(self.output.channels, lanes), lines, 0, size)

    def run_cycles(self, rows: int, columns: int, count: int) -> int:
        """Returns the time for `count` channel groups of one run of rows. Each group needs a CONV of its own."""
        if self.engine == Engine.CONV:
            return count * self.target.costs.dpu.compute_cycles(columns, self.weight_lines, rows)
        return self.target.costs.dpu.compute_cycles(columns * count, self.window.taps * len(self.inputs), rows)

    def cycles_in_strips(self, strips: int) -> int:
        """Returns the time for computing it all. Each further strip repeats the start-ups."""
        cuts = (strips - 1) * self.run_cycles(1, 0, self.groups)

        def stripe(rows: int) -> int:
            runs = pieces(range(rows), self.rows_at_once or 1)
            return sum(self.run_cycles(len(run), self.output.columns, self.groups) + cuts for run in runs)

        full, rest = divmod(self.output.rows, self.target.pixel_parallel)
        return full * stripe(self.target.pixel_parallel) + stripe(rest)

    @cached_property
    def cycles(self) -> int:
        return self.cycles_in_strips(1)

    def with_images(self, change: Callable[[ImageView], ImageView]) -> EngineOp:
        """Returns the operation with one change made to all of its inputs and outputs."""
        output, *mirrors = map(change, self.writes)
        return replace(self, inputs=tuple(map(change, self.inputs)), output=output, mirrors=tuple(mirrors))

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

    @property
    def image(self) -> ImageView | None:
        """This is what is read, unless it is read as weights."""
        return self.op.inputs[self.operand] if self.operand < len(self.op.inputs) else None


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


class Dataflow:
    """The dataflow says who reads whom among some operations in running order."""

    def __init__(self, ops: Sequence[EngineOp]) -> None:
        self.sources = producers_of(ops)
        self.readers: dict[EngineOp, list[Reading]] = {op: [] for op in ops}
        for op, found in self.sources.items():
            for operand, sources in enumerate(found):
                for source in sources:
                    self.readers[source].append(Reading(op, operand))
