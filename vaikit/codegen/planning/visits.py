"""Unrolls cascades into visits: one layer, one stripe of one strip, one chunk of its channels."""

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
from vaikit.codegen.layers import Layer
from vaikit.codegen.planning.cascades import Cascade
from vaikit.codegen.planning.frames import Frame, Layout, Operand
from vaikit.codegen.planning.residency import Stays
from vaikit.codegen.views import ceil_div


@dataclass(eq=False, slots=True)
class Block:
    """It is in use from `start` to `end`, on a clock that counts the visits' cycles one after another."""

    start: int
    end: int
    bank_group: int = 0
    address: int = 0


@dataclass(eq=False)
class Stay:
    """A frame's time in the banks."""

    cascades: range
    blocks: list[Block] = field(default_factory=list)
    block_lines: int = 0
    is_straddled: bool = False
    """Some window covers several blocks, which must then lie in one bank group."""


@dataclass(eq=False)
class Strip:
    """Some columns of a frame, with the blocks that hold them by number."""

    frame: Frame
    columns: range
    stay: Stay
    blocks: dict[int, Block] = field(default_factory=dict)


class Held(NamedTuple):
    """An operand in the banks."""

    strip: Strip
    first_group: int


class Visit(NamedTuple):
    cascade: int
    layer: Layer
    rows: range
    columns: range
    groups: range
    inputs: tuple[Held, ...]
    output: Held
    saved_columns: range
    """Those of the finished stripe that go to DDR now."""


class Tour:
    """All visits in a valid order. The scheduler may still move them past each other."""

    def __init__(self, layout: Layout, twins: dict[Layer, Layer], cascades: Sequence[Cascade], stays: Stays) -> None:
        self.visits: list[Visit] = []
        self.stays: dict[tuple[Frame, range], Stay] = {}
        self._layout, self._twins, self._stays = layout, twins, stays
        self._cascade_of = [index for index, cascade in enumerate(cascades) for _ in self._layers(cascade)]
        self._kept: dict[Stay, Strip] = {}
        self._clock = 0
        for index, cascade in enumerate(cascades):
            chunks = self._chunks(cascade)
            for strip in range(cascade.strips):
                self._walk(index, cascade, strip, chunks)

    def _layers(self, cascade: Cascade) -> Sequence[Layer]:
        return self._layout.layers[cascade.span.first : cascade.span.stop]

    def _chunks(self, cascade: Cascade) -> dict[Layer, list[tuple[Layer, range]]]:
        """Each layer's output channel groups in chunks, with the layer or twin that computes them."""
        target = self._layout.target
        chunks, owed = {}, 0.0
        for layer in self._layers(cascade):
            every = range(groups(layer.output, target))
            parts = [(layer, every)]
            if layer in self._twins and cascade.depthwise_on_conv:
                cycles = compute_cycles(layer, target)
                owed += cascade.depthwise_on_conv * cycles
                taken = min(max(round(owed / cycles * len(every)), 0), len(every))
                owed -= cycles * taken / len(every)
                # The ALU gets the groups that are ready first, as the conv engine is still making the others.
                parts = [(layer, every[: len(every) - taken]), (self._twins[layer], every[len(every) - taken :])]
            chunks[layer] = [
                (worker, chunk)
                for worker, part in parts
                if part
                for chunk in even_pieces(
                    part, ceil_div(len(part), max(1, cascade.chunk_lines // (weight_lines(worker, target) or 1)))
                )
            ]
        return chunks

    def _is_saved(self, layer: Layer, index: int) -> bool:
        layout = self._layout
        stay = self._stays[layout.output[layer].frame, index]
        readers = (self._cascade_of[layout.index[reading.layer]] for reading in layout.readers[layer])
        return layout.is_always_saved(layer) or any(reader not in stay for reader in readers)

    def _columns(self, index: int, cascade: Cascade, strip: int) -> tuple[dict[Layer, range], dict[Layer, range]]:
        """The columns that each layer computes, and for those that later cascades read, the strip's own share."""
        layout = self._layout
        computed: dict[Layer, range] = {}
        shares = {}
        for layer in reversed(self._layers(cascade)):
            readers = [reading.layer for reading in layout.readers[layer]]
            needs = [_input_columns(reader, computed[reader]) for reader in readers if reader in computed]
            if layout.is_always_saved(layer) or any(layout.index[reader] >= cascade.span.stop for reader in readers):
                width = layer.output.columns
                shares[layer] = range(width * strip // cascade.strips, width * (strip + 1) // cascade.strips)
                needs.append(shares[layer])
            if columns := _hull(needs):
                computed[layer] = columns
        return dict(reversed(computed.items())), {layer: share for layer, share in shares.items() if share}

    def _strips(self, index: int, computed: dict[Layer, range]) -> dict[Frame, Strip]:
        needs: dict[Frame, list[range]] = {}
        for layer, columns in computed.items():
            needs.setdefault(self._layout.output[layer].frame, []).append(columns)
            for operand in self._layout.inputs[layer]:
                needs.setdefault(operand.frame, []).append(_input_columns(layer, columns))
        strips = {}
        for frame, wanted in needs.items():
            cascades = self._stays[frame, index]
            stay = self.stays.setdefault((frame, cascades), Stay(cascades))
            if len(cascades) > 1:
                strips[frame] = self._kept.setdefault(stay, Strip(frame, range(frame.columns), stay))
            else:
                strips[frame] = Strip(frame, _hull(wanted), stay)
            stay.block_lines = max(stay.block_lines, len(strips[frame].columns) * frame.column_lines)
        return strips

    def _walk(self, index: int, cascade: Cascade, strip: int, chunks: dict[Layer, list[tuple[Layer, range]]]) -> None:
        """Computes a stripe when a later layer needs it, so that it waits in the banks as briefly as can be."""
        layout, target = self._layout, self._layout.target
        computed, shares = self._columns(index, cascade, strip)
        strips = self._strips(index, computed)
        saved = {layer: share for layer, share in shares.items() if self._is_saved(layer, index)}
        done = dict.fromkeys(computed, 0)

        def held(operand: Operand) -> Held:
            return Held(strips[operand.frame], operand.first_group)

        def advance(layer: Layer, until: int) -> None:
            while done[layer] < until:
                batch = range(done[layer], min(done[layer] + cascade.batch, stripes(layer, target)))
                done[layer] = batch.stop
                reach = layer.window.reach(0, stripe_rows(layer, batch[-1], target))
                needed = ceil_div(min(reach.stop, layer.inputs[0].rows), target.pixel_parallel)
                for sources in layout.sources[layer]:
                    for source in filter(done.__contains__, sources):
                        advance(source, needed)
                inputs, output = tuple(map(held, layout.inputs[layer])), held(layout.output[layer])
                for worker, chunk in chunks[layer]:
                    to_save = saved.get(layer, range(0)) if chunk == chunks[layer][-1][1] else range(0)
                    for stripe in batch:
                        rows = stripe_rows(layer, stripe, target)
                        self._add(Visit(index, worker, rows, computed[layer], chunk, inputs, output, to_save))

        sinks = [layer for layer in computed if not any(reading.layer in computed for reading in layout.readers[layer])]
        for layer, until in _in_step({layer: stripes(layer, target) for layer in sinks}):
            advance(layer, until)
        for layer, until in _in_step({layer: stripes(layer, target) for layer in computed if layer in shares}):
            advance(layer, until)

    def _add(self, visit: Visit) -> None:
        layer, target = visit.layer, self._layout.target
        if visit.columns.start >= layer.output.present_columns(visit.rows.start).stop:
            return
        start = self._clock
        self._clock += len(visit.columns) * len(visit.groups) * (weight_lines(layer, target) or 2 * layer.window.taps)
        read = clipped(layer.window.reach(0, visit.rows), layer.inputs[0].rows)
        for (strip, _), rows in (*((operand, read) for operand in visit.inputs), (visit.output, visit.rows)):
            numbers = block_numbers(rows, strip.frame.rows_per_bank, target)
            strip.stay.is_straddled |= len(numbers) > 1
            for number in numbers:
                if number not in strip.blocks:
                    strip.blocks[number] = Block(start, start)
                    strip.stay.blocks.append(strip.blocks[number])
                strip.blocks[number].end = self._clock
        self.visits.append(visit)


def _input_columns(layer: Layer, columns: range) -> range:
    return clipped(layer.window.reach(1, columns), layer.inputs[0].columns)


def _hull(ranges: Sequence[range]) -> range:
    ranges = [part for part in ranges if part]
    return range(min(part.start for part in ranges), max(part.stop for part in ranges)) if ranges else range(0)


def _in_step(totals: dict[Layer, int]) -> Iterator[tuple[Layer, int]]:
    """Ever more stripes of each layer, so that all move down their images at the same pace."""
    ticks = max(totals.values(), default=0)
    for tick in range(1, ticks + 1):
        yield from ((layer, ceil_div(total * tick, ticks)) for layer, total in totals.items())
