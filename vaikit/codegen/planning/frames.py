"""Frames: the ways that images lie in the banks. A writer hands its result to a reader there if they share one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vaikit.arch import Target
from vaikit.codegen.geometry import blocks_under_stripe, groups, rows_at_once
from vaikit.codegen.layers import Kind, Layer, Reading, producers_of, readers_of
from vaikit.codegen.views import View, ceil_div
from vaikit.constraints.hardware import MAX_CHANNEL_GROUPS
from vaikit.ir.dpu_graph import OUTPUT_REGION


@dataclass(frozen=True, eq=False)
class Frame:
    blocks: int
    columns: int
    pitch: int
    """Lines in each pixel."""
    rows_per_bank: int

    @property
    def column_lines(self) -> int:
        """What one column of a block takes in each bank."""
        return self.pitch * self.rows_per_bank

    @property
    def block_lines(self) -> int:
        return self.columns * self.column_lines

    @property
    def lines(self) -> int:
        return self.blocks * self.block_lines


class Operand(NamedTuple):
    """A view's place in a frame, which can hold further channels on either side of it."""

    frame: Frame
    first_group: int = 0


class Layout:
    """Layers in running order, with the frames of their operands and who reads whom."""

    def __init__(self, layers: Sequence[Layer], target: Target) -> None:
        self.layers = layers
        self.target = target
        self.index = {layer: index for index, layer in enumerate(layers)}
        self.sources = producers_of(layers)
        self.readers = readers_of(self.sources)
        self._frames: dict[tuple[View, int], Frame] = {}
        self._shared = self._shared_views()
        self.inputs = {
            layer: [self._operand(view, layer.window.strides[0]) for view in layer.inputs] for layer in layers
        }
        self.output: dict[Layer, Operand] = {}
        for layer in reversed(layers):
            self.output.setdefault(layer, self._operand(layer.output, self._rows_per_bank(layer)))
            self._work_in_place(layer)

    def hands_over(self, writer: Layer, reading: Reading) -> bool:
        operands = self.inputs[reading.layer]
        if reading.operand >= len(operands) or operands[reading.operand].frame is not self.output[writer].frame:
            return False
        return not any(reading.layer.inputs[reading.operand].may_overlap(mirror) for mirror in writer.mirrors)

    def is_always_saved(self, layer: Layer) -> bool:
        return (
            layer.output.buffer.region == OUTPUT_REGION
            or bool(layer.mirrors)
            or not all(self.hands_over(layer, reading) for reading in self.readers[layer])
        )

    def _shared_views(self) -> set[View]:
        """Whole-pixel views that a writer and a reader use different channels of, as in a concat or a split."""
        shared, cramped = set(), set()
        for layer in self.layers:
            for view, sources in zip(layer.inputs, self.sources[layer], strict=False):
                if not (whole := self._widened(view)):
                    continue
                if any(source.output != view and self._widened(source.output) == whole for source in sources):
                    shared.add(whole)
                column = blocks_under_stripe(layer, self.target) * layer.window.strides[0] * groups(whole, self.target)
                narrowest = min(layer.window.kernel[1], view.columns) * column
                if whole != view and narrowest > self.target.bank_depth // 2:
                    cramped.add(whole)
        return shared - cramped

    def _widened(self, view: View) -> View | None:
        """The view with all of its buffer's channels, if its own are whole lines of that."""
        channels, lanes, pitch = view.channel_range(), self.target.channel_parallel, view.buffer.shape[2]
        if channels is None or view.row_bounds or ceil_div(pitch, lanes) > MAX_CHANNEL_GROUPS:
            return None
        if channels.start % lanes or (channels.stop % lanes and channels.stop != pitch):
            return None
        return view._replace(offset=view.offset - channels.start, channels=pitch)

    def _framed(self, view: View) -> View:
        whole = self._widened(view)
        return whole if whole in self._shared and whole else view

    def _operand(self, view: View, rows_per_bank: int) -> Operand:
        whole = self._framed(view)
        if (whole, rows_per_bank) not in self._frames:
            blocks = ceil_div(whole.rows, self.target.pixel_parallel * rows_per_bank)
            self._frames[whole, rows_per_bank] = Frame(blocks, whole.columns, groups(whole, self.target), rows_per_bank)
        return Operand(self._frames[whole, rows_per_bank], (view.offset - whole.offset) // self.target.channel_parallel)

    def _rows_per_bank(self, layer: Layer) -> int:
        """That of the first reader which the layer can write for."""
        framed = self._framed(layer.output)
        for reader, operand in self.readers[layer]:
            stride = reader.window.strides[0]
            is_image = operand < len(reader.inputs) and self._framed(reader.inputs[operand]) == framed
            if is_image and can_stack_rows(layer, stride, self.target):
                return stride
        return 1

    def _work_in_place(self, layer: Layer) -> None:
        """An ELEW overwrites an operand that nothing else reads: the one computed last."""
        if layer.kind != Kind.ELEW or self.output[layer].frame.rows_per_bank > 1:
            return
        dying = {
            source: operand
            for operand, sources in enumerate(self.sources[layer])
            for source in sources
            if len(sources) == len(self.readers[source]) == 1
            and source.writes == (layer.inputs[operand],)
            and source.output.buffer.region != OUTPUT_REGION
        }
        if dying:
            source = max(dying, key=self.index.__getitem__)
            self.output[source] = self.inputs[layer][dying[source]] = self.output[layer]


def can_stack_rows(layer: Layer, rows_per_bank: int, target: Target) -> bool:
    if layer.kind == Kind.ELEW:
        return rows_per_bank <= 2
    most = target.max_alu_stride_out if layer.kind == Kind.ALU else target.max_conv_stride_out
    divides = target.pixel_parallel % rows_per_bank == rows_at_once(layer, target) % rows_per_bank == 0
    return rows_per_bank <= most and divides
