"""Cuts the operations into cascades by estimated cost, and chooses how each is tiled.

A cascade's operations go down the image together, so that what lies between them never leaves the banks and both
compute engines have work. Where the banks are too small for whole rows, it does so once for each strip of columns.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vaikit.codegen.planning.candidates import BankNeeds, CandidateTable, CascadeCandidate, Crossing
from vaikit.codegen.planning.sharing import WEIGHT_ROOM
from vaikit.codegen.views import ceil_div
from vaikit.isa import Engine


class Strategy(NamedTuple):
    """A strategy is the guesses in the cost estimate. No one set suits every network, so several are tried."""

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
    candidate: CascadeCandidate
    strips: int
    batch: int
    """Stripes that an operation computes with one chunk of weights before it turns to the next chunk."""
    shares_depthwise: bool
    """The conv engine takes some depthwise work off the ALU."""
    chunk_lines: int
    room: float


class CascadeChooser:
    def __init__(self, candidates: CandidateTable, strategy: Strategy) -> None:
        self._candidates = candidates
        self._target = candidates.graph.target
        self._strategy = strategy
        self._capacity = self._target.image_groups * self._target.bank_depth
        self._best: dict[tuple[int, int, float], tuple[float, Cascade] | None] = {}

    def choose(self, squeeze: Sequence[float]) -> list[Cascade]:
        """`squeeze` lessens the room for each operation, where an earlier choice did not fit."""
        options = []
        for stop, candidates in self._candidates.ending.items():
            room = self._strategy.room * squeeze[stop - 1]
            for candidate in candidates:
                room = min(room, self._strategy.room * squeeze[candidate.first])
                key = (candidate.first, stop, room)
                if key not in self._best:
                    self._best[key] = min(self._tilings(candidate, room), key=lambda option: option[0], default=None)
                if option := self._best[key]:
                    options.append(option)
        return cheapest_path(options)

    def _tilings(self, candidate: CascadeCandidate, room: float) -> Iterator[tuple[float, Cascade]]:
        streams_weights = candidate.work.weight_lines > self._target.bank_depth
        batches = {min(batch, candidate.stripes) for batch in (1, 2, 4, candidate.stripes)} if streams_weights else {1}
        fits = False
        for batch in sorted(batches):
            needs = candidate.needs(batch)
            strips = self._strips(candidate, needs, room)
            if strips:
                fits = True
                yield from self._costed(candidate, strips, batch, room, ())
            if kept := self._kept(candidate, needs, room):
                yield from self._costed(candidate, 1, batch, room, kept)
        if not fits and candidate.stop - candidate.first == 1:
            strips = self._strips(candidate, candidate.needs(1, spare=0), room) or candidate.columns
            yield from self._costed(candidate, strips, 1, room, ())

    def _strips(self, candidate: CascadeCandidate, needs: BankNeeds, room: float) -> int | None:
        in_all = needs.in_all.strips(room * self._capacity)
        in_group = needs.largest.strips(min(room, 1) * self._target.bank_depth)
        return max(in_all, in_group) if in_all and in_group and max(in_all, in_group) <= candidate.columns else None

    def _may_stay(self, crossing: Crossing) -> bool:
        return crossing.can_stay and crossing.layout.lines <= self._strategy.largest_kept * self._capacity

    def _kept(self, candidate: CascadeCandidate, needs: BankNeeds, room: float) -> list[Crossing]:
        """Returns the images that cross its ends and may stay in the banks, if there is room for them all."""
        kept = [crossing for crossing in candidate.crossings if self._may_stay(crossing)]
        if not kept:
            return []
        whole = {crossing.layout for crossing in kept}
        lines = needs.in_all.divisible + sum((each.blocks - needs.held[each]) * each.block_lines for each in whole)
        fits_a_group = needs.largest.divisible <= min(room, 1) * self._target.bank_depth
        return kept if lines <= room * self._capacity and fits_a_group else []

    def _costed(
        self, candidate: CascadeCandidate, strips: int, batch: int, room: float, kept: Sequence[Crossing]
    ) -> Iterator[tuple[float, Cascade]]:
        work, depthwise, depth = candidate.work, candidate.depthwise, self._target.bank_depth
        moved = {Engine.LOAD: 0.0, Engine.SAVE: 0.0}
        forced = 0.0
        for crossing in candidate.crossings:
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
            fitting = (WEIGHT_ROOM * depth - work.weight_lines) / depthwise.weight_lines
            shares.append(max(0, min(1, (misc - conv) / (added + relieved), fitting)))
        for share in shares:
            load, save = moved[Engine.LOAD] + share * depthwise.weight_cycles, moved[Engine.SAVE]
            engines = (conv + share * added, misc - share * relieved, load, save)
            # The other engines overlap the busiest, but for the time that the pipeline takes to fill and drain.
            filling = (sum(engines) - max(engines)) / (1 + strips * candidate.stripes)
            cost = max(engines) + filling + self._strategy.traffic_price * (load + save + forced)
            chunk = min(int(self._strategy.chunk * depth), work.weight_lines + depthwise.weight_lines)
            yield cost, Cascade(candidate, strips, batch, share > 0, chunk, room)


def cheapest_path(options: Sequence[tuple[float, Cascade]]) -> list[Cascade]:
    """Returns the cascades that cover every operation at the least total cost."""
    best: dict[int, tuple[float, Cascade | None]] = {0: (0, None)}
    for cost, cascade in sorted(options, key=lambda option: option[1].candidate.stop):
        total = best[cascade.candidate.first][0] + cost
        if cascade.candidate.stop not in best or total < best[cascade.candidate.stop][0]:
            best[cascade.candidate.stop] = (total, cascade)
    path = []
    last = best[max(best)][1]
    while last:
        path.append(last)
        last = best[last.candidate.first][1]
    return path[::-1]
