"""Gives every block its lines in a bank group. The blocks of a live range take turns in a few slots."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product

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


def assign_addresses(live_ranges: Sequence[LiveRange], preferred: dict[LiveRange, int], depths: list[int]) -> set[int]:
    """Sets the place of every block, or returns the cascades in which some do not fit.

    `depths` has the lines that may be used in each bank group.
    """
    slots = {each: _slots(each) for each in live_ranges}
    spares = {each: _spare_slots(each, len(slots[each])) for each in live_ranges}
    _find_neighbours([slot for each in live_ranges for slot in (*slots[each], *spares[each])])
    # First come the slots that are needed, largest first. Those under one window are a unit, in one group.
    units = [
        unit for each in live_ranges for unit in ([slots[each]] if each.is_straddled else ([s] for s in slots[each]))
    ]
    units.sort(key=lambda unit: -(len(unit) + min(1, len(spares[unit[0].live_range]))) * unit[0].live_range.block_lines)
    crowded: set[int] = set()
    for unit in units:
        if not _place(unit, range(len(depths)), preferred.get(unit[0].live_range), depths):
            crowded.update(unit[0].live_range.cascades)
    if crowded:
        return crowded

    def allowed(slot: _Slot, may_stray: bool = False) -> Sequence[int]:
        is_bound = slot.live_range.is_straddled or (slot.live_range in preferred and not may_stray)
        return [slot.bank_group] if is_bound else range(len(depths))

    # What room is left goes to spare slots, which let a writer run ahead of its reader.
    for turn, each in product(range(_SPARE_SLOTS), sorted(live_ranges, key=lambda each: -each.block_lines)):
        for spare in spares[each][turn : turn + 1]:
            if _place([spare], allowed(slots[each][0], may_stray=not turn), preferred.get(each), depths):
                slots[each].append(spare)
    for each in live_ranges:
        for slot in slots[each]:
            _move_apart(slot, allowed(slot), depths)
    for each in live_ranges:
        _take_turns(each, slots[each])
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


def _place(unit: Sequence[_Slot], bank_groups: Iterable[int], preferred: int | None, depths: list[int]) -> bool:
    """Puts slots into one group, trying the preferred one first and then the emptiest."""

    def use(bank_group: int) -> int:
        if bank_group == preferred:
            return -1
        return sum(stop - start for slot in unit for start, stop in slot.taken(bank_group, 0))

    for bank_group in sorted(bank_groups, key=use):
        for slot in unit:
            address = _gap(slot.taken(bank_group, 0), slot.live_range.block_lines, depths[bank_group])
            if address is None:
                break
            slot.bank_group, slot.address = bank_group, address
        else:
            return True
        for slot in unit:
            slot.bank_group = -1
    return False


def _gap(taken: Sequence[tuple[int, int]], lines: int, depth: int) -> int | None:
    """Returns the start of the smallest gap that is large enough."""
    gaps, free_from = [], 0
    for start, stop in (*taken, (depth, depth)):
        if start - free_from >= lines:
            gaps.append((start - free_from, free_from))
        free_from = max(free_from, stop)
    return min(gaps)[1] if gaps else None


def _move_apart(slot: _Slot, bank_groups: Sequence[int], depths: list[int]) -> None:
    """Moves a slot to lines that have been idle for longer, if there are any."""
    lines = slot.live_range.block_lines
    idle = min(
        (
            distance
            for distance, other in slot.neighbours
            if other.bank_group == slot.bank_group
            and -other.live_range.block_lines < other.address - slot.address < lines
        ),
        default=_CLEARANCES[0],
    )
    for clearance, bank_group in product((each for each in _CLEARANCES if each > idle), bank_groups):
        if (address := _gap(slot.taken(bank_group, clearance), lines, depths[bank_group])) is not None:
            slot.bank_group, slot.address = bank_group, address
            return


def _take_turns(live_range: LiveRange, slots: Sequence[_Slot]) -> None:
    """Each block takes the slot that has been free the longest."""
    free = [(-1, index) for index in range(len(slots))]
    for block in live_range.blocks:
        slot = slots[free[0][1]]
        heapq.heapreplace(free, (block.end, free[0][1]))
        block.bank_group, block.address = slot.bank_group, slot.address
