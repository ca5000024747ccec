"""Unrolls cascades into tiles: one operation, one stripe of one strip, one chunk of its channels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vaikit.codegen.geometry import (
    block_numbers,
    clipped,
    compute_cycles,
    even_pieces,
    groups,
    stripe_rows,
    stripes,
    weight_lines,
)
from vaikit.codegen.operations import EngineOp
from vaikit.codegen.planning.cascades import Cascade
from vaikit.codegen.planning.layouts import BankLayout, Operand, OpGraph
from vaikit.codegen.planning.residency import Residency
from vaikit.codegen.views import ceil_div


@dataclass(eq=False, slots=True)
class Block:
    """A block is in use from `start` to `end`, on a clock that counts the tiles' cycles one after another."""

    start: int
    end: int
    bank_group: int = 0
    address: int = 0


@dataclass(eq=False)
class LiveRange:
    """A live range is one layout's time in the banks."""

    cascades: range
    blocks: list[Block] = field(default_factory=list)
    block_lines: int = 0
    is_straddled: bool = False
    """Some window covers several blocks, which must then lie in one bank group."""


@dataclass(eq=False)
class Strip:
    """A strip is some columns of a layout, with the blocks that hold them by number."""

    layout: BankLayout
    columns: range
    live_range: LiveRange
    blocks: dict[int, Block] = field(default_factory=dict)


class TileOperand(NamedTuple):
    """An operand lies in a strip, from one line of each pixel on."""

    strip: Strip
    first_group: int


class OutputTile(NamedTuple):
    cascade: int
    op: EngineOp
    rows: range
    columns: range
    groups: range
    inputs: tuple[TileOperand, ...]
    output: TileOperand
    saved_columns: range
    """These columns of the finished stripe go to DDR now."""


class TileOrder:
    """The tile order lists all tiles so that each follows those that it reads. The scheduler may still reorder them."""

    def __init__(
        self, graph: OpGraph, twins: dict[EngineOp, EngineOp], cascades: Sequence[Cascade], live_ranges: Residency
    ) -> None:
        self.tiles: list[OutputTile] = []
        self.live_ranges: dict[tuple[BankLayout, range], LiveRange] = {}
        self._graph, self._twins, self._live_ranges = graph, twins, live_ranges
        self._cascade_of = [index for index, cascade in enumerate(cascades) for _ in self._ops(cascade)]
        self._kept: dict[LiveRange, Strip] = {}
        self._clock = 0
        for index, cascade in enumerate(cascades):
            chunks = self._chunks(cascade)
            for strip in range(cascade.strips):
                self._walk(index, cascade, strip, chunks)

    def _ops(self, cascade: Cascade) -> Sequence[EngineOp]:
        return self._graph.ops[cascade.candidate.first : cascade.candidate.stop]

    def _chunks(self, cascade: Cascade) -> dict[EngineOp, list[tuple[EngineOp, range]]]:
        """Cuts each operation's output channel groups into chunks, with the operation or twin that computes them."""
        target = self._graph.target
        chunks, owed = {}, 0.0
        for op in self._ops(cascade):
            every = range(groups(op.output, target))
            parts = [(op, every)]
            if op in self._twins and cascade.depthwise_on_conv:
                cycles = compute_cycles(op, target)
                owed += cascade.depthwise_on_conv * cycles
                taken = min(max(round(owed / cycles * len(every)), 0), len(every))
                owed -= cycles * taken / len(every)
                # The ALU gets the groups that are ready first, as the conv engine is still making the others.
                parts = [(op, every[: len(every) - taken]), (self._twins[op], every[len(every) - taken :])]
            chunks[op] = [
                (worker, chunk)
                for worker, part in parts
                if part
                for chunk in even_pieces(
                    part, ceil_div(len(part), max(1, cascade.chunk_lines // (weight_lines(worker, target) or 1)))
                )
            ]
        return chunks

    def _is_saved(self, op: EngineOp, index: int) -> bool:
        graph = self._graph
        live_range = self._live_ranges[graph.output[op].layout, index]
        readers = (self._cascade_of[graph.index[reading.op]] for reading in graph.readers[op])
        return graph.is_always_saved(op) or any(reader not in live_range for reader in readers)

    def _columns(self, index: int, cascade: Cascade, strip: int) -> tuple[dict[EngineOp, range], dict[EngineOp, range]]:
        """Returns the columns that each operation computes, and the strip's own share of what later cascades read."""
        graph = self._graph
        computed: dict[EngineOp, range] = {}
        shares = {}
        for op in reversed(self._ops(cascade)):
            readers = [reading.op for reading in graph.readers[op]]
            needs = [_input_columns(reader, computed[reader]) for reader in readers if reader in computed]
            if graph.is_always_saved(op) or any(graph.index[reader] >= cascade.candidate.stop for reader in readers):
                width = op.output.columns
                shares[op] = range(width * strip // cascade.strips, width * (strip + 1) // cascade.strips)
                needs.append(shares[op])
            if columns := _hull(needs):
                computed[op] = columns
        return dict(reversed(computed.items())), {op: share for op, share in shares.items() if share}

    def _strips(self, index: int, computed: dict[EngineOp, range]) -> dict[BankLayout, Strip]:
        needs: dict[BankLayout, list[range]] = {}
        for op, columns in computed.items():
            needs.setdefault(self._graph.output[op].layout, []).append(columns)
            for operand in self._graph.inputs[op]:
                needs.setdefault(operand.layout, []).append(_input_columns(op, columns))
        strips = {}
        for layout, wanted in needs.items():
            cascades = self._live_ranges[layout, index]
            live_range = self.live_ranges.setdefault((layout, cascades), LiveRange(cascades))
            if len(cascades) > 1:
                strips[layout] = self._kept.setdefault(live_range, Strip(layout, range(layout.columns), live_range))
            else:
                strips[layout] = Strip(layout, _hull(wanted), live_range)
            live_range.block_lines = max(live_range.block_lines, len(strips[layout].columns) * layout.column_lines)
        return strips

    def _walk(
        self, index: int, cascade: Cascade, strip: int, chunks: dict[EngineOp, list[tuple[EngineOp, range]]]
    ) -> None:
        """Computes a stripe when a later operation needs it, so that it waits in the banks as briefly as can be."""
        graph, target = self._graph, self._graph.target
        computed, shares = self._columns(index, cascade, strip)
        strips = self._strips(index, computed)
        saved = {op: share for op, share in shares.items() if self._is_saved(op, index)}
        done = dict.fromkeys(computed, 0)

        def held(operand: Operand) -> TileOperand:
            return TileOperand(strips[operand.layout], operand.first_group)

        def advance(op: EngineOp, until: int) -> None:
            while done[op] < until:
                batch = range(done[op], min(done[op] + cascade.batch, stripes(op, target)))
                done[op] = batch.stop
                reach = op.window.reach(0, stripe_rows(op, batch[-1], target))
                needed = ceil_div(min(reach.stop, op.inputs[0].rows), target.pixel_parallel)
                for sources in graph.sources[op]:
                    for source in filter(done.__contains__, sources):
                        advance(source, needed)
                inputs, output = tuple(map(held, graph.inputs[op])), held(graph.output[op])
                for worker, chunk in chunks[op]:
                    to_save = saved.get(op, range(0)) if chunk == chunks[op][-1][1] else range(0)
                    for stripe in batch:
                        rows = stripe_rows(op, stripe, target)
                        self._add(OutputTile(index, worker, rows, computed[op], chunk, inputs, output, to_save))

        sinks = [op for op in computed if not any(reading.op in computed for reading in graph.readers[op])]
        for op, until in _in_step({op: stripes(op, target) for op in sinks}):
            advance(op, until)
        for op, until in _in_step({op: stripes(op, target) for op in computed if op in shares}):
            advance(op, until)

    def _add(self, tile: OutputTile) -> None:
        op, target = tile.op, self._graph.target
        if tile.columns.start >= op.output.present_columns(tile.rows.start).stop:
            return
        start = self._clock
        self._clock += len(tile.columns) * len(tile.groups) * (weight_lines(op, target) or 2 * op.window.taps)
        read = clipped(op.window.reach(0, tile.rows), op.inputs[0].rows)
        for (strip, _), rows in (*((operand, read) for operand in tile.inputs), (tile.output, tile.rows)):
            numbers = block_numbers(rows, strip.layout.rows_per_bank, target)
            strip.live_range.is_straddled |= len(numbers) > 1
            for number in numbers:
                if number not in strip.blocks:
                    strip.blocks[number] = Block(start, start)
                    strip.live_range.blocks.append(strip.blocks[number])
                strip.blocks[number].end = self._clock
        self.tiles.append(tile)


def _input_columns(op: EngineOp, columns: range) -> range:
    return clipped(op.window.reach(1, columns), op.inputs[0].columns)


def _hull(ranges: Sequence[range]) -> range:
    ranges = [part for part in ranges if part]
    return range(min(part.start for part in ranges), max(part.stop for part in ranges)) if ranges else range(0)


def _in_step(totals: dict[EngineOp, int]) -> Iterator[tuple[EngineOp, int]]:
    """Yields ever more stripes of each operation, so that all move down their images at the same pace."""
    ticks = max(totals.values(), default=0)
    for tick in range(1, ticks + 1):
        yield from ((op, ceil_div(total * tick, ticks)) for op, total in totals.items())
