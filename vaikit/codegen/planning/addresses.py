"""Gives every block its lines in a bank group. The blocks of a live range take turns in a few slots."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from vaikit.arch import Target
from vaikit.codegen.planning.tiles import LiveRange

# Lines that were in use this few cycles ago would make their next writer wait, so they are avoided where possible.
_CLEARANCES = (30_000, 8_000, 2_000, 1)
_NEARBY_CASCADES = 3
_SPARE_SLOTS = 2


@dataclass(eq=False)
class _Slot:
    live_range: LiveRange
    start: int
    end: int
    bank_group: int = -1
    address: int = 0
    neighbours: list[tuple[int, "_Slot"]] = field(default_factory=list)
    """Other slots, with the cycles between their use and this one's: negative where both are in use at once."""

    def taken(self, bank_group: int, clearance: int) -> list[tuple[int, int]]:
        return sorted(
            (other.address, other.address + other.live_range.block_lines)
            for distance, other in self.neighbours
            if other.bank_group == bank_group and distance < clearance
        )


def assign_addresses(live_ranges: Sequence[LiveRange], target: Target) -> set[int]:
    """Sets the place of every block, or returns the cascades in which some do not fit."""
    slots = {live_range: _slots(live_range) for live_range in live_ranges}
    spares = {live_range: _spare_slots(live_range, len(slots[live_range])) for live_range in live_ranges}
    _find_neighbours([slot for live_range in live_ranges for slot in (*slots[live_range], *spares[live_range])])
    units = [
        unit
        for live_range in live_ranges
        for unit in ([slots[live_range]] if live_range.is_straddled else ([slot] for slot in slots[live_range]))
    ]
    crowded: set[int] = set()
    for unit in sorted(
        units, key=lambda unit: -(len(unit) + min(1, len(spares[unit[0].live_range]))) * unit[0].live_range.block_lines
    ):
        if not _place(unit, range(target.image_groups), target):
            crowded.update(unit[0].live_range.cascades)
    if crowded:
        return crowded
    for turn in range(_SPARE_SLOTS):
        for live_range in sorted(live_ranges, key=lambda live_range: -live_range.block_lines):
            for spare in spares[live_range][turn : turn + 1]:
                if _place([spare], _allowed_groups(slots[live_range][0], target), target):
                    slots[live_range].append(spare)
    for live_range in live_ranges:
        for slot in slots[live_range]:
            _move_apart(slot, target)
    for live_range in live_ranges:
        _take_turns(live_range, slots[live_range])
    return set()


def _slots(live_range: LiveRange) -> list[_Slot]:
    ends: list[int] = []
    for block in live_range.blocks:
        (heapq.heapreplace if ends and ends[0] <= block.start else heapq.heappush)(ends, block.end)
    if len(ends) == len(live_range.blocks):
        return [_Slot(live_range, block.start, block.end) for block in live_range.blocks]
    return [_Slot(live_range, live_range.blocks[0].start, max(ends)) for _ in ends]


def _spare_slots(live_range: LiveRange, needed: int) -> list[_Slot]:
    end = max(block.end for block in live_range.blocks)
    return [
        _Slot(live_range, live_range.blocks[0].start, end)
        for _ in range(min(_SPARE_SLOTS, len(live_range.blocks) - needed))
    ]


def _find_neighbours(slots: Sequence[_Slot]) -> None:
    starting: dict[int, list[_Slot]] = defaultdict(list)
    for slot in slots:
        starting[slot.live_range.cascades.start].append(slot)
    for first, together in starting.items():
        for index, slot in enumerate(together):
            later = range(first + 1, slot.live_range.cascades.stop + _NEARBY_CASCADES)
            for other in (*together[index + 1 :], *(other for cascade in later for other in starting.get(cascade, ()))):
                distance = max(slot.start - other.end, other.start - slot.end)
                if distance < _CLEARANCES[0]:
                    slot.neighbours.append((distance, other))
                    other.neighbours.append((distance, slot))


def _allowed_groups(slot: _Slot, target: Target) -> Sequence[int]:
    return [slot.bank_group] if slot.live_range.is_straddled else range(target.image_groups)


def _place(unit: Sequence[_Slot], bank_groups: Iterable[int], target: Target) -> bool:
    """Puts slots into one group, trying the emptiest first."""

    def use(bank_group: int) -> int:
        return sum(stop - start for slot in unit for start, stop in slot.taken(bank_group, 0))

    for bank_group in sorted(bank_groups, key=use):
        for slot in unit:
            address = _gap(slot.taken(bank_group, 0), slot.live_range.block_lines, target)
            if address is None:
                break
            slot.bank_group, slot.address = bank_group, address
        else:
            return True
        for slot in unit:
            slot.bank_group = -1
    return False


def _gap(taken: Sequence[tuple[int, int]], lines: int, target: Target) -> int | None:
    """Returns the start of the smallest gap that is large enough."""
    gaps, free_from = [], 0
    for start, stop in (*taken, (target.bank_depth, target.bank_depth)):
        if start - free_from >= lines:
            gaps.append((start - free_from, free_from))
        free_from = max(free_from, stop)
    return min(gaps)[1] if gaps else None


def _move_apart(slot: _Slot, target: Target) -> None:
    lines = slot.live_range.block_lines
    for clearance in _CLEARANCES:
        if all(
            stop <= slot.address or slot.address + lines <= start
            for start, stop in slot.taken(slot.bank_group, clearance)
        ):
            return
        for bank_group in _allowed_groups(slot, target):
            if (address := _gap(slot.taken(bank_group, clearance), lines, target)) is not None:
                slot.bank_group, slot.address = bank_group, address
                return


def _take_turns(live_range: LiveRange, slots: Sequence[_Slot]) -> None:
    """Each block takes the slot that has been free the longest."""
    free = [(-1, index) for index in range(len(slots))]
    for block in live_range.blocks:
        slot = slots[free[0][1]]
        heapq.heapreplace(free, (block.end, free[0][1]))
        block.bank_group, block.address = slot.bank_group, slot.address
