"""Times a program by its target's cost model, alike for anyone's code. The figures are estimates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vaikit.arch import Target
from vaikit.isa.columns import Listing
from vaikit.isa.table import Engine, Instruction
from vaikit.isa.tokens import awaited_instructions


@dataclass(frozen=True)
class Timing:
    """This is a program's estimated cost. `starts` and `ends` hold a cycle for each instruction."""

    cycles: int
    ddr_bytes: int
    busy: dict[Engine, int]
    starts: list[int]
    ends: list[int]


def estimate(instructions: Sequence[Instruction] | Listing, target: Target) -> Timing:
    """Times a program by the target's cost model."""
    listing = Listing.of(instructions)
    durations = _durations(listing, target)
    awaited = awaited_instructions(listing)
    starts: list[int] = []
    ends: list[int] = []
    free = [0] * len(Engine)
    depth = target.costs.dpu.fetch_depth
    queue_starts = [[0] * depth for _ in Engine]
    fetched = 0
    for index, (engine, duration) in enumerate(zip(listing.engines.tolist(), durations.tolist(), strict=True)):
        fetched = max(fetched, queue_starts[engine][-depth])
        start = max(fetched, free[engine])
        for poster in awaited.get(index, ()):
            start = max(start, ends[poster])
        free[engine] = start + duration
        queue_starts[engine].append(start)
        starts.append(start)
        ends.append(start + duration)
    transfers = (listing.columns["LOAD"], listing.columns["SAVE"])
    return Timing(
        cycles=max(free),
        ddr_bytes=sum(int((kind["length"] * kind["channel"]).sum()) for kind in transfers),
        busy={engine: int(durations[listing.engines == engine].sum()) for engine in Engine},
        starts=starts,
        ends=ends,
    )


def _durations(listing: Listing, target: Target) -> np.ndarray:
    costs = target.costs.dpu
    cycles = np.ones(listing.count, np.int64)
    for name, ddr_jump in (("LOAD", "jump_read"), ("SAVE", "jump_write")):
        kind = listing.columns[name]
        lines = kind["length"] * -(-kind["channel"] // target.channel_parallel)
        gaps = (kind["length"] - 1) * (kind[ddr_jump] > kind["channel"])
        cycles[kind["index"]] = costs.transfer_cycles(lines, gaps)
    for kind in (listing.configured("CONV"), listing.configured("ALU")):
        taps = kind["kernel_h"] * kind["kernel_w"]
        cycles[kind["index"]] = costs.compute_cycles(kind["length"] * kind["channel_group"], taps)
    kind = listing.columns["ELEW"]
    cycles[kind["index"]] = costs.compute_cycles(kind["length"] * kind["channel_group"], kind["num"])
    return cycles
