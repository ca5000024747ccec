"""Cuts the layers into cascades by estimated cost, and chooses how each is tiled.

A cascade's layers go down the image together, so that what lies between them never leaves the banks and the conv and
misc engines both have work. Where the banks are too small for whole rows, it does so once for each strip of columns.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vaikit.arch import Target
from vaikit.codegen.planning.spans import Crossing, Footprint, Span, Spans
from vaikit.codegen.views import ceil_div
from vaikit.isa import Engine


class Strategy(NamedTuple):
    """The guesses in the cost estimate. No one set suits every network, so several are tried."""

    room: float = 1.0
    """The share of the image banks to plan with."""
    largest_kept: float = 0.45
    """The share of them up to which an image is expected to stay there between cascades."""
    traffic_price: float = 0.2
    """What a cycle of DDR traffic costs, even where it is hidden."""
    shares_depthwise: bool = True
    chunk: float = 1 / 3
    """The share of the weight banks that is loaded at a time."""


class Cascade(NamedTuple):
    span: Span
    strips: int
    batch: int
    """Stripes that a layer computes with one chunk of weights before it turns to the next chunk."""
    depthwise_on_conv: float
    """The share of depthwise work that the conv engine takes."""
    chunk_lines: int
    room: float


class CascadeChooser:
    def __init__(self, spans: Spans, target: Target, strategy: Strategy) -> None:
        self._spans = spans
        self._target = target
        self._strategy = strategy
        self._capacity = target.image_groups * target.bank_depth
        self._best: dict[tuple[int, int, float], tuple[float, Cascade] | None] = {}

    def choose(self, squeeze: Sequence[float]) -> list[Cascade]:
        """`squeeze` lessens the room for each layer, where an earlier choice did not fit."""
        options = []
        for stop, spans in self._spans.ending.items():
            room = self._strategy.room * squeeze[stop - 1]
            for span in spans:
                room = min(room, self._strategy.room * squeeze[span.first])
                key = (span.first, stop, room)
                if key not in self._best:
                    self._best[key] = min(self._tilings(span, room), key=lambda option: option[0], default=None)
                if option := self._best[key]:
                    options.append(option)
        return cheapest_path(options)

    def _tilings(self, span: Span, room: float) -> Iterator[tuple[float, Cascade]]:
        streams_weights = span.work.weight_lines > self._target.bank_depth
        batches = {min(batch, span.stripes) for batch in (1, 2, 4, span.stripes)} if streams_weights else {1}
        fits = False
        for batch in sorted(batches):
            footprints = span.usual_footprints if batch == 1 else span.footprints(batch)
            strips = self._strips(span, footprints, room)
            if strips:
                fits = True
                yield from self._costed(span, strips, batch, room, ())
            if kept := self._kept(span, batch, footprints[1], room):
                yield from self._costed(span, 1, batch, room, kept)
        if not fits and span.stop - span.first == 1:
            strips = self._strips(span, span.footprints(1, spare=0), room) or span.columns
            yield from self._costed(span, strips, 1, room, ())

    def _strips(self, span: Span, footprints: tuple[Footprint, Footprint], room: float) -> int | None:
        in_all = footprints[0].strips(room * self._capacity)
        in_group = footprints[1].strips(min(room, 1) * self._target.bank_depth)
        return max(in_all, in_group) if in_all and in_group and max(in_all, in_group) <= span.columns else None

    def _may_stay(self, crossing: Crossing) -> bool:
        return crossing.can_stay and crossing.frame.lines <= self._strategy.largest_kept * self._capacity

    def _kept(self, span: Span, batch: int, largest: Footprint, room: float) -> list[Crossing]:
        """The images that cross its ends and may stay in the banks, if there is room for them all."""
        kept = [crossing for crossing in span.crossings if self._may_stay(crossing)]
        if not kept:
            return []
        held = span.held(batch) | {crossing.frame: crossing.frame.blocks for crossing in kept}
        lines = sum(blocks * frame.block_lines for frame, blocks in held.items())
        fits_a_group = largest.divisible <= min(room, 1) * self._target.bank_depth
        return kept if lines <= room * self._capacity and fits_a_group else []

    def _costed(
        self, span: Span, strips: int, batch: int, room: float, kept: Sequence[Crossing]
    ) -> Iterator[tuple[float, Cascade]]:
        work, depthwise, depth = span.work, span.depthwise, self._target.bank_depth
        moved = {Engine.LOAD: 0.0, Engine.SAVE: 0.0}
        forced = 0.0
        for crossing in span.crossings:
            if crossing not in kept:
                moved[crossing.engine] += crossing.cycles.at(strips)
                # The cascade at its other end counts on keeping it, so this one pays for both.
                forced += crossing.cycles.whole * self._may_stay(crossing)
        if work.weight_lines > depth:
            moved[Engine.LOAD] += strips * sum(
                ceil_div(count, batch) * cycles for count, cycles in work.streamed_weights
            )
        else:
            moved[Engine.LOAD] += work.weight_cycles
        conv, misc = work.conv.at(strips), work.misc.at(strips)
        added, relieved = depthwise.conv.at(strips), depthwise.misc.at(strips)
        shares = [0.0]
        if self._strategy.shares_depthwise and relieved and misc > conv:
            fitting = (0.9 * depth - work.weight_lines) / depthwise.weight_lines
            shares.append(max(0, min(1, (misc - conv) / (added + relieved), fitting)))
        for share in shares:
            load, save = moved[Engine.LOAD] + share * depthwise.weight_cycles, moved[Engine.SAVE]
            engines = (conv + share * added, misc - share * relieved, load, save)
            # The other engines overlap the busiest, but for the time that the pipeline takes to fill and drain.
            filling = (sum(engines) - max(engines)) / (1 + strips * span.stripes)
            cost = max(engines) + filling + self._strategy.traffic_price * (load + save + forced)
            yield cost, Cascade(span, strips, batch, share, int(self._strategy.chunk * depth), room)


def cheapest_path(options: Sequence[tuple[float, Cascade]]) -> list[Cascade]:
    """The cascades that cover every layer at the least total cost."""
    best: dict[int, tuple[float, Cascade | None]] = {0: (0, None)}
    for cost, cascade in sorted(options, key=lambda option: option[1].span.stop):
        total = best[cascade.span.first][0] + cost
        if cascade.span.stop not in best or total < best[cascade.span.stop][0]:
            best[cascade.span.stop] = (total, cascade)
    path = []
    last = best[max(best)][1]
    while last:
        path.append(last)
        last = best[last.span.first][1]
    return path[::-1]
