"""Chooses how each image lies in the banks. A writer hands its result to a reader there if they share a layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from vaikit.arch import Target, UnprovenForm
from vaikit.codegen.geometry import groups
from vaikit.codegen.operations import Dataflow, EngineOp, Kind, Reading
from vaikit.codegen.views import Buffer, ImageView, ceil_div
from vaikit.ir.dpu_graph import OUTPUT_REGION


@dataclass(frozen=True, eq=False)
class BankLayout:
    """An image lies in `blocks` blocks, each of which has `rows_per_bank` rows in all `banks` banks of a group."""

    blocks: int
    columns: int
    pitch: int
    """Lines in each pixel."""
    rows_per_bank: int
    banks: int

    @cached_property
    def block_rows(self) -> int:
        return self.banks * self.rows_per_bank

    @cached_property
    def column_lines(self) -> int:
        """This is what one column of a block takes in each bank."""
        return self.pitch * self.rows_per_bank

    @cached_property
    def block_lines(self) -> int:
        return self.columns * self.column_lines

    @property
    def lines(self) -> int:
        return self.blocks * self.block_lines


class BankOperand(NamedTuple):
    """An operand is a view's place in a layout, which can hold further channels on either side of it."""

    layout: BankLayout
    first_group: int = 0


class OpGraph(Dataflow):
    """The graph holds the operations in running order, with the layouts of their operands and who reads whom."""

    def __init__(self, ops: Sequence[EngineOp], ports: dict[str, Buffer], target: Target) -> None:
        super().__init__(ops)
        self.ops, self.ports, self.target = ops, ports, target
        self.index = {op: index for index, op in enumerate(ops)}
        self.moves_slices = {UnprovenForm.WIDE_LOAD_PITCH, UnprovenForm.WIDE_SAVE_PITCH} <= target.unlocked
        """Loads and saves may move just some channels of a layout."""
        self._layouts: dict[tuple[ImageView, int], BankLayout] = {}
        self.inputs = {op: [self.operand(view, op.window.strides[0]) for view in op.inputs] for op in ops}
        self.output: dict[EngineOp, BankOperand] = {}
        self.concats: dict[EngineOp, Reading] = {}
        """These operations write into the wider pixels that their reader takes, as the parts of a concat do."""
        for op in reversed(ops):
            if op not in self.output:
                self.output[op] = self._within_concat(op) or self.operand(op.output, self._rows_per_bank(op))
            self._work_in_place(op)

    def hands_over(self, writer: EngineOp, reading: Reading) -> bool:
        image = reading.image
        if not image or self.inputs[reading.op][reading.operand].layout is not self.output[writer].layout:
            return False
        return not any(map(image.may_overlap, writer.mirrors))

    def is_always_saved(self, op: EngineOp) -> bool:
        return (
            op.output.buffer.region == OUTPUT_REGION
            or bool(op.mirrors)
            or not all(self.hands_over(op, reading) for reading in self.readers[op])
        )

    def operand(self, view: ImageView, rows_per_bank: int = 1) -> BankOperand:
        if (view, rows_per_bank) not in self._layouts:
            banks, pitch = self.target.pixel_parallel, groups(view, self.target)
            blocks = ceil_div(view.rows, banks * rows_per_bank)
            self._layouts[view, rows_per_bank] = BankLayout(blocks, view.columns, pitch, rows_per_bank, banks)
        return BankOperand(self._layouts[view, rows_per_bank])

    def _within_concat(self, op: EngineOp) -> BankOperand | None:
        """Returns the place of the output in its reader's layout, if it is some whole lines of that reader's pixels.

        In AMD's code only a CONV or an ELEW writes part of a pixel, and no save reads part of one. So the operation
        must have nobody to save its result for.
        """
        readings, lanes = self.readers[op], self.target.channel_parallel
        if not readings or op.mirrors or op.output.buffer.region == OUTPUT_REGION:
            return None
        if op.kind == Kind.ALU and UnprovenForm.WIDE_ALU_PITCH not in self.target.unlocked:
            return None
        reader, operand = readings[0]
        if operand >= len(reader.inputs) or (len(readings) > 1 and not self.moves_slices):
            return None
        whole, layout = reader.inputs[operand], self.inputs[reader][operand].layout
        first = op.output.offset - whole.offset
        channels = range(first, first + op.output.channels)
        if whole == op.output or whole.channel_range() is None or whole.part(channels=channels) != op.output:
            return None
        is_inside = first >= 0 and channels.stop <= whole.channels
        is_aligned = first % lanes == 0 and (channels.stop % lanes == 0 or channels.stop == whole.channels)
        if not (is_inside and is_aligned and can_stack_rows(op, layout.rows_per_bank)):
            return None
        self.concats[op] = readings[0]
        return BankOperand(layout, first // lanes)

    def _rows_per_bank(self, op: EngineOp) -> int:
        """Returns the row stride of the first reader for which the operation can stack its output rows, or else 1."""
        strides = (reading.op.window.strides[0] for reading in self.readers[op] if reading.image == op.output)
        return next((stride for stride in strides if can_stack_rows(op, stride)), 1)

    def _work_in_place(self, op: EngineOp) -> None:
        """An ELEW overwrites an operand that nothing else reads: the one computed last."""
        if op.kind != Kind.ELEW or op in self.concats or self.output[op].layout.rows_per_bank > 1:
            return
        dying = {
            source: operand
            for operand, sources in enumerate(self.sources[op])
            for source in sources
            if len(sources) == len(self.readers[source]) == 1
            and source.writes == (op.inputs[operand],)
            and source.output.buffer.region != OUTPUT_REGION
        }
        if dying:
            source = max(dying, key=self.index.__getitem__)
            self.output[source] = self.inputs[op][dying[source]] = self.output[op]


def can_stack_rows(op: EngineOp, rows_per_bank: int) -> bool:
    if op.kind == Kind.ELEW:
        return rows_per_bank <= 2
    most = op.target.max_alu_stride_out if op.kind == Kind.ALU else op.target.max_conv_stride_out
    divides = op.target.pixel_parallel % rows_per_bank == op.rows_at_once % rows_per_bank == 0
    return rows_per_bank <= most and divides
