"""Chooses how each image lies in the banks. A writer hands its result to a reader there if they share a layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vaikit.arch import Target
from vaikit.codegen.geometry import blocks_under_stripe, groups, rows_at_once
from vaikit.codegen.operations import EngineOp, Kind, Reading, producers_of, readers_of
from vaikit.codegen.views import ImageView, ceil_div
from vaikit.constraints.hardware import MAX_CHANNEL_GROUPS
from vaikit.ir.dpu_graph import OUTPUT_REGION


@dataclass(frozen=True, eq=False)
class BankLayout:
    """An image lies in `blocks` blocks, each of which has `rows_per_bank` rows in every bank of a group."""

    blocks: int
    columns: int
    pitch: int
    """Lines in each pixel."""
    rows_per_bank: int

    @property
    def column_lines(self) -> int:
        """This is what one column of a block takes in each bank."""
        return self.pitch * self.rows_per_bank

    @property
    def block_lines(self) -> int:
        return self.columns * self.column_lines

    @property
    def lines(self) -> int:
        return self.blocks * self.block_lines


class Operand(NamedTuple):
    """An operand is a view's place in a layout, which can hold further channels on either side of it."""

    layout: BankLayout
    first_group: int = 0


class OpGraph:
    """The graph holds the operations in running order, with the layouts of their operands and who reads whom."""

    def __init__(self, ops: Sequence[EngineOp], target: Target) -> None:
        self.ops = ops
        self.target = target
        self.index = {op: index for index, op in enumerate(ops)}
        self.sources = producers_of(ops)
        self.readers = readers_of(self.sources)
        self._layouts: dict[tuple[ImageView, int], BankLayout] = {}
        self._shared = self._shared_views()
        self.inputs = {op: [self._operand(view, op.window.strides[0]) for view in op.inputs] for op in ops}
        self.output: dict[EngineOp, Operand] = {}
        for op in reversed(ops):
            self.output.setdefault(op, self._operand(op.output, self._rows_per_bank(op)))
            self._work_in_place(op)

    def hands_over(self, writer: EngineOp, reading: Reading) -> bool:
        operands = self.inputs[reading.op]
        if reading.operand >= len(operands) or operands[reading.operand].layout is not self.output[writer].layout:
            return False
        return not any(reading.op.inputs[reading.operand].may_overlap(mirror) for mirror in writer.mirrors)

    def is_always_saved(self, op: EngineOp) -> bool:
        return (
            op.output.buffer.region == OUTPUT_REGION
            or bool(op.mirrors)
            or not all(self.hands_over(op, reading) for reading in self.readers[op])
        )

    def _shared_views(self) -> set[ImageView]:
        """Returns the whole-pixel views of which a writer and a reader use different channels, as in a concat."""
        shared, cramped = set(), set()
        for op in self.ops:
            for view, sources in zip(op.inputs, self.sources[op], strict=False):
                if not (whole := self._widened(view)):
                    continue
                if any(source.output != view and self._widened(source.output) == whole for source in sources):
                    shared.add(whole)
                column = blocks_under_stripe(op, self.target) * op.window.strides[0] * groups(whole, self.target)
                narrowest = min(op.window.kernel[1], view.columns) * column
                if whole != view and narrowest > self.target.bank_depth // 2:
                    cramped.add(whole)
        return shared - cramped

    def _widened(self, view: ImageView) -> ImageView | None:
        """Returns the view with all of its buffer's channels, if its own are whole lines of that."""
        channels, lanes, pitch = view.channel_range(), self.target.channel_parallel, view.buffer.shape[2]
        if channels is None or view.row_bounds or ceil_div(pitch, lanes) > MAX_CHANNEL_GROUPS:
            return None
        if channels.start % lanes or (channels.stop % lanes and channels.stop != pitch):
            return None
        return view._replace(offset=view.offset - channels.start, channels=pitch)

    def _laid_out(self, view: ImageView) -> ImageView:
        whole = self._widened(view)
        return whole if whole in self._shared and whole else view

    def _operand(self, view: ImageView, rows_per_bank: int) -> Operand:
        whole = self._laid_out(view)
        if (whole, rows_per_bank) not in self._layouts:
            blocks = ceil_div(whole.rows, self.target.pixel_parallel * rows_per_bank)
            pitch = groups(whole, self.target)
            self._layouts[whole, rows_per_bank] = BankLayout(blocks, whole.columns, pitch, rows_per_bank)
        first_group = (view.offset - whole.offset) // self.target.channel_parallel
        return Operand(self._layouts[whole, rows_per_bank], first_group)

    def _rows_per_bank(self, op: EngineOp) -> int:
        """Returns the row stride of the first reader for which the operation can stack its output rows, or else 1."""
        laid_out = self._laid_out(op.output)
        for reader, operand in self.readers[op]:
            stride = reader.window.strides[0]
            is_image = operand < len(reader.inputs) and self._laid_out(reader.inputs[operand]) == laid_out
            if is_image and can_stack_rows(op, stride, self.target):
                return stride
        return 1

    def _work_in_place(self, op: EngineOp) -> None:
        """An ELEW overwrites an operand that nothing else reads: the one computed last."""
        if op.kind != Kind.ELEW or self.output[op].layout.rows_per_bank > 1:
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


def can_stack_rows(op: EngineOp, rows_per_bank: int, target: Target) -> bool:
    if op.kind == Kind.ELEW:
        return rows_per_bank <= 2
    most = target.max_alu_stride_out if op.kind == Kind.ALU else target.max_conv_stride_out
    divides = target.pixel_parallel % rows_per_bank == rows_at_once(op, target) % rows_per_bank == 0
    return rows_per_bank <= most and divides
