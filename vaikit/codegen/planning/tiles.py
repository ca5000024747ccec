"""Unrolls cascades into tiles: one operation, one stripe of one strip, one chunk of its channels."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product, repeat
from typing import NamedTuple

from vaikit.codegen.geometry import block_numbers, clipped, even_pieces
from vaikit.codegen.operations import EngineOp
from vaikit.codegen.planning.cascades import Cascade
from vaikit.codegen.planning.layouts import BankLayout, BankOperand, OpGraph
from vaikit.codegen.planning.residency import Residency
from vaikit.codegen.planning.sharing import twin_shares
from vaikit.codegen.views import ImageView, ceil_div
from vaikit.isa import Engine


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

    def place(self, row: int, column: int, group: int) -> tuple[int, int]:
        """Returns the bank and the line, not yet wrapped, of one group of a pixel's channels."""
        strip, layout = self.strip, self.strip.layout
        turn, stacked = divmod(row, layout.rows_per_bank)
        number, bank = divmod(turn, layout.banks)
        block = strip.blocks[number]
        pixel = stacked * len(strip.columns) + column - strip.columns.start
        return block.bank_group * layout.banks + bank, block.address + pixel * layout.pitch + self.first_group + group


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
    preloaded: ImageView | None
    """The output is part of this concat, whose other parts lie in DDR. It is loaded whole, and then overwritten."""


class _Worker(NamedTuple):
    op: EngineOp
    chunks: list[range]
    """Its output channel groups are cut into these, each with weights that are loaded together."""


class TileOrder:
    """The tile order lists all tiles so that each follows those that it reads. The scheduler may still reorder them."""

    def __init__(
        self, graph: OpGraph, twins: dict[EngineOp, EngineOp], cascades: Sequence[Cascade], residency: Residency
    ) -> None:
        self.tiles: list[OutputTile] = []
        self.live_ranges: dict[tuple[BankLayout, range], LiveRange] = {}
        self.uses: list[Counter[tuple[Engine, bool, LiveRange]]] = [Counter() for _ in cascades]
        """In each cascade, an engine writes (True) or reads (False) a live range for so many cycles."""
        self._graph, self._twins, self._residency = graph, twins, residency
        self._cascade_of = {op: index for index, cascade in enumerate(cascades) for op in self._ops(cascade)}
        self._output, self._preloaded = self._concat_parts()
        self._kept: dict[LiveRange, Strip] = {}
        self._clock = 0
        for index, cascade in enumerate(cascades):
            workers = self._workers(cascade)
            for strip in range(cascade.strips):
                self._walk(index, cascade, strip, workers)

    def _ops(self, cascade: Cascade) -> Sequence[EngineOp]:
        return self._graph.ops[cascade.candidate.first : cascade.candidate.stop]

    def _concat_parts(self) -> tuple[dict[EngineOp, BankOperand], dict[EngineOp, ImageView]]:
        """Returns where each operation writes, and the concats that have to be loaded before their last parts are made.

        A load can fill only whole pixels. A part is therefore written into its reader's layout only if it stays in the
        banks until then, and if every part that goes through DDR is there already. Any other has a layout of its own.
        """
        graph, cascade_of = self._graph, self._cascade_of
        output, preloaded = dict(graph.output), {}
        for op, (reader, operand) in () if graph.moves_slices else graph.concats.items():
            parts = graph.sources[reader][operand]
            first = self._residency[output[op].layout, cascade_of[reader]].start
            first = max([first, *(cascade_of[part] + 1 for part in parts if part not in graph.concats)])
            if cascade_of[op] < first:
                output[op] = graph.operand(op.output)
            elif cascade_of[parts[0]] < first:
                preloaded[op] = reader.inputs[operand]
        return output, preloaded

    def _workers(self, cascade: Cascade) -> dict[EngineOp, Iterator[_Worker]]:
        """Returns, for each operation, who computes each next batch of its stripes: itself or its twin."""
        ops = self._ops(cascade)
        shares = twin_shares(ops, self._twins, cascade.strips) if cascade.shares_depthwise else {}

        def worker(op: EngineOp) -> _Worker:
            in_chunk = max(1, cascade.chunk_lines // op.weight_lines) if op.weight_lines else op.groups
            return _Worker(op, even_pieces(range(op.groups), ceil_div(op.groups, in_chunk)))

        def taking_turns(own: _Worker, twin: _Worker, share: float) -> Iterator[_Worker]:
            return (twin if round((turn + 1) * share) > round(turn * share) else own for turn in itertools.count())

        return {
            op: taking_turns(worker(op), worker(self._twins[op]), shares[op]) if op in shares else repeat(worker(op))
            for op in ops
        }

    def _live_range(self, layout: BankLayout, index: int) -> range:
        return self._residency.get((layout, index), range(index, index + 1))

    def _is_saved(self, op: EngineOp, index: int) -> bool:
        live_range = self._live_range(self._output[op].layout, index)
        readers = (self._cascade_of[reading.op] for reading in self._graph.readers[op])
        return self._graph.is_always_saved(op) or any(reader not in live_range for reader in readers)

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
            needs.setdefault(self._output[op].layout, []).append(columns)
            for operand in self._graph.inputs[op]:
                needs.setdefault(operand.layout, []).append(_input_columns(op, columns))
        strips = {}
        for layout, wanted in needs.items():
            cascades = self._live_range(layout, index)
            live_range = self.live_ranges.setdefault((layout, cascades), LiveRange(cascades))
            if len(cascades) > 1:
                strips[layout] = self._kept.setdefault(live_range, Strip(layout, range(layout.columns), live_range))
            else:
                strips[layout] = Strip(layout, _hull(wanted), live_range)
            live_range.block_lines = max(live_range.block_lines, len(strips[layout].columns) * layout.column_lines)
        return strips

    def _walk(self, index: int, cascade: Cascade, strip: int, workers: dict[EngineOp, Iterator[_Worker]]) -> None:
        """Computes a stripe when a later operation needs it, so that it waits in the banks as briefly as can be."""
        graph, target = self._graph, self._graph.target
        computed, shares = self._columns(index, cascade, strip)
        strips = self._strips(index, computed)
        saved = {op: share for op, share in shares.items() if self._is_saved(op, index)}
        done = dict.fromkeys(computed, 0)

        def held(operand: BankOperand) -> TileOperand:
            return TileOperand(strips[operand.layout], operand.first_group)

        operands = {op: (tuple(map(held, graph.inputs[op])), held(self._output[op])) for op in computed}
        sources = {op: [source for found in graph.sources[op] for source in found if source in done] for op in computed}

        def advance(op: EngineOp, until: int) -> None:
            while done[op] < until:
                numbers = range(done[op], min(done[op] + cascade.batch, op.stripes))
                batch = [op.stripe_rows(number) for number in numbers]
                done[op] = numbers.stop
                needed = ceil_div(min(op.window.reach(0, batch[-1]).stop, op.inputs[0].rows), target.pixel_parallel)
                for source in sources[op]:
                    advance(source, needed)
                worker, chunks = next(workers[op])
                for chunk, rows in product(chunks, batch):
                    to_save = saved.get(op, range(0)) if chunk is chunks[-1] else range(0)
                    preloaded = self._preloaded.get(op)
                    self._add(OutputTile(index, worker, rows, computed[op], chunk, *operands[op], to_save, preloaded))

        sinks = [op for op in computed if not any(reading.op in computed for reading in graph.readers[op])]
        for op, until in _in_step({op: op.stripes for op in sinks}):
            advance(op, until)
        for op, until in _in_step({op: op.stripes for op in computed if op in shares}):
            advance(op, until)

    def _add(self, tile: OutputTile) -> None:
        op, target = tile.op, self._graph.target
        if tile.columns.start >= op.output.present_columns(tile.rows.start).stop:
            return
        at_once = min(len(tile.rows), target.pixel_parallel if op.engine == Engine.CONV else target.alu_parallel)
        start, cycles = self._clock, op.run_cycles(at_once, len(tile.columns), len(tile.groups))
        cycles *= ceil_div(len(tile.rows), at_once)
        self._clock += cycles
        read, uses = clipped(op.window.reach(0, tile.rows), op.inputs[0].rows), self.uses[tile.cascade]
        for (strip, _), rows in (*((operand, read) for operand in tile.inputs), (tile.output, tile.rows)):
            uses[op.engine, rows is not read, strip.live_range] += cycles
            numbers = block_numbers(rows, strip.layout.block_rows)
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
