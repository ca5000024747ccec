"""Times a program by its target's cost model, alike for anyone's code. The figures are estimates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vaikit.arch import Target
from vaikit.isa.columns import Columns, Listing
from vaikit.isa.table import ENCODINGS, Engine, Instruction
from vaikit.isa.tokens import awaited_instructions


@dataclass(frozen=True)
class Timing:
    """This is a program's estimated cost. `starts` and `ends` hold a cycle for each instruction."""

    cycles: int
    ddr_bytes: int
    busy: dict[Engine, int]
    """An engine is busy while it has any instruction under way. Two loads or two saves can overlap."""
    starts: list[int]
    ends: list[int]


def estimate(instructions: Sequence[Instruction] | Listing, target: Target, *, contended: bool = False) -> Timing:
    """Times a program by the target's cost model.

    Nothing public says how the two compute engines share a bank's ports. `contended` assumes the worst: that they
    can neither both read a bank nor both write one.
    """
    listing, costs = Listing.of(instructions), target.costs.dpu
    awaited = awaited_instructions(listing)
    if contended:
        for index, rival in _bank_conflicts(listing, target):
            awaited.setdefault(index, []).append(rival)
    starts: list[int] = []
    ends: list[int] = []
    # Each engine's own instructions so far, after enough zeros that looking back is always possible.
    own_starts = [[0] * costs.fetch_depth for _ in Engine]
    own_ends = [[0, 0] for _ in Engine]
    busy = [0] * len(Engine)
    fetched = ddr_free = 0
    columns = (listing.engines, _durations(listing, target), _takes_other_port(listing), _ddr_cycles(listing, target))
    for index, (engine, duration, overlaps, ddr_cycles) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        started, ended = own_starts[engine], own_ends[engine]
        fetched = max(fetched, started[-costs.fetch_depth])
        start = max(fetched, started[-1], ended[-2] if overlaps else ended[-1])
        for poster in awaited.get(index, ()):
            start = max(start, ends[poster])
        end = max(start + duration, ended[-1])
        if ddr_cycles:
            ddr_free = max(ddr_free, start + costs.transfer_startup) + ddr_cycles
            end = max(end, ddr_free)
        busy[engine] += end - max(start, ended[-1])
        started.append(start)
        ended.append(end)
        starts.append(start)
        ends.append(end)
    transfers = (listing.columns["LOAD"], listing.columns["SAVE"])
    ddr_bytes = sum(int((kind["length"] * kind["channel"]).sum()) for kind in transfers)
    return Timing(max(ends, default=0), ddr_bytes, dict(zip(Engine, busy, strict=True)), starts, ends)


def _durations(listing: Listing, target: Target) -> np.ndarray:
    costs = target.costs.dpu
    cycles = np.ones(listing.count, np.int64)
    for name, ddr_jump in (("LOAD", "jump_read"), ("SAVE", "jump_write")):
        kind = listing.columns[name]
        lines = kind["length"] * -(-kind["channel"] // target.channel_parallel)
        cycles[kind["index"]] = costs.transfer_cycles(lines, (kind["length"] - 1) * (kind[ddr_jump] > kind["channel"]))
    convs, alus, elews = listing.configured("CONV"), listing.configured("ALU"), listing.columns["ELEW"]
    for kind, lines, reads in (
        (convs, convs["length"], convs["kernel_h"] * convs["kernel_w"] * convs["channel_group"]),
        (alus, alus["length"] * alus["channel_group"], alus["kernel_h"] * alus["kernel_w"]),
        (elews, elews["length"] * elews["channel_group"], elews["num"]),
    ):
        cycles[kind["index"]] = costs.compute_cycles(lines, reads, kind["valid_pixel_parallel"])
    return cycles


def _takes_other_port(listing: Listing) -> np.ndarray:
    """Returns whether each instruction can overlap its engine's previous one, which needs another bank."""
    loads, saves = listing.columns["LOAD"], listing.columns["SAVE"]
    overlaps = np.zeros(listing.count, bool)
    overlaps[loads["index"][1:]] = np.diff(loads["bank_id"]) != 0
    overlaps[saves["index"][1:]] = (np.diff(saves["bank_id"]) != 0) & (saves["hp_id"][1:] == 1)
    return overlaps


def _ddr_cycles(listing: Listing, target: Target) -> np.ndarray:
    """Returns how long each LOAD needs the shared bandwidth. Bytes of overlapping pixels are fetched once."""
    loads = listing.columns["LOAD"]
    size = (loads["length"] - 1) * np.minimum(loads["jump_read"], loads["channel"]) + loads["channel"]
    cycles = np.zeros(listing.count, np.int64)
    cycles[loads["index"]] = np.ceil(size / target.costs.dpu.ddr_bytes_per_cycle)
    return cycles


def _bank_conflicts(listing: Listing, target: Target) -> list[tuple[int, int]]:
    """Pairs each compute instruction with the other engine's latest before it, if both read or both write a bank."""
    reads, writes = np.zeros((2, listing.count), np.int64)  # Each has a bit for each image bank.

    def mark(masks: np.ndarray, kind: Columns, field: str, count: np.ndarray, jump: np.ndarray | int = 1) -> None:
        place = kind[field] % target.pixel_parallel
        for row in range(target.pixel_parallel):
            bank = kind[field] - place + (place + row * jump) % target.pixel_parallel
            masks[kind["index"]] |= (row < count) << bank

    for kind in (listing.configured("CONV"), listing.configured("ALU")):
        last = kind["valid_pixel_parallel"] - 1
        further = (kind["kernel_h"] - 1 + kind["stride_offset_in"]) // kind["stride_h"]
        mark(reads, kind, "bank_id_in", 1 + last + further)
        mark(writes, kind, "bank_id_out", 1 + (last + kind["stride_offset_out"]) // kind["stride_out"])
    elews = listing.columns["ELEW"]
    mark(writes, elews, "bank_id_out", elews["valid_pixel_parallel"])
    for kind in map(listing.elew_operand, range(ENCODINGS["ELEW"].fields["num"].maximum)):
        mark(reads, kind, "bank_id_in", kind["valid_pixel_parallel"], kind["jump_bank"])
    conv, misc = (np.flatnonzero((listing.engines == engine) & (writes > 0)) for engine in (Engine.CONV, Engine.MISC))
    conflicts: list[tuple[int, int]] = []
    for own, others in ((conv, misc), (misc, conv)):
        before = np.searchsorted(others, own) - 1
        own, rivals = own[before >= 0], others[before[before >= 0]]
        clash = (reads[own] & reads[rivals] | writes[own] & writes[rivals]) > 0
        conflicts += zip(own[clash].tolist(), rivals[clash].tolist(), strict=True)
    return conflicts
